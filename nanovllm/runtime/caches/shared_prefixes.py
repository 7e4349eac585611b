"""Finds decoding requests whose block tables share a prefix, so that attention can read it only once."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

MAX_LEVELS = 4  # groups that one request can be in: a system prompt, then a document, ...
MIN_SHARED_TOKENS = 128  # a shorter prefix costs more to merge than it saves
MIN_SAVED_TOKENS = 4096  # in the whole step, to pay for one more kernel in each layer


class PrefixGroup(NamedTuple):
    members: np.ndarray  # indices into the step's decoding requests
    start: int  # all of them hold the same blocks for positions [start, end)
    end: int


def find_groups(
    tables: np.ndarray, rows: np.ndarray, lengths: np.ndarray, block_size: int
) -> list[PrefixGroup]:
    """Outer groups come before the groups inside them. A request's groups cover a prefix without gaps."""
    if len(rows) < 2 or lengths.sum() - lengths.max() < MIN_SAVED_TOKENS:
        return []
    min_blocks = -(-MIN_SHARED_TOKENS // block_size)
    full_blocks = (lengths - 1) // block_size  # the blocks before the one that holds the new token
    candidates = np.flatnonzero(full_blocks >= min_blocks)
    if len(candidates) < 2 or len(set(tables[rows[candidates], min_blocks - 1].tolist())) == len(candidates):
        return []

    # After sorting by block table, the requests that share any prefix are next to each other.
    prefixes = tables[rows[candidates], : full_blocks.max() + 1]
    beyond = np.arange(prefixes.shape[1]) >= full_blocks[candidates, None]
    prefixes = np.where(beyond, -1 - candidates[:, None].astype(np.int32), prefixes)  # a unique filler
    order = prefixes.view(f"V{prefixes[0].nbytes}").ravel().argsort()
    candidates, prefixes = candidates[order], prefixes[order]
    common = (prefixes[1:] != prefixes[:-1]).argmax(1).tolist()  # blocks shared by each pair of neighbours

    groups = []
    # Each entry: candidates[low:high], the blocks that their outer groups cover, the number of those groups.
    stack = [(0, len(candidates), 0, 0)]
    while stack:
        low, high, covered, level = stack.pop()
        depth = min(common[low : high - 1])
        if depth - covered >= min_blocks:
            groups.append(PrefixGroup(candidates[low:high], covered * block_size, depth * block_size))
            covered, level = depth, level + 1
        cuts = [low, *(i + 1 for i in range(low, high - 1) if common[i] == depth), high]
        stack += [(a, b, covered, level) for a, b in pairwise(cuts) if b - a > 1 and level < MAX_LEVELS]
    saved = sum((len(group.members) - 1) * (group.end - group.start) for group in groups)
    return groups if saved >= max(MIN_SAVED_TOKENS, lengths.sum() // 5) else []

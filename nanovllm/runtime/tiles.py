"""Cuts a step's attention into tiles of work: see `Batch` for what they mean."""

import math
from dataclasses import dataclass

import numpy as np

from nanovllm.ops.interface import PIECE_STEP, TILE_ROWS
from nanovllm.runtime.shared_prefixes import MAX_LEVELS, Group, find_groups

MIN_SHARED_PIECE = 256
OWN_PROGRAMS_PER_SM = 4  # twice as many for an 8-bit cache, whose programs are half the size
SHARED_PROGRAMS_PER_SM = 2


@dataclass(frozen=True)
class Tiler:
    """A tile is one program for each KV head. Contexts are split until there are enough to fill the GPU."""

    num_kv_heads: int
    group_size: int  # query heads for each KV head
    block_size: int
    num_sms: int  # 0 on a CPU, where splitting gains nothing
    share_prefixes: bool
    narrow_cache: bool = False
    flash_from: float = math.inf  # in a step of so many tokens, flash-attn takes the chunks whole

    def tiles(
        self, rows: np.ndarray, counts: np.ndarray, ends: np.ndarray, lasts: np.ndarray, tables: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Chunk i is counts[i] tokens up to position ends[i], the last of them the step's token lasts[i].

        A chunk of one token counts as a decode.
        """
        prefill = {"prefill_tiles": _NO_TILES, "chunks": _NO_CHUNKS}
        if len(rows) and (num_tokens := lasts[-1] + 1) > len(rows):
            long = counts > 1
            chunks = np.array([rows, lasts + 1 - counts, counts, ends])[:, long]
            if num_tokens >= self.flash_from:
                prefill["chunks"] = np.vstack([chunks.T, [0, num_tokens, 0, 0]])
            else:
                prefill["prefill_tiles"] = self._prefill(*chunks)
            rows, ends, lasts = rows[~long], ends[~long], lasts[~long]
        return prefill | self._decode(rows, ends, lasts, tables)

    def capacity(self, num_tokens: int, max_num_seqs: int, mixed: bool) -> dict[str, int]:
        """The lengths of `tiles()`'s arrays in a CUDA graph. The odd step that needs more runs eagerly."""
        decodes = min(num_tokens, max_num_seqs)
        own = decodes + self._own_pieces(decodes)
        prefill = shared = shared_parts = 0
        if mixed:
            prefill = num_tokens // self._tile_queries + min(decodes, 8 + num_tokens // 32)
        if mixed and self.share_prefixes:
            pieces = self._pieces(SHARED_PROGRAMS_PER_SM)
            shared = min(decodes, 256) + pieces
            shared_parts = MAX_LEVELS * decodes + pieces * min(decodes, self._tile_queries)
        return {
            "prefill_tiles": prefill,
            "chunks": 0,
            "own_tiles": own,
            "shared_tiles": shared,
            "parts": own + shared_parts,
            "merges": decodes,
        }

    @property
    def _tile_queries(self) -> int:
        return max(TILE_ROWS // self.group_size, 1)

    def _pieces(self, programs_per_sm: int) -> int:
        return max(programs_per_sm * self.num_sms // self.num_kv_heads, 1)

    def _own_pieces(self, num_decodes: int) -> int:
        # A graph launches the empty tiles too, which a step of one or two requests would feel.
        return self._pieces(min(OWN_PROGRAMS_PER_SM * (1 + self.narrow_cache), 2 * num_decodes))

    def _prefill(
        self, rows: np.ndarray, firsts: np.ndarray, counts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        chunk, offset, count = _cut(counts, self._tile_queries)
        kv_end = (ends - counts)[chunk] + offset + count
        return _longest_first(rows[chunk], 0, kv_end, firsts[chunk] + offset, count)

    def _decode(
        self, rows: np.ndarray, ends: np.ndarray, tokens: np.ndarray, tables: np.ndarray
    ) -> dict[str, np.ndarray]:
        groups = find_groups(tables, rows, ends, self.block_size) if self.share_prefixes else []
        starts = np.zeros(len(ends), np.int64)
        for group in groups:  # outer groups come first, so the innermost has the last word
            starts[group.members] = group.end
        owner, offset, length = _split(ends - starts, self._own_pieces(len(rows)), PIECE_STEP)
        places, start = np.arange(len(owner)), starts[owner] + offset
        own_tiles = _longest_first(rows[owner], start, length, places, 1)
        shared_tiles = _NO_TILES
        if groups:
            shared_tiles, members = self._shared(groups, rows, first_part=len(owner))
            owner = np.concatenate([owner, members])
            places = owner.argsort(kind="stable").argsort()  # so that a token's results lie side by side
        num_parts = np.bincount(owner, minlength=len(rows))
        return {
            "own_tiles": own_tiles,
            "shared_tiles": shared_tiles,
            "parts": np.array([tokens[owner], places]).T,
            "merges": np.array([tokens, num_parts.cumsum() - num_parts, num_parts]).T,
        }

    def _shared(
        self, groups: list[Group], rows: np.ndarray, first_part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The groups' tiles, and the request that each of their parts belongs to."""
        size = self._tile_queries
        teams = [
            g._replace(members=g.members[i : i + size])
            for g in groups
            for i in range(0, len(g.members), size)
        ]
        row, start, end, count = np.array(
            [(rows[t.members[0]], t.start, t.end, len(t.members)) for t in teams]
        ).T
        team, offset, length = _split(end - start, self._pieces(SHARED_PROGRAMS_PER_SM), MIN_SHARED_PIECE)
        start, count = start[team] + offset, count[team]
        tiles = _longest_first(row[team], start, length, first_part + count.cumsum() - count, count)
        return tiles, np.concatenate([teams[i].members for i in team])


_NO_TILES, _NO_CHUNKS = np.zeros((0, 5), np.int32), np.zeros((0, 4), np.int32)


def _cut(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each length into pieces of at most `size`. For each piece: whose it is, its offset, its length."""
    counts = (lengths + (size - 1)) // size
    owner = np.arange(len(lengths)).repeat(counts)
    offset = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * size
    return owner, offset, np.minimum(lengths[owner] - offset, size)


def _split(lengths: np.ndarray, num_pieces: int, min_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut into at most len(lengths) + num_pieces pieces."""
    return _cut(lengths, max(-(-int(lengths.sum()) // (num_pieces * PIECE_STEP)) * PIECE_STEP, min_size))


def _longest_first(
    row: np.ndarray, start: np.ndarray | int, length: np.ndarray, first: np.ndarray, count: np.ndarray | int
) -> np.ndarray:
    """The GPU starts programs in order. With the short ones last, all its SMs finish together."""
    fields = np.empty((5, len(row)), np.int32)
    fields[0], fields[1], fields[2], fields[3], fields[4] = row, start, start + length, first, count
    return fields.take((-length).argsort(kind="stable"), axis=1).T

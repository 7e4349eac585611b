"""Fills a step's `Windows`: the block tables of layers with a sliding window, and their tiles."""

import numpy as np
import torch

from nanovllm.ops.windows import Windows
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.runtime.transfer import to_device
from nanovllm.step import Limits, NewBlocks


class Rings:
    def __init__(self, tiler: Tiler, limits: Limits, device: torch.device) -> None:
        # A ring has room for the longest chunk and the tail before it, even if both begin inside a block.
        # Drafts that may yet be rejected hold slots too.
        size = limits.block_size
        length = limits.window_tail + (limits.max_num_batched_tokens + tiler.slack) // size + 3
        shape = limits.window_groups, 1 + limits.max_num_seqs, min(length, limits.max_model_len // size + 1)
        self.window = tiler.window
        self._tiler, self._tables = tiler, torch.zeros(shape, dtype=torch.int32, device=device)

    def extend(self, new_blocks: list[NewBlocks]) -> None:
        if not new_blocks or not len(self._tables):
            return
        groups, rows, length = self._tables.shape
        entries: list[int] = []  # into one group's flattened tables
        blocks: list[int] = []
        for row, first, new in new_blocks:
            entries += ((1 + row) * length + i % length for i in range(first, first + len(new) // groups))
            blocks += new
        indices = np.array(entries)[:, None] + np.arange(groups) * rows * length
        # As in the other block tables, block 0 is for padding.
        changes = to_device(np.array([indices.ravel(), np.array(blocks) + 1]), self._tables.device)
        self._tables.view(-1).scatter_(0, changes[0], changes[1].int())

    def cut(self, chunks: np.ndarray, block_tables: np.ndarray) -> Windows:
        rows = (1 + chunks[:, 0]).repeat(chunks[:, 2])
        return Windows(self._tables, rows, self._tiler.tiles(chunks, block_tables))

    def capacity(self, num_tokens: int, max_num_chunks: int, mixed: bool) -> Windows:
        return Windows(None, num_tokens, self._tiler.capacity(num_tokens, max_num_chunks, mixed))

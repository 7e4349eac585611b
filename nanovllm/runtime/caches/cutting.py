"""Cuts a step's chunks into the pieces that the kernels of each kind of cache want."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nanovllm.ops.drafts import DraftWork
from nanovllm.ops.tiled import Tiles
from nanovllm.ops.types import Batch
from nanovllm.ops.windows import Wanted, Windows
from nanovllm.runtime.caches.draft_work import describe_chunks, link_tokens
from nanovllm.runtime.caches.rings import Rings
from nanovllm.runtime.caches.segments import cut_segments, segment_capacity
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.step import StepPlan

_NO_TILES = Tiles._make(0 for _ in Tiles._fields)


@dataclass(frozen=True)
class CacheWork:
    tiler: Tiler
    kinds: frozenset[str]  # of cache, as in Limits.cache_sizes
    rings: Rings | None = None  # if layers have a sliding window
    shares_kv: bool = False  # the last layers read the KV cache of earlier ones
    has_head: bool = False

    def cut(self, plan: StepPlan, chunks: np.ndarray, block_tables: np.ndarray) -> tuple[Any, ...]:
        """The fields of a `Batch` from `tiles` on."""
        tiles, windows, wanted = self.tiler.tiles(chunks, block_tables), None, None
        if self.rings:
            self.rings.extend(plan.new_window_blocks)
            windows = self.rings.cut(chunks, block_tables)
        if self.shares_kv:
            wanted = self._wanted(plan, chunks, block_tables) if tiles.is_mixed else self._none_wanted
        segments = cut_segments(plan, chunks) if "state" in self.kinds else None
        if not self.tiler.verifies_drafts:
            return tiles, segments, windows, wanted
        links = link_tokens(plan, chunks) if self.has_head else None
        return tiles, segments, windows, wanted, DraftWork(describe_chunks(plan, chunks), links)

    def capacity(self, num_tokens: int, max_num_chunks: int, mixed: bool) -> Batch:
        """The length of each array of a `Batch` in a CUDA graph. The block tables stay on the device."""
        shape, chunks = (num_tokens, max_num_chunks, mixed), min(num_tokens, max_num_chunks)
        segments = segment_capacity(*shape) if "state" in self.kinds else None
        windows, wanted = self.rings and self.rings.capacity(*shape), None
        if self.shares_kv and mixed:  # a step with readouts may want more tokens, and then runs eagerly
            few = chunks, max_num_chunks, mixed
            tiles, own = self.tiler.capacity(*few), self.rings and self.rings.capacity(*few)
            wanted = Wanted(chunks, num_tokens, Batch(chunks, None, chunks, None, tiles, windows=own))
        elif self.shares_kv:
            own = self.rings and Windows(None, 0, _NO_TILES)
            wanted = Wanted(0, 0, Batch(0, None, 0, None, _NO_TILES, windows=own))
        tiles = self.tiler.capacity(*shape)
        drafts = DraftWork(chunks, num_tokens) if self.tiler.verifies_drafts else None
        return Batch(num_tokens, num_tokens, chunks, None, tiles, segments, windows, wanted, drafts)

    def _wanted(self, plan: StepPlan, chunks: np.ndarray, block_tables: np.ndarray) -> Wanted:
        rows, firsts, counts, lengths = chunks.T
        kept = np.ones_like(counts)  # of each chunk's last tokens
        for readout in plan.readouts:
            chunk = firsts.searchsorted(readout.first, "right") - 1
            kept[chunk] = max(kept[chunk], firsts[chunk] + counts[chunk] - readout.first)
        ends = kept.cumsum()
        from_end = np.arange(kept.sum()) - ends.repeat(kept)  # -1 for a chunk's last token
        tokens, places = (firsts + counts).repeat(kept) + from_end, np.zeros(counts.sum(), np.int32)
        places[tokens] = np.arange(len(tokens))
        own = np.array([rows, ends - kept, kept, lengths]).T
        tiles, windows = self.tiler.tiles(own, block_tables), self.rings and self.rings.cut(own, block_tables)
        positions = lengths.repeat(kept) + from_end
        return Wanted(tokens, places, Batch(positions, None, own, None, tiles, windows=windows))

    @cached_property
    def _none_wanted(self) -> Wanted:
        return self._wanted(StepPlan(), np.zeros((0, 4), np.int64), np.zeros((0, 0), np.int32))

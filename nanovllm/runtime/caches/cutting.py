"""Cuts a step's chunks into the pieces that the kernels of each kind of cache want."""

from dataclasses import dataclass

import numpy as np

from nanovllm.ops.deltanet import Segments
from nanovllm.ops.tiled import Tiles
from nanovllm.runtime.caches.segments import cut_segments, segment_capacity
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.step import StepPlan


@dataclass(frozen=True)
class CacheWork:
    tiler: Tiler
    kinds: frozenset[str]  # of cache, as in Limits.cache_sizes

    def cut(
        self, plan: StepPlan, chunks: np.ndarray, block_tables: np.ndarray
    ) -> tuple[Tiles, Segments | None]:
        segments = cut_segments(plan, chunks) if "state" in self.kinds else None
        return self.tiler.tiles(chunks, block_tables), segments

    def capacity(self, num_tokens: int, max_num_chunks: int, mixed: bool) -> tuple[Tiles, Segments | None]:
        """The length of each of those arrays in a CUDA graph."""
        segments = segment_capacity(num_tokens, max_num_chunks, mixed) if "state" in self.kinds else None
        return self.tiler.capacity(num_tokens, max_num_chunks, mixed), segments

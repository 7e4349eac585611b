"""The caches' memory, laid out as the layers' specs ask."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder, KVSpec
from nanovllm.models.mixers import StateSpec
from nanovllm.ops.deltanet import States
from nanovllm.ops.quantize import KV_DTYPES
from nanovllm.ops.types import KVCache
from nanovllm.runtime.transfer import to_device
from nanovllm.step import Limits

KINDS = {KVSpec: "paged", StateSpec: "state"}  # the scheduler's name for each kind of cache
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class CacheLayout:
    """What a model's caches need on this rank, before they have a size."""

    def __init__(self, decoder: Decoder, quant: str | None) -> None:
        self.specs: list[KVSpec | StateSpec] = [layer.mixer.cache_spec for layer in decoder.layers]
        self.kinds = [KINDS[type(spec)] for spec in self.specs]
        self._dtype = decoder.embedding.dtype
        self._quantized = KV_DTYPES[quant] if quant else self._dtype
        self.bytes_per_token, self.bytes_per_state = self._unit_bytes("paged"), self._unit_bytes("state")

    def shapes(self, counts: Mapping[str, int], block_size: int) -> list[KVCache | States]:
        """Each layer's cache, as tensors without memory, for this many blocks or states of each kind."""
        return [
            self._shape(spec, counts.get(kind, 0), block_size) for spec, kind in zip(self.specs, self.kinds)
        ]

    def _shape(self, spec: KVSpec | StateSpec, count: int, block_size: int) -> KVCache | States:
        def tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty(count, *shape, dtype=dtype, device="meta")

        if isinstance(spec, StateSpec):
            return States(tensor(spec.matrices, torch.float32), tensor(spec.last_inputs, self._dtype))
        block = spec.num_kv_heads, block_size, spec.head_dim
        dtypes = self._dtype if spec.keeps_unquantized_keys else self._quantized, self._quantized
        keys, values = (tensor(block, dtype) for dtype in dtypes)
        scales = (None if dtype == self._dtype else tensor(block[:-1], torch.float32) for dtype in dtypes)
        return KVCache(keys, values, *scales)

    def _unit_bytes(self, kind: str) -> int:
        return sum(each.nbytes for cache in self.shapes({kind: 1}, 1) for each in cache if each is not None)


class CacheMemory:
    """Every layer's cache, in one allocation. The KV cache has one extra block, block 0, for padding tokens.

    The memory is not initialized: nothing is read before it is written, and on a CPU the operating system
    then provides only the pages that are used.
    """

    def __init__(self, layout: CacheLayout, limits: Limits, device: torch.device) -> None:
        num_blocks = limits.num_blocks + 1
        shapes = layout.shapes({**limits.cache_sizes, "paged": num_blocks}, limits.block_size)
        sizes = [each.nbytes + -each.nbytes % 256 for cache in shapes for each in cache if each is not None]
        parts = iter(torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes))

        def place(shape: Tensor | None) -> Any:
            return None if shape is None else next(parts)[: shape.nbytes].view(shape.dtype).view(shape.shape)

        self.layers: list[Any] = [type(cache)(*map(place, cache)) for cache in shapes]
        # It is paged like the keys, so a reused prefix has its ids too.
        self.token_ids: Tensor = torch.zeros(num_blocks * limits.block_size, dtype=torch.int32, device=device)
        paged = [each for cache, kind in zip(self.layers, layout.kinds) if kind == "paged" for each in cache]
        self._by_block = [
            _as_words(each, num_blocks) for each in (*paged, self.token_ids) if each is not None
        ]

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is (source, target) in the scheduler's numbers. All are read before any is written."""
        sources, targets = to_device(np.array(pairs, np.int64).T + 1, self.token_ids.device)
        for blocks in self._by_block:
            blocks.index_copy_(0, targets, blocks.index_select(0, sources))


def _as_words(tensor: Tensor, num_blocks: int) -> Tensor:
    """A view with a row for each block. Indexing costs the same for any element, so these are the widest."""
    rows = tensor.view(num_blocks, -1).view(torch.uint8)
    return rows.view(_WORDS[math.gcd(rows.shape[1], 8)])

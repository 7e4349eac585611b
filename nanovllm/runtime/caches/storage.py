"""The caches' memory, laid out as the layers' specs ask."""

import math
from collections import Counter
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
MAX_GROUPS = 20  # of window layers. More groups waste less of a block, but each costs the host some work
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class CacheLayout:
    """What a model's caches need on this rank, before they have a size.

    A block holds block_size tokens either of all full layers, or of one *group* of window layers. So all
    layers can share one pool of blocks, if the groups are about as large as the full layers together.
    """

    def __init__(self, decoder: Decoder, quant: str | None) -> None:
        drafter = decoder.drafter
        self.max_drafts: int = drafter.max_drafts if drafter else 0
        # A draft head has a share of each block. A draft model has caches of its own.
        own = CacheLayout(drafter.decoder, quant) if drafter and drafter.decoder else None
        self.head: CacheLayout | None = own if own and drafter.head else None
        self.draft_model: CacheLayout | None = None if self.head else own
        self.specs: list[KVSpec | StateSpec] = [layer.mixer.cache_spec for layer in decoder.layers]
        self.kinds = [KINDS[type(spec)] for spec in self.specs]
        self._dtype = decoder.embedding.dtype
        self._quantized = KV_DTYPES[quant] if quant else self._dtype
        kv = {i: spec for i, spec in enumerate(self.specs) if isinstance(spec, KVSpec)}
        self.owners = {i: spec.owner for i, spec in kv.items() if spec.owner is not None and spec.owner != i}
        self.full_spec = next((spec for spec in kv.values() if not spec.window), None)
        self.window_spec = next((spec for spec in kv.values() if spec.window), None)
        stored = {i: spec for i, spec in kv.items() if i not in self.owners}
        self.groups = _window_groups(stored) if decoder.config.frees_blocks else {}
        self.num_groups = len(set(self.groups.values()))
        self.bytes_per_token, self.bytes_per_state = self._unit_bytes("paged"), self._unit_bytes("state")

    def shapes(self, counts: Mapping[str, int], block_size: int) -> dict[int, KVCache | States]:
        """The cache of each layer that has its own, as tensors without memory, for this many of each kind."""
        return {
            i: self._shape(spec, counts.get(kind, 0), block_size)
            for i, (spec, kind) in enumerate(zip(self.specs, self.kinds))
            if i not in self.owners
        }

    def _shape(self, spec: KVSpec | StateSpec, count: int, block_size: int) -> KVCache | States:
        def tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty(count, *shape, dtype=dtype, device="meta")

        if isinstance(spec, StateSpec):
            heads, (taps, channels) = spec.matrices[0], spec.last_inputs
            ring = taps + 2 * self.max_drafts
            parts = [tensor(spec.matrices, torch.float32), tensor((ring, channels), self._dtype)]
            if self.max_drafts:
                parts += [tensor((ring, heads, 2), torch.float32), tensor((heads,), torch.int32)]
            return States(*parts)
        block = spec.num_kv_heads, block_size, spec.head_dim
        dtypes = self._dtype if spec.keeps_unquantized_keys else self._quantized, self._quantized
        keys, values = (tensor(block, dtype) for dtype in dtypes)
        scales = [None if dtype == self._dtype else tensor(block[:-1], torch.float32) for dtype in dtypes]
        return KVCache(keys, values, scales[0], scales[1])

    def _unit_bytes(self, kind: str) -> int:
        by_group: Counter[int | None] = Counter()
        for i, cache in self.shapes({kind: 1}, 1).items():
            by_group[self.groups.get(i)] += sum(each.nbytes for each in _tensors(cache))
        return max(by_group.values()) + (self.head._unit_bytes(kind) if self.head else 0)


def _window_groups(specs: Mapping[int, KVSpec]) -> dict[int, int]:
    """The group of each window layer. It does not depend on the weights, which an update may change."""
    sizes = {i: spec.num_kv_heads * spec.head_dim for i, spec in specs.items()}
    if not (layers := [i for i, spec in specs.items() if spec.window]):
        return {}
    full = sum(size for i, size in sizes.items() if i not in layers)
    most = max(math.ceil(full / sizes[layers[0]]), math.ceil(len(layers) / MAX_GROUPS))
    count = math.ceil(len(layers) / most)
    return {layer: i % count for i, layer in enumerate(layers)}


class CacheMemory:
    """Every layer's cache. The KV cache has one extra block, block 0, for padding tokens.

    The memory is not initialized: nothing is read before it is written, and on a CPU the operating system
    then provides only the pages that are used.
    """

    def __init__(self, layout: CacheLayout, limits: Limits, device: torch.device) -> None:
        num_blocks = limits.num_blocks + 1
        # It is paged like the keys, so a reused prefix has its ids too.
        self.token_ids: Tensor = torch.zeros(num_blocks * limits.block_size, dtype=torch.int32, device=device)
        self._by_block = [_as_words(self.token_ids, num_blocks)]
        self.layers = self._allocate(layout, limits)
        self.head_layers = self._allocate(layout.head, limits) if layout.head else []

    def _allocate(self, layout: CacheLayout, limits: Limits) -> list[Any]:
        num_blocks, device = limits.num_blocks + 1, self.token_ids.device
        shapes = layout.shapes({**limits.cache_sizes, "paged": num_blocks}, limits.block_size)
        caches = _by_block(shapes, layout.groups, device) if layout.groups else _by_layer(shapes, device)
        paged = [caches[i] for i in caches if layout.kinds[i] == "paged" and i not in layout.groups]
        self._by_block += [_as_words(each, num_blocks) for cache in paged for each in _tensors(cache)]
        return [caches[layout.owners.get(i, i)] for i in range(len(layout.specs))]

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is (source, target) in the scheduler's numbers. All are read before any is written."""
        sources, targets = to_device(np.array(pairs, np.int64).T + 1, self.token_ids.device)
        for blocks in self._by_block:
            blocks.index_copy_(0, targets, blocks.index_select(0, sources))


def _by_layer(shapes: Mapping[int, Any], device: torch.device) -> dict[int, Any]:
    """Each tensor is contiguous, and all are in one allocation."""
    sizes = [each.nbytes + -each.nbytes % 256 for cache in shapes.values() for each in _tensors(cache)]
    parts = iter(torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes))

    def place(shape: Tensor | None) -> Any:
        return None if shape is None else next(parts)[: shape.nbytes].view(shape.dtype).view(shape.shape)

    return {i: type(cache)(*map(place, cache)) for i, cache in shapes.items()}


def _by_block(shapes: Mapping[int, Any], groups: Mapping[int, int], device: torch.device) -> dict[int, Any]:
    """Each block is contiguous. Different groups' tensors overlap, since a block may go to any group."""
    ends: Counter[int | None] = Counter()  # of what each group has in a block so far
    starts = {}
    for i, cache in shapes.items():
        for each in _tensors(cache):
            starts[each] = ends[groups.get(i)]
            ends[groups.get(i)] += each[0].nbytes + -each[0].nbytes % 16
    blocks = torch.empty(len(each), max(ends.values()), dtype=torch.uint8, device=device)

    def place(shape: Tensor | None) -> Any:
        if shape is None:
            return None
        # Unlike `view`, this keeps even a single block's stride, so the warm-up compiles the right kernels.
        rows = blocks.narrow(1, starts[shape], shape[0].nbytes).view(shape.dtype)
        return rows.as_strided(shape.shape, (rows.stride(0), *shape.stride()[1:]))

    return {i: KVCache(*map(place, cache))._replace(group=groups.get(i)) for i, cache in shapes.items()}


def _tensors(cache: KVCache | States) -> list[Tensor]:
    return [each for each in cache if isinstance(each, Tensor)]


def _as_words(tensor: Tensor, num_blocks: int) -> Tensor:
    """A view with a row for each block. Indexing costs the same for any element, so these are the widest."""
    rows = tensor.view(num_blocks, -1).view(torch.uint8)
    return rows.view(_WORDS[math.gcd(rows.shape[1], 8)])

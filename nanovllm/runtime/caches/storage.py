"""The KV cache's memory."""

import math

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Attention, Decoder
from nanovllm.ops.deltanet import States
from nanovllm.ops.quantize import KV_DTYPES
from nanovllm.ops.types import KVCache
from nanovllm.runtime.caches.states import empty_states
from nanovllm.runtime.transfer import to_device

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class CacheMemory:
    """Every layer's KV cache, in one allocation. It has one extra block, block 0, for padding tokens.

    The memory is not initialized: no slot is read before it is written, and on a CPU the operating system
    then provides only the pages that are used. A recurrent layer has `num_states` states instead.
    """

    def __init__(
        self, decoder: Decoder, quant: str | None, block_size: int, num_blocks: int, num_states: int = 0
    ) -> None:
        config, unquantized, device = decoder.config, decoder.embedding.dtype, decoder.embedding.device
        shape = num_blocks + 1, max(config.num_kv_heads // decoder.ranks.size, 1), block_size, config.head_dim
        quantized = KV_DTYPES[quant] if quant else unquantized
        # The shape and dtype of each field of each layer's KVCache, or None for scales that are not needed.
        specs: list[tuple[tuple[int, ...], torch.dtype] | None] = []
        mixers = [layer.mixer for layer in decoder.layers]
        for attention in (mixer for mixer in mixers if isinstance(mixer, Attention)):
            dtypes = unquantized if attention.keeps_unquantized_keys else quantized, quantized
            specs += [(shape, dtype) for dtype in dtypes]
            specs += [None if dtype == unquantized else (shape[:-1], torch.float32) for dtype in dtypes]
        sizes = [math.prod(spec[0]) * spec[1].itemsize if spec else 0 for spec in specs]
        self.bytes_per_token = sum(sizes) // (shape[0] * block_size)

        aligned = [size + -size % 256 for size in sizes]
        memory = torch.empty(sum(aligned), dtype=torch.uint8, device=device).split(aligned)
        tensors = [
            spec and part[:size].view(spec[1]).view(spec[0]) for spec, size, part in zip(specs, sizes, memory)
        ]
        kv_caches = (KVCache._make(tensors[i : i + 4]) for i in range(0, len(tensors), 4))
        self.caches: list[KVCache | States] = [
            next(kv_caches) if isinstance(mixer, Attention) else empty_states(mixer, num_states, device)
            for mixer in mixers
        ]
        # Each slot's token id, for penalties. It is paged like the keys, so a reused prefix has its ids too.
        self.token_ids: Tensor = torch.zeros(shape[0] * block_size, dtype=torch.int32, device=device)
        self._by_block = [
            _as_words(each, shape[0]) for each in (*tensors, self.token_ids) if each is not None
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

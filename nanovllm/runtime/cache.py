"""The KV cache's memory."""

import math

import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.interface import KVCache
from nanovllm.ops.quantize import KV_DTYPES


class CacheMemory:
    """Every layer's KV cache, in one allocation. It has one extra block, block 0, for padding tokens.

    The memory is not initialized: no slot is read before it is written, and on a CPU the operating system
    then provides only the pages that are used.
    """

    def __init__(self, decoder: Decoder, quant: str | None, block_size: int, num_blocks: int) -> None:
        config, unquantized, device = decoder.config, decoder.embedding.dtype, decoder.embedding.device
        shape = num_blocks + 1, max(config.num_kv_heads // decoder.ranks.size, 1), block_size, config.head_dim
        quantized = KV_DTYPES[quant] if quant else unquantized
        # The shape and dtype of each field of each layer's KVCache, or None for scales that are not needed.
        specs: list[tuple[tuple[int, ...], torch.dtype] | None] = []
        for layer in decoder.layers:
            dtypes = unquantized if layer.keeps_unquantized_keys else quantized, quantized
            specs += [(shape, dtype) for dtype in dtypes]
            specs += [None if dtype == unquantized else (shape[:-1], torch.float32) for dtype in dtypes]
        sizes = [math.prod(spec[0]) * spec[1].itemsize if spec else 0 for spec in specs]
        self.bytes_per_token = sum(sizes) // (shape[0] * block_size)

        aligned = [size + -size % 256 for size in sizes]
        memory = torch.empty(sum(aligned), dtype=torch.uint8, device=device).split(aligned)
        tensors = [
            spec and part[:size].view(spec[1]).view(spec[0]) for spec, size, part in zip(specs, sizes, memory)
        ]
        self.caches = [KVCache._make(tensors[i : i + 4]) for i in range(0, len(tensors), 4)]
        # Each slot's token id, for penalties. It is paged like the keys, so a reused prefix has its ids too.
        self.token_ids: Tensor = torch.zeros(shape[0] * block_size, dtype=torch.int32, device=device)

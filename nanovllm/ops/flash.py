"""Prefill attention by the optional flash-attn-4 package, which reads our paged KV cache directly."""

import importlib.util

import torch
from torch import Tensor

from nanovllm.ops.types import Batch, KVCache


def obstacle(device: torch.device, dtype: torch.dtype, head_dim: int, quantized_cache: bool) -> str | None:
    """The reason why flash-attn cannot run, or None if it can."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return "it needs a Hopper GPU (SM90)"
    if dtype == torch.float32 or quantized_cache or head_dim % 16:
        return "it needs a 16-bit dtype, a 16-bit KV cache and a head_dim that is a multiple of 16"
    if not (importlib.util.find_spec("flash_attn") and importlib.util.find_spec("cutlass")):
        return "flash-attn-4 is not installed; in a clone, run: pip install '.[flash]'"
    try:
        from flash_attn.cute import flash_attn_varlen_func  # noqa: F401
    except Exception as error:  # it loads a compiler and its libraries, which can fail in many ways
        return f"flash-attn-4 cannot be imported: {error}"
    return None


def prefill(q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
    """[tokens, heads, head_dim], in which only the tokens of `batch.tiles.flash_chunks` are written."""
    from flash_attn.cute import flash_attn_varlen_func

    # cu_seqlens_q needs one more entry than there are chunks, so each of these has a spare last entry.
    rows, firsts, counts, lengths = batch.tiles.flash_chunks.view(4, -1)
    out, _ = flash_attn_varlen_func(
        q,
        cache.keys.transpose(1, 2),
        cache.values.transpose(1, 2),
        cu_seqlens_q=firsts,
        seqused_q=counts[:-1],
        seqused_k=lengths[:-1],
        page_table=batch.block_tables.index_select(0, rows[:-1]),
        causal=True,
    )
    return out

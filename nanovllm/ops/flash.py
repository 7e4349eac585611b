"""Prefill attention by the optional flash-attn-4 package, which reads the same pages as our kernels."""

import importlib.util

import torch
from torch import Tensor

from nanovllm.ops.interface import Batch, KVCache


def obstacle(device: torch.device, dtype: torch.dtype, head_dim: int, quantized_cache: bool) -> str | None:
    """Why it cannot run, if it cannot."""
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
    """[tokens, heads, head_dim], with only the rows of `batch.chunks` written."""
    from flash_attn.cute import flash_attn_varlen_func

    rows, firsts, counts, ends = batch.chunks.view(4, -1)  # the last entry only closes `firsts`
    out, _ = flash_attn_varlen_func(
        q,
        cache.keys.transpose(1, 2),
        cache.values.transpose(1, 2),
        cu_seqlens_q=firsts,
        seqused_q=counts[:-1],
        seqused_k=ends[:-1],
        page_table=batch.block_tables.index_select(0, rows[:-1]),
        causal=True,
    )
    return out

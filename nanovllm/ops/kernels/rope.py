"""One kernel between the QKV matmul and attention: QK norm, RoPE, quantization and the KV cache write."""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.interface import Batch, KVCache, Rotary
from nanovllm.ops.kernels.codes import as_argument, to_codes
from nanovllm.ops.kernels.launch import await_inputs, launch, power_of_2
from nanovllm.ops.quantize import KV_LIMIT, MIN_PEAK, TOP_CODE

_KV_LIMIT, _MIN_PEAK = tl.constexpr(KV_LIMIT), tl.constexpr(MIN_PEAK)


def rope_and_store(qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
    _, kv_heads, block_size, head_dim = cache.keys.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads, head_dim)
    (keys, key_format), (values, value_format) = as_argument(cache.keys), as_argument(cache.values)
    (q_norm, eps), (k_norm, _) = rotary.q_norm or (None, 0.0), rotary.k_norm or (None, 0.0)
    launch(
        _rope_and_store, (len(qkv),),
        qkv, q, q_norm, k_norm, rotary.table, rotary.balance, batch.positions, batch.slots,
        keys, values, cache.key_scales, cache.value_scales, eps,
        heads, kv_heads, head_dim // 2, power_of_2(heads), power_of_2(kv_heads), power_of_2(head_dim // 2),
        block_size, key_format, value_format, TOP_CODE.get(cache.values.dtype, 0.0),
        num_warps=2 if len(qkv) > 4096 else 4,
    )  # fmt: skip
    return q


@triton.jit
def _load_halves(ptrs, mask, HALF: tl.constexpr):
    """RoPE pairs channel i with channel i + HALF, so a vector is handled as its two halves."""
    return tl.load(ptrs, mask, 0.0).to(tl.float32), tl.load(ptrs + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _normalize(x, weight, eps, HALF: tl.constexpr):
    factor = tl.rsqrt(tl.sum(x[0] * x[0] + x[1] * x[1], 1, keep_dims=True) / (2 * HALF) + eps)
    return x[0] * factor * weight[0], x[1] * factor * weight[1]


@triton.jit
def _rotate(x, cos, sin):
    return x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin


@triton.jit
def _store(x, out_ptr, scales_ptr, rows, head_mask, channels, HALF: tl.constexpr, FORMAT: tl.constexpr, TOP):
    low, high = x
    if FORMAT != "unquantized":
        # Clamping would hide NaN and infinity. This sum is NaN if the vector has either, and otherwise 0.
        nan_or_zero = tl.sum(low * 0 + high * 0, 1, keep_dims=True)
        low, high = tl.clamp(low, -_KV_LIMIT, _KV_LIMIT), tl.clamp(high, -_KV_LIMIT, _KV_LIMIT)
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True), _MIN_PEAK) / TOP
        low, high = to_codes(low / scale, FORMAT), to_codes(high / scale, FORMAT)
        tl.store(scales_ptr + rows, scale + nan_or_zero, head_mask)
    tl.store(out_ptr + rows * (2 * HALF) + channels, low, head_mask & (channels < HALF))
    tl.store(out_ptr + rows * (2 * HALF) + HALF + channels, high, head_mask & (channels < HALF))


@triton.jit
def _rope_and_store(
    qkv_ptr, q_ptr, q_norm_ptr, k_norm_ptr, table_ptr, balance_ptr, positions_ptr, slots_ptr,
    keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr, BLOCK: tl.constexpr,
    KEY_FORMAT: tl.constexpr, VALUE_FORMAT: tl.constexpr, TOP: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = 2 * HALF
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    heads, kv_heads = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_KV_HEADS)[:, None]
    q_mask, kv_mask = (heads < HEADS) & (channels < HALF), (kv_heads < KV_HEADS) & (channels < HALF)
    position, slot = tl.load(positions_ptr + token).to(tl.int64), tl.load(slots_ptr + token).to(tl.int64)
    cos, sin = _load_halves(table_ptr + position * DIM + channels, channels < HALF, HALF)
    if q_norm_ptr is not None:
        q_weight = _load_halves(q_norm_ptr + channels, channels < HALF, HALF)
        k_weight = _load_halves(k_norm_ptr + channels, channels < HALF, HALF)
    q_factor, k_factor = 1.0, 1.0
    if balance_ptr is not None:
        q_factor = tl.load(balance_ptr + heads // (HEADS // KV_HEADS) * HALF + channels, q_mask, 1.0)
        k_factor = 1 / tl.load(balance_ptr + kv_heads * HALF + channels, kv_mask, 1.0)
    await_inputs(SM)

    row = qkv_ptr + token * (HEADS + 2 * KV_HEADS) * DIM + channels
    q = _load_halves(row + heads * DIM, q_mask, HALF)
    k = _load_halves(row + (HEADS + kv_heads) * DIM, kv_mask, HALF)
    v = _load_halves(row + (HEADS + KV_HEADS + kv_heads) * DIM, kv_mask, HALF)
    if q_norm_ptr is not None:
        q, k = _normalize(q, q_weight, eps, HALF), _normalize(k, k_weight, eps, HALF)
    q, k = _rotate(q, cos * q_factor, sin * q_factor), _rotate(k, cos * k_factor, sin * k_factor)
    _store(q, q_ptr, None, token * HEADS + heads, heads < HEADS, channels, HALF, "unquantized", TOP)
    rows = (slot // BLOCK * KV_HEADS + kv_heads) * BLOCK + slot % BLOCK
    _store(k, keys_ptr, key_scales_ptr, rows, kv_heads < KV_HEADS, channels, HALF, KEY_FORMAT, TOP)
    _store(v, values_ptr, value_scales_ptr, rows, kv_heads < KV_HEADS, channels, HALF, VALUE_FORMAT, TOP)

"""One kernel between the QKV matmul and attention: QK norm, RoPE, quantization and the KV cache write."""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.attention.pages import block_starts, page_bytes
from nanovllm.ops.kernels.codes import as_argument, to_codes
from nanovllm.ops.kernels.launch import await_inputs, indices, launch, power_of_2
from nanovllm.ops.quantize import KV_LIMIT, MIN_PEAK, TOP_CODE
from nanovllm.ops.types import Batch, KVCache, Rotary

_KV_LIMIT, _MIN_PEAK = tl.constexpr(KV_LIMIT), tl.constexpr(MIN_PEAK)


def rope_and_store(qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch, warps: int = 0) -> Tensor:
    """The rows of `qkv` may have any stride. By default, the number of warps follows the number of tokens."""
    _, kv_heads, block_size, head_dim = cache.keys.shape
    heads = qkv.shape[1] // head_dim - (0 if rotary.only_queries else 2 * kv_heads)
    q = qkv.new_empty(len(qkv), heads, head_dim)
    (keys, key_format), (values, value_format) = as_argument(cache.keys), as_argument(cache.values)
    (q_norm, eps), (k_norm, _) = rotary.q_norm or (None, 0.0), rotary.k_norm or (None, 0.0)
    warps = warps or (2 if len(qkv) > 4096 else 4)
    warps *= power_of_2(max(qkv.shape[1] // 8192, head_dim // 256, 1))  # so that a token fits in registers
    launch(
        _rope_and_store, (len(qkv),),
        qkv, q, q_norm, k_norm, rotary.table, rotary.balance, batch.positions,
        None if rotary.only_queries else batch.slots,
        keys, values, cache.key_scales, cache.value_scales, eps,
        qkv.stride(0), rotary.table.shape[1] // 2, heads, kv_heads, head_dim // 2,
        block_size, page_bytes(cache), key_format, value_format, TOP_CODE.get(cache.values.dtype, 0.0),
        rotary.normalizes_values, num_warps=warps,
    )  # fmt: skip
    return q


@triton.jit
def _load_halves(ptrs, channels, mask, other=0.0):
    """RoPE rotates pairs of channels, so a vector is handled as two halves. `channels` has those of each."""
    low, high = tl.load(ptrs + channels[0], mask, other), tl.load(ptrs + channels[1], mask, other)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _normalize(x, weight, eps, HALF: tl.constexpr):
    factor = tl.rsqrt(tl.sum(x[0] * x[0] + x[1] * x[1], 1, keep_dims=True) / (2 * HALF) + eps)
    return x[0] * factor * weight[0], x[1] * factor * weight[1]


@triton.jit
def _rotate(x, cos, sin):
    return x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin


@triton.jit
def _store(x, out_ptr, scales_ptr, place, channels, mask, DIM: tl.constexpr, FORMAT: tl.constexpr, TOP, PAGE):
    """`place` is the vectors' rows, which of them are real, and with pages the block that they are in."""
    rows, head_mask, block = place
    if PAGE:
        out_ptr += block_starts(out_ptr, block, 0, 0, PAGE)
        if FORMAT != "unquantized":
            scales_ptr += block_starts(scales_ptr, block, 0, 0, PAGE)
    low, high = x
    if FORMAT != "unquantized":
        # Clamping would hide NaN and infinity. This sum is NaN if the vector has either, and otherwise 0.
        nan_or_zero = tl.sum(low * 0 + high * 0, 1, keep_dims=True)
        low, high = tl.clamp(low, -_KV_LIMIT, _KV_LIMIT), tl.clamp(high, -_KV_LIMIT, _KV_LIMIT)
        scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True), _MIN_PEAK) / TOP
        low, high = to_codes(low / scale, FORMAT), to_codes(high / scale, FORMAT)
        tl.store(scales_ptr + rows, scale + nan_or_zero, head_mask)
    tl.store(out_ptr + rows * DIM + channels[0], low, mask)
    tl.store(out_ptr + rows * DIM + channels[1], high, mask)


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _rope_and_store(
    qkv_ptr, q_ptr, q_norm_ptr, k_norm_ptr, table_ptr, balance_ptr, positions_ptr, slots_ptr,
    keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr, eps,
    STRIDE: tl.constexpr, ROTATED: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HALF: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, KEY_FORMAT: tl.constexpr,
    VALUE_FORMAT: tl.constexpr, TOP: tl.constexpr, NORMALIZES_VALUES: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Pair i is channels (i, i + ROTATED) if i < ROTATED. The other pairs are rotated by an angle of 0.

    Without slots, there are only queries.
    """
    DIM: tl.constexpr = 2 * HALF
    token, pairs = tl.program_id(0).to(tl.int64), indices(HALF)[None, :]
    channels = pairs, pairs + HALF
    if ROTATED < HALF:
        turns = pairs < ROTATED
        channels = pairs + tl.where(turns, 0, ROTATED), pairs + tl.where(turns, ROTATED, HALF)
    heads, kv_heads = indices(HEADS)[:, None], indices(KV_HEADS)[:, None]
    q_mask, kv_mask = (heads < HEADS) & (pairs < HALF), (kv_heads < KV_HEADS) & (pairs < HALF)
    position = tl.load(positions_ptr + token).to(tl.int64)
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token).to(tl.int64)
    cos = tl.load(table_ptr + 2 * position * ROTATED + pairs, pairs < ROTATED, 1.0)
    sin = tl.load(table_ptr + (2 * position + 1) * ROTATED + pairs, pairs < ROTATED, 0.0)
    if q_norm_ptr is not None:
        q_weight = _load_halves(q_norm_ptr, channels, pairs < HALF)
    if k_norm_ptr is not None:
        k_weight = _load_halves(k_norm_ptr, channels, pairs < HALF)
    if balance_ptr is not None:
        q_factor = _load_halves(balance_ptr + heads // (HEADS // KV_HEADS) * DIM, channels, q_mask, 1.0)
        k_factor = _load_halves(balance_ptr + kv_heads * DIM, channels, kv_mask, 1.0)
    await_inputs(SM)

    row = qkv_ptr + token * STRIDE
    q = _load_halves(row + heads * DIM, channels, q_mask)
    if slots_ptr is not None:
        k = _load_halves(row + (HEADS + kv_heads) * DIM, channels, kv_mask)
        v = _load_halves(row + (HEADS + KV_HEADS + kv_heads) * DIM, channels, kv_mask)
    if q_norm_ptr is not None:
        q = _normalize(q, q_weight, eps, HALF)
    if slots_ptr is not None:
        if k_norm_ptr is not None:
            k = _normalize(k, k_weight, eps, HALF)
        if NORMALIZES_VALUES:
            v = _normalize(v, (1.0, 1.0), eps, HALF)
        k = _rotate(k, cos, sin)
    q = _rotate(q, cos, sin)
    if balance_ptr is not None:
        q, k = (q[0] * q_factor[0], q[1] * q_factor[1]), (k[0] / k_factor[0], k[1] / k_factor[1])
    _store(q, q_ptr, None, (token * HEADS + heads, None, None), channels, q_mask, DIM, "unquantized", TOP, 0)
    if slots_ptr is not None:
        rows = (kv_heads if PAGE else slot // BLOCK * KV_HEADS + kv_heads) * BLOCK + slot % BLOCK
        place = rows, kv_heads < KV_HEADS, slot // BLOCK
        _store(k, keys_ptr, key_scales_ptr, place, channels, kv_mask, DIM, KEY_FORMAT, TOP, PAGE)
        _store(v, values_ptr, value_scales_ptr, place, channels, kv_mask, DIM, VALUE_FORMAT, TOP, PAGE)

"""Unpacks 4-bit weights inside kernels, and dequantizes a whole matrix. ops/int4.py has the layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch
from nanovllm.ops.types import Weight


def _unpacking(kind: str, base: int, one: int) -> tl.constexpr:
    """PTX that computes code - zero for the four nibbles of two elements, without a slow int-to-float.

    `base` is the 16-bit float whose last bit is worth 1. With a code written into its lowest bits it equals
    base + code, and we add -(base + zero), which is made in the same way. SM80 can add bf16 only by an fma.
    """
    base, one = base * 0x10001, one * 0x10001  # in both halves of a register
    nibbles = [
        f"shr.b32 t, $4, {4 * j}; lop3.b32 t, t, 0x000f000f, {base}, 0xea; fma.rn.{kind} ${j}, t, one, zero;"
        for j in range(4)
    ]
    start = f".reg .b32 t, one, zero; mov.b32 one, {one}; or.b32 zero, $5, {base | 0x80008000};"
    return tl.constexpr(f"{{ {start} {' '.join(nibbles)} }}")


_TO_FP16, _TO_BF16 = _unpacking("f16x2", 0x6400, 0x3C00), _unpacking("bf16x2", 0x4300, 0x3F80)


@triton.jit
def unpack(packed, zeros, DTYPE: tl.constexpr, SM: tl.constexpr):
    """code - zero, as [runs, 4, 8], in the order of the channels. `zeros` must broadcast to `packed`."""
    zeros = zeros.to(tl.int16)
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    if SM == 0 or BITS == 32:
        a, b = (packed & 15) - zeros, (packed >> 4 & 15) - zeros
        c, d = (packed >> 8 & 15) - zeros, (packed >> 12 & 15) - zeros
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            _TO_FP16 if DTYPE.is_fp16() else _TO_BF16, "=&r,=&r,=&r,=&r,r,r", [packed, zeros],
            (tl.int16,) * 4, is_pure=True, pack=2,
        )  # fmt: skip
    nibbles = tl.join(tl.join(a, c), tl.join(b, d)).to(DTYPE, bitcast=SM > 0 and BITS == 16)
    return tl.permute(tl.reshape(nibbles, (packed.numel // 8, 8, 4)), (0, 2, 1))


@triton.jit
def split_scales(stored):
    """The zeros and the scales."""
    bits = stored.to(tl.int32, bitcast=True)
    return bits & 15, (bits & -16).to(tl.float32, bitcast=True)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The matrix is one long list of groups here, since no group crosses a row's end."""
    assert weight.scales is not None
    out, groups = weight.data.new_empty(weight.shape, dtype=dtype), weight.scales.numel()
    size = out.numel() // groups
    each = 4096 // size
    launch(_dequantize_int4, (cdiv(groups, each),), weight.data, weight.scales, out, groups, each, size)
    return out


@triton.jit
def _dequantize_int4(
    data_ptr, scales_ptr, out_ptr, num_groups, EACH: tl.constexpr, GROUP: tl.constexpr, SM: tl.constexpr
):
    groups = (tl.program_id(0).to(tl.int64) * EACH + tl.arange(0, EACH))[:, None]
    real = groups < num_groups
    packed = tl.load(data_ptr + groups * (GROUP // 4) + tl.arange(0, GROUP // 4), real, 0)
    zeros, scales = split_scales(tl.load(scales_ptr + groups, real, 0.0))
    await_inputs(SM)
    codes = tl.reshape(unpack(packed, zeros, out_ptr.dtype.element_ty, SM), (EACH, GROUP))
    tl.store(out_ptr + groups * GROUP + tl.arange(0, GROUP), codes * scales, real)

"""Unpacks 4-bit weights inside kernels, and dequantizes a whole matrix. ops/int4.py has the layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.int4 import group_size, run_length
from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch
from nanovllm.ops.types import Weight


@triton.jit
def load_scales(ptrs, mask):
    """The zeros and the scales."""
    bits = tl.load(ptrs, mask, 0.0).to(tl.int32, bitcast=True)
    return bits & 15, (bits & -16).to(tl.float32, bitcast=True)


@triton.jit
def _quarter(packed, scales_ptrs, mask, J: tl.constexpr, DTYPE: tl.constexpr, SCALED: tl.constexpr, SM):
    """The weights in nibble J of each element."""
    zeros, scales = load_scales(scales_ptrs, mask)
    if SM == 0 or DTYPE.is_fp32():
        values = ((packed >> 4 * J & 15) - zeros).to(DTYPE)
    else:
        # Converting an integer to a float would take longer than reading it. BASE is the float in which the
        # bit at PLACE is worth 1. With a code written there, it equals BASE + code. fp16's mantissa is long
        # enough to leave an odd nibble where it is, which saves a shift.
        PLACE: tl.constexpr = 4 * (J % 2) if DTYPE.is_fp16() else 0
        BASE: tl.constexpr = 0x6400 - (PLACE << 10) if DTYPE.is_fp16() else 0x4300
        shift = tl.full(packed.shape, 4 * J - PLACE, tl.int32)
        nibble, base = tl.full(packed.shape, 15 << PLACE, tl.int16), tl.full(packed.shape, BASE, tl.int16)
        bits = tl.inline_asm_elementwise(  # (packed >> shift) & nibble | base, for two elements at once
            "{ .reg .b32 t; shr.b32 t, $1, $2; lop3.b32 $0, t, $4, $5, 0xea; }",
            "=r,r,r,r,r,r", [packed, shift, nibble, base], tl.int16, is_pure=True, pack=2,
        )  # fmt: skip
        values = bits.to(DTYPE, bitcast=True) - (zeros << PLACE | BASE).to(tl.int16).to(DTYPE, bitcast=True)
    return values * scales.to(DTYPE) if SCALED else values


@triton.jit
def unpack(packed, scales_ptrs, mask, GROUP: tl.constexpr, DTYPE: tl.constexpr, SCALED: tl.constexpr, SM):
    """The weights of some runs as [runs, 4, channels / 4]. Unless SCALED, they are only code - zero.

    `packed` is [..., a run's elements]. `scales_ptrs` is [..., 1], and points to each run's first group.
    """
    QUARTER: tl.constexpr = packed.shape[-1]
    a = _quarter(packed, scales_ptrs, mask, 0, DTYPE, SCALED, SM)
    b = _quarter(packed, scales_ptrs + QUARTER // GROUP, mask, 1, DTYPE, SCALED, SM)
    c = _quarter(packed, scales_ptrs + 2 * QUARTER // GROUP, mask, 2, DTYPE, SCALED, SM)
    d = _quarter(packed, scales_ptrs + 3 * QUARTER // GROUP, mask, 3, DTYPE, SCALED, SM)
    return join_quarters(a, b, c, d)


@triton.jit
def join_quarters(a, b, c, d):
    quarters = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (a.numel // a.shape[-1], a.shape[-1], 4))
    return tl.permute(quarters, (0, 2, 1))


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The matrix is one long list of runs here, since no run crosses a row's end."""
    out, run = weight.data.new_empty(weight.shape, dtype=dtype), run_length(weight.shape[-1])
    runs, each = out.numel() // run, 4096 // run
    sizes = runs, each, run, group_size(weight)
    launch(_dequantize_int4, (cdiv(runs, each),), weight.data, weight.scales, out, *sizes)
    return out


@triton.jit
def _dequantize_int4(
    data_ptr, scales_ptr, out_ptr, num_runs,
    EACH: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    runs = (tl.program_id(0).to(tl.int64) * EACH + tl.arange(0, EACH))[:, None]
    real = runs < num_runs
    packed = tl.load(data_ptr + runs * (RUN // 4) + tl.arange(0, RUN // 4), real, 0)
    values = unpack(
        packed, scales_ptr + runs * (RUN // GROUP), real, GROUP, out_ptr.dtype.element_ty, True, SM
    )
    await_inputs(SM)
    tl.store(out_ptr + runs * RUN + tl.arange(0, RUN), tl.reshape(values, (EACH, RUN)), real)

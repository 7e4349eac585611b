"""Unpacks MXFP4 weights inside kernels. ops/mxfp4.py has the layout.

A code needs no table. Put its sign at a bf16's sign, and its other three bits at the end of the exponent and
the start of the mantissa: that bf16 is the code's value / 2**126. One multiplication then applies the scale.
"""

import triton
import triton.language as tl

from nanovllm.ops.kernels.matmul.int4.int4_codes import join_quarters

# A code times _SPREAD has a copy at bits 6 to 9 and one at bits 12 to 15. _KEPT are the bits that it needs.
_SPREAD, _KEPT = tl.constexpr(0x1040), tl.constexpr(0x81C0)
# 2**126 times a scale may not fit in bf16. So bf16 weights are this much too small, and so are their sums.
SHORTFALL = tl.constexpr(2.0**64)


@triton.jit
def _quarter(packed, scales, J: tl.constexpr, DTYPE: tl.constexpr, SM):
    """The weights in nibble J of each element."""
    factors = ((scales >> 8 * J & 255) + 62) << 7  # as bf16: 2 ** (scale - 127) * 2**126 / SHORTFALL
    if SM > 0 and DTYPE.is_bf16():  # the same as below, for two elements at once
        asm: tl.constexpr = f"""{{ .reg .b32 t, zero; mov.b32 zero, 0;
            shr.b32 t, $1, {J // 2 * 8}; and.b32 t, t, {0x000F000F << J % 2 * 4};
            mul.lo.u32 t, t, {_SPREAD >> J % 2 * 4}; and.b32 t, t, {_KEPT * 0x10001};
            fma.rn.bf16x2 $0, t, $2, zero; }}"""
        operands = [packed, factors.to(tl.int16)]
        values = tl.inline_asm_elementwise(asm, "=r,r,r", operands, tl.bfloat16, is_pure=True, pack=2)
    else:
        bits = (packed >> 4 * J & 15).to(tl.int32) * _SPREAD & _KEPT
        values = (bits << 16).to(tl.float32, bitcast=True) * (factors << 16).to(tl.float32, bitcast=True)
        values = (values if DTYPE.is_bf16() else values * SHORTFALL).to(DTYPE)
    return values


@triton.jit
def unpack_mxfp4(packed, scales, DTYPE: tl.constexpr, SM):
    """As int4_codes.unpack. `scales` is int32 [..., 1], with a byte for each quarter of a run."""
    a = _quarter(packed, scales, 0, DTYPE, SM)
    b = _quarter(packed, scales, 1, DTYPE, SM)
    c = _quarter(packed, scales, 2, DTYPE, SM)
    d = _quarter(packed, scales, 3, DTYPE, SM)
    return join_quarters(a, b, c, d)

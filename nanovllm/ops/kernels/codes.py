"""Converts to and from 8-bit formats inside kernels. A "code" is one quantized value, without its scale.

Codes are passed as uint8, because Triton has no e4m3 type before SM89. SM == 0 means Triton's interpreter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def as_argument(tensor: Tensor) -> tuple[Tensor, str]:
    """The tensor as a kernel takes it, and its format: "unquantized" for 16 and 32 bits."""
    name = _FORMATS.get(tensor.dtype)
    return (tensor.view(torch.uint8), name) if name else (tensor, "unquantized")


@triton.jit
def to_fp16(codes, FORMAT: tl.constexpr, SM: tl.constexpr):
    """Convert codes to fp16, which represents each exactly and takes fewer instructions than bf16."""
    if FORMAT == "e5m2":
        values = codes.to(tl.float8e5, bitcast=True).to(tl.float16)
    elif FORMAT == "e4m3" and SM >= 89:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FORMAT == "e4m3":  # shift the bits into fp16's layout, then correct the exponent bias (2**8)
        bits = codes.to(tl.uint16)
        bits = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * 256
    elif SM == 0:
        values = codes.to(tl.int8, bitcast=True).to(tl.float16)
    else:
        # The GPU's int-to-float conversion is slow. The fp16 with the bytes (0x64, n) equals 1024 + n,
        # so build that from n = code + 128 and subtract 1152, for four codes at a time.
        values = tl.inline_asm_elementwise(
            """{ .reg .b32 n, low, high, offset;
            xor.b32 n, $2, 0x80808080;
            prmt.b32 low, n, 0x64646464, 0x4140;
            prmt.b32 high, n, 0x64646464, 0x4342;
            mov.b32 offset, 0x64806480;
            sub.f16x2 $0, low, offset;
            sub.f16x2 $1, high, offset; }""",
            "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4,
        )  # fmt: skip
    return values


@triton.jit
def to_codes(x, FORMAT: tl.constexpr):
    """Round fp32 to the nearest code, with ties to even. x must be within the format's range."""
    if FORMAT == "int8":
        codes = (x + 12582912.0).to(tl.int32, bitcast=True)  # at 1.5 * 2**23, an fp32's last bit is worth 1
    else:
        # Scale down until fp32's exponent field is the code's, subnormals too; then round the mantissa.
        DROPPED: tl.constexpr = 20 if FORMAT == "e4m3" else 21
        bits = (tl.abs(x) * (2.0**-120 if FORMAT == "e4m3" else 2.0**-112)).to(tl.int32, bitcast=True)
        codes = (bits + (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)) >> DROPPED
        codes = codes | tl.where(x < 0, 0x80, 0)
    return codes.to(tl.uint8)


@triton.jit
def pairs_to_fp16(pairs, FORMAT: tl.constexpr, SM: tl.constexpr):
    """Unpack uint16 values that each hold two codes. Returns the low bytes and the high bytes, as fp16."""
    if SM == 0:
        first, second = pairs.to(tl.uint8), (pairs >> 8).to(tl.uint8)
    else:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b32 t; prmt.b32 t, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531; mov.b32 $0, t; }",
            "=r,=r,r,r", [pairs], (tl.uint8, tl.uint8), is_pure=True, pack=4,
        )  # fmt: skip
    return to_fp16(first, FORMAT, SM), to_fp16(second, FORMAT, SM)


@triton.jit
def shuffle(x):
    """Reorder each group of 64 channels. An FP8 weight and its x get the same order, so no result changes.

    Tensor cores need each thread to hold pairs of channels that lie apart in a row. In this order, those
    pairs are 16 contiguous bytes of the stored weight: one shared-memory read instead of eight with bank
    conflicts.
    """
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 64, 4, 8, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), x.shape)

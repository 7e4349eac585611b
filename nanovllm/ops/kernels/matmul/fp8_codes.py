"""How a matmul kernel multiplies by FP8 weights: both operands become fp16, the weights in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import to_fp16
from nanovllm.ops.kernels.launch import await_inputs, indices, launch
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.quantize import FP8_BLOCK

_BLOCK = tl.constexpr(FP8_BLOCK)
# Multiplying the weights' scales by this factor keeps a block within fp16's range if its largest weight is
# between 0.002 and 4,000. The tokens' scales are divided by it.
_BOOST = tl.constexpr(16.0)


def staged_inputs(matmul: Matmul) -> tuple[Tensor, Tensor | None]:
    """x after its norm. For an FP8 weight, also a scale for each token, which multiplies its result.

    x is then scaled into fp16, shuffled, and padded to a multiple of FP8_BLOCK channels. fp32 stays fp32.
    """
    if not matmul.weight.format:
        return matmul.normalized(), None
    x, gains, eps = matmul.before_norm()
    tokens, width = x.shape
    dtype = torch.float32 if x.itemsize == 4 else torch.float16
    staged = x.new_empty(tokens, width + -width % FP8_BLOCK, dtype=dtype)
    scales = x.new_empty(tokens, dtype=torch.float32)
    launch(_stage, (tokens,), x, gains, staged, scales, eps, width, staged.shape[1], num_warps=8)
    return staged, scales


@triton.jit
def unpack_fp8(
    codes, scales_ptr, rows, start,
    SHARING: tl.constexpr, BLOCKS: tl.constexpr, DTYPE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The weights of `rows`, which is [rows, 1], from the input channel `start` on and within one block."""
    scales = tl.load(scales_ptr + rows // SHARING * BLOCKS + start // _BLOCK * (BLOCKS > 1))
    return to_fp16(_shuffle(codes), "e4m3", SM).to(DTYPE) * (scales * _BOOST).to(DTYPE)


@triton.jit
def _shuffle(x):
    """Reorder each group of 64 channels. Both operands get the same order, so the result is unchanged.

    Tensor cores need each thread to hold pairs of channels that lie apart in a row. In this order, those
    pairs are 16 contiguous bytes of the stored weight: one shared-memory read instead of eight with bank
    conflicts.
    """
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 64, 4, 8, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _stage(
    x_ptr, norm_ptr, out_ptr, scales_ptr, eps, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, SM: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), indices(OUT_WIDTH)[None, :]
    await_inputs(SM)
    x, factor = tl.load(x_ptr + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32), 1.0
    if norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= tl.load(norm_ptr + columns, columns < WIDTH, 0.0)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-20) / 2**14  # the largest element goes near the top of fp16
    staged = (x * (1 / scale)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + token * OUT_WIDTH + columns, _shuffle(staged), columns < OUT_WIDTH)
    tl.store(scales_ptr + token, scale * factor / _BOOST)

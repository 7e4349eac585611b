"""How a matmul kernel multiplies by FP8 weights: both operands become fp16, the weights in registers."""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import shuffle, to_fp16
from nanovllm.ops.kernels.elementwise import stage_tokens
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.quantize import FP8_BLOCK

_BLOCK = tl.constexpr(FP8_BLOCK)
# Multiplying the weights' scales by this factor keeps a block within fp16's range if its largest weight is
# between 0.002 and 4,000. The tokens' scales are divided by it.
_BOOST = tl.constexpr(16.0)


def staged_inputs(matmul: Matmul) -> tuple[Tensor, Tensor | None]:
    """x after its norm. For an FP8 weight, it is in the form that `stage_tokens` gives, with its scales."""
    return stage_tokens(matmul.x, matmul.norm) if matmul.weight.format else (matmul.normalized(), None)


@triton.jit
def unpack_fp8(
    codes, scales_ptr, rows, start,
    SHARING: tl.constexpr, BLOCKS: tl.constexpr, DTYPE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The weights of `rows`, which is [rows, 1], from the input channel `start` on and within one block."""
    scales = tl.load(scales_ptr + rows // SHARING * BLOCKS + start // _BLOCK * (BLOCKS > 1))
    return to_fp16(shuffle(codes), "e4m3", SM).to(DTYPE) * (scales * _BOOST).to(DTYPE)


@triton.jit
def load_token_scales(ptrs, mask):
    """What multiplies each token's result."""
    return tl.load(ptrs, mask, 0.0) * (1 / _BOOST)

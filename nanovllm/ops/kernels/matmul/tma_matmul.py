"""The matmul kernel for a few tokens and 16-bit weights on SM90, which has a copy engine (TMA).

The copy engine moves a whole tile to shared memory at one thread's request, and reads zeros beyond a
tensor's edges. So the threads spend no time on addresses, and their own loads do not wait for the weights.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nanovllm.ops.kernels.elementwise import rms_norm
from nanovllm.ops.kernels.launch import await_in_loop, await_inputs, cdiv, launch, release_next
from nanovllm.ops.kernels.matmul.epilogue import finish
from nanovllm.ops.kernels.matmul.gemm_tiles import Tile
from nanovllm.ops.types import Norm, Weight


def matmul(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    tile: Tile,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    add_scale: float | None = None,
) -> None:
    """As gemm.matmul, without experts. All tokens must fit one tile."""
    (height, width), x = weight.data.shape, rms_norm(x, norm) if norm else x
    if gated:  # viewed as [height / 2, 2, width], its rows are in the order that the epilogue wants
        shape, strides = [height // 2, 2, width], [width, height // 2 * width, 1]
        weights = TensorDescriptor(weight.data, shape, strides, [tile.rows // 2, 2, tile.depth])
    else:
        weights = TensorDescriptor.from_tensor(weight.data, [tile.rows, tile.depth])
    inputs = x if tile.prefetches else TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth])
    launch(
        _tma_matmul, (cdiv(height, tile.rows), tile.splits),
        out, inputs, weights, weight.bias, add_scale, len(x),
        height, width, tile.splits, tile.span(width), gated, weight.activation,
        tile.tokens, tile.rows, tile.depth, tile.prefetches, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _load_weights(weights, tile, start, GATED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    if GATED:
        block = tl.reshape(weights.load([tile * (ROWS // 2), 0, start]), (ROWS, DEPTH))
    else:
        block = weights.load([tile * ROWS, start])
    return block


@triton.jit(do_not_specialize=["num_tokens"])
def _tma_matmul(
    out_ptr, inputs, weights, bias_ptr, add_scale, num_tokens,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    PREFETCH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    tile, split, tokens = tl.program_id(0), tl.program_id(1), tl.arange(0, TOKENS)[:, None]
    first, end = split * SPAN, tl.minimum((split + 1) * SPAN, WIDTH)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    if PREFETCH:
        # Triton issues the first stages of a matmul's operands before the loop, so before the wait. That is
        # right only for the weights. So an iteration loads the next one's x by itself, and the loop has one
        # more iteration at its start, which multiplies zeros.
        release_next(SM)
        columns = tl.arange(0, DEPTH)[None, :]
        x_ptrs, x = inputs + tokens * WIDTH + columns, tl.zeros((TOKENS, DEPTH), inputs.dtype.element_ty)
        for start in range(first - DEPTH, end, DEPTH):
            weight = _load_weights(weights, tile, tl.where(start < first, WIDTH, start), GATED, ROWS, DEPTH)
            mask = (tokens < await_in_loop(num_tokens, start, SM)) & (start + DEPTH + columns < end)
            next_x = tl.load(x_ptrs + (start + DEPTH), mask, 0.0)
            sums, x = tl.dot(weight, tl.trans(x), sums), next_x
        await_inputs(SM)  # it returns at once, but keeps the compiler from moving the epilogue's loads up
    else:
        await_inputs(SM)
        for start in range(first, end, DEPTH):
            weight = _load_weights(weights, tile, start, GATED, ROWS, DEPTH)
            sums = tl.dot(weight, tl.trans(inputs.load([0, start])), sums)
    out_ptrs = out_ptr + (tokens * SPLITS + split) * (HEIGHT // (1 + GATED))
    y, mask = tl.trans(sums), tokens < num_tokens
    finish(y, tile, bias_ptr, out_ptrs, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS)

"""The matmul kernel, for unquantized or FP8 weights: one matrix, or for MoE each token's chosen experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import as_argument, to_fp16
from nanovllm.ops.kernels.launch import await_inputs, cdiv, indices, launch
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.kernels.matmul.program import finish, own_tokens, weight_rows
from nanovllm.ops.quantize import FP8_BLOCK, scale_layout

_BLOCK = tl.constexpr(FP8_BLOCK)
# FP8 weights are dequantized in fp16. Multiplying their scales by this factor keeps a block within fp16's
# range if its largest weight is between 0.002 and 4,000. The result is divided by the factor again.
_BOOST = tl.constexpr(16.0)


def run(matmul: Matmul) -> None:
    weight, tile = matmul.weight, matmul.tile
    x, x_scales = _stage_for_fp8(*matmul.before_norm()) if weight.format else (matmul.normalized(), None)
    (height, width), (token_tiles, *sizes) = weight.data.shape[-2:], matmul.sizes()
    row_tiles = cdiv(height, tile.rows)
    grid = (token_tiles, row_tiles, tile.splits) if matmul.counts is None else (token_tiles * row_tiles,)
    launch(
        _matmul, grid, x, x_scales, as_argument(weight.data)[0], weight.scales, weight.bias,
        matmul.counts, matmul.members, matmul.out, matmul.add_scale, *sizes,
        height, width, x.shape[1], tile.splits, tile.span(width), *scale_layout(weight),
        matmul.gated, weight.activation, tile.tokens, tile.rows, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _stage_for_fp8(x: Tensor, gains: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Prepare x for a matmul with an FP8 weight: apply the norm, scale into fp16, and `_shuffle`.

    Returns x, padded to a multiple of FP8_BLOCK channels, and one scale for each token. fp32 stays fp32.
    """
    tokens, width = x.shape
    dtype = torch.float32 if x.itemsize == 4 else torch.float16
    staged = x.new_empty(tokens, width + -width % FP8_BLOCK, dtype=dtype)
    scales = x.new_empty(tokens, dtype=torch.float32)
    launch(_stage, (tokens,), x, gains, staged, scales, eps, width, staged.shape[1], num_warps=8)
    return staged, scales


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
    tl.store(scales_ptr + token, scale * factor)


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul(
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, bias_ptr, counts_ptr, members_ptr, out_ptr,
    add_scale, num_tokens, FAN_OUT: tl.constexpr, EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    SPAN: tl.constexpr, SHARING: tl.constexpr, BLOCKS: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    await_inputs(SM)
    if counts_ptr is None:
        tile, token_tile = tl.program_id(1), tl.program_id(0)
    else:
        token_tile, tile = tl.program_id(0) // tl.cdiv(HEIGHT, ROWS), tl.program_id(0) % tl.cdiv(HEIGHT, ROWS)
    expert, out_rows, mask = own_tokens(token_tile, num_tokens, counts_ptr, members_ptr, EXPERTS, TOKENS)
    if expert >= EXPERTS:
        return

    rows = (expert * HEIGHT + weight_rows(tile, HEIGHT, GATED, ROWS))[:, None]
    x_rows = (out_rows // FAN_OUT).to(tl.int64)[:, None]
    # FP8 is dequantized in registers, and tensor cores can read their left operand from registers.
    # So the weight is the left operand, and the result is transposed afterwards.
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    columns, all_columns = tl.arange(0, DEPTH)[None, :], tl.full((1, DEPTH), True, tl.int1)
    first = tl.program_id(2) * SPAN if SPLITS > 1 else 0
    x_ptrs = x_ptr + x_rows * X_WIDTH + first + columns
    weight_ptrs = weight_ptr + rows * WIDTH + first + columns
    for start in range(first, tl.minimum(first + SPAN, WIDTH), DEPTH):
        in_bounds = start + columns < X_WIDTH if X_WIDTH % DEPTH else all_columns
        # Mask the padding tokens: they would all read the same row, and those reads are serialized.
        x = tl.load(x_ptrs, mask[:, None] & in_bounds, 0.0)
        weight = tl.load(weight_ptrs, start + columns < WIDTH if WIDTH % DEPTH else all_columns, 0)
        x_ptrs, weight_ptrs = x_ptrs + DEPTH, weight_ptrs + DEPTH
        if scales_ptr is not None:
            scales = tl.load(scales_ptr + rows // SHARING * BLOCKS + start // _BLOCK * (BLOCKS > 1))
            weight = to_fp16(_shuffle(weight), "e4m3", SM).to(x.dtype) * (scales * _BOOST).to(x.dtype)
        sums = tl.dot(weight, tl.trans(x), sums, input_precision="ieee")
    y = tl.trans(sums)
    if scales_ptr is not None:
        y *= tl.load(x_scales_ptr + x_rows, mask[:, None], 0.0) / _BOOST
    out_rows, mask = (out_rows.to(tl.int64) * SPLITS + tl.program_id(2))[:, None], mask[:, None]
    finish(y, tile, bias_ptr, out_ptr, out_rows, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)

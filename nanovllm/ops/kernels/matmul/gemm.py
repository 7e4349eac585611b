"""The matmul kernel, for unquantized or FP8 weights: one matrix, or for MoE each token's chosen experts."""

import triton
import triton.language as tl

from nanovllm.ops.kernels.codes import as_argument
from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch
from nanovllm.ops.kernels.matmul.fp8_codes import load_token_scales, staged_inputs, unpack_fp8
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.kernels.matmul.program import finish, own_tokens, weight_rows
from nanovllm.ops.quantize import scale_layout


def run(matmul: Matmul) -> None:
    weight, tile, (x, x_scales) = matmul.weight, matmul.tile, staged_inputs(matmul)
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
            weight = unpack_fp8(weight, scales_ptr, rows, start, SHARING, BLOCKS, x.dtype, SM)
        sums = tl.dot(weight, tl.trans(x), sums, input_precision="ieee")
    y = tl.trans(sums)
    if scales_ptr is not None:
        y *= load_token_scales(x_scales_ptr + x_rows, mask[:, None])
    out_rows, mask = (out_rows.to(tl.int64) * SPLITS + tl.program_id(2))[:, None], mask[:, None]
    finish(y, tile, bias_ptr, out_ptr, out_rows, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)

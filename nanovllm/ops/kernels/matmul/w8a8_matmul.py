"""The matmul kernel for FP8 weights times FP8 inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import to_fp16
from nanovllm.ops.kernels.launch import await_inputs, capability, cdiv, launch, power_of_2
from nanovllm.ops.kernels.matmul.epilogue import finish, weight_rows
from nanovllm.ops.kernels.matmul.expert_rows import expert_rows
from nanovllm.ops.kernels.matmul.gemm_tiles import Tile
from nanovllm.ops.quantize import FP8_BLOCK, rows_per_scale, scales_per_row
from nanovllm.ops.types import Weight

_BLOCK = tl.constexpr(FP8_BLOCK)
_BAND = tl.constexpr(16)  # token tiles that run together, so that they and the weights stay in the L2 cache


def matmul(
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    weight: Weight,
    tile: Tile,
    *,
    gated: bool = False,
    add_scale: float | None = None,
    counts: Tensor | None = None,
    members: Tensor | None = None,
) -> None:
    """The input is `codes` times `scales`, which are [tokens, 1]. The rest is as in gemm.py."""
    height, width = weight.shape[-2:]
    experts, results = 1 if counts is None else len(counts), len(out) // tile.splits
    token_tiles = cdiv(results, tile.tokens) + min(experts, results) - 1
    dtype = codes.dtype if capability(codes.device) >= 89 else torch.uint8  # see codes.py
    launch(
        _matmul_w8a8, (token_tiles * cdiv(height, tile.rows), tile.splits),
        codes.view(dtype), scales, weight.data.view(dtype), weight.scales, weight.bias,
        counts, members, out, add_scale, results if members is None else members.shape[1],
        height, width, tile.splits, tile.span(width), rows_per_scale(weight), scales_per_row(weight),
        results // len(codes), experts, power_of_2(experts), gated, weight.activation,
        tile.tokens, tile.rows, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _operand(codes, SM: tl.constexpr):
    return codes if SM >= 89 else to_fp16(codes, "e4m3", SM)


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_w8a8(
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, bias_ptr, counts_ptr, members_ptr, out_ptr,
    add_scale, num_tokens,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    SHARING: tl.constexpr,
    BLOCKS: tl.constexpr, FAN_OUT: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(HEIGHT, ROWS)
    band, within = tl.program_id(0) // (_BAND * row_tiles), tl.program_id(0) % (_BAND * row_tiles)
    size = tl.minimum(tl.num_programs(0) // row_tiles - band * _BAND, _BAND)
    token_tile, tile = band * _BAND + within % size, within // size
    first, columns = tl.program_id(1) * SPAN, tl.arange(0, DEPTH)[None, :]
    await_inputs(SM)
    if counts_ptr is None:
        expert, out_rows = 0, token_tile * TOKENS + tl.arange(0, TOKENS)
        mask = out_rows < num_tokens
    else:
        expert, out_rows, mask = expert_rows(
            token_tile, counts_ptr, members_ptr, num_tokens, EXPERTS, PADDED_EXPERTS, TOKENS
        )
        if expert >= EXPERTS:
            return
    rows = (expert * HEIGHT + weight_rows(tile, HEIGHT, GATED, ROWS))[:, None]
    x_rows = (out_rows // FAN_OUT).to(tl.int64)[:, None]
    x_ptrs, weight_ptrs = x_ptr + x_rows * WIDTH + columns, weight_ptr + rows * WIDTH + columns
    scales_ptrs = scales_ptr + rows // SHARING * BLOCKS
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(first, tl.minimum(first + SPAN, WIDTH), DEPTH):
        real = start + columns < WIDTH if WIDTH % DEPTH else tl.full((1, DEPTH), True, tl.int1)
        x = tl.trans(_operand(tl.load(x_ptrs + start, mask[:, None] & real, 0.0), SM))
        weight = _operand(tl.load(weight_ptrs + start, real, 0.0), SM)
        if BLOCKS == 1:
            sums = tl.dot(weight, x, sums)
        else:
            sums += tl.dot(weight, x) * tl.load(scales_ptrs + start // _BLOCK)
    if BLOCKS == 1:
        sums *= tl.load(scales_ptrs)
    y = tl.trans(sums) * tl.load(x_scales_ptr + x_rows, mask[:, None], 0.0)
    out_rows = out_rows.to(tl.int64) * SPLITS + tl.program_id(1)
    out_ptrs = out_ptr + out_rows[:, None] * (HEIGHT // (1 + GATED))
    finish(y, tile, bias_ptr, out_ptrs, mask[:, None], add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)

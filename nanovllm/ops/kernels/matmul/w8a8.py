"""The matmuls of `quantization="fp8_w8a8"`: the input is rounded to FP8, with a scale for each token.

Tensor cores multiply FP8 by FP8 twice as fast as 16-bit numbers, and the weights need no dequantizing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import to_fp16
from nanovllm.ops.kernels.elementwise import quantize_tokens
from nanovllm.ops.kernels.launch import await_inputs, capability, cdiv, count_sms, launch
from nanovllm.ops.kernels.matmul.gemm_tiles import MANY_TOKENS
from nanovllm.ops.kernels.matmul.operands import Matmul, Tile
from nanovllm.ops.kernels.matmul.program import finish, own_tokens, weight_rows
from nanovllm.ops.quantize import FP8_BLOCK, scale_layout
from nanovllm.ops.types import Norm, Residual, Weight

_BLOCK = tl.constexpr(FP8_BLOCK)
_BAND = tl.constexpr(16)  # token tiles that run together, so that they and the weights stay in the L2 cache


def choose_tile(x: Tensor, weight: Weight, may_split: bool) -> Tile | None:
    """None where `scaled_mm` is faster. That needs a scale for each row, and sizes that are multiples of 16.

    It also needs bf16. On SM89 and SM120, torch up to 2.13 silently writes bf16 bits into an fp16 result.
    """
    height, width = weight.shape
    fits = scale_layout(weight) == (1, 1) and height % 16 == width % 16 == 0 and x.dtype == torch.bfloat16
    if fits and len(x) > MANY_TOKENS and capability(x.device) >= 89:
        return None
    tile = unsplit_tile(x, len(x), height)
    programs = cdiv(len(x), tile.tokens) * cdiv(height, tile.rows)
    for splits in (4, 2) if may_split else ():
        if width % (splits * FP8_BLOCK) == 0 and splits * programs <= count_sms(x.device):
            return tile._replace(splits=splits)
    return tile


def unsplit_tile(x: Tensor, tokens: int, height: int) -> Tile:
    """A short matrix has few programs, so each needs more loads in flight."""
    is_sm90 = capability(x.device) == 90
    if tokens <= 64:
        return Tile(64, 64, FP8_BLOCK, 4, 8 if is_sm90 and height <= 8192 else 4, "w8a8")
    return Tile(128, 128, FP8_BLOCK, 8, 6 if is_sm90 else 3, "w8a8")


def scaled_mm(x: Residual, norm: Norm | None, weight: Weight) -> Tensor:
    assert weight.scales is not None
    codes, scales = quantize_tokens(x, norm)
    operands = codes, weight.data.T, scales, weight.scales.T, weight.bias
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)


def run(matmul: Matmul) -> None:
    weight, tile, (codes, scales) = matmul.weight, matmul.tile, quantize_tokens(matmul.x, matmul.norm)
    (height, width), (token_tiles, *sizes) = weight.shape[-2:], matmul.sizes()
    dtype = codes.dtype if capability(codes.device) >= 89 else torch.uint8  # see codes.py
    launch(
        _matmul_w8a8, (token_tiles * cdiv(height, tile.rows), tile.splits),
        codes.view(dtype), scales, weight.data.view(dtype), weight.scales, weight.bias,
        matmul.counts, matmul.members, matmul.out, matmul.add_scale, *sizes,
        height, width, tile.splits, tile.span(width), *scale_layout(weight), matmul.gated, weight.activation,
        tile.tokens, tile.rows, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _operand(codes, SM: tl.constexpr):
    return codes if SM >= 89 else to_fp16(codes, "e4m3", SM)


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_w8a8(
    x_ptr, x_scales_ptr, weight_ptr, scales_ptr, bias_ptr, counts_ptr, members_ptr, out_ptr,
    add_scale, num_tokens, FAN_OUT: tl.constexpr, EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    SHARING: tl.constexpr, BLOCKS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(HEIGHT, ROWS)
    band, within = tl.program_id(0) // (_BAND * row_tiles), tl.program_id(0) % (_BAND * row_tiles)
    size = tl.minimum(tl.num_programs(0) // row_tiles - band * _BAND, _BAND)
    token_tile, tile = band * _BAND + within % size, within // size
    first, columns = tl.program_id(1) * SPAN, tl.arange(0, DEPTH)[None, :]
    await_inputs(SM)
    expert, out_rows, mask = own_tokens(token_tile, num_tokens, counts_ptr, members_ptr, EXPERTS, TOKENS)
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
    out_rows, mask = (out_rows.to(tl.int64) * SPLITS + tl.program_id(1))[:, None], mask[:, None]
    finish(y, tile, bias_ptr, out_ptr, out_rows, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)

"""The linear ops of `quantization="fp8_w8a8"`: the input is rounded to FP8, with a scale for each token.

Tensor cores multiply FP8 by FP8 twice as fast as 16-bit numbers, and the weights need no dequantizing.
"""

import torch
from torch import Tensor

from nanovllm.ops.kernels.activations import gated_product
from nanovllm.ops.kernels.elementwise import PendingAdd, quantize_tokens
from nanovllm.ops.kernels.launch import capability, cdiv, count_sms
from nanovllm.ops.kernels.matmul.gemm_tiles import MANY_TOKENS, Tile
from nanovllm.ops.kernels.matmul.w8a8_matmul import matmul
from nanovllm.ops.quantize import FP8_BLOCK
from nanovllm.ops.types import Norm, Residual, Weight


def norm_linear(x: Residual, norm: Norm | None, weight: Weight, gated: bool) -> Tensor:
    codes, scales = quantize_tokens(x, norm)
    if _suits_torch(x.hidden, weight):
        y = _scaled_mm(codes, scales, weight)
        return gated_product(y, weight.activation) if gated else y
    out = x.hidden.new_empty(len(codes), weight.shape[0] // (2 if gated else 1))
    matmul(out, codes, scales, weight, _dense_tile(codes, weight), gated=gated)
    return out


def add_linear(x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
    codes, scales = quantize_tokens(Residual(inputs))
    if _suits_torch(inputs, weight):
        x.pending = PendingAdd(_scaled_mm(codes, scales, weight), scale)
    elif (tile := _dense_tile(codes, weight, may_split=weight.bias is None)).splits > 1:
        sums = inputs.new_empty(len(inputs) * tile.splits, weight.shape[0], dtype=torch.float32)
        matmul(sums, codes, scales, weight, tile)
        x.pending = PendingAdd(sums, scale)
    else:
        matmul(x.hidden, codes, scales, weight, tile, add_scale=scale)


def expert_matmul(
    out: Tensor, x: Tensor, weight: Weight, counts: Tensor, members: Tensor, gated: bool
) -> None:
    tile = _tile(cdiv(len(out), len(counts)), len(counts) * weight.shape[1], capability(x.device))
    matmul(out, *quantize_tokens(Residual(x)), weight, tile, gated=gated, counts=counts, members=members)


def _suits_torch(x: Tensor, weight: Weight) -> bool:
    """torch's matmul needs one scale for each row of the weight, and sizes that are multiples of 16.

    It also needs bf16. On SM89 and SM120, torch up to 2.13 silently writes bf16 bits into an fp16 result.
    """
    height, width = weight.shape
    has_row_scales = weight.scales is not None and weight.scales.shape == (height, 1)
    fits = has_row_scales and height % 16 == width % 16 == 0 and x.dtype == torch.bfloat16
    return fits and len(x) > MANY_TOKENS and capability(x.device) >= 89


def _scaled_mm(codes: Tensor, scales: Tensor, weight: Weight) -> Tensor:
    assert weight.scales is not None
    operands = codes, weight.data.T, scales, weight.scales.T, weight.bias
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)


def _dense_tile(codes: Tensor, weight: Weight, may_split: bool = False) -> Tile:
    height, width = weight.shape
    tile = _tile(len(codes), height, capability(codes.device))
    programs = cdiv(len(codes), tile.tokens) * cdiv(height, tile.rows)
    for splits in (4, 2) if may_split else ():
        if width % (splits * FP8_BLOCK) == 0 and splits * programs <= count_sms(codes.device):
            return tile._replace(splits=splits)
    return tile


def _tile(tokens: int, height: int, sm: int) -> Tile:
    """A short matrix has few programs, so each needs more loads in flight."""
    if tokens <= 64:
        return Tile(64, 64, FP8_BLOCK, 4, 8 if sm == 90 and height <= 8192 else 4)
    return Tile(128, 128, FP8_BLOCK, 8, 6 if sm == 90 else 3)

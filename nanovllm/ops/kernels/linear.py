"""Who computes a product. Ours win where latency or reading the weights is the cost, and cuBLAS elsewhere."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.interface import Norm, Normed, Weight
from nanovllm.ops.kernels.elementwise import add_and_norm, dequantize, rms_norm, silu_product
from nanovllm.ops.kernels.matmul import matmul
from nanovllm.ops.kernels.matmul_tiles import choose_tile
from nanovllm.ops.kernels.matvec import matvec


def linear(x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
    shape = len(x), len(weight.data) // (2 if gated else 1)
    if len(x) == 1:
        matvec(out := x.new_empty(shape), x, weight, norm=norm, gated=gated)
    elif tile := choose_tile(x, weight, gated):
        matmul(out := x.new_empty(shape), x, weight, tile, norm=norm, gated=gated)
    else:
        y = F.linear(rms_norm(x, norm) if norm else x, dequantize(weight, x.dtype), weight.bias)
        out = silu_product(y) if gated else y
    return out


def add_linear(residual: Tensor, x: Tensor, weight: Weight, scale: float, norm: Norm) -> Normed:
    """These matrices have too few rows to fill the GPU, so their input channels are split if that helps.

    Summing the splits takes no kernel of its own: the norm's does it.
    """
    (tokens, height), sums = residual.shape, None
    if tokens == 1:
        matvec(residual, x, weight, add_scale=scale)
    elif (tile := choose_tile(x, weight, may_split=weight.bias is None)) and tile.splits > 1:
        matmul(sums := x.new_empty(tokens * tile.splits, height, dtype=torch.float32), x, weight, tile)
    elif tile:
        matmul(residual, x, weight, tile, add_scale=scale)
    else:
        torch.addmm(residual, x, dequantize(weight, x.dtype).T, alpha=scale, out=residual)
        if weight.bias is not None:
            residual.add_(weight.bias, alpha=scale)
    return Normed(residual, norm) if sums is None else Normed(add_and_norm(residual, sums, scale, norm))

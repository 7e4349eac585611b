"""Chooses the kernel for each matmul.

Ours are faster when a matmul is bound by latency or by reading the weights. Otherwise cuBLAS is.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.interface import Norm, Residual, Weight
from nanovllm.ops.kernels.elementwise import PendingAdd, dequantize, flush, normalize, rms_norm, silu_product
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


def norm_linear(x: Residual, norm: Norm, weight: Weight, gated: bool = False) -> Tensor:
    if x.pending:  # the addition needs a kernel anyway, so that kernel normalizes too
        return linear(normalize(x, norm), weight, gated=gated)
    return linear(x.hidden, weight, norm, gated)


def add_linear(x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
    """These matrices have too few output channels to fill the GPU, so split-K is used where it helps.

    Its partial sums are left pending. The next norm's kernel adds them, so they need no kernel of their own.
    """
    flush(x)
    hidden = x.hidden
    tokens, height = hidden.shape
    if tokens == 1:
        matvec(hidden, inputs, weight, add_scale=scale)
    elif (tile := choose_tile(inputs, weight, may_split=weight.bias is None)) and tile.splits > 1:
        sums = inputs.new_empty(tokens * tile.splits, height, dtype=torch.float32)
        matmul(sums, inputs, weight, tile)
        x.pending = PendingAdd(sums, scale)
    elif tile:
        matmul(hidden, inputs, weight, tile, add_scale=scale)
    else:
        torch.addmm(hidden, inputs, dequantize(weight, inputs.dtype).T, alpha=scale, out=hidden)
        if weight.bias is not None:
            hidden.add_(weight.bias, alpha=scale)

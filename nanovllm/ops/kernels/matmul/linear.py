"""Chooses the kernel for each matmul.

Ours are faster when a matmul is bound by latency or by reading the weights. Otherwise cuBLAS is.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.kernels.activations import gated_product
from nanovllm.ops.kernels.elementwise import PendingAdd, flush, normalize, rms_norm
from nanovllm.ops.kernels.matmul import w8a8
from nanovllm.ops.kernels.matmul.dispatch import family_of
from nanovllm.ops.quantize import rounds_inputs
from nanovllm.ops.types import Norm, Residual, Weight


def linear(x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
    if rounds_inputs(weight, len(x)):
        return w8a8.norm_linear(Residual(x), norm, weight, gated)
    family, shape = family_of(weight), (len(x), len(weight.data) // (2 if gated else 1))
    if len(x) == 1:
        family.matvec(out := x.new_empty(shape), x, weight, norm=norm, gated=gated)
    elif tile := family.choose_tile(x, weight, gated):
        family.matmul(out := x.new_empty(shape), x, weight, tile, norm=norm, gated=gated)
    else:
        y = F.linear(rms_norm(x, norm) if norm else x, family.dequantize(weight, x.dtype), weight.bias)
        out = gated_product(y, weight.activation) if gated else y
    return out


def norm_linear(x: Residual, norm: Norm, weight: Weight, gated: bool = False) -> Tensor:
    if rounds_inputs(weight, len(x.hidden)):
        return w8a8.norm_linear(x, norm, weight, gated)
    if x.pending:  # the addition needs a kernel anyway, so that kernel normalizes too
        return linear(normalize(x, norm), weight, gated=gated)
    return linear(x.hidden, weight, norm, gated)


def project(inputs: Tensor, weight: Weight) -> Residual:
    """With split-K where `add_linear` would use it."""
    family, tokens, height = family_of(weight), len(inputs), len(weight.data)
    may_split = tokens > 1 and weight.bias is None and not rounds_inputs(weight, tokens)
    if not (may_split and (tile := family.choose_tile(inputs, weight, may_split=True)) and tile.splits > 1):
        return Residual(linear(inputs, weight))
    sums = inputs.new_empty(tokens * tile.splits, height, dtype=torch.float32)
    family.matmul(sums, inputs, weight, tile)
    return Residual(inputs.new_empty(tokens, height), PendingAdd(sums, 1.0, replaces=True))


def add_linear(x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
    """These matrices have too few output channels to fill the GPU, so split-K is used where it helps.

    Its partial sums are left pending. The next norm's kernel adds them, so they need no kernel of their own.
    """
    flush(x)
    family, hidden = family_of(weight), x.hidden
    tokens, height = hidden.shape
    if rounds_inputs(weight, tokens):
        w8a8.add_linear(x, inputs, weight, scale)
    elif tokens == 1:
        family.matvec(hidden, inputs, weight, add_scale=scale)
    elif (tile := family.choose_tile(inputs, weight, may_split=weight.bias is None)) and tile.splits > 1:
        sums = inputs.new_empty(tokens * tile.splits, height, dtype=torch.float32)
        family.matmul(sums, inputs, weight, tile)
        x.pending = PendingAdd(sums, scale)
    elif tile:
        family.matmul(hidden, inputs, weight, tile, add_scale=scale)
    else:
        torch.addmm(hidden, inputs, family.dequantize(weight, inputs.dtype).T, alpha=scale, out=hidden)
        if weight.bias is not None:
            hidden.add_(weight.bias, alpha=scale)

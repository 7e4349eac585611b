"""Who computes a product. Ours win where reading the weights is the whole cost; cuBLAS wins elsewhere."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.interface import Norm, Weight
from nanovllm.ops.kernels.elementwise import dequantize, rms_norm, silu_product
from nanovllm.ops.kernels.matmul import matmul
from nanovllm.ops.kernels.matvec import matvec

MAX_ROWS = 16
MAX_FP8_ROWS = 256  # beyond this, it pays to widen the whole matrix for cuBLAS


def linear(x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
    if _suits_cublas(x, weight):
        y = F.linear(rms_norm(x, norm) if norm else x, dequantize(weight, x.dtype), weight.bias)
        return silu_product(y) if gated else y
    out = x.new_empty(len(x), len(weight.data) // (2 if gated else 1))
    (matvec if len(x) == 1 else matmul)(out, x, weight, norm=norm, gated=gated)
    return out


def add_linear(residual: Tensor, x: Tensor, weight: Weight, scale: float) -> None:
    if _suits_cublas(x, weight):
        torch.addmm(residual, x, dequantize(weight, x.dtype).T, alpha=scale, out=residual)
        if weight.bias is not None:
            residual.add_(weight.bias, alpha=scale)
    else:
        (matvec if len(x) == 1 else matmul)(residual, x, weight, add_scale=scale)


def _suits_cublas(x: Tensor, weight: Weight) -> bool:
    return x.shape[0] > (MAX_ROWS if weight.scales is None else MAX_FP8_ROWS)

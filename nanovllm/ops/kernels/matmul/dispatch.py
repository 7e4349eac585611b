"""Chooses the kernel for each matmul, and its tile.

Ours are faster when a matmul is bound by latency or by reading the weights. Otherwise torch's are.
"""

from torch import Tensor

from nanovllm.ops.int4 import INT4
from nanovllm.ops.kernels import elementwise
from nanovllm.ops.kernels.launch import cdiv
from nanovllm.ops.kernels.matmul import gemm, gemm_tiles, matvec, tma_matmul, w8a8
from nanovllm.ops.kernels.matmul.int4 import int4_codes, int4_matmul, int4_tiles
from nanovllm.ops.kernels.matmul.operands import Matmul, Tile
from nanovllm.ops.mxfp4 import is_mxfp4
from nanovllm.ops.quantize import rounds_inputs
from nanovllm.ops.types import Experts, Weight

LAUNCHERS = {
    "matvec": matvec.run,
    "gemm": gemm.run,
    "tma": tma_matmul.run,
    "w8a8": w8a8.run,
    "int4": int4_matmul.run,
}


def run(matmul: Matmul) -> None:
    LAUNCHERS[matmul.tile.kernel](matmul)


def choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    """None if torch's matmul is faster."""
    if len(x) == 1:
        return one_token_tile(x, weight, len(weight.data))
    if rounds_inputs(weight, len(x)):
        return w8a8.choose_tile(x, weight, may_split)
    if _is_4_bit(weight):
        return int4_tiles.choose_tile(x, weight, may_split)
    if not may_split and matvec.suits(len(x), *weight.shape):
        return one_token_tile(x, weight, len(weight.data))
    arguments = x, weight, gated, may_split
    return tma_matmul.choose_tile(*arguments) or gemm_tiles.choose_tile(*arguments)


def one_token_tile(x: Tensor, weight: Weight, height: int) -> Tile:
    """With experts, `height` counts the rows of all that were chosen."""
    if _is_4_bit(weight):
        return int4_tiles.one_token_tile(x, height)
    return matvec.choose_tile(height, x.shape[1], weight.format is not None)


def expert_tile(x: Tensor, experts: Experts, weight: Weight) -> Tile:
    """For `weight`, which is one of the two matrices of `experts`."""
    count, choices = len(weight.data), len(x) * experts.top_k
    tokens = cdiv(choices, count)  # of an expert, on average
    if rounds_inputs(weight, choices // count):
        return w8a8.unsplit_tile(x, tokens, count * weight.shape[1])
    if _is_4_bit(weight):
        return int4_tiles.expert_tile(x, tokens, experts.down)
    return gemm_tiles.expert_tile(x, tokens, experts.down, weight.shape[2])


def values(weight: Weight, x: Tensor) -> Tensor:
    """The matrix in the dtype of x, for cuBLAS."""
    if weight.format is None:
        return weight.data
    return (int4_codes.dequantize if _is_4_bit(weight) else elementwise.dequantize)(weight, x.dtype)


def _is_4_bit(weight: Weight) -> bool:
    return weight.format is INT4 or is_mxfp4(weight)

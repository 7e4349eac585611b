"""Chooses the tile sizes for a matmul with a 4-bit weight. Measured on an H200."""

from typing import NamedTuple

from torch import Tensor

from nanovllm.ops.interface import Experts, Weight
from nanovllm.ops.kernels.launch import FEW_TOKENS, cdiv, count_sms, power_of_2
from nanovllm.ops.kernels.matvec import Strip

MOST_TOKENS = 512  # with more, it is faster to dequantize the matrix once and use cuBLAS


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weight
    warps: int
    stages: int
    # The groups that a program multiplies side by side. With more than one, its warps divide the input
    # channels and not the rows, so that a short matrix can still fill the GPU.
    slices: int = 1
    depth: int = 128  # the input channels of each slice in one turn of the loop
    splits: int = 1  # split-K, as in matmul.py
    first: bool = False
    prefetch: int = 0


def choose_strip(height: int, width: int) -> Strip:
    depth = min(max(power_of_2(width), 128), 4096)
    return Strip(8, depth, max(depth // 1024, 1))


def choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    """None if cuBLAS is faster."""
    if len(x) > MOST_TOKENS:
        return None
    tile = _tile(len(x), x.itemsize == 4)
    height, width = weight.shape
    programs = cdiv(len(x), tile.tokens) * cdiv(height, tile.rows)
    for splits in (4, 2) if may_split and tile.slices == 1 else ():
        if width % (splits * tile.depth) == 0 and splits * programs <= 2 * count_sms(x.device):
            return tile._replace(splits=splits)
    return tile


def expert_tile(x: Tensor, experts: Experts) -> Tile:
    return _tile(max(2, cdiv(len(x) * experts.top_k, len(experts.down.data))), x.itemsize == 4)


def _tile(tokens: int, is_fp32: bool) -> Tile:
    if is_fp32:
        return Tile(1 if tokens == 1 else 16, 32, 4, 2)
    if tokens == 1:
        return Tile(1, 32, 4, 4, slices=4)
    if tokens <= FEW_TOKENS:
        return Tile(16, 32, 4, 3, slices=4)
    return Tile(64, 64, 4, 4)

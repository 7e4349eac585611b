"""Chooses the tile sizes for a matmul with a 4-bit weight. Measured on an H200."""

from typing import NamedTuple

from torch import Tensor

from nanovllm.ops.kernels.launch import FEW_TOKENS, capability, cdiv, count_sms, power_of_2
from nanovllm.ops.kernels.matmul.matvec import Strip
from nanovllm.ops.types import Experts, Weight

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


# For one token, a matrix with more rows than this is bound by arithmetic. Tensor cores then beat `matvec`.
MOST_MATVEC_ROWS = 16_384
ONE_TOKEN = Tile(1, 32, 4, 4, slices=4)


def choose_strip(width: int) -> Strip:
    depth = min(max(power_of_2(width), 128), 4096)
    return Strip(8, depth, max(depth // 1024, 1))


def choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    """None if cuBLAS is faster."""
    (height, width), tokens, is_sm90 = weight.shape, len(x), capability(x.device) == 90
    if tokens > MOST_TOKENS:
        return None
    tile = _tile(tokens, height, x.itemsize == 4, is_sm90)
    if may_split and tile.slices > 1 and is_sm90 and width >= 4096:
        tile = Tile(16, 64, 4, 3, depth=512)
    programs = cdiv(tokens, tile.tokens) * cdiv(height, tile.rows)
    for splits in (4, 2) if may_split and tile.slices == 1 else ():
        if width % (splits * 128) == 0 and splits * programs <= 2 * count_sms(x.device):
            return tile._replace(splits=splits)
    return tile


def expert_tile(x: Tensor, experts: Experts) -> Tile:
    count, height, _ = experts.down.shape
    tokens = cdiv(len(x) * experts.top_k, count)
    return _tile(tokens, count * height, x.itemsize == 4, capability(x.device) == 90)


def _tile(tokens: int, height: int, is_fp32: bool, is_sm90: bool) -> Tile:
    if is_fp32:
        return Tile(16, 32, 4, 2)
    if tokens <= 8:
        return Tile(8, 32, 4, 4, slices=4)
    if tokens <= FEW_TOKENS:
        return Tile(16, 64, 4, 4, depth=256) if is_sm90 and height > 8192 else Tile(16, 16, 4, 4, slices=4)
    return Tile(64, 64, 4, 4)

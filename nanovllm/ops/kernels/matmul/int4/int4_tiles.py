"""Chooses the tile sizes for a matmul with a 4-bit weight. Those for SM90 were measured on H100 and H200.

Other cards get tiles of at most 50 KB of shared memory, so that two programs fit on an SM of 100 KB.
"""

from functools import partial

from torch import Tensor

from nanovllm.ops.int4 import run_length
from nanovllm.ops.kernels.launch import FEW_TOKENS, capability, cdiv, count_sms, power_of_2
from nanovllm.ops.kernels.matmul.operands import Tile
from nanovllm.ops.mxfp4 import is_mxfp4
from nanovllm.ops.types import Weight

MOST_TOKENS = 512  # with more, it is faster to dequantize the matrix once and use cuBLAS
LONG = 8192  # a matrix with more rows fills the GPU as it is; one with more columns needs splits or slices
_whole = partial(Tile, kernel="int4")  # without slices
_FP32 = _whole(16, 32, 128, 4, 2)


def _sliced(tokens: int, rows: int, slices: int, stages: int, depth: int = 128) -> Tile:
    return Tile(tokens, rows, depth, slices, stages, "int4", slices=slices)


def one_token_tile(x: Tensor, height: int) -> Tile:
    """The fewer rows, the more warps share each."""
    width, is_sm90 = x.shape[1], capability(x.device) == 90
    if x.itemsize == 4:
        return _FP32
    if height > LONG or not is_sm90:
        return _sliced(1, 32, 4, 3, depth=256)
    return _sliced(1, 32, 16, 3) if width > LONG else _sliced(1, 32 if height > 4096 else 16, 8, 3)


def choose_tile(x: Tensor, weight: Weight, may_split: bool) -> Tile | None:
    """None if cuBLAS is faster."""
    (height, width), tokens, sms = weight.shape, len(x), count_sms(x.device)
    if tokens > MOST_TOKENS:
        return None
    tile = _tile(x, tokens, height, width, may_split)
    programs, runs = cdiv(tokens, tile.tokens) * cdiv(height, tile.rows), width // run_length(width)
    # Shared memory decides how many programs run on an SM at once, and most of it holds the stages of x.
    wave = sms * (3 if tile.tokens * tile.stages < 128 else 2 if tile.tokens < 128 else 1)
    for splits in (6, 4, 2) if may_split and tile.slices == 1 else ():
        if runs % splits == 0 and splits * programs <= wave:
            return tile._replace(splits=splits)
    return tile


def expert_tile(x: Tensor, tokens: int, down: Weight) -> Tile:
    """`tokens` is the mean for an expert."""
    count, height, width = down.shape
    # Half of the experts get more than the mean, and a second tile would unpack their weights again.
    most = tokens + tokens // 2 if is_mxfp4(down) and tokens > 4 else tokens
    if not (is_mxfp4(down) and tokens > 1 and x.itemsize == 2 and capability(x.device) == 90):
        return _tile(x, most, count * height, width, False)
    if tokens > 192:  # beyond the CUDA graphs' sizes there is only this tile, so a trial step compiles it
        return _whole(256, 128, 128, 8, 3)
    size = min(max(power_of_2(most), 8), 32 if tokens <= 32 else 64)
    return _whole(size, 128, 128, 4, 4 if size <= 16 else 3)


def _tile(x: Tensor, tokens: int, height: int, width: int, may_split: bool) -> Tile:
    """A tile of 64 rows without slices uses SM90's `wgmma`, which reads x straight from shared memory."""
    padded, is_tall = max(power_of_2(tokens), 8), height > LONG
    if x.itemsize == 4:
        return _FP32
    if capability(x.device) != 90:
        return _sliced(padded, 32, 4, 3) if tokens <= FEW_TOKENS else _whole(min(padded, 64), 64, 128, 4, 3)
    if tokens <= FEW_TOKENS:
        if may_split and width > LONG:
            return _whole(8, 64, 512, 4, 3) if tokens <= 8 else _whole(16, 64, 256, 4, 4)
        if is_tall:
            return _sliced(8, 32, 4, 3) if tokens <= 8 else _whole(16, 64, 256, 4, 4)
        return _sliced(16, 32, 8, 3) if may_split and tokens > 8 else _sliced(padded, 32, 4, 4)
    if tokens <= 32:
        if may_split or is_tall:
            return _whole(32, 64, 256, 4, 3 if is_tall else 4)
        return _whole(32, 64, 512, 4, 3)
    if tokens > 128 or (tokens > 64 and (may_split or is_tall)):
        return _whole(128, 128, 128, 8, 4)
    if is_tall or may_split:
        return _whole(64, 64, 128, 4, 3 if is_tall else 4)
    return _whole(64, 64, 256 if tokens <= 64 else 128, 4, 4)

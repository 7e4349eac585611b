"""Chooses the tile for `tma_matmul`, where that is faster than `matmul` and cuBLAS. Measured on an H200.

It is faster only if all its programs run at once, and keep most of the card busy.
"""

from functools import partial

from torch import Tensor

from nanovllm.ops.kernels.launch import FEW_TOKENS, capability, cdiv, count_sms, power_of_2
from nanovllm.ops.kernels.matmul.gemm_tiles import LARGE, Tile
from nanovllm.ops.types import Weight

MOST_TOKENS = 64
MOST_SPLITS = 6  # the next norm reads a partial sum for each

_prefetching = partial(Tile, uses_tma=True, prefetches=True)
# Each with the number of its programs that fit in an SM's shared memory.
_GATED = [(_prefetching(16, 32, 256, 2, 3), 5), (_prefetching(16, 64, 256, 4, 3), 3)]
_DEEP = _prefetching(16, 64, 256, 4, 6), 1
_SHALLOW = _prefetching(16, 64, 128, 4, 6), 2


def choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    (tokens, width), height = x.shape, weight.data.shape[0]
    if tokens > MOST_TOKENS or x.itemsize != 2 or weight.format:
        return None
    if capability(x.device) not in (0, 90) or width % 8 or (x.data_ptr() | weight.data.data_ptr()) % 16:
        return None  # TMA needs each row to start at a multiple of 16 bytes
    sms, is_few, is_large = count_sms(x.device), tokens <= FEW_TOKENS, height * width > LARGE
    if gated:
        fitting = (tile for tile, n in _GATED if 0.9 * n * sms <= cdiv(height, tile.rows) <= n * sms)
        return next(fitting, None) if is_few and is_large else None
    if is_few and may_split:
        deep = _split(*_DEEP, height, width, sms)
        fits_its_stages = deep and deep.span(width) <= deep.depth * deep.stages
        return deep if fits_its_stages else _split(*_SHALLOW, height, width, sms)
    plain = Tile(max(power_of_2(tokens), 16), 64, 256, 4, 4 if tokens <= 32 else 3, uses_tma=True)
    tile = _split(plain, 1, height, width, sms) if may_split else plain
    return tile if is_large and tile and 0.7 * sms <= cdiv(height, tile.rows) * tile.splits <= sms else None


def _split(tile: Tile, programs_per_sm: int, height: int, width: int, sms: int) -> Tile | None:
    """With as many splits as can run at once. None if even the unsplit programs cannot."""
    if not (most := min(programs_per_sm * sms // cdiv(height, tile.rows), MOST_SPLITS)):
        return None
    return tile._replace(splits=cdiv(width, tile._replace(splits=most).span(width)))  # so that none is empty

"""Chooses the tile sizes for gemm.py, or cuBLAS where that is faster. Measured on an H200."""

from itertools import product

from torch import Tensor

from nanovllm.ops.kernels.launch import FEW_TOKENS, capability, cdiv, count_sms, power_of_2
from nanovllm.ops.kernels.matmul.operands import Tile
from nanovllm.ops.quantize import FP8_BLOCK
from nanovllm.ops.tiled import SMALL_SMS
from nanovllm.ops.types import Weight

MANY_TOKENS = 256  # with more tokens than this, a matmul is compute-bound
LARGE = 2**23  # a matrix with more weights than this is bound by bandwidth, not by latency
SHORT = 8192  # a matrix with at most this many rows has hardly a program for each SM

# For 16-bit weights on SM90. Each is one more kernel to compile for each matrix, so there are few.
_SMALL_TILES = [Tile(32, 64, 128, 4, 6), Tile(64, 64, 128, 4, 6)]
_SMALL_GATED_TILE = Tile(64, 128, 128, 8, 4)


def choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    """None if cuBLAS is faster."""
    (tokens, width), height, is_fp8 = x.shape, weight.data.shape[0], weight.format is not None
    if tokens > MANY_TOKENS:
        return None
    sm = capability(x.device)
    streaming = _streaming_tile(x, tokens, height, weight, may_split)
    shapes = [streaming] if is_fp8 else []
    if not is_fp8 and x.itemsize == 2 and sm in (0, 90):
        shapes = [*_SMALL_TILES, _SMALL_GATED_TILE] if gated else _SMALL_TILES
    splits = [n for n in (4, 3, 2) if width >= 2 * n * FP8_BLOCK]
    # Small matmuls are latency-bound. Pick the largest grid that runs in one wave (a program for each SM).
    # A large matrix that is split for more than a few tokens beats cuBLAS only if that wave is nearly full.
    is_large = may_split and not is_fp8 and tokens > FEW_TOKENS and height * width > LARGE
    most = count_sms(x.device)
    least = 0.95 * most if is_large else 0
    for count, shape in product(splits if may_split else [1], shapes):
        if least <= count * cdiv(tokens, shape.tokens) * cdiv(height, shape.rows) <= most:
            return shape._replace(splits=count)
    saves_a_kernel = gated and tokens <= 64 and x.itemsize == 2 and sm == 90  # that of the activation
    return streaming if is_fp8 or tokens <= FEW_TOKENS or saves_a_kernel else None


def unsplit_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    """The best tile without split-K, even if it `may_split` or cuBLAS would be faster. Never None."""
    return choose_tile(x, weight, gated) or _streaming_tile(x, len(x), len(weight.data), weight)


def expert_tile(x: Tensor, tokens: int, down: Weight, width: int) -> Tile:
    """For either matrix of an expert, which has `width` input channels."""
    (count, height, _), is_fp8 = down.shape, down.format is not None
    if not is_fp8 and x.itemsize == 2 and tokens <= FEW_TOKENS:
        return Tile(16, 64, 64, 4, 5) if width % 128 else Tile(16, 64, 128, 4, 3)
    if not is_fp8 and x.itemsize == 2 and capability(x.device) == 90:
        return Tile(64, 128, 64, 4, 4) if tokens <= 64 else Tile(128, 256, 64, 8, 4)
    return _streaming_tile(x, tokens, count * height, down)


def _streaming_tile(x: Tensor, tokens: int, height: int, weight: Weight, may_split: bool = False) -> Tile:
    """A tile that reads the weights at full memory bandwidth.

    `tokens` is the number of tokens for each matrix, and `height` the total rows of all matrices.

    A short matrix gets enough pipeline stages to fill half of an SM90's shared memory. With fewer stages,
    too many of the programs that start early (see launch.py) land on the first SMs that become idle.
    """
    is_short, is_fp8, sm = height <= SHORT, weight.format is not None, capability(x.device)
    if x.itemsize == 4:
        return Tile(16, 32, 64, 4, 2)
    if tokens <= FEW_TOKENS and sm in SMALL_SMS:  # two programs fit on an SM
        return Tile(16, 64, 128, 4, 4 if is_fp8 else 3)
    if tokens <= FEW_TOKENS and not (is_fp8 or is_short) and sm == 90:
        return Tile(16, 32, 128, 2, 6)
    if tokens <= FEW_TOKENS:
        return Tile(16, 64, 128, 4, (2 if is_short and sm == 90 else 1) * (6 if is_fp8 else 4))
    if sm != 90:
        return Tile(64, 64, 64, 4, 4)
    if not is_fp8:
        if tokens <= 64:
            return Tile(32, 64, 128, 4, 3) if tokens <= 32 else Tile(64, 64, 64, 4, 4)
        if tokens <= MANY_TOKENS:
            return Tile(128, 128, 64, 8, 6) if is_short else Tile(64, 128, 64, 4, 4)
        return Tile(128, 256, 64, 8, 4)
    return _unpacking_tile(tokens, height, may_split)


def _unpacking_tile(tokens: int, height: int, may_split: bool) -> Tile:
    """For FP8 weights on SM90, with more than a few tokens.

    Four warps mostly either unpack or multiply. So an SM needs eight, or several programs with few stages.
    """
    is_short = height <= SHORT
    if tokens <= 64 and may_split and height > 2048:
        return Tile(power_of_2(tokens), 128, 128, 8, 6)
    if tokens <= 32:
        return Tile(32, 64, 128, 4, 8 if is_short else 4)
    if tokens <= 64:
        return Tile(64, 64, 128, 4, 6 if is_short else 3)
    if tokens <= 128 and is_short and not may_split:
        return Tile(128, 64, 128, 4, 4)
    if 128 < tokens <= 192 and not may_split:  # three tiles of 64 have less padding than two of 128
        return Tile(64, 64, 128, 4, 3)
    return Tile(128, 128, 128, 8, 4)

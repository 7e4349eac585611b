"""Which kernels multiply by a weight. 4-bit weights have their own, which take the same arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from nanovllm.ops.int4 import INT4
from nanovllm.ops.kernels import elementwise
from nanovllm.ops.kernels.matmul import gemm, gemm_tiles, matvec, tma_matmul, tma_tiles
from nanovllm.ops.kernels.matmul.gemm_tiles import Tile
from nanovllm.ops.kernels.matmul.int4 import int4_codes, int4_matmul, int4_tiles
from nanovllm.ops.mxfp4 import is_mxfp4
from nanovllm.ops.types import Weight


class Family(NamedTuple):
    matvec: Callable[..., None]
    matmul: Callable[..., None]
    choose_tile: Callable[..., Tile | None]
    expert_tile: Callable[..., Tile]
    dequantize: Callable[..., Tensor]


def _choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    arguments = x, weight, gated, may_split
    return tma_tiles.choose_tile(*arguments) or gemm_tiles.choose_tile(*arguments)


def _matmul(out: Tensor, x: Tensor, weight: Weight, tile: Tile, **options: Any) -> None:
    kernel = tma_matmul if tile.uses_tma else gemm
    kernel.matmul(out, x, weight, tile, **options)


_FLOAT = Family(matvec.matvec, _matmul, _choose_tile, gemm_tiles.expert_tile, elementwise.dequantize)
_INT4 = Family(
    int4_matmul.matvec,
    int4_matmul.matmul,
    int4_tiles.choose_tile,
    int4_tiles.expert_tile,
    int4_codes.dequantize,
)


def family_of(weight: Weight) -> Family:
    return _INT4 if weight.format is INT4 or is_mxfp4(weight) else _FLOAT

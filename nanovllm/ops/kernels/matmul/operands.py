"""What the launcher of each matmul kernel is given."""

from typing import NamedTuple

from torch import Tensor

from nanovllm.ops.kernels.elementwise import normalize
from nanovllm.ops.kernels.launch import cdiv
from nanovllm.ops.types import Norm, Residual, Weight


class Tile(NamedTuple):
    """The part of a matmul that one program computes, and how."""

    tokens: int
    rows: int  # of the weight
    depth: int  # input channels at a time
    warps: int
    stages: int = 3  # of Triton's pipeline
    kernel: str = "gemm"  # a key of LAUNCHERS in dispatch.py
    splits: int = 1  # split-K: this many programs divide the input channels, and each writes a partial sum
    prefetches: bool = False  # only with TMA: it loads its first weights while the kernel before still runs
    # Only for 4-bit weights: this many warps each take their own `depth` input channels, instead of dividing
    # the rows. So a matrix with few rows can still fill the GPU.
    slices: int = 1

    def span(self, width: int) -> int:
        """The input channels of each split. The last split may have fewer."""
        return cdiv(width, self.depth * self.splits) * self.depth


class Matmul(NamedTuple):
    """out = norm(x) @ weight.T + bias.

    With split-K, `out` has `tile.splits` consecutive rows for each token, which the caller must sum.
    With experts, it may have several consecutive rows for each row of x.
    """

    out: Tensor
    x: Residual
    weight: Weight
    tile: Tile
    norm: Norm | None = None
    gated: bool = False  # the weight is the gate matrix above the up matrix, and its activation joins them
    add_scale: float | None = None  # if given, out += add_scale * the result
    chosen: Tensor | None = None  # for ungrouped experts: expert chosen[i] computes row i of `out`
    counts: Tensor | None = None  # for grouped ones: expert e computes the rows members[e, :counts[e]]
    members: Tensor | None = None

    def normalized(self) -> Tensor:
        return normalize(self.x, self.norm) if self.norm else self.x.hidden

    def before_norm(self) -> tuple[Tensor, Tensor | None, float]:
        """For a kernel that can apply the norm itself: x, and the weight and eps of any norm that is due."""
        if self.norm and not self.x.pending:
            return self.x.hidden, *self.norm
        return self.normalized(), None, 0.0  # the addition needs a kernel anyway, which normalizes too

    def sizes(self) -> tuple[int, int, int, int]:
        """The token tiles, the tokens, the results for each row of x, and the experts.

        With experts the first is an upper bound, because each expert's last tile may be only partly full.
        """
        results, experts = len(self.out) // self.tile.splits, 1 if self.counts is None else len(self.counts)
        tiles = cdiv(results, self.tile.tokens) + min(experts, results) - 1
        tokens = results if self.members is None else self.members.shape[1]
        return tiles if self.chosen is None else results, tokens, results // len(self.x.hidden), experts

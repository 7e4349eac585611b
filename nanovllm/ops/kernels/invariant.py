"""The Triton ops for `batch_invariant=True`: the usual kernels, launched so that no sum changes its order.

A matmul always runs our kernel, with no split-K. Its tile may still follow the batch, because every tile
adds up the input channels in the same order. Attention runs one compiled kernel for prefill and decode, over
a token's whole context. The other kernels have a program for each token, so they are invariant as they are.
"""

from functools import partial

import torch
from torch import Tensor

from nanovllm.ops.kernels.attention.attend import attend
from nanovllm.ops.kernels.elementwise import add_normalized, flush
from nanovllm.ops.kernels.matmul.gemm_tiles import unsplit_tile
from nanovllm.ops.kernels.triton_ops import TritonOps
from nanovllm.ops.tiled import INVARIANT_ROWS
from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Residual


class InvariantOps(TritonOps):
    # The number of warps sets the order of the sums in the query and key norms.
    rope_and_store = staticmethod(partial(TritonOps.rope_and_store, warps=4))
    choose_tile = staticmethod(unsplit_tile)

    @staticmethod
    def groups(tokens: int, experts: Experts) -> bool:
        return True

    # A norm that finishes a pending addition sees the sum unrounded. Only some steps would flush before it,
    # such as those with images. So nothing is left pending.
    def add_normalized(self, x: Residual, term: Residual, norm: Norm, scale: Tensor | None = None) -> None:
        add_normalized(x, term, norm, scale)
        flush(x)

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        super().add_experts(x, inputs, experts, scale)
        flush(x)

    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """The tiles come from `InvariantTiler`, so the decode tiles have the form of prefill tiles."""
        out = torch.empty_like(q)
        for tiles in batch.tiles.prefill, batch.tiles.decode:
            attend(q, cache, batch, tiles, INVARIANT_ROWS, window, sinks, out, invariant=True)
        return out.flatten(1)

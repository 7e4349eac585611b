"""The Triton ops for `batch_invariant=True`: the usual kernels, launched so that no sum changes its order.

A matmul always runs our kernel, with no split-K. Its tile may still follow the batch, because every tile
adds up the input channels in the same order. Attention runs one compiled kernel for prefill and decode, over
a token's whole context. The other kernels have a program for each token, so they are invariant as they are.
"""

from functools import partial

import torch
from torch import Tensor

from nanovllm.ops.kernels.attention.attend import attend
from nanovllm.ops.kernels.elementwise import add_normalized, flush, normalize
from nanovllm.ops.kernels.matmul.experts import run_experts
from nanovllm.ops.kernels.matmul.gemm import matmul
from nanovllm.ops.kernels.matmul.gemm_tiles import unsplit_tile
from nanovllm.ops.kernels.triton_ops import TritonOps
from nanovllm.ops.tiled import INVARIANT_ROWS
from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Residual, Weight


class InvariantOps(TritonOps):
    # The number of warps sets the order of the sums in the query and key norms.
    rope_and_store = staticmethod(partial(TritonOps.rope_and_store, warps=4))

    def linear(self, x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
        out = x.new_empty(len(x), weight.shape[0] // (2 if gated else 1))
        matmul(out, x, weight, unsplit_tile(x, weight, gated), norm=norm, gated=gated)
        return out

    def norm_linear(self, x: Residual, norm: Norm, weight: Weight, gated: bool = False) -> Tensor:
        if x.pending:
            return self.linear(normalize(x, norm), weight, gated=gated)
        return self.linear(x.hidden, weight, norm, gated)

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        flush(x)
        matmul(x.hidden, inputs, weight, unsplit_tile(inputs, weight), add_scale=scale)

    def project(self, inputs: Tensor, weight: Weight) -> Residual:
        return Residual(self.linear(inputs, weight))

    def add_normalized(self, x: Residual, term: Residual, norm: Norm, scale: Tensor | None = None) -> None:
        """A norm that finishes an addition sees the sum unrounded. Only some steps would flush before it."""
        add_normalized(x, term, norm, scale)
        flush(x)

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        logits = self.linear(inputs.to(experts.router.data.dtype), experts.router)
        flush(x)
        x.pending = run_experts(inputs, logits, experts, scale, grouped=True)

    def project_experts(self, x: Residual, router_norm: Norm, norm: Norm, experts: Experts) -> Residual:
        logits = self.norm_linear(x, router_norm, experts.router)
        terms = run_experts(normalize(x, norm), logits, experts, 1.0, grouped=True)
        return Residual(torch.empty_like(x.hidden), terms._replace(replaces=True))

    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """The tiles come from `InvariantTiler`, so the decode tiles have the form of prefill tiles."""
        out = torch.empty_like(q)
        for tiles in batch.tiles.prefill, batch.tiles.decode:
            attend(q, cache, batch, tiles, INVARIANT_ROWS, window, sinks, out, invariant=True)
        return out.flatten(1)

"""The ops that multiply by a weight."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.kernels.activations import gated_product
from nanovllm.ops.kernels.elementwise import PendingAdd, flush, normalize
from nanovllm.ops.kernels.matmul import dispatch, w8a8
from nanovllm.ops.kernels.matmul.experts import run_experts
from nanovllm.ops.kernels.matmul.operands import Matmul, Tile
from nanovllm.ops.quantize import rounds_inputs
from nanovllm.ops.types import Experts, Norm, Residual, Weight


class LinearOps:
    choose_tile = staticmethod(dispatch.choose_tile)

    @staticmethod
    def groups(tokens: int, experts: Experts) -> bool:
        """Grouping reads each expert only once, but is slower to start. It pays if choices often coincide.

        Quantized experts have not been timed ungrouped, so for several tokens they are always grouped.
        """
        is_sparse = 8 * tokens * experts.top_k <= len(experts.down.data)
        return tokens > 1 and not (is_sparse and experts.down.format is None)

    def linear(self, x: Tensor, weight: Weight, *, gated: bool = False) -> Tensor:
        return self.norm_linear(Residual(x), None, weight, gated)

    def norm_linear(self, x: Residual, norm: Norm | None, weight: Weight, gated: bool = False) -> Tensor:
        if tile := self.choose_tile(x.hidden, weight, gated):
            out = x.hidden.new_empty(len(x.hidden), len(weight.data) // (2 if gated else 1))
            dispatch.run(Matmul(out, x, weight, tile, norm, gated))
            return out
        if rounds_inputs(weight, len(x.hidden)):
            y = w8a8.scaled_mm(x, norm, weight)
        else:
            inputs = normalize(x, norm) if norm else x.hidden
            y = F.linear(inputs, dispatch.values(weight, inputs), weight.bias)
        return gated_product(y, weight.activation) if gated else y

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        """These matrices have too few output channels to fill the GPU, so split-K is used where it helps.

        Its partial sums are left pending. The next norm's kernel adds them, so they need no kernel.
        """
        flush(x)
        tile = self.choose_tile(inputs, weight, may_split=weight.bias is None)
        if tile and tile.splits > 1:
            x.pending = PendingAdd(_partial_sums(inputs, weight, tile), scale)
        elif tile:
            dispatch.run(Matmul(x.hidden, Residual(inputs), weight, tile, add_scale=scale))
        elif rounds_inputs(weight, len(inputs)):  # torch's FP8 matmul cannot add
            x.pending = PendingAdd(self.linear(inputs, weight), scale)
        else:
            torch.addmm(x.hidden, inputs, dispatch.values(weight, inputs).T, alpha=scale, out=x.hidden)
            if weight.bias is not None:
                x.hidden.add_(weight.bias, alpha=scale)

    def project(self, inputs: Tensor, weight: Weight) -> Residual:
        if weight.bias is None and not rounds_inputs(weight, len(inputs)):
            tile = self.choose_tile(inputs, weight, may_split=True)
            if tile and tile.splits > 1:
                terms = PendingAdd(_partial_sums(inputs, weight, tile), replaces=True)
                return Residual(inputs.new_empty(len(inputs), len(weight.data)), terms)
        return Residual(self.linear(inputs, weight))

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        logits = self.linear(inputs.to(experts.router.data.dtype), experts.router)
        flush(x)
        terms, shares = run_experts(inputs, None, logits, experts, self.groups(len(inputs), experts))
        x.pending = PendingAdd(terms, scale, shares)

    def project_experts(self, x: Residual, router_norm: Norm, norm: Norm, experts: Experts) -> Residual:
        logits = self.norm_linear(x, router_norm, experts.router)  # nothing is pending in x after this
        if self.groups(len(x.hidden), experts):
            terms, shares = run_experts(normalize(x, norm), None, logits, experts, grouped=True)
        else:
            terms, shares = run_experts(x.hidden, norm, logits, experts, grouped=False)
        return Residual(torch.empty_like(x.hidden), PendingAdd(terms, shares=shares, replaces=True))


def _partial_sums(inputs: Tensor, weight: Weight, tile: Tile) -> Tensor:
    sums = inputs.new_empty(len(inputs) * tile.splits, len(weight.data), dtype=torch.float32)
    dispatch.run(Matmul(sums, Residual(inputs), weight, tile))
    return sums

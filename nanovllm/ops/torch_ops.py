"""All of `Ops` in PyTorch: the reference ops, and those that only some models or some steps use."""

import torch
from torch import Tensor

from nanovllm.ops import deltanet, edits
from nanovllm.ops.quantize import quantize_heads, quantize_rows, rounds_inputs
from nanovllm.ops.reference import ACTIVATIONS, ReferenceOps
from nanovllm.ops.types import Experts, Norm, Residual, Weight


class TorchOps(ReferenceOps):
    gated_delta_rule = staticmethod(deltanet.gated_delta_rule)
    edit_logits = staticmethod(edits.edit_logits)
    logprobs = staticmethod(edits.logprobs)

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        rounded = quantize_rows(x).values(x.dtype) if rounds_inputs(weight, len(x)) else x
        return super().matmul(rounded, weight)

    def project(self, inputs: Tensor, weight: Weight) -> Residual:
        return Residual(self.linear(inputs, weight))

    def project_experts(self, x: Residual, router_norm: Norm, norm: Norm, experts: Experts) -> Residual:
        logits, mixed = self.norm_linear(x, router_norm, experts.router), Residual(torch.zeros_like(x.hidden))
        self.add_experts(mixed, self.normalize(x, norm), experts, 1.0, logits)
        return mixed

    def add_normalized(self, x: Residual, term: Residual, norm: Norm, scale: Tensor | None = None) -> None:
        x.hidden.add_(self.normalize(term, norm))
        if scale is not None:
            x.hidden.mul_(scale)

    def gelu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return ACTIVATIONS["gelu"](gate, x)

    def look_up(self, table: Tensor, token_ids: Tensor) -> Tensor:
        return table[token_ids.cpu()].to(token_ids.device)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    def write_cache(
        self, stored: Tensor, scales: Tensor | None, blocks: Tensor, offsets: Tensor, x: Tensor
    ) -> None:
        if scales is None:
            return super().write_cache(stored, scales, blocks, offsets, x)
        codes, scales[blocks, :, offsets] = quantize_heads(x, stored.dtype)
        # torch cannot index FP8 tensors on every device, so they go as bytes.
        stored.view(torch.uint8)[blocks, :, offsets] = codes.view(torch.uint8)

    def read_cache(self, stored: Tensor, scales: Tensor | None, blocks: Tensor, offsets: Tensor) -> Tensor:
        if scales is None:
            return super().read_cache(stored, scales, blocks, offsets)
        codes = stored.view(torch.uint8)[blocks, :, offsets].view(stored.dtype)
        return codes.float() * scales[blocks, :, offsets][..., None]

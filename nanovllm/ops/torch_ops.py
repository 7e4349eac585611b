"""All of `Ops` in PyTorch: the reference ops, and a quantized KV cache, recurrent layers and logit edits."""

import torch
from torch import Tensor

from nanovllm.ops import deltanet, edits
from nanovllm.ops.quantize import quantize_heads
from nanovllm.ops.reference import ReferenceOps


class TorchOps(ReferenceOps):
    gated_delta_rule = staticmethod(deltanet.gated_delta_rule)
    edit_logits = staticmethod(edits.edit_logits)
    logprobs = staticmethod(edits.logprobs)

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

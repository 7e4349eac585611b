"""The PyTorch ops for `batch_invariant=True`: the reference ops, called on one token at a time.

PyTorch chooses how to order a sum from the shapes of its inputs, and makes no promise about that choice.
Here every call has the shapes that it would have if its token were alone, so the batch cannot affect it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nanovllm.ops import reference
from nanovllm.ops.quantize import dequantize
from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Residual, Rotary, SamplingTensors, Weight


class TokenByToken:
    def __getattr__(self, name: str) -> Any:
        return getattr(reference, name)

    def normalize(self, x: Residual, norm: Norm) -> Tensor:
        return torch.cat([reference.rms_norm(token, norm) for token in _each(x.hidden)])

    def linear(self, x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
        weight = _unquantized(weight, x.dtype)
        return torch.cat([reference.linear(token, weight, norm, gated) for token in _each(x)])

    def norm_linear(self, x: Residual, norm: Norm, weight: Weight, gated: bool = False) -> Tensor:
        return self.linear(x.hidden, weight, norm, gated)

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        weight = _unquantized(weight, inputs.dtype)
        for hidden, token in zip(x.hidden.split(1), _each(inputs)):
            reference.add_linear(Residual(hidden), token, weight, scale)

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        for hidden, token in zip(x.hidden.split(1), _each(inputs)):
            reference.add_experts(Residual(hidden), token, experts, scale)

    def rope_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
        queries = [
            reference.rope_and_store(token, rotary, cache, batch._replace(positions=position, slots=slot))
            for token, position, slot in zip(_each(qkv), batch.positions.split(1), batch.slots.split(1))
        ]
        return torch.cat(queries)

    def attention(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """Each token becomes a chunk of its own, as if it were being decoded."""
        chunks = [
            (row, first + i, 1, length - count + i + 1)
            for row, first, count, length in batch.chunks.tolist()
            for i in range(count)
        ]
        return reference.attention(q, cache, batch._replace(chunks=torch.tensor(chunks)))

    def sample(self, logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
        rows = zip(_each(logits), *(field.split(1) for field in sampling))
        return torch.cat([reference.sample(row, SamplingTensors(*params), filtered) for row, *params in rows])


def _each(x: Tensor) -> Iterator[Tensor]:
    """Each row as a new [1, ...] tensor. A view would not do: its alignment can change a sum's order too."""
    return (row.clone() for row in x.split(1))


def _unquantized(weight: Weight, dtype: torch.dtype) -> Weight:
    """Dequantize once for all tokens."""
    return Weight(dequantize(weight, dtype), bias=weight.bias)

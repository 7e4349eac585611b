"""The PyTorch ops for `batch_invariant=True`: the reference ops, called on one token at a time.

PyTorch chooses how to order a sum from the shapes of its inputs, and makes no promise about that choice.
Here every call has the shapes that it would have if its token were alone, so the batch cannot affect it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nanovllm.ops.torch_ops import TorchOps
from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Residual, Rotary, SamplingTensors, Weight

_PLAIN = TorchOps()


class TokenByTokenOps(TorchOps):
    def normalize(self, x: Residual, norm: Norm) -> Tensor:
        return torch.cat([_PLAIN.normalize(Residual(token), norm) for token in _each(x.hidden)])

    def linear(self, x: Tensor, weight: Weight, *, gated: bool = False) -> Tensor:
        weight = Weight(weight.values(x.dtype), bias=weight.bias)  # dequantize once for all tokens
        return torch.cat([_PLAIN.linear(token, weight, gated=gated) for token in _each(x)])

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        for hidden, term in zip(x.hidden.split(1), _each(self.linear(inputs, weight))):
            hidden.add_(term, alpha=scale)

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        for hidden, token in zip(x.hidden.split(1), _each(inputs)):
            _PLAIN.add_experts(Residual(hidden), token, experts, scale)

    def rope_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
        queries = [
            _PLAIN.rope_and_store(token, rotary, cache, batch._replace(positions=position, slots=slot))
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
        return _PLAIN.attention(q, cache, batch._replace(chunks=torch.tensor(chunks)))

    def sample(self, logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
        rows = zip(_each(logits), *(field.split(1) for field in sampling))
        return torch.cat([_PLAIN.sample(row, SamplingTensors(*params), filtered) for row, *params in rows])


def _each(x: Tensor) -> Iterator[Tensor]:
    """Each row as a new [1, ...] tensor. A view would not do: its alignment can change a sum's order too."""
    return (row.clone() for row in x.split(1))

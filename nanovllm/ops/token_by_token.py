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
        weight = weight._replace(data=weight.values(x.dtype), format=None, scales=None)  # once for all tokens
        return torch.cat([_PLAIN.linear(token, weight, gated=gated) for token in _each(x)])

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        for hidden, term in zip(x.hidden.split(1), _each(self.linear(inputs, weight))):
            hidden.add_(term, alpha=scale)

    def add_experts(
        self, x: Residual, inputs: Tensor, experts: Experts, scale: float, logits: Tensor | None = None
    ) -> None:
        for i, (hidden, token) in enumerate(zip(x.hidden.split(1), _each(inputs))):
            own = None if logits is None else logits[i : i + 1].clone()
            _PLAIN.add_experts(Residual(hidden), token, experts, scale, own)

    def gelu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return torch.cat(list(map(_PLAIN.gelu_gate, _each(x), _each(gate))))

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return torch.cat([_PLAIN.soft_cap(row, cap) for row in _each(logits)])

    def rope_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
        slots = batch.positions if rotary.only_queries else batch.slots  # it then needs none
        queries = [
            _PLAIN.rope_and_store(token, rotary, cache, batch._replace(positions=position, slots=slot))
            for token, position, slot in zip(_each(qkv), batch.positions.split(1), slots.split(1))
        ]
        return torch.cat(queries)

    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Each token becomes a chunk of its own, as if it were being decoded."""
        chunks = [
            (row, first + i, 1, length - count + i + 1)
            for row, first, count, length in batch.chunks.tolist()
            for i in range(count)
        ]
        return _PLAIN.attention(q, cache, batch._replace(chunks=torch.tensor(chunks)), window, sinks)

    def sample(self, logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
        rows = zip(_each(logits), *(field.split(1) for field in sampling))
        return torch.cat([_PLAIN.sample(row, SamplingTensors(*params), filtered) for row, *params in rows])


def _each(x: Tensor) -> Iterator[Tensor]:
    """Each row as a new [1, ...] tensor. A view would not do: its alignment can change a sum's order too."""
    return (row.clone() for row in x.split(1))

"""The expert of a mixture that needs no router, because every token goes through it."""

from dataclasses import dataclass

from torch import Tensor

from nanovllm.ops.types import Ops, Residual, Weight


@dataclass(frozen=True)
class SharedExpert:
    gate_up: Weight
    down: Weight
    share: Weight | None  # [1, hidden_size]: the sigmoid of its result weights the expert's output

    def add(self, ops: Ops, x: Residual, inputs: Tensor) -> None:
        """`down` is linear, so the weight is applied before it, to fewer channels."""
        inner = ops.linear(inputs, self.gate_up, gated=True)
        if self.share:
            inner = ops.sigmoid_gate(inner, ops.linear(inputs, self.share))
        ops.add_linear(x, inner, self.down, 1.0)

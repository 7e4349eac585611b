"""A layer's mixture of experts, which takes the place of its MLP."""

from dataclasses import dataclass

from nanovllm.models.decoder import MLP
from nanovllm.ops.types import Experts, Norm, Ops, Residual, Weight


@dataclass(frozen=True)
class Mixture:
    experts: Experts
    scale: float = 1.0  # of what the routed experts add to x
    shared: MLP | None = None  # an expert that needs no router, because every token goes through it
    shared_gate: Weight | None = None  # [1, hidden_size]: the sigmoid of its result weights the shared expert

    def add(self, ops: Ops, x: Residual, norm: Norm) -> None:
        inputs = ops.normalize(x, norm)
        if self.shared:
            inner = ops.linear(inputs, self.shared.gate_up, gated=True)
            if self.shared_gate:  # `down` is linear, so the weight is applied before it, to fewer channels
                inner = ops.sigmoid_gate(inner, ops.linear(inputs, self.shared_gate))
            ops.add_linear(x, inner, self.shared.down, self.shared.scale)
        ops.add_experts(x, inputs, self.experts, self.scale * self.experts.scale)

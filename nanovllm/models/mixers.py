"""Gated DeltaNet, the recurrent mixer of a hybrid model. docs/hybrid.md explains it."""

from dataclasses import dataclass
from typing import NamedTuple

from nanovllm.ops.deltanet import DeltaRule, States
from nanovllm.ops.types import Batch, Norm, Ops, Residual, Weight


class StateSpec(NamedTuple):
    """A recurrent layer stores one state for each request. The shapes are this rank's."""

    matrices: tuple[int, int, int]  # [heads, key_dim, value_dim], in fp32
    last_inputs: tuple[int, int]  # of the convolution: [taps, channels], in the model's dtype


@dataclass(frozen=True)
class DeltaNet:
    """Each token has queries, keys, values and an output gate (qkvz), and two numbers for each head (ba).

    b sets how strongly the token is written to the head's state, and a sets how much the state forgets.
    """

    qkvz: Weight
    ba: Weight | None  # None if its rows follow those of `qkvz`. They cannot if only `qkvz` is quantized
    rule: DeltaRule
    out: Weight
    key_dim: int

    @property
    def cache_spec(self) -> StateSpec:
        channels, taps = self.rule.conv.shape
        return StateSpec(
            (len(self.rule.log_rate), self.key_dim, len(self.rule.norm.weight)), (taps, channels)
        )

    def add(self, ops: Ops, x: Residual, norm: Norm, states: States, batch: Batch) -> None:
        """x += deltanet(norm(x))."""
        if self.ba is None:
            qkvz, ba = ops.norm_linear(x, norm, self.qkvz).tensor_split([-2 * len(self.rule.log_rate)], 1)
        else:
            qkvz, ba = ops.norm_linear(x, norm, self.qkvz), ops.norm_linear(x, norm, self.ba)
        ops.add_linear(x, ops.gated_delta_rule(qkvz, ba, self.rule, states, batch), self.out, 1.0)

"""Estimates how long a decoding step takes, from the model's shape.

Nothing is timed while the engine runs. So the same calls always get the same steps, and the same rounding.
Only ratios between estimates are used, and those are similar on GPUs of any speed.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from nanovllm.models.config import ModelConfig


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float
    # Latencies of a layer, in seconds: in a step of one token, in any other step, and for each token.
    layer_alone: float
    layer: float
    layer_token: float
    tile_rows: int  # query heads of one request that share a read of its context
    overlaps: bool = True  # it computes while the host plans the next step


GPU = Machine(4.3e12, 680e12, 12e-6, 20e-6, 0.0, 16)  # an H200, with graphs
EAGER_GPU = GPU._replace(layer_alone=250e-6, layer=250e-6)  # bound by Python's launches
CPU = Machine(10e9, 60e9, 500e-6, 500e-6, 100e-6, 1, overlaps=False)


@dataclass(frozen=True)
class StepCost:
    """For one rank's share of a model."""

    machine: Machine
    num_layers: int
    bytes_per_weight: float
    dense_weights: float  # those that every token uses
    expert_weights: float  # of all experts together
    expert_share: float  # of those, the share that one token uses
    kv_bytes_per_token: int
    tokens_per_read: int  # how many tokens of one request share a read of its context
    _known: dict[int, float] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(
        cls,
        model: ModelConfig,
        machine: Machine,
        weight_bytes: int,
        kv_bytes_per_token: int,
        num_ranks: int,
    ) -> "StepCost":
        moe, hidden = model.moe, model.hidden_size
        num_moe_layers = sum(bool(layer.moe) for layer in model.layers)
        attention = 2 * (model.num_heads + model.num_kv_heads) * model.head_dim * hidden
        table = model.vocab_size * hidden
        dense = (
            model.num_layers * attention + (model.num_layers - num_moe_layers) * 3 * hidden * model.mlp_width
        )
        experts = num_moe_layers * moe.num_experts * 3 * hidden * moe.width if moe else 0
        stored = dense + experts + table * (1 if model.tied_embeddings else 2)
        return cls(
            machine,
            model.num_layers,
            bytes_per_weight=weight_bytes * num_ranks / stored,
            dense_weights=(dense + table) / num_ranks,
            expert_weights=experts / num_ranks,
            expert_share=moe.top_k / moe.num_experts if moe else 0.0,
            kv_bytes_per_token=kv_bytes_per_token,
            tokens_per_read=max(machine.tile_rows * model.num_kv_heads // model.num_heads, 1),
        )

    def step(self, num_tokens: int, context_tokens: float) -> float:
        """The seconds of a step that reads the keys and values of `context_tokens`."""
        if num_tokens not in self._known:  # the policy asks many times in each step
            self._known[num_tokens] = self._without_attention(num_tokens)
        attention = context_tokens * self.kv_bytes_per_token / self.machine.bytes_per_second
        return self._known[num_tokens] + attention

    def _without_attention(self, num_tokens: int) -> float:
        machine = self.machine
        # Each token picks its own experts, so more tokens read more of them.
        read = self.dense_weights + self.expert_weights * (1 - (1 - self.expert_share) ** num_tokens)
        reading = read * self.bytes_per_weight / machine.bytes_per_second
        latency = self.num_layers * (machine.layer_alone if num_tokens == 1 else machine.layer)
        # Reading and arithmetic overlap, but not perfectly: together they take less than their sum.
        matmuls = math.hypot(reading, num_tokens * self.arithmetic())
        return latency + self.num_layers * num_tokens * machine.layer_token + matmuls

    def arithmetic(self) -> float:
        """The seconds of one token's matmuls, once there are enough tokens to hide reading the weights."""
        return 2 * (self.dense_weights + self.expert_weights * self.expert_share) / self.machine.flops

"""Estimates how long a decoding step takes, from the model's shape.

Nothing is timed while the engine runs. So the same calls always get the same steps, and the same rounding.
Only ratios between estimates are used, and those are similar on GPUs of any speed.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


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
    dense_bytes: float  # of the weights that every token uses
    expert_bytes: float  # of all experts together
    expert_share: float  # of those, the share that one token uses
    weights_per_token: float  # how many weights one token is multiplied by
    kv_bytes_per_token: int
    tokens_per_read: int  # how many tokens of one request share a read of its context
    _known: dict[int, float] = field(default_factory=dict, init=False, compare=False)

    def step(self, num_tokens: int, context_tokens: float) -> float:
        """The seconds of a step that reads the keys and values of `context_tokens`."""
        if num_tokens not in self._known:  # the policy asks many times in each step
            self._known[num_tokens] = self._without_attention(num_tokens)
        attention = context_tokens * self.kv_bytes_per_token / self.machine.bytes_per_second
        return self._known[num_tokens] + attention

    def _without_attention(self, num_tokens: int) -> float:
        machine = self.machine
        # Each token picks its own experts, so more tokens read more of them.
        read = self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** num_tokens)
        latency = self.num_layers * (machine.layer_alone if num_tokens == 1 else machine.layer)
        # Reading and arithmetic overlap, but not perfectly: together they take less than their sum.
        matmuls = math.hypot(read / machine.bytes_per_second, num_tokens * self.arithmetic())
        return latency + self.num_layers * num_tokens * machine.layer_token + matmuls

    def arithmetic(self) -> float:
        """The seconds of one token's matmuls, once there are enough tokens to hide reading the weights."""
        return 2 * self.weights_per_token / self.machine.flops

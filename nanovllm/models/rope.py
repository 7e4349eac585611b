"""Rotary position embeddings (RoPE).

RoPE rotates the first `width` channels of a head, which in most models is all of them.
Channels i and i + width / 2 form a pair, which is rotated by the angle position * frequencies[i].
A RoPE scaling extends the context by changing the frequencies, and sometimes the magnitude.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from nanovllm.models.fields import FACTOR_RANGE, MAX_SIZE, Fields
from nanovllm.options import checks


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: np.ndarray  # [width / 2]
    max_positions: int
    magnitude: float = 1.0  # of both cosine and sine
    # LongRoPE's second set, for a context of more than `long_after` tokens.
    long_frequencies: np.ndarray | None = None
    long_after: int = 0

    def table(self, length: int, device: torch.device) -> torch.Tensor:
        """[length, width] fp32: the cosines, then the sines.

        An engine never switches frequencies: the keys in the KV cache were rotated with the old ones.
        """
        is_long = self.long_frequencies is not None and length > self.long_after
        frequencies = self.long_frequencies if is_long else self.frequencies
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float32, device=device)
        return torch.cat([angles.cos(), angles.sin()], 1) * self.magnitude


def read_rope(config: Fields, head_dim: int, may_be_partial: bool = False) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`."""
    max_positions = config.size("max_position_embeddings")
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    scaling = scaling.with_defaults(
        rope_type=scaling.get("type", "default"),
        rope_theta=config.get("rope_theta", config.section("rope_parameters").get("rope_theta", 10_000)),
        partial_rotary_factor=config.get("partial_rotary_factor", 1),
        original_max_position_embeddings=config.get("original_max_position_embeddings", max_positions),
    )
    if not may_be_partial:
        scaling.choice("partial_rotary_factor", (1, 1.0))
    width = int(head_dim * (share := scaling.positive("partial_rotary_factor")))
    if width % 2 or not 0 < width <= head_dim:
        expected = f"a share of the head's {head_dim} channels that is an even number"
        raise checks.refuse("'partial_rotary_factor'", expected, share)
    if (theta := scaling.positive("rope_theta")) <= 1:
        raise checks.refuse("'rope_theta'", "above 1", theta)
    plain = Rope(theta ** (-np.arange(0, width, 2) / width), max_positions)
    return _SCALINGS[scaling.choice("rope_type", _SCALINGS)](plain, scaling)


def _linear(plain: Rope, scaling: Fields) -> Rope:
    """Divide all frequencies by `factor`, so the context is that many times as long."""
    factor, original = scaling.positive("factor"), scaling.size("original_max_position_embeddings")
    return Rope(plain.frequencies / factor, max(plain.max_positions, min(int(factor * original), MAX_SIZE)))


def _llama3(plain: Rope, scaling: Fields) -> Rope:
    """Divide low frequencies by `factor`, keep high ones, and interpolate for those between."""
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    rotations = scaling.size("original_max_position_embeddings") * plain.frequencies / (2 * math.pi)
    kept = np.clip((rotations - low) / max(high - low, 1e-9), 0, 1)
    return Rope(plain.frequencies * (kept + (1 - kept) / scaling.positive("factor")), plain.max_positions)


def _yarn(plain: Rope, scaling: Fields) -> Rope:
    """Like `_llama3`, but it interpolates by channel index, and scales the attention scores up slightly."""
    original, half = scaling.size("original_max_position_embeddings"), len(plain.frequencies)
    factor = scaling.positive("factor", plain.max_positions / original)

    def channel_with_rotations(count: float) -> float:
        """The fractional index of the channel that makes `count` rotations over the original context."""
        frequency = 2 * math.pi * count / original
        return -half * math.log(frequency) / math.log(scaling.positive("rope_theta"))

    def mscale(strength: float) -> float:
        """YaRN's factor for the cosines and sines."""
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = channel_with_rotations(scaling.positive("beta_fast", 32))
    last = channel_with_rotations(scaling.positive("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = float(math.floor(first)), float(math.ceil(last))
    first, last = max(first, 0), min(last, 2 * half - 1)
    slowed = np.clip((np.arange(half) - first) / (last - first or 0.001), 0, 1)
    magnitude = mscale(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        magnitude = mscale(scaling.positive("mscale")) / mscale(scaling.positive("mscale_all_dim"))
    return Rope(
        plain.frequencies * (1 - slowed + slowed / factor),
        # People who add YaRN to a config often leave max_position_embeddings as it was.
        max(plain.max_positions, min(int(factor * original), MAX_SIZE)),
        scaling.positive("attention_factor", magnitude),
    )


def _longrope(plain: Rope, scaling: Fields) -> Rope:
    """Each channel has its own divisor."""

    def divided_by(key: str) -> np.ndarray:
        name = scaling.name(key)
        divisors = [checks.number(f"each of {name}", value, *FACTOR_RANGE) for value in scaling.list_of(key)]
        if len(divisors) != len(plain.frequencies):
            raise ValueError(f"{name} needs {len(plain.frequencies)} numbers, not {len(divisors)}")
        return plain.frequencies / divisors

    original = scaling.size("original_max_position_embeddings")
    factor = scaling.positive("factor", plain.max_positions / original)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    magnitude = scaling.positive("attention_factor", magnitude)
    short, long = divided_by("short_factor"), divided_by("long_factor")
    return Rope(short, plain.max_positions, magnitude, long_frequencies=long, long_after=original)


_SCALINGS: dict[str, Callable[[Rope, Fields], Rope]] = {
    "default": lambda plain, scaling: plain,
    "dynamic": lambda plain, scaling: plain,  # it scales only beyond max_positions, where we stop
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}

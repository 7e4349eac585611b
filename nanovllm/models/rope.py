"""Rotary position embeddings (RoPE).

RoPE rotates the first `width` channels of a head, which in most models is all of them.
Channels i and i + width / 2 form a pair, which is rotated by the angle position * frequencies[i].
A RoPE scaling extends the context by changing the frequencies, and sometimes the magnitude.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field

from nanovllm.models.config import Rope
from nanovllm.models.fields import FACTOR_RANGE, MAX_SIZE, Fields
from nanovllm.options import checks

_Divisors = list[Annotated[checks.Number, Field(ge=FACTOR_RANGE[0], le=FACTOR_RANGE[1])]]


class _Scaled(NamedTuple):
    frequencies: np.ndarray  # [width / 2]
    max_positions: int
    magnitude: float = 1.0

    def lengthened_to(self, length: float) -> int:
        """People who add a scaling to a config often leave max_position_embeddings as it was."""
        return max(self.max_positions, min(int(length), MAX_SIZE))


def rope_table(rope: Rope, length: int, device: torch.device) -> torch.Tensor:
    """[length, width] fp32: the cosines, then the sines."""
    positions = torch.arange(length, dtype=torch.float32, device=device)
    angles = positions[:, None] * torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    return torch.cat([angles.cos(), angles.sin()], 1) * rope.magnitude


def rope_settings(config: Fields) -> Fields:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`.

    A file that was edited by hand may have all three. Then `rope_scaling` wins, key by key.
    """
    sections = map(config.section, ("rope_scaling", "rope_parameters"))
    old, new = (each.with_defaults(rope_type=each.get("type")) for each in sections)
    outer = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
    both = old.with_defaults(**new.values) if old.values else new
    return both.with_defaults(**{key: config.get(key) for key in outer})


def read_rope(config: Fields, head_dim: int, may_be_partial: bool = False) -> tuple[Rope, int]:
    """Also returns the longest context."""
    max_positions = config.size("max_position_embeddings")
    scaling = rope_settings(config).with_defaults(
        original_max_position_embeddings=max_positions,
        max_model_len=config.get("max_model_len"),
        rope_theta=1e4,
    )
    # This type turns the fastest pairs of a plain RoPE over the whole head, and leaves the others.
    is_proportional = scaling.get("rope_type") == "proportional"
    if not (may_be_partial or is_proportional):
        scaling.choice("partial_rotary_factor", (1, 1.0), 1)
    width = int(head_dim * (share := scaling.positive("partial_rotary_factor", 1)))
    if width % 2 or not 0 < width <= head_dim:
        expected = f"a share of the head's {head_dim} channels that is an even number"
        raise checks.refuse("'partial_rotary_factor'", expected, share)
    if (theta := scaling.positive("rope_theta")) <= 1:
        raise checks.refuse("'rope_theta'", "above 1", theta)
    frequencies = theta ** (-np.arange(0, width, 2) / (head_dim if is_proportional else width))
    scale = _SCALINGS[scaling.choice("rope_type", _SCALINGS, "default")]
    scaled = scale(_Scaled(frequencies, max_positions), scaling)
    rope = Rope(tuple(scaled.frequencies.tolist()), scaled.magnitude, is_proportional and width < head_dim)
    return rope, scaled.max_positions


def _linear(plain: _Scaled, scaling: Fields) -> _Scaled:
    """Divide all frequencies by `factor`, so the context is that many times as long."""
    factor, original = scaling.positive("factor"), scaling.size("original_max_position_embeddings")
    return _Scaled(plain.frequencies / factor, plain.lengthened_to(factor * original))


def _llama3(plain: _Scaled, scaling: Fields) -> _Scaled:
    """Divide low frequencies by `factor`, keep high ones, and interpolate for those between."""
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    rotations = scaling.size("original_max_position_embeddings") * plain.frequencies / (2 * math.pi)
    kept = np.clip((rotations - low) / max(high - low, 1e-9), 0, 1)
    return _Scaled(plain.frequencies * (kept + (1 - kept) / scaling.positive("factor")), plain.max_positions)


def _yarn(plain: _Scaled, scaling: Fields) -> _Scaled:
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
    frequencies = plain.frequencies * (1 - slowed + slowed / factor)
    length = plain.lengthened_to(factor * original)
    return _Scaled(frequencies, length, scaling.positive("attention_factor", magnitude))


def _longrope(plain: _Scaled, scaling: Fields) -> _Scaled:
    """Each channel has its own divisor, from one list for the original context and another for a longer one.

    An engine never switches lists, because the keys in the KV cache were rotated with the old one. So if
    they differ, the context stays the original one, unless `max_model_len` asks for more.
    """

    def divided_by(key: str) -> np.ndarray:
        if len(divisors := scaling.list_of(key, _Divisors)) != len(plain.frequencies):
            raise checks.refuse(
                f"the length of {scaling.name(key)}", str(len(plain.frequencies)), len(divisors)
            )
        return plain.frequencies / divisors

    original = scaling.size("original_max_position_embeddings")
    factor = scaling.positive("factor", plain.max_positions / original)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    magnitude = scaling.positive("attention_factor", magnitude)
    short, long = divided_by("short_factor"), divided_by("long_factor")
    if scaling.size("max_model_len", 1) > original or np.array_equal(short, long):
        return _Scaled(long, plain.max_positions, magnitude)
    return _Scaled(short, min(original, plain.max_positions), magnitude)


_SCALINGS: dict[str, Callable[[_Scaled, Fields], _Scaled]] = {
    "default": lambda plain, scaling: plain,
    "dynamic": lambda plain, scaling: plain,  # it scales only beyond max_positions, where we stop
    "proportional": lambda plain, scaling: plain._replace(
        frequencies=plain.frequencies / scaling.positive("factor", 1)
    ),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}

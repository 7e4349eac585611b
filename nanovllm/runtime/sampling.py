"""The running requests' sampling parameters, in one NumPy array, so that a step needs no loop over them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nanovllm.ops.interface import SamplingTensors
from nanovllm.step import Admission

_PARAMS = np.dtype([
    ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("noise_key", "i8"),
    ("filtered", "?"),  # it uses top-k, top-p or min-p
    ("penalized", "?"), ("presence", "f4"), ("frequency", "f4"), ("repetition", "f4"),
    ("prompt_length", "i4"),
    ("min_length", "i4"),  # it may not sample a stop token while it is shorter than this
    ("logprobs", "i4"),  # how many alternatives to report, or -1 for no log-probabilities at all
    ("process_until", "i4"),  # it needs the LogitsProcessor while it is shorter than this
], align=True)  # fmt: skip
_LARGE = 1e20  # parameters are clamped to this: a larger one has the same effect, and could overflow fp32
_MAX_LENGTH = 2**31 - 1
# A token's seed is noise_key + position * this. It is 2**64 / the golden ratio, which spreads seeds evenly.
_NOISE_STRIDE = np.int64(0x9E3779B97F4A7C15 - 2**64)


class SampleRows(NamedTuple):
    """The requests that sample in a step. Each field has an entry for each of them."""

    rows: np.ndarray
    lengths: np.ndarray  # how many tokens each has so far
    params: np.ndarray  # their entries of SamplingStates.params

    @property
    def filtered(self) -> bool:
        """Whether any uses top-k, top-p or min-p."""
        return bool(np.count_nonzero(self.params["filtered"]))

    @property
    def need_processing(self) -> bool:
        """Whether any has penalties, asks for log-probabilities, or has not reached its min_tokens."""
        return bool(np.count_nonzero(self.lengths < self.params["process_until"]))

    def tensors(self) -> SamplingTensors:
        params = self.params
        noise = (params["noise_key"] + self.lengths * _NOISE_STRIDE).view(np.int32)  # overflow is intended
        return SamplingTensors(
            params["temperature"], params["top_p"], params["min_p"], params["top_k"], noise[0::2], noise[1::2]
        )


class SamplingStates:
    """Indexed by row."""

    def __init__(self, max_num_seqs: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.params = np.zeros(max_num_seqs, _PARAMS)
        self.biases: dict[int, Mapping[int, float]] = {}
        self.stop_ids: dict[int, frozenset[int]] = {}

    def admit(self, admission: Admission) -> None:
        row, params, noise_key, prompt_length, stop_ids = admission
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        temperature = min(params.temperature, _LARGE) if params.temperature > 1 / _LARGE else 0
        filtered = temperature > 0 and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
        penalties = (
            min(max(params.presence_penalty, -_LARGE), _LARGE),
            min(max(params.frequency_penalty, -_LARGE), _LARGE),
            min(max(params.repetition_penalty, 1 / _LARGE), _LARGE),
        )
        penalized = penalties != (0, 0, 1)
        min_length = min(prompt_length + params.min_tokens, _MAX_LENGTH) if stop_ids else 0
        logprobs = -1 if params.logprobs is None else min(params.logprobs, self._vocab_size)
        process_until = _MAX_LENGTH if penalized or params.logit_bias or logprobs >= 0 else min_length
        self.params[row] = (
            temperature, params.top_p, params.min_p, top_k, noise_key - 2**63, filtered, penalized,
            *penalties, prompt_length, min_length, logprobs, process_until,
        )  # fmt: skip
        self.stop_ids[row], self.biases[row] = stop_ids, params.logit_bias or {}

    def select(self, rows: np.ndarray, lengths: np.ndarray) -> SampleRows:
        return SampleRows(rows, lengths, self.params.take(rows))

"""The running requests' sampling parameters, in one NumPy array, so that a step needs no loop over them."""

from enum import IntFlag
from typing import NamedTuple

import numpy as np

from nanovllm.ops.edits import GRAPH_ALTERNATIVES, NOISE_STRIDE
from nanovllm.ops.types import SamplingTensors
from nanovllm.step import Admission


class Needs(IntFlag):
    """What a step's sampling must do besides applying the temperature, from the cheapest to the dearest."""

    NOTHING = 0
    FILTERS = 1  # top-k, top-p or min-p
    LOGPROBS = 2
    EDITS = 4  # biases, penalties or masks
    MANY_LOGPROBS = 8  # more alternatives than a CUDA graph has room for


_PARAMS = np.dtype([
    ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("noise_key", "i8"),
    ("needs", "u1"), ("num_biases", "i4"),
    ("penalized", "?"), ("presence", "f4"), ("frequency", "f4"), ("repetition", "f4"),
    ("prompt_length", "i4"),
    ("min_length", "i4"),  # it may not sample a stop token while it is shorter than this
    ("safe_length", "i4"),  # from this planned length on, it surely has that length
    ("logprobs", "i4"),  # how many alternatives to report, or -1 for no log-probabilities at all
], align=True)  # fmt: skip
_LARGE = 1e20  # parameters are clamped to this: a larger one has the same effect, and could overflow fp32
_SUPPRESSED = -1e30  # as a bias. It is finite, so a request that allows no other token can still sample
_MAX_LENGTH = 2**31 - 1


class SampleRows(NamedTuple):
    """The requests that sample in a step. Each field has an entry for each of them."""

    rows: np.ndarray
    lengths: np.ndarray  # how many tokens each has so far
    params: np.ndarray  # their entries of SamplingStates.params

    @property
    def needs(self) -> Needs:
        """All that any of them needs."""
        needs = int(np.bitwise_or.reduce(self.params["needs"]))
        if np.count_nonzero(self.lengths < self.params["safe_length"]):
            needs |= Needs.EDITS
        return Needs(needs)

    def tensors(self) -> SamplingTensors:
        params = self.params
        seeds = params["noise_key"] + self.lengths * np.int64(NOISE_STRIDE)  # overflow is intended
        noise = seeds.view(np.int32)
        return SamplingTensors(
            params["temperature"], params["top_p"], params["min_p"], params["top_k"], noise[0::2], noise[1::2]
        )


class SamplingStates:
    """Indexed by row."""

    selected: SampleRows  # those of the latest step

    def __init__(
        self, max_num_seqs: int, vocab_size: int, suppressed_ids: frozenset[int], slack: int = 0
    ) -> None:
        self._vocab_size = vocab_size
        self.common_biases = {id_: _SUPPRESSED for id_ in suppressed_ids if id_ < vocab_size}
        self._slack = slack  # with drafts, a request may turn out to be this much shorter than planned
        self.params = np.zeros(max_num_seqs, _PARAMS)
        self.biases: dict[int, np.ndarray] = {}  # as in EditTables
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
        min_length = safe_length = 0
        if stop_ids and params.min_tokens:
            min_length = min(prompt_length + params.min_tokens, _MAX_LENGTH - self._slack)
            safe_length = min_length + self._slack
        logprobs = -1 if params.logprobs is None else min(params.logprobs, self._vocab_size)
        biases = {**params.logit_bias, **self.common_biases} if params.logit_bias else self.common_biases
        needs = Needs.FILTERS * filtered | Needs.EDITS * bool(penalized or biases)
        if logprobs >= 0:
            needs |= Needs.MANY_LOGPROBS if logprobs > GRAPH_ALTERNATIVES else Needs.LOGPROBS
        self.params[row] = (
            temperature, params.top_p, params.min_p, top_k, noise_key - 2**63, needs, len(biases), penalized,
            *penalties, prompt_length, min_length, safe_length, logprobs,
        )  # fmt: skip
        self.stop_ids[row] = stop_ids
        if biases:
            bits = np.array(list(biases.values()), np.float32).view(np.int32)
            self.biases[row] = np.stack([np.array(list(biases), np.int32), bits], 1)

    def select(self, rows: np.ndarray, lengths: np.ndarray) -> SamplingTensors:
        self.selected = SampleRows(rows, lengths, self.params.take(rows))
        return self.selected.tensors()

"""Penalties, min_tokens and log-probabilities. They run eagerly, and only in the steps that ask for them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.interface import SamplingTensors
from nanovllm.runtime.inputs import Rows, SampleRows
from nanovllm.runtime.transfer import to_device
from nanovllm.step import Logprobs, ScoreSpan


class PendingLogprobs(NamedTuple):
    """On their way to the host: not to be read before the step's event."""

    own: Tensor  # [rows]
    top_ids: Tensor  # [rows, k]
    top_values: Tensor


def read_logprobs(slices: list[PendingLogprobs]) -> list[Logprobs]:
    return [Logprobs(*row) for pending in slices for row in zip(*(tensor.tolist() for tensor in pending))]


def slice_rows(max_num_seqs: int) -> int:
    """fp32 logits for a whole step would take gigabytes, so they are made this many rows at a time."""
    return max(max_num_seqs // 16 * 4, 32)  # a multiple of 4, which keeps slices of int32 aligned


class LogitsProcessor:
    def __init__(self, decoder: Decoder, rows: Rows, slot_token_ids: Tensor) -> None:
        self._decoder, self._rows, self._slot_token_ids = decoder, rows, slot_token_ids

    def score(self, hidden: Tensor, scoring: ScoreSpan) -> list[PendingLogprobs]:
        successors = to_device(np.array(scoring.successors, np.int64), hidden.device)
        hidden = hidden[scoring.first : scoring.first + len(successors)]
        count = min(scoring.num_alternatives, self._decoder.config.vocab_size)
        parts = self._slices(len(hidden))
        return [_logprobs(self._decoder.logits(hidden[part]), successors[part], count) for part in parts]

    def sample(
        self, logits: Tensor, sampling: SamplingTensors, samples: SampleRows
    ) -> tuple[Tensor, list[PendingLogprobs]]:
        count = int(samples.values["logprobs"].max())
        all_ids, logprobs = [], []
        for part in self._slices(len(logits)):
            x, some = (
                logits[part].to(torch.float32, copy=True),
                SampleRows(*(field[part] for field in samples)),
            )
            if len(which := np.flatnonzero(some.values["penalized"])):
                self._penalize(x, which, SampleRows(*(field[which] for field in some)))
            if len(which := np.flatnonzero(some.lengths < some.values["min_length"])):
                barred = [i * x.shape[1] + id_ for i in which for id_ in self._rows.stop_ids[some.rows[i]]]
                x.view(-1).index_fill_(0, to_device(np.array(barred, np.int64), x.device), -torch.inf)
            all_ids.append(
                self._decoder.ops.sample(x, SamplingTensors(*(c[part] for c in sampling)), some.filtered)
            )
            if count >= 0:
                logprobs.append(_logprobs(logits[part], all_ids[-1].clamp(min=0).long(), count))
        return torch.cat(all_ids), logprobs

    def _penalize(self, x: Tensor, which: np.ndarray, samples: SampleRows) -> None:
        """Works on the ids that each row has seen, so the cost follows the context and not the vocabulary."""
        values, size = samples.values, self._rows.block_size
        integers = np.array([which, samples.rows, samples.lengths, values["prompt_length"]], np.int64)
        penalties = np.array([values["repetition"], values["presence"], values["frequency"]])
        x_row, row, length, prompt_length = to_device(integers, x.device)[..., None]
        repetition, presence, frequency = to_device(penalties, x.device)[..., None]

        steps = torch.arange(int(samples.lengths.max()), device=x.device)
        positions = torch.minimum(steps, length - 1)  # a shorter row repeats its last token
        slots = self._rows.device_block_tables[row, positions // size] * size + positions % size
        seen, x = x_row * x.shape[1] + self._slot_token_ids[slots], x.view(-1)
        # An id that occurs twice is written twice with the same value.
        before = x[seen]
        x[seen] = torch.where(before > 0, before / repetition, before * repetition)
        if values["presence"].any() or values["frequency"].any():
            is_generated = (steps >= prompt_length) & (steps < length)
            counts = torch.zeros_like(x).index_add_(0, seen.flatten(), is_generated.flatten().float())[seen]
            x[seen] -= presence * (counts > 0) + frequency * counts

    def _slices(self, length: int) -> Iterator[slice]:
        size = slice_rows(len(self._rows.values))
        return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _logprobs(logits: Tensor, ids: Tensor, count: int) -> PendingLogprobs:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    top = logprobs.topk(count)
    own = logprobs.gather(1, ids[:, None])[:, 0]
    return PendingLogprobs(*(x.to("cpu", non_blocking=True) for x in (own, top.indices, top.values)))

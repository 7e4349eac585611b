"""From hidden states to tokens, for the steps that need more than plain sampling."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.interface import Sampling
from nanovllm.runtime.rows import Rows
from nanovllm.runtime.transfer import to_device
from nanovllm.step import Logprobs, Scoring

SLICE_ROWS = 64  # fp32 logits for a whole step would take gigabytes


class PendingLogprobs(NamedTuple):
    """On their way to the host: not to be read before the step's event."""

    own: Tensor  # [rows]
    top_ids: Tensor  # [rows, k]
    top_values: Tensor


def read_logprobs(slices: list[PendingLogprobs]) -> list[Logprobs]:
    return [Logprobs(*row) for pending in slices for row in zip(*(tensor.tolist() for tensor in pending))]


def score(decoder: Decoder, hidden: Tensor, scoring: Scoring) -> list[PendingLogprobs]:
    successors = to_device(np.array(scoring.successors, np.int64), hidden.device)
    hidden = hidden[scoring.first : scoring.first + len(successors)]
    count = min(scoring.num_alternatives, decoder.config.vocab_size)
    return [_logprobs(decoder.logits(hidden[part]), successors[part], count) for part in _slices(len(hidden))]


def needs_extras(values: np.ndarray, lengths: np.ndarray) -> bool:
    return bool((values["penalized"] | (values["logprobs"] >= 0) | (lengths < values["min_length"])).any())


def sample_with_extras(
    decoder: Decoder,
    logits: Tensor,
    sampling: Sampling,
    state: Rows,
    rows: np.ndarray,
    lengths: np.ndarray,
    slot_token_ids: Tensor,
) -> tuple[Tensor, list[PendingLogprobs]]:
    """Sample with penalties, min_tokens and log-probabilities. `lengths` counts each row's tokens so far."""
    values = state.values[rows]
    count, filtered = int(values["logprobs"].max()), bool(values["filtered"].any())
    all_ids, logprobs = [], []
    for part in _slices(len(rows)):
        x = logits[part].to(torch.float32, copy=True)
        if len(penalized := np.flatnonzero(values["penalized"][part])):
            _penalize(x, penalized, state, rows[part][penalized], lengths[part][penalized], slot_token_ids)
        if len(short := np.flatnonzero(lengths[part] < values["min_length"][part])):
            barred = [i * x.shape[1] + id_ for i in short for id_ in state.stop_ids[rows[part][i]]]
            x.view(-1).index_fill_(0, to_device(np.array(barred, np.int64), x.device), -torch.inf)
        all_ids.append(decoder.ops.sample(x, Sampling(*(column[part] for column in sampling)), filtered))
        if count >= 0:
            logprobs.append(_logprobs(logits[part], all_ids[-1].clamp(min=0).long(), count))
    return torch.cat(all_ids), logprobs


def _penalize(
    x: Tensor, which: np.ndarray, state: Rows, rows: np.ndarray, lengths: np.ndarray, slot_token_ids: Tensor
) -> None:
    """Works on the ids that each row has seen, so the cost follows the context and not the vocabulary."""
    values, size = state.values[rows], state.block_size
    integers = np.array([which, rows, lengths, values["prompt_length"]], np.int64)
    penalties = np.array([values["repetition"], values["presence"], values["frequency"]])
    x_row, row, length, prompt_length = to_device(integers, x.device)[..., None]
    repetition, presence, frequency = to_device(penalties, x.device)[..., None]

    steps = torch.arange(int(lengths.max()), device=x.device)
    positions = torch.minimum(steps, length - 1)  # a shorter row repeats its last token
    ids = slot_token_ids[state.device_block_tables[row, positions // size] * size + positions % size]
    seen, x = x_row * x.shape[1] + ids, x.view(-1)
    # An id that occurs twice is written twice with the same value.
    before = x[seen]
    x[seen] = torch.where(before > 0, before / repetition, before * repetition)
    if values["presence"].any() or values["frequency"].any():
        is_generated = (steps >= prompt_length) & (steps < length)
        counts = torch.zeros_like(x).index_add_(0, seen.flatten(), is_generated.flatten().float())[seen]
        x[seen] -= presence * (counts > 0) + frequency * counts


def _logprobs(logits: Tensor, ids: Tensor, count: int) -> PendingLogprobs:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    top = logprobs.topk(count)
    own = logprobs.gather(1, ids[:, None])[:, 0]
    return PendingLogprobs(*(x.to("cpu", non_blocking=True) for x in (own, top.indices, top.values)))


def _slices(length: int) -> Iterator[slice]:
    return (slice(start, min(start + SLICE_ROWS, length)) for start in range(0, length, SLICE_ROWS))

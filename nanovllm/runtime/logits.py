"""Penalties, min_tokens and log-probabilities. They run eagerly, and only in the steps that ask for them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.interface import SamplingTensors
from nanovllm.runtime.inputs import RequestStates
from nanovllm.runtime.sampling import SampleRows
from nanovllm.runtime.transfer import to_device
from nanovllm.step import Logprobs, Masks, ScoreSpan


class PendingLogprobs(NamedTuple):
    """Host tensors that the device is still copying to. Read them only after the step's event."""

    own: Tensor  # [rows]: the log-probability of the sampled or scored token
    top_ids: Tensor  # [rows, k]
    top_values: Tensor
    rank: Tensor


def read_logprobs(slices: list[PendingLogprobs]) -> list[Logprobs]:
    return [Logprobs(*row) for pending in slices for row in zip(*(tensor.tolist() for tensor in pending))]


def slice_rows(max_num_seqs: int) -> int:
    """fp32 logits for a whole step would take gigabytes, so they are made this many rows at a time."""
    return max(max_num_seqs // 16 * 4, 32)  # a multiple of 4, which keeps slices of int32 aligned


class LogitsProcessor:
    def __init__(self, decoder: Decoder, requests: RequestStates, slot_token_ids: Tensor) -> None:
        self._decoder, self._requests, self._slot_token_ids = decoder, requests, slot_token_ids

    def score(self, hidden: Tensor, span: ScoreSpan) -> list[PendingLogprobs]:
        """The log-probabilities of prompt tokens, from the hidden states of the tokens before them."""
        successors = to_device(np.array(span.successors, np.int64), hidden.device)
        hidden = hidden[span.first : span.first + len(successors)]
        count = min(span.num_alternatives, self._decoder.config.vocab_size)
        parts = self._slices(len(hidden))
        return [_logprobs(self._decoder.logits(hidden[part]), successors[part], count) for part in parts]

    def sample(
        self, logits: Tensor, sampling: SamplingTensors, samples: SampleRows, masks: Masks | None
    ) -> tuple[Tensor, list[PendingLogprobs]]:
        """Penalize, ban stop tokens, and sample. Log-probabilities come from the unchanged logits."""
        count = int(samples.params["logprobs"].max())
        stop_ids = self._requests.sampling.stop_ids
        mask_of = dict(zip(*masks)) if masks else {}
        all_ids, logprobs = [], []
        for part in self._slices(len(logits)):
            x = logits[part].to(torch.float32, copy=True)
            some = SampleRows(*(field[part] for field in samples))
            for i, row in enumerate(some.rows):
                if bias := self._requests.sampling.biases[row]:
                    x[i, list(bias)] += x.new_tensor(list(bias.values()))
                if (mask := mask_of.get(part.start + i)) is not None:
                    barred = np.unpackbits(mask.view(np.uint8), count=x.shape[1], bitorder="little") == 0
                    x[i].masked_fill_(to_device(barred, x.device), -torch.inf)
            if len(which := np.flatnonzero(some.params["penalized"])):
                self._penalize(x, which, SampleRows(*(field[which] for field in some)))
            if len(which := np.flatnonzero(some.lengths < some.params["min_length"])):
                which = [i for i in which if part.start + i not in mask_of]  # a mask obeys min_tokens already
                banned = [i * x.shape[1] + id_ for i in which for id_ in stop_ids[some.rows[i]]]
                x.view(-1).index_fill_(0, to_device(np.array(banned, np.int64), x.device), -torch.inf)
            all_ids.append(
                self._decoder.ops.sample(x, SamplingTensors(*(c[part] for c in sampling)), some.filtered)
            )
            if count >= 0:
                logprobs.append(_logprobs(logits[part], all_ids[-1].clamp(min=0).long(), count))
        return torch.cat(all_ids), logprobs

    def _penalize(self, x: Tensor, which: np.ndarray, samples: SampleRows) -> None:
        """Changes x[which] in place. It indexes by past token ids, so its cost follows the context length."""
        params, size = samples.params, self._requests.block_size
        integers = np.array([which, samples.rows, samples.lengths, params["prompt_length"]], np.int64)
        penalties = np.array([params["repetition"], params["presence"], params["frequency"]])
        x_row, row, length, prompt_length = to_device(integers, x.device)[..., None]
        repetition, presence, frequency = to_device(penalties, x.device)[..., None]

        steps = torch.arange(int(samples.lengths.max()), device=x.device)
        positions = torch.minimum(steps, length - 1)  # a shorter row repeats its last token
        slots = self._requests.device_block_tables[row, positions // size] * size + positions % size
        seen, x = x_row * x.shape[1] + self._slot_token_ids[slots], x.view(-1)
        # An id that occurs twice is written twice with the same value.
        before = x[seen]
        x[seen] = torch.where(before > 0, before / repetition, before * repetition)
        if params["presence"].any() or params["frequency"].any():
            is_generated = (steps >= prompt_length) & (steps < length)
            counts = torch.zeros_like(x).index_add_(0, seen.flatten(), is_generated.flatten().float())[seen]
            x[seen] -= presence * (counts > 0) + frequency * counts

    def _slices(self, length: int) -> Iterator[slice]:
        size = slice_rows(len(self._requests.sampling.params))
        return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _logprobs(logits: Tensor, ids: Tensor, count: int) -> PendingLogprobs:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    top = logprobs.topk(count)
    own = logprobs.gather(1, ids[:, None])[:, 0]
    rank = (logits > logits.gather(1, ids[:, None])).sum(-1) + 1
    return PendingLogprobs(*(x.to("cpu", non_blocking=True) for x in (own, top.indices, top.values, rank)))

"""From logits to tokens: biases, penalties and masks before the sampler, and log-probabilities after it.

Their inputs and results are in buffers at fixed addresses, so CUDA graphs can record all of it. A step that
needs none of it uploads nothing here, and replays a graph without it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.edits import GRAPH_ALTERNATIVES, Edits, EditTables, LogprobTensors
from nanovllm.ops.types import SamplingTensors
from nanovllm.options.sampling_params import MAX_BIASES
from nanovllm.runtime.outputs.hidden_states import read_vectors
from nanovllm.runtime.outputs.sampling import Needs, SampleRows, SamplingStates
from nanovllm.runtime.transfer import host_buffer, to_device
from nanovllm.step import Limits, Logprobs, Masks, Readout

Fields = TypeVar("Fields", Edits, LogprobTensors, SamplingTensors)


class PendingLogprobs(NamedTuple):
    """Log-probabilities that the device is still copying to the host."""

    indices: np.ndarray  # of each row, among the step's samples or the readout's tokens
    columns: np.ndarray  # how many of each row's columns were asked for
    tensors: LogprobTensors


def read_logprobs(parts: list[PendingLogprobs]) -> dict[int, Logprobs]:
    """Call this only after the step's event. Only what was asked for becomes Python objects."""
    found: dict[int, Logprobs] = {}
    for indices, columns, tensors in parts:
        for width in set(columns.tolist()) - {0}:
            rows = np.flatnonzero(columns == width)
            values, ids = (tensor.numpy()[rows, :width] for tensor in tensors)
            top_ids, top_values = ids[:, 1:].tolist(), values[:, 1:].tolist()
            if width > 1:
                for i in np.flatnonzero(values[:, -1] == -np.inf):  # fewer tokens are possible than that
                    possible = np.count_nonzero(values[i, 1:] > -np.inf)
                    del top_ids[i][possible:], top_values[i][possible:]
            # Tuples, because the garbage collector stops tracking them. It would walk lists again and again.
            fields = values[:, 0].tolist(), map(tuple, top_ids), map(tuple, top_values), ids[:, 0].tolist()
            found.update(zip(indices[rows].tolist(), map(Logprobs, *fields)))
    return found


def slice_rows(max_samples: int) -> int:
    """fp32 logits for a whole step would take gigabytes, so they are made this many rows at a time."""
    return max(max_samples // 16 * 4, 32)  # a multiple of 4, which keeps slices of int32 aligned


class LogitsProcessor:
    """For each step, call `prepare`, then `sample` or a recording of it, and then `download`."""

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        states: SamplingStates,
        block_tables: Tensor,
        slot_token_ids: Tensor,
        processed_logprobs: bool,
    ) -> None:
        self._decoder, self._states, self._processed = decoder, states, processed_logprobs
        self._ops = decoder.ops
        self._device, self._vocab_size = slot_token_ids.device, decoder.config.vocab_size
        self._slice_rows = slice_rows(limits.max_num_chunks)
        rows = -(-limits.max_num_chunks // 4) * 4
        ints = functools.partial(torch.empty, dtype=torch.int32, device=self._device)
        self._inputs = ints(2 + len(Edits._fields), rows).zero_()
        self._device_columns, self._mask_ends = self._inputs[:2]  # a mask holds below that length
        self._edits = _as_edits(self._inputs[2:], torch.float32)
        self._tables = EditTables(
            biases=ints(rows * (MAX_BIASES + len(states.common_biases)), 2),
            masks=ints(rows, -(-self._vocab_size // 32)),
            block_tables=block_tables,
            token_ids=slot_token_ids.view(-1, limits.block_size),
        )
        self._logprobs = self._new_logprobs(rows, GRAPH_ALTERNATIVES)
        # For each sample, 1 + the alternatives that it asks for, or 0. Each is in one of these arrays.
        self._few = self._many = np.zeros(0, np.int32)
        self._pending: list[PendingLogprobs] = []
        self.true_lengths: Tensor | None = None  # [samples], if rejected drafts can make the host's too long

    def prepare(self, masks: Masks | None, at_least: Needs = Needs.NOTHING) -> Needs:
        """Upload what the step's sampling needs beyond its StepInputs."""
        samples = self._states.selected
        needs = samples.needs | (Needs.EDITS if masks else at_least)
        if needs <= Needs.FILTERS:
            return needs
        params, count = samples.params, len(samples.rows)
        columns = params["logprobs"] + 1
        self._many = np.where(columns > 1 + GRAPH_ALTERNATIVES, columns, 0)
        self._few = columns - self._many
        # A graph may run more samples and more kernels than the step needs. Zeros turn those off.
        host = host_buffer(self._inputs.numel(), self._device).view(self._inputs.shape)
        words = host.numpy()
        words.fill(0)
        words[0, :count] = self._few
        if Needs.EDITS in needs:
            edits = _as_edits(words[2:, :count], np.float32)
            edits.row[:], edits.length[:] = samples.rows, samples.lengths * params["penalized"]
            for name in "num_biases", "prompt_length", "repetition", "presence", "frequency":
                getattr(edits, name)[:] = params[name]
            edits.first_bias[:] = edits.num_biases.cumsum() - edits.num_biases
            biased_rows = samples.rows[edits.num_biases > 0].tolist()
            self._upload([self._states.biases[row] for row in biased_rows], self._tables.biases)
            self._upload(self._assign_masks(samples, masks, edits.mask), self._tables.masks)
            words[1, :count] = params["min_length"]
            if masks:
                words[1, masks.samples] = np.iinfo(np.int32).max
        self._inputs.copy_(host, non_blocking=True)
        return needs

    def sample(self, logits: Tensor, sampling: SamplingTensors, needs: Needs, out: Tensor) -> None:
        """Write the sampled ids to `out`."""
        if needs <= Needs.FILTERS:
            out[: len(logits)] = self._ops.sample(logits, sampling, needs == Needs.FILTERS)
            return
        size = self._slice_rows if needs >= Needs.EDITS else len(logits)
        for part in _slices(len(logits), size):
            raw = edited = logits[part]
            params = _take(sampling, part)
            if Needs.EDITS in needs:
                edits = _take(self._edits, part)
                if self.true_lengths is not None:
                    lengths = self.true_lengths[part]
                    mask = edits.mask * (lengths < self._mask_ends[part])
                    edits = edits._replace(length=edits.length.minimum(lengths), mask=mask)
                edited = self._ops.edit_logits(raw, edits, self._tables)
            out[part] = ids = self._ops.sample(edited, params, Needs.FILTERS in needs)
            x, distribution = (edited, params) if self._processed else (raw, None)
            if Needs.LOGPROBS in needs:
                self._ops.logprobs(
                    x, ids, self._device_columns[part], distribution, _take(self._logprobs, part)
                )
            if Needs.MANY_LOGPROBS in needs:  # only the samples that ask for many pay for them
                for columns in set(self._many[part].tolist()) - {0}:
                    rows = np.flatnonzero(self._many[part] == columns)
                    at = to_device(rows, self._device)
                    theirs = distribution and _take(distribution, at)
                    self._pending.append(self._report(part.start + rows, x[at], ids[at], theirs, columns))

    def download(self, needs: Needs) -> Callable[[], dict[int, Logprobs]]:
        """Queue the copy of the step's log-probabilities to the host."""
        pending, self._pending = self._pending, []
        if Needs.LOGPROBS in needs:
            tensors = _to_host(_take(self._logprobs, slice(len(self._few))))
            pending.append(PendingLogprobs(np.arange(len(self._few)), self._few, tensors))
        return functools.partial(read_logprobs, pending)

    def read_out(self, hidden: Tensor, readouts: list[Readout]) -> Callable[[], list[Any]]:
        """Queue the work of all readouts. The vectors are made together, since a step may have thousands."""
        if not readouts:
            return list
        scores = [self._score(hidden, each) if each.successors else None for each in readouts]
        vectors = read_vectors(
            self._decoder, hidden, [each.first for each in readouts if not each.successors]
        )

        def read() -> list[Any]:
            rows = iter(vectors())
            return [score() if score else next(rows) for score in scores]

        return read

    def _score(self, hidden: Tensor, readout: Readout) -> Callable[[], list[Logprobs]]:
        """The log-probabilities of prompt tokens, from the hidden states of the tokens before them."""
        ids = to_device(np.array(readout.successors, np.int32), self._device)
        hidden, indices = hidden[readout.first : readout.first + len(ids)], np.arange(len(ids))
        columns = 1 + min(readout.num_alternatives, self._vocab_size)
        pending = [
            self._report(indices[part], self._decoder.logits(hidden[part]), ids[part], None, columns)
            for part in _slices(len(ids), self._slice_rows)
        ]
        return lambda: list(read_logprobs(pending).values())

    def _report(
        self, indices: np.ndarray, logits: Tensor, ids: Tensor, sampling: SamplingTensors | None, columns: int
    ) -> PendingLogprobs:
        out = self._new_logprobs(len(ids), max(columns - 1, GRAPH_ALTERNATIVES))
        self._ops.logprobs(logits, ids, torch.full_like(ids, columns), sampling, out)
        return PendingLogprobs(indices, np.full(len(ids), columns), _to_host(out))

    def _assign_masks(
        self, samples: SampleRows, masks: Masks | None, numbers: np.ndarray
    ) -> list[np.ndarray]:
        """The step's masks. Each sample's entry of `numbers` becomes 1 + the index of its own."""
        tables = []
        if masks:
            tables.append(masks.bits)
            numbers[masks.samples] = np.arange(1, 1 + len(masks.samples))
        # min_tokens bars the stop tokens, by a mask that requests share. A constraint's own mask obeys it.
        too_short = np.flatnonzero((samples.lengths < samples.params["safe_length"]) & (numbers == 0))
        first, shared = 1 + (len(masks.samples) if masks else 0), dict[frozenset[int], int]()
        stop_ids = map(self._states.stop_ids.__getitem__, samples.rows[too_short].tolist())
        numbers[too_short] = [shared.setdefault(ids, first + len(shared)) for ids in stop_ids]
        return tables + [_mask_without(ids, self._vocab_size) for ids in shared]

    def _upload(self, arrays: list[np.ndarray], table: Tensor) -> None:
        """Write the arrays, one after the other, to the first rows of `table`."""
        if arrays:
            target = table[: sum(map(len, arrays))]
            host = host_buffer(target.numel(), self._device).view(target.shape)
            np.concatenate(arrays, out=host.numpy())
            target.copy_(host, non_blocking=True)

    def _new_logprobs(self, rows: int, alternatives: int) -> LogprobTensors:
        values = torch.empty(
            rows, 1 + min(alternatives, self._vocab_size), dtype=torch.float32, device=self._device
        )
        return LogprobTensors(values, torch.empty_like(values, dtype=torch.int32))


def _as_edits(words: Any, float32: Any) -> Edits:
    """Views of the rows of an int32 array or tensor."""
    is_float = (name in ("repetition", "presence", "frequency") for name in Edits._fields)
    return Edits._make(row.view(float32) if floats else row for row, floats in zip(words, is_float))


@functools.lru_cache(64)
def _mask_without(token_ids: frozenset[int], vocab_size: int) -> np.ndarray:
    allowed = np.ones((1, -(-vocab_size // 32) * 32), bool)
    allowed[0, list(token_ids)] = False
    return np.packbits(allowed, axis=1, bitorder="little").view(np.int32)


def _take(fields: Fields, rows: slice | Tensor) -> Fields:
    return type(fields)(*(field[rows] for field in fields))


def _to_host(tensors: LogprobTensors) -> LogprobTensors:
    return LogprobTensors._make(each.to("cpu", non_blocking=True, copy=True) for each in tensors)


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))

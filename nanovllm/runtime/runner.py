"""Runs a StepPlan: lists become tensors, the model runs, and results start their way back."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.interface import Batch, Sampling
from nanovllm.runtime import graphs, head
from nanovllm.runtime.pool import KVPool
from nanovllm.runtime.rows import Rows, sampling_arrays
from nanovllm.runtime.tiles import Tiler
from nanovllm.runtime.transfer import Arrays, Layout
from nanovllm.step import Limits, StepPlan, StepResult

_HEAD_INPUTS = "sample_from", *Sampling._fields
_TOKEN_INPUTS = "token_ids", "in_flight", "positions", "slots"


@dataclass(frozen=True, order=True)
class Body:
    """The shape of a graph of the model's layers. Only a mixed one has prefill and shared-prefix tiles."""

    num_tokens: int
    mixed: bool


@dataclass(frozen=True)
class Head:
    """The shape of a graph of the logits and the sampler."""

    num_rows: int
    filtered: bool


class Launched(NamedTuple):
    event: Any  # a torch.cuda.Event, or None on a CPU, where the step is over already
    token_ids: Tensor
    logprobs: list[head.PendingLogprobs]
    scores: list[list[head.PendingLogprobs]]

    def result(self) -> StepResult:
        if self.event:
            self.event.synchronize()
        scores = [head.read_logprobs(slices) for slices in self.scores]
        return StepResult(self.token_ids.tolist(), head.read_logprobs(self.logprobs), scores)


class Runner:
    """A step is a body and a head, which meet in `_hidden`. Each is a graph if there is one that fits."""

    def __init__(self, decoder: Decoder, pool: KVPool, tiler: Tiler, limits: Limits) -> None:
        self.decoder, self.pool, self.limits, self._tiler = decoder, pool, limits, tiler
        self.device = device = decoder.embedding.device
        # Always the same stream, whichever thread calls: the stream is what puts steps in order.
        self._stream = torch.cuda.default_stream(device) if device.type == "cuda" else None
        self._rows = Rows(limits, decoder.config.vocab_size, device)
        self._hidden = decoder.embedding.new_zeros(limits.max_num_batched_tokens, decoder.config.hidden_size)
        # The last step's samples. They feed the next step from here, before the host has seen them.
        self._sampled = torch.zeros(limits.max_num_seqs, dtype=torch.int32, device=device)
        self._graphs: dict[Hashable, Callable[[], None]] = {}
        self._layouts: dict[Body, tuple[dict[str, int], Layout]] = {}
        self._token_sizes = graphs.graph_sizes(limits.max_num_batched_tokens, decoder.config.hidden_size)
        self._row_sizes = graphs.graph_sizes(limits.max_num_seqs, decoder.config.hidden_size)

    def launch(self, plan: StepPlan) -> Launched:
        """Queue the step on the device, without waiting for it or for the step before."""
        with torch.inference_mode(), self._stream or nullcontext():
            self._rows.update(plan)
            rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
            sampled = np.array(plan.sampled, np.intp)
            sample_rows, lengths = rows[sampled], (starts + counts)[sampled]
            values = self._rows.values[sample_rows]
            arrays = {
                "sample_from": counts.cumsum()[sampled] - 1,
                **sampling_arrays(values, lengths),
                **self._token_arrays(np.frombuffer(plan.token_ids, np.int32), rows, starts, counts),
                **self._tiler.tiles(rows, starts, counts, self._rows.block_tables),
            }
            self._rows.last_sample[sample_rows] = np.arange(len(sampled))

            if body := self._find_body(arrays):
                layout, buffer = self._layouts[body][1], self._graph_inputs
                layout.upload(arrays, buffer)
                self._graphs[body]()
            else:
                layout = Layout(arrays)
                layout.upload(arrays, buffer := self._sampled.new_empty(layout.size))
                self._run_body(layout.tensors(buffer))

            logprobs: list[head.PendingLogprobs] = []
            filtered = bool(values["filtered"].any())
            if head.needs_extras(values, lengths):
                logits, sampling = self._head_inputs(layout.tensors(buffer), len(sampled))
                self._sampled[: len(sampled)], logprobs = head.sample_with_extras(
                    self.decoder, logits, sampling, self._rows, sample_rows, lengths, self.pool.token_ids
                )
            elif plan.sampled and body:
                self._graphs[Head(graphs.round_up(len(sampled), self._row_sizes), filtered)]()
            elif plan.sampled:
                self._run_head(layout.tensors(buffer), Head(len(sampled), filtered))
            token_ids = self._sampled[: len(sampled)].to("cpu", non_blocking=True, copy=True)
            scores = [head.score(self.decoder, self._hidden, scoring) for scoring in plan.scored]
            event = self._stream.record_event() if self._stream else None
        return Launched(event, token_ids, logprobs, scores)

    def capture_graphs(self, only_largest: bool = False) -> None:
        """Graphs are recorded on all-zero inputs: nothing but padding, which touches no live block."""
        bodies = [Body(size, True) for size in self._token_sizes if size > 1]
        bodies += [Body(size, False) for size in self._row_sizes]
        bodies.sort(reverse=True)
        heads = [Head(size, filtered) for size in reversed(self._row_sizes) for filtered in (True, False)]
        none = np.zeros(0, np.int32)
        like = {
            "sample_from": none,
            **sampling_arrays(self._rows.values[:0], none),
            **dict.fromkeys(_TOKEN_INPUTS, none),
            **self._tiler.tiles(none, none, none, self._rows.block_tables),
        }
        for body in bodies:
            # The head's inputs come first and have one length, so any head can follow any body.
            lengths = dict.fromkeys(_HEAD_INPUTS, self._row_sizes[-1]) | dict.fromkeys(
                _TOKEN_INPUTS, body.num_tokens
            )
            lengths |= self._tiler.capacity(body.num_tokens, self.limits.max_num_seqs, body.mixed)
            self._layouts[body] = lengths, Layout(like, lengths)
        self._graph_inputs = self._sampled.new_zeros(max(layout.size for _, layout in self._layouts.values()))
        inputs = {body: self._layouts[body][1].tensors(self._graph_inputs) for body in bodies}
        keep = slice(1 if only_largest else None)
        work: dict[Hashable, Callable[[], None]] = {}
        work.update((shape, partial(self._run_head, inputs[bodies[0]], shape)) for shape in heads[keep])
        work.update((body, partial(self._run_body, inputs[body])) for body in bodies[keep])
        with torch.inference_mode(), self._stream or nullcontext():
            self._graphs = graphs.capture(work, self.device)

    def _token_arrays(
        self, token_ids: np.ndarray, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray
    ) -> Arrays:
        positions = starts
        if len(token_ids) > len(rows):
            positions = np.arange(len(token_ids)) + (starts + counts - counts.cumsum()).repeat(counts)
            rows = rows.repeat(counts)
        block, place = np.divmod(positions, self.limits.block_size)
        slots = self._rows.block_tables[rows, block] * self.limits.block_size + place
        return dict(zip(_TOKEN_INPUTS, (token_ids, self._rows.last_sample[rows], positions, slots)))

    def _find_body(self, arrays: Arrays) -> Body | None:
        if not self._graphs:
            return None
        mixed = len(arrays["prefill_tiles"]) + len(arrays["shared_tiles"]) > 0
        size = graphs.round_up(len(arrays["token_ids"]), self._token_sizes if mixed else self._row_sizes)
        lengths, _ = self._layouts[body := Body(size, mixed)]
        return body if all(len(array) <= lengths[name] for name, array in arrays.items()) else None

    def _run_body(self, inputs: dict[str, Tensor]) -> None:
        # A sample of NOT_FINITE becomes token 0. Its request ends as soon as the host sees it.
        in_flight = self._sampled.index_select(0, inputs["in_flight"]).clamp_(min=0)
        token_ids = torch.where(inputs["token_ids"] < 0, in_flight, inputs["token_ids"])
        inputs = {**inputs, "block_tables": self._rows.device_block_tables}
        batch = Batch(*(inputs[name] for name in Batch._fields))
        self.pool.token_ids[batch.slots] = token_ids
        x = self._hidden[: len(token_ids)]
        self.decoder.embed(token_ids, x)
        self.decoder.forward(x, batch, self.pool.caches)

    def _head_inputs(self, inputs: dict[str, Tensor], num_rows: int) -> tuple[Tensor, Sampling]:
        logits = self.decoder.logits(self._hidden.index_select(0, inputs["sample_from"][:num_rows]))
        return logits, Sampling(*(inputs[name][:num_rows] for name in Sampling._fields))

    def _run_head(self, inputs: dict[str, Tensor], shape: Head) -> None:
        logits, sampling = self._head_inputs(inputs, shape.num_rows)
        self._sampled[: shape.num_rows] = self.decoder.ops.sample(logits, sampling, shape.filtered)

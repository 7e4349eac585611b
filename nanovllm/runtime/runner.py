"""Runs a StepPlan: lists become tensors, the model runs, and results start their way back."""

from collections import deque
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.interface import Batch, SamplingTensors
from nanovllm.runtime.cache import CacheMemory
from nanovllm.runtime.graphs import Inputs, StepGraphs, capture, on_capture_stream
from nanovllm.runtime.inputs import Rows
from nanovllm.runtime.logits import LogitsProcessor, PendingLogprobs, read_logprobs
from nanovllm.runtime.tiles import Tiler
from nanovllm.runtime.transfer import upload_once
from nanovllm.step import Limits, StepPlan, StepResult


class Launched(NamedTuple):
    event: Any  # a torch.cuda.Event, or None on a CPU, where the step is over already
    token_ids: Tensor
    logprobs: list[PendingLogprobs]
    scores: list[list[PendingLogprobs]]

    def result(self) -> StepResult:
        if self.event:
            self.event.synchronize()
        scores = [read_logprobs(slices) for slices in self.scores]
        return StepResult(self.token_ids.tolist(), read_logprobs(self.logprobs), scores)


class Runner:
    """A step is a body and a head, which meet in `_hidden`. Each is a graph if there is one that fits."""

    def __init__(self, decoder: Decoder, pool: CacheMemory, tiler: Tiler, limits: Limits) -> None:
        self.decoder, self.pool, self.limits, self._tiler = decoder, pool, limits, tiler
        self.device = device = decoder.embedding.device
        # Always the same stream, whichever thread calls: the stream is what puts steps in order.
        self._stream = torch.cuda.default_stream(device) if device.type == "cuda" else None
        self._events: deque[torch.cuda.Event] = deque()  # of the last two steps
        self._rows = Rows(limits, decoder.config.vocab_size, tiler, device)
        self._extras = LogitsProcessor(decoder, self._rows, pool.token_ids)
        self._hidden = decoder.embedding.new_zeros(limits.max_num_batched_tokens, decoder.config.hidden_size)
        # The last step's samples. They feed the next step from here, before the host has seen them.
        self._sampled = torch.zeros(limits.max_num_seqs, dtype=torch.int32, device=device)
        self._graphs: StepGraphs | None = None

    def launch(self, plan: StepPlan) -> Launched:
        """Queue the step on the device, without waiting for it or for the step before."""
        if len(self._events) == 2:  # we reuse that step's host buffer; unless one failed, it is long over
            self._events.popleft().synchronize()
        with torch.inference_mode(), self._stream or nullcontext():
            arrays, samples = self._rows.prepare(plan)
            graphs, count = self._graphs, len(plan.sampled)
            if not (graphs and (inputs := graphs.run_body(arrays))):
                graphs, inputs = None, upload_once(arrays, self.device)
                self._run_body(inputs)

            logprobs: list[PendingLogprobs] = []
            if samples.need_extras:
                self._sampled[:count], logprobs = self._extras.sample(*self._logits(inputs, count), samples)
            elif count and graphs:
                graphs.run_head(count, samples.filtered)
            elif count:
                self._run_head(inputs, count, samples.filtered)
            token_ids = self._sampled[:count].to("cpu", non_blocking=True, copy=True)
            scores = [self._extras.score(self._hidden, scoring) for scoring in plan.scored]
            if self._stream:
                self._events.append(self._stream.record_event())
        return Launched(self._events[-1] if self._stream else None, token_ids, logprobs, scores)

    def capture_graphs(self, only_largest: bool = False) -> None:
        with torch.inference_mode(), self._stream or nullcontext():
            graphs = self._new_graphs()
            graphs.replays = capture(graphs.work(self._run_body, self._run_head, only_largest), self.device)
        self._graphs = graphs

    def rehearse(self) -> None:
        """Go through each graph's work without recording it, to set up cuBLAS on the capture stream."""
        with torch.inference_mode(), self._stream or nullcontext(), on_capture_stream(self.device):
            for run in self._new_graphs().work(self._run_body, self._run_head, only_largest=False).values():
                run()

    def _new_graphs(self) -> StepGraphs:
        like, _ = self._rows.prepare(StepPlan())
        return StepGraphs(self.limits, self.decoder.config.hidden_size, self._tiler, like, self.device)

    def _run_body(self, inputs: Inputs) -> None:
        # The only negative input is IN_FLIGHT. The only negative sample is NOT_FINITE: that becomes token 0,
        # and its request ends as soon as the host sees it.
        in_flight = self._sampled.index_select(0, inputs["in_flight"]).clamp_(min=0)
        token_ids = torch.where(inputs["token_ids"] < 0, in_flight, inputs["token_ids"])
        inputs = {**inputs, "block_tables": self._rows.device_block_tables}
        batch = Batch(*(inputs[name] for name in Batch._fields))
        self.pool.token_ids[batch.slots] = token_ids
        x = self._hidden[: len(token_ids)]
        self.decoder.embed(token_ids, x)
        self.decoder.forward(x, batch, self.pool.caches)

    def _logits(self, inputs: Inputs, count: int) -> tuple[Tensor, SamplingTensors]:
        logits = self.decoder.logits(self._hidden.index_select(0, inputs["sample_from"][:count]))
        return logits, SamplingTensors(*(inputs[name][:count] for name in SamplingTensors._fields))

    def _run_head(self, inputs: Inputs, count: int, filtered: bool) -> None:
        self._sampled[:count] = self.decoder.ops.sample(*self._logits(inputs, count), filtered)

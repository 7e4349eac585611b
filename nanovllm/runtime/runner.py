"""Runs a step on one device: forward() runs the model's layers, and sample() picks the next tokens.

On a GPU, both only put work on a CUDA stream (the GPU's queue) and return. So the host can plan and queue
the next step while this one runs. That step's input includes this step's sampled tokens, which the host
has not seen yet. They stay on the device, in `_sampled`, and `_run_forward` reads them from there.

A CUDA graph is a recording of GPU work that one call replays, which is much faster than launching each
kernel from Python ("eagerly"). The graphs are recordings of `_run_forward` and `_run_sample`.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.types import SamplingTensors
from nanovllm.runtime.caches.storage import CacheMemory
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.runtime.graphs import StepGraphs, capture, on_capture_stream
from nanovllm.runtime.inputs import RequestStates, StepInputs
from nanovllm.runtime.outputs.logits import LogitsProcessor, PendingLogprobs, read_logprobs
from nanovllm.runtime.outputs.sampling import Needs, SampleRows
from nanovllm.runtime.transfer import on_stream, upload_once
from nanovllm.step import Limits, Masks, StepPlan, StepResult


class Launched(NamedTuple):
    """A step that is queued on the device. Its host tensors are valid only once `event` has happened."""

    event: torch.cuda.Event | None  # None on a CPU, where the step has finished already
    token_ids: Tensor
    logprobs: list[PendingLogprobs]
    scores: list[list[PendingLogprobs]]

    def result(self) -> StepResult:
        """Wait for the step to finish."""
        if self.event:
            self.event.synchronize()
        scores = [list(read_logprobs(span).values()) for span in self.scores]
        return StepResult(self.token_ids.tolist(), read_logprobs(self.logprobs), scores)


class _Forwarded(NamedTuple):
    """What forward() leaves for sample()."""

    plan: StepPlan
    inputs: StepInputs  # on the device
    samples: SampleRows
    graphs: StepGraphs | None  # None if the forward pass ran eagerly


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        cache: CacheMemory,
        tiler: Tiler,
        limits: Limits,
        processed_logprobs: bool = False,
    ) -> None:
        # `cache` holds each layer's KVCache in `caches`, and the token id of each slot in `token_ids`.
        self.decoder, self.cache, self.limits, self._tiler = decoder, cache, limits, tiler
        self.device = device = decoder.embedding.device
        self._requests = RequestStates(limits, decoder.config.vocab_size, tiler, device)
        self._logits_processor = LogitsProcessor(decoder, self._requests, cache.token_ids, processed_logprobs)
        # A graph always uses the same addresses, so these two are allocated once.
        self._hidden = decoder.embedding.new_zeros(limits.max_num_batched_tokens, decoder.config.hidden_size)
        self._sampled = torch.zeros(limits.max_num_seqs, dtype=torch.int32, device=device)
        # Always the same stream, whichever thread calls: work on one stream runs in the order of the calls.
        self._stream = torch.cuda.default_stream(device) if device.type == "cuda" else None
        self._events: deque[torch.cuda.Event] = deque()  # they mark the ends of the last two steps
        self._graphs: StepGraphs | None = None
        self._forwarded: _Forwarded | None = None

    def forward(self, plan: StepPlan) -> None:
        """Queue the plan's forward pass. It fills the KV cache, and leaves its output in `_hidden`."""
        self._wait_for_upload_buffer()
        with on_stream(self._stream):
            if plan.copied_blocks:  # usually none: skip this on a first reading
                self.cache.copy_blocks(plan.copied_blocks)
            host_inputs, samples = self._requests.prepare(plan)
            graphs = self._graphs
            inputs = graphs.forward(host_inputs) if graphs else None  # it uploads them, and replays
            if inputs is None:  # no graph fits this step
                graphs, inputs = None, upload_once(host_inputs, self.device)
                self._run_forward(inputs)
        self._forwarded = _Forwarded(plan, inputs, samples, graphs)

    def sample(self, masks: Masks | None = None) -> Launched:
        """Queue the sampling for the last forward(), and the copy of its results to the host."""
        assert self._forwarded, "sample() must follow forward()"
        plan, inputs, samples, graphs = self._forwarded
        count, processor = len(plan.sampled), self._logits_processor
        with on_stream(self._stream):
            # In rising order: NOTHING, FILTERS (top-k and so on), LOGPROBS, EDITS (penalties, masks), and
            # MANY_LOGPROBS, which no graph has room for.
            needs = processor.prepare(samples, masks)
            if count and graphs and needs < Needs.MANY_LOGPROBS:
                graphs.sample(count, needs)
            elif count:
                self._run_sample(inputs, count, needs)
            token_ids = self._sampled[:count].to("cpu", non_blocking=True, copy=True)
            logprobs = processor.download(needs)
            scores = [processor.score(self._hidden, span) for span in plan.scored]  # for prompt_logprobs
            if self._stream:
                self._events.append(self._stream.record_event())
        self._forwarded = None
        return Launched(self._events[-1] if self._stream else None, token_ids, logprobs, scores)

    def _run_forward(self, inputs: StepInputs) -> None:
        # Replace each IN_FLIGHT, the only negative id, with the token that the previous step sampled.
        # If that sample failed it is negative too. Then we use 0, until the host ends the request.
        in_flight = self._sampled.index_select(0, inputs.in_flight_from).clamp_(min=0)
        token_ids = torch.where(inputs.token_ids < 0, in_flight, inputs.token_ids)
        self.cache.token_ids[inputs.batch.slots] = token_ids  # penalties need each request's past tokens
        hidden = self._hidden[: len(token_ids)]
        self.decoder.embed(token_ids, hidden)
        self.decoder.forward(hidden, inputs.batch, self.cache.caches)

    def _run_sample(self, inputs: StepInputs, count: int, needs: Needs) -> None:
        logits = self.decoder.logits(self._hidden.index_select(0, inputs.sample_from[:count]))
        sampling = SamplingTensors(*(field[:count] for field in inputs.sampling))
        if needs <= Needs.FILTERS:
            self._sampled[:count] = self.decoder.ops.sample(logits, sampling, needs == Needs.FILTERS)
        else:  # the same call, with penalties or masks before it, or log-probabilities after it
            self._logits_processor.sample(logits, sampling, needs, out=self._sampled)

    def _wait_for_upload_buffer(self) -> None:
        """Inputs are uploaded through two host buffers in turn, so one is filled while the other is read.

        The step before the last must be done with its buffer.
        """
        if len(self._events) == 2:
            self._events.popleft().synchronize()  # normally it finished long ago
        if self._forwarded and self._stream:  # an error came between forward() and sample()
            self._stream.synchronize()

    # The rest runs only at start-up.

    def capture_graphs(self, only_largest: bool = False) -> None:
        with on_stream(self._stream):
            graphs = self._new_graphs()
            work = graphs.work(self._run_forward, self._run_sample, only_largest)
            graphs.replays = capture(work, self.device)
        self._graphs = graphs

    def warm_up(self) -> None:
        """Run each graph's work without recording it. cuBLAS cannot set itself up during a recording."""
        with on_stream(self._stream), on_capture_stream(self.device):
            work = self._new_graphs().work(self._run_forward, self._run_sample, only_largest=False)
            for run in work.values():
                run()

    def _new_graphs(self) -> StepGraphs:
        empty, _ = self._requests.prepare(StepPlan())
        return StepGraphs(self.limits, self.decoder.config.hidden_size, self._tiler, empty, self.device)

"""Runs a step on one device: forward() runs the model's layers, and sample() picks the next tokens.

On a GPU, both only put work on a CUDA stream (the GPU's queue) and return. So the host can plan and queue
the next step while this one runs. That step's input includes this step's sampled tokens, which the host
has not seen yet. They stay on the device, in `_sampled`, and `run_forward` reads them from there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.types import Batch, SamplingTensors
from nanovllm.runtime.inputs import RequestStates, StepInputs
from nanovllm.step import Limits, Logprobs, Masks, Readout, StepPlan, StepResult


class Memory(Protocol):
    """The caches' tensors."""

    layers: list[Any]  # one for each layer, as its `cache_spec` asks. An attention layer's is a KVCache
    token_ids: Tensor  # the id of the token in each slot, since penalties need each request's past tokens

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is (source, target), in the scheduler's numbers."""


class Launch(Protocol):
    """Calls `run`, or replays a CUDA graph of it.

    A CUDA graph is a recording of GPU work. Replaying it is much faster than launching each kernel from
    Python, but it always uses the same shapes and addresses. So the inputs may arrive padded with zeros.
    """

    def forward(self, inputs: StepInputs, run: Callable[[StepInputs], None]) -> None:
        """Upload the inputs, and run the forward pass on them."""

    def sample(self, count: int, needs: Any, run: Callable[[StepInputs, int, Any], None]) -> None: ...

    def end_step(self) -> torch.cuda.Event | None:
        """An event that happens once the GPU has run all that is queued. A CPU has done so already."""


class Sampler(Protocol):
    """`Ops.sample`, with any penalties and masks before it, and any log-probabilities after it."""

    def prepare(self, masks: Masks | None) -> Any:
        """Returns the step's `needs`: which of those any of its requests wants."""

    def sample(self, logits: Tensor, sampling: SamplingTensors, needs: Any, out: Tensor) -> None: ...

    # These two queue a copy to the host, and return a function that reads it.

    def download(self, needs: Any) -> Callable[[], dict[int, Logprobs]]: ...

    def read_out(self, hidden: Tensor, readouts: list[Readout]) -> Callable[[], list[Any]]: ...


class Drafts(Protocol):
    """Speculative decoding's part of a step. It keeps each row's newest token and draft on the device."""

    def place(self, inputs: StepInputs) -> Batch:
        """Fill in each IN_FLIGHT, and move it back by the tokens that were rejected in the step before."""

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Fill the drafter's own cache, from the model's inputs and outputs."""

    def accept(self, sampled: Tensor, hidden: Tensor) -> None:
        """Compare the drafts with the samples. `hidden` has the output that each sample came from."""

    def draft(self, plan: StepPlan) -> Callable[[], list[list[int]]]:
        """Queue the next drafts and their copy to the host. Returns a function that reads it."""


class Launched(NamedTuple):
    """A step that is queued on the device. Its results are on the host only once `event` has happened."""

    event: torch.cuda.Event | None
    token_ids: Tensor
    logprobs: Callable[[], dict[int, Logprobs]]
    readouts: Callable[[], list[Any]]
    drafts: Callable[[], list[list[int]]]

    def result(self) -> StepResult:
        """Wait for the step to finish."""
        if self.event:
            self.event.synchronize()
        return StepResult(self.token_ids.tolist(), self.logprobs(), self.readouts(), self.drafts())


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        memory: Memory,
        requests: RequestStates,
        sampler: Sampler,
        launch: Launch,
        drafts: Drafts | None = None,
    ) -> None:
        self.decoder, self.limits, self.memory = decoder, limits, memory
        self._requests, self._sampler, self._launch, self.drafts = requests, sampler, launch, drafts
        # These two are allocated once, because CUDA graphs need their addresses to stay the same.
        self._hidden = decoder.embedding.new_zeros(limits.max_num_batched_tokens, decoder.config.hidden_size)
        self._sampled = decoder.embedding.new_zeros(limits.max_num_chunks, dtype=torch.int32)
        self._plan = StepPlan()

    def forward(self, plan: StepPlan) -> None:
        """Queue the plan's forward pass. It fills the caches, and leaves its output in `_hidden`."""
        self._plan = plan
        if plan.copied_blocks:
            self.memory.copy_blocks(plan.copied_blocks)
        self._launch.forward(self._requests.prepare(plan), self.run_forward)

    def sample(self, masks: Masks | None = None) -> Launched:
        """Queue the sampling for the last forward(), and the copy of its results to the host."""
        count, needs = len(self._plan.sampled), self._sampler.prepare(masks)
        if count:
            self._launch.sample(count, needs, self.run_sample)
        token_ids = self._sampled[:count].to("cpu", non_blocking=True, copy=True)
        logprobs = self._sampler.download(needs)
        readouts = self._sampler.read_out(self._hidden, self._plan.readouts)
        drafts = self.drafts.draft(self._plan) if self.drafts else list
        return Launched(self._launch.end_step(), token_ids, logprobs, readouts, drafts)

    def run_forward(self, inputs: StepInputs) -> None:
        if self.drafts:
            token_ids, batch = inputs.token_ids, self.drafts.place(inputs)
        else:
            # Replace each IN_FLIGHT, the only negative id, with the token that the previous step sampled.
            # If that sample failed it is negative too. Then we use 0, until the host ends the request.
            in_flight = self._sampled.index_select(0, inputs.in_flight_from).clamp_(min=0)
            token_ids, batch = torch.where(inputs.token_ids < 0, in_flight, inputs.token_ids), inputs.batch
        if batch.windows:
            batch = batch.windows.locate(batch, self.limits.block_size)
        self.memory.token_ids[batch.slots] = token_ids
        hidden = self._hidden[: len(token_ids)]
        self.decoder.embed(token_ids, hidden)
        self.decoder.forward(hidden, token_ids, batch, self.memory.layers)
        if self.drafts:
            self.drafts.follow(token_ids, hidden, batch)

    def run_sample(self, inputs: StepInputs, count: int, needs: Any) -> None:
        hidden = self._hidden.index_select(0, inputs.sample_from[:count])
        sampling = SamplingTensors(*(field[:count] for field in inputs.sampling))
        self._sampler.sample(self.decoder.logits(hidden), sampling, needs, out=self._sampled)
        if self.drafts:
            self.drafts.accept(self._sampled, hidden)

"""Continuous batching: requests join and leave the batch at every step.

There are no separate prefill and decode phases. Each step has one token budget, which goes to the running
requests first and then to new ones. A prompt that does not fit continues in the next step (chunked prefill).
"""

from array import array
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.request import Request, State, extend_block_hashes, fill_masks
from nanovllm.step import IN_FLIGHT, Admission, Limits, Masks, Readout, StepPlan, StepResult


@dataclass
class ScheduledStep:
    """A plan, and the requests that its results are for.

    Results are not matched by row, since a row may belong to another request by the time that they arrive.
    """

    plan: StepPlan = field(default_factory=StepPlan)
    sampled: list[Request] = field(default_factory=list)  # one for each of plan.sampled
    scored: list[Request] = field(default_factory=list)  # one for each of plan.readouts

    def masks(self) -> tuple[Masks | None, list[tuple[Request, str]]]:
        return fill_masks(self.sampled)

    def accept(self, result: StepResult) -> StepResult:
        """The part of the result that goes to the requests: all of it, in a step without drafts."""
        return result


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    computed_tokens: int = 0
    prefilled_tokens: int = 0  # the computed tokens that were part of a prompt
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # the drafted tokens that were right


class Queue(Protocol):
    """The requests that have never run. It decides their order: by arrival, or grouped by shared prefix."""

    def __len__(self) -> int: ...

    def add(self, batch: list[Request]) -> None: ...

    def first(self, should_wait: Callable[[Request], bool]) -> Request | None:
        """The first that need not wait. It stays in the queue."""

    def remove(self, request: Request) -> None: ...


class Speculator(Protocol):
    """Makes drafts, if the user has asked for speculative decoding."""

    def must_wait(self) -> bool:
        """Whether the next plan needs the result of the step in flight."""

    def draft(self, scheduler: "Scheduler") -> Mapping[Request, tuple[int, int]]:
        """For some requests: how many drafted tokens to verify, and how many slots their next draft needs.

        The former fit the next step's budget.
        """

    def verify(self, scheduler: "Scheduler", step: ScheduledStep) -> ScheduledStep:
        """The same step, with an accept() that takes back the rejected tokens and drops their samples."""


class Scheduler:
    """Plans each step while the one before is still in flight.

    The device runs steps in order. So a block that a launched step uses may be freed at once: its next
    owner writes to it only in a later step. The chunks of one step run together, so nothing is freed once
    a plan has a chunk.
    """

    def __init__(
        self,
        limits: Limits,
        caches: Sequence[Cache],
        waiting: Queue,
        counters: Counters,
        prefix_caching: bool = True,
        speculator: Speculator | None = None,
    ) -> None:
        self.limits, self.caches, self.waiting, self.counters = limits, caches, waiting, counters
        self.preempted: deque[Request] = deque()  # they are admitted before any waiting request
        self.running: dict[Request, None] = {}  # used as an ordered set, oldest first
        self._prefix_caching, self._speculator = prefix_caching, speculator
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._stalled: list[Request] = []  # running requests for which the last plan found no memory

    def add(self, batch: list[Request]) -> None:
        """Queue requests that arrive together. Each must fit the caches when it runs alone."""
        for request in batch:
            self._hash_blocks(request)
        self.waiting.add(batch)

    def remove(self, request: Request) -> None:
        """Every request leaves through here, whether it finished, failed or was cancelled."""
        if request.state is State.RUNNING:
            self._release(request, is_reusable=not request.error)
        elif request.state is State.WAITING:
            self.waiting.remove(request)
        else:
            self.preempted.remove(request)
        request.state = State.FINISHED

    def preempt(self, request: Request, is_reusable: bool = True) -> None:
        """Take a request's row and memory away. No step may be in flight, so that the host knows its tokens.

        It keeps its constraint and its token ids, the generated ones too. When it is admitted again they are
        all treated like a prompt: those that are still in the prefix cache are reused, and the rest are
        computed. The last one then samples, with the same noise and penalties as if nothing had happened.
        """
        self._release(request, is_reusable)
        request.state = State.PREEMPTED
        self.preempted.appendleft(request)
        self.counters.preemptions += 1

    def clear_prefix_cache(self) -> None:
        for cache in self.caches:
            cache.clear()

    def must_wait(self) -> bool:
        """Whether the caller must collect the step in flight before it calls plan(), which may preempt."""
        return bool(self._stalled or (self._speculator and self._speculator.must_wait()))

    def plan(self) -> ScheduledStep | None:
        """The next step, which the caller must launch. None if there is nothing to run now."""
        for cache in self.caches:
            cache.begin_step()
        self._make_room()
        drafts = self._speculator.draft(self) if self._speculator else {}
        step = ScheduledStep()
        others = self._plan_plain_decodes(step, drafts)
        budget = self.limits.max_num_batched_tokens - len(step.sampled)
        for request in others:
            if not budget:
                break
            start = request.num_planned
            end = self._fit(request, start, min(request.num_tokens, start + budget))
            if end == start:
                self._stalled.append(request)
            else:
                drafted, room = drafts.get(request, (0, 0))
                self._plan_chunk(request, start, end, step, drafted, room)
                budget -= request.num_planned - start
        while budget and not self._stalled and (count := self._admit_next(budget, step)):
            budget -= count
        self.counters.computed_tokens += len(step.plan.token_ids)
        if self._speculator:
            step = self._speculator.verify(self, step)
        return step if step.plan.rows else None

    def _make_room(self) -> None:
        """Preempt the newest requests until the stalled ones can go on. So the oldest always finishes.

        The room is not reserved. If two stalled requests count on one block, the second stalls once more.
        """
        for request in self._stalled:
            start = request.num_planned
            end = min(request.num_tokens, start + self.limits.max_num_batched_tokens)
            while request.state is State.RUNNING and self._fit(request, start, end) == start:
                self.preempt(next(reversed(self.running)))
        self._stalled = []

    def _admit_next(self, budget: int, step: ScheduledStep) -> int:
        """Give the next request a row, and plan its first chunk. Returns its length, or 0 if none."""
        if not self._free_rows:
            return 0
        request = self.preempted[0] if self.preempted else self.waiting.first(self._should_wait)
        if request is None:
            return 0
        start = self._match(request)
        end = self._fit(request, start, min(request.num_tokens, start + budget))
        if end == start:
            return 0

        if request.state is State.PREEMPTED:
            self.preempted.popleft()
        else:
            self.waiting.remove(request)
            request.num_cached_tokens = start
            self.counters.prompt_tokens += request.prompt_length
            self.counters.cached_prompt_tokens += start
        request.state, request.row = State.RUNNING, self._free_rows.pop()
        self.running[request] = None
        step.plan.admitted.append(
            Admission(request.row, request.params, request.noise_key, request.prompt_length, request.stop_ids)
        )
        self._plan_chunk(request, start, end, step)
        return end - start

    def _should_wait(self, request: Request) -> bool:
        return any(cache.should_wait(request) for cache in self.caches)

    def _match(self, request: Request) -> int:
        """The longest prefix that all caches have. Its tokens are not computed again.

        A cache may have a long prefix and lack a shorter one, as a window's does once it has freed the
        start. So we ask again until all agree.
        """
        length = request.first_needed
        while True:
            lengths = [length := cache.match(request, length) for cache in self.caches]
            if lengths[0] == length:
                return length

    def _fit(self, request: Request, start: int, end: int) -> int:
        for cache in self.caches:
            if end > start:
                end = cache.fits(request, start, end)
        return end

    def _plan_chunk(
        self, request: Request, start: int, end: int, step: ScheduledStep, drafted: int = 0, room: int = 0
    ) -> None:
        """Add positions [start, end) to the step. If they fit, add a draft, and `room` slots for the next."""
        plan, reach = step.plan, end
        if drafted or room:
            wanted = min(end + drafted + room, request.max_length)
            reach = self._fit(request, start, wanted)
            if room and reach == wanted:
                plan.drafting.append((request.row, reach))
        request.num_planned = end
        self._hash_blocks(request)
        for cache in self.caches:
            cache.extend(request, start, reach, plan)
        for cache in self.caches:
            cache.commit(request)
        if request.next_scored is not None and request.next_scored <= end:
            self._plan_scoring(request, request.next_scored, start, step)

        # The host has not seen a decode's token yet if the step in flight is sampling it.
        token_ids = request.token_ids[start:end] or [IN_FLIGHT]
        reaches_end = end == request.num_tokens
        plan.add_chunk(request.row, start, token_ids, samples=reaches_end and not request.is_pooled)
        if start < request.prompt_length:
            self.counters.prefilled_tokens += min(end, request.prompt_length) - start
        if reaches_end:
            if request.is_pooled:
                plan.readouts.append(Readout(len(plan.token_ids) - 1, [], 0))
            (step.scored if request.is_pooled else step.sampled).append(request)
            request.num_tokens += 1  # the next plan needs only the sampled token's position, not its id
        # Drafted tokens count in the request's lengths, until the host sees that they were rejected.
        for position in range(end, min(end + drafted, reach)):
            plan.add_chunk(request.row, position, [IN_FLIGHT], samples=True)
            step.sampled.append(request)
            request.num_planned += 1
            request.num_tokens += 1

    def _plan_plain_decodes(self, step: ScheduledStep, drafts: Container[Request]) -> list[Request]:
        """A faster `_plan_chunk` for its most common case: one token in flight, which starts no new block.

        The caches have room for it already. These requests were all in the step before, so they fit the
        budget. Returns the other running requests that have tokens to plan.
        """
        plan, sampled, size, others = step.plan, step.sampled, self.limits.block_size, []
        rows, starts = plan.rows, plan.starts
        for request in self.running:
            if request.num_tokens == request.max_length:
                continue  # its last token is in flight
            start = request.num_planned
            # Inside a block, with only its own token in flight.
            if start % size and start == len(request.token_ids) and request not in drafts:
                request.num_planned = request.num_tokens
                request.num_tokens += 1
                sampled.append(request)
                rows.append(request.row)
                starts.append(start)
            else:
                others.append(request)
        count = len(rows)
        plan.counts, plan.sampled = [1] * count, list(range(count))
        plan.token_ids = array("i", [IN_FLIGHT]) * count
        return others

    def _plan_scoring(self, request: Request, first: int, chunk_start: int, step: ScheduledStep) -> None:
        """Ask for prompt log-probabilities from position `first` on. The logits at p - 1 score position p."""
        end = min(request.num_planned + 1, request.prompt_length)
        index = len(step.plan.token_ids) + first - 1 - chunk_start
        successors = request.token_ids[first:end].tolist()
        step.plan.readouts.append(Readout(index, successors, request.params.prompt_logprobs or 0))
        step.scored.append(request)
        request.next_scored = end if end < request.prompt_length else None

    def _hash_blocks(self, request: Request) -> None:
        """With prefix caching off a request has no hashes, so it finds and publishes nothing."""
        size = self.limits.block_size
        if self._prefix_caching and len(request.block_hashes) < len(request.token_ids) // size:
            extend_block_hashes(
                request.block_hashes, request.token_ids, size, request.keys, self.limits.lookahead
            )

    def _release(self, request: Request, is_reusable: bool) -> None:
        self._hash_blocks(request)
        for cache in self.caches:
            cache.release(request, is_reusable)
        self._free_rows.append(request.row)
        del self.running[request]
        request.row, request.num_planned = -1, 0

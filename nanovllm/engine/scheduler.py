"""Continuous batching: requests join and leave the batch at every step.

There are no separate prefill and decode phases. Each step has one token budget, which goes to the running
requests first and then to new ones. A prompt that does not fit continues in the next step (chunked prefill).
"""

from array import array
from collections import deque
from dataclasses import dataclass, field

from nanovllm.engine.caches.paged import BlockManager, extend_block_hashes
from nanovllm.engine.request import Request, State, WaitingQueue, fill_masks
from nanovllm.step import IN_FLIGHT, Admission, Limits, Masks, NewBlocks, ScoreSpan, StepPlan, StepResult

# A request is admitted with blocks for this many generated tokens, or for 1/32 of the KV cache if that is
# less. Without this headroom, new requests fill the cache and are preempted as soon as they generate.
HEADROOM = 64


@dataclass
class ScheduledStep:
    """A plan, and the requests that its results are for.

    Results are not matched by row, since a row may belong to another request by the time that they arrive.
    """

    plan: StepPlan = field(default_factory=StepPlan)
    sampled: list[Request] = field(default_factory=list)  # one for each of plan.sampled
    scored: list[Request] = field(default_factory=list)  # one for each of plan.scored

    def masks(self) -> tuple[Masks | None, list[tuple[Request, str]]]:
        return fill_masks(self.sampled)


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    computed_tokens: int = 0
    prefilled_tokens: int = 0  # the computed tokens that were part of a prompt
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0  # these two are for speculative decoding
    accepted_tokens: int = 0


class Scheduler:
    """Plans each step while the one before is still in flight.

    The device runs steps in order. So a block that a launched step uses may be freed at once: its next
    owner writes to it only in a later step. The chunks of one step run together, so nothing is freed while
    a plan is being made.

    This class is complete by itself. Subclasses add to its plans: copies of blocks, drafts, or states.
    """

    def __init__(
        self, limits: Limits, prefix_caching: bool = True, queue_type: type[WaitingQueue] = WaitingQueue
    ) -> None:
        self.limits, self._prefix_caching, self._queue_type = limits, prefix_caching, queue_type
        self.counters = Counters()
        self._headroom = min(HEADROOM, limits.num_blocks * limits.block_size // 32)
        self.reset()

    def reset(self) -> None:
        """Forget all requests, and the prefix cache."""
        self.waiting = self._queue_type()
        self.preempted: deque[Request] = deque()  # they are admitted before any waiting request
        self.running: dict[Request, None] = {}  # used as an ordered set, oldest first
        self.block_manager = BlockManager(self.limits.num_blocks, self.waiting.wanted)
        self._free_rows = list(reversed(range(self.limits.max_num_seqs)))
        self._growing: set[Request] = set()  # running requests that may need more blocks than they began with

    def clear_prefix_cache(self) -> None:
        self.block_manager.withdraw_all()

    def add(self, batch: list[Request]) -> None:
        """Queue requests that arrive together. Each must fit the KV cache when it runs alone."""
        for request in batch:
            self._hash_blocks(request)
        self.waiting.add(batch, self.block_manager)

    def remove(self, request: Request) -> None:
        """Every request leaves through here, whether it finished, failed or was cancelled."""
        if request.state is State.RUNNING:
            self._release(request)
        elif request.state is State.WAITING:
            self.waiting.remove(request)
        else:
            self.preempted.remove(request)
        request.state = State.FINISHED

    def has_room(self) -> bool:
        """Whether there is a free block for each running request whose next token needs one."""
        num_free, size = self.block_manager.num_free, self.limits.block_size
        if num_free >= len(self._growing):
            return True
        # The requests whose blocks are full, and that will compute another token.
        full = [r for r in self._growing if len(r.blocks) * size < r.num_tokens < r.max_length]
        return num_free >= len(full)

    def make_room(self) -> None:
        """Preempt the newest requests until the others can continue. No step may be in flight.

        A preempted request keeps its token ids. When it is admitted again, they are all computed like a
        prompt, except for those whose blocks are still in the prefix cache.
        """
        while not self.has_room():
            self.preempt_newest()

    def preempt_newest(self) -> None:
        request = next(reversed(self.running))
        self._release(request)
        request.state = State.PREEMPTED
        self.preempted.appendleft(request)
        self.counters.preemptions += 1

    def plan(self) -> ScheduledStep | None:
        """The next step, which the caller must launch. Call this only when `has_room()` is true."""
        step = ScheduledStep()
        others = self._plan_plain_decodes(step)
        budget = self.limits.max_num_batched_tokens - len(step.sampled)
        for request in others:
            if budget:
                budget -= self._plan_chunk(request, budget, step)
        while budget and (admitted := self._admit_next(step.plan)):
            budget -= self._plan_chunk(admitted, budget, step)
        self.counters.computed_tokens += len(step.plan.token_ids)
        return step if step.plan.rows else None

    # Speculative decoding overrides the next two methods. Skip them on a first reading.

    def needs_results(self) -> bool:
        """Whether the next plan must wait for the step in flight."""
        return False

    def accept(self, step: ScheduledStep, result: StepResult) -> StepResult:
        """The part of a step's result that goes to its requests."""
        return result

    def _admit_next(self, plan: StepPlan) -> Request | None:
        """Give the next request a row, and blocks for its tokens and some headroom. None if there is no room.

        Its leading blocks come from the prefix cache where possible, and those tokens are not computed.
        """
        if not self._free_rows or not (self.preempted or self.waiting):
            return None
        request = self.preempted[0] if self.preempted else self.waiting.first()
        manager, size = self.block_manager, self.limits.block_size
        cached = self._find_prefix(request)
        most_stored = request.max_length - 1  # the last generated token is never an input
        num_reserved = min(request.num_tokens + self._headroom, most_stored)
        num_new = (num_reserved + size - 1) // size - len(cached)
        # Cached blocks that nobody uses count as free, so sharing them uses up free blocks too. And one
        # block stays free for each growing request, or this one might be preempted right away.
        if num_new + manager.count_free(cached) + len(self._growing) > manager.num_free:
            return None

        if request.state is State.PREEMPTED:
            self.preempted.popleft()
        else:
            self.waiting.remove(request)
            request.num_cached_tokens = len(cached) * size
            self.counters.prompt_tokens += request.prompt_length
            self.counters.cached_prompt_tokens += request.num_cached_tokens
        manager.share(cached)
        request.blocks = cached + manager.allocate(num_new)
        request.num_published, request.num_planned = len(cached), len(cached) * size
        request.row = row = self._free_rows.pop()
        request.state = State.RUNNING
        self.running[request] = None
        if len(request.blocks) * size < most_stored:
            self._growing.add(request)
        plan.admitted.append(
            Admission(row, request.params, request.noise_key, request.prompt_length, request.stop_ids)
        )
        plan.new_blocks.append(NewBlocks(row, 0, request.blocks.copy()))
        return request

    def _find_prefix(self, request: Request) -> list[int]:
        """The blocks in the prefix cache that the request can start with."""
        return self.block_manager.lookup(request.reusable_hashes(self.limits.block_size))

    def _plan_chunk(self, request: Request, budget: int, step: ScheduledStep) -> int:
        """Add the request's unplanned tokens to the step, at most `budget` of them. Returns how many."""
        plan, size, start = step.plan, self.limits.block_size, request.num_planned
        end = request.num_planned = min(request.num_tokens, start + budget)
        if end > len(request.blocks) * size:  # only when decoding: admission covered the whole prompt
            new_blocks = self.block_manager.allocate(1)
            plan.new_blocks.append(NewBlocks(request.row, len(request.blocks), new_blocks))
            request.blocks += new_blocks
        if request.next_scored is not None and request.next_scored <= end:
            self._plan_scoring(request, request.next_scored, start, step)
        if end == request.num_tokens:
            # The chunk reaches the request's end, so it samples. Count that token now: the next plan needs
            # only its position, not its id.
            plan.sampled.append(len(plan.rows))
            step.sampled.append(request)
            request.num_tokens += 1
        plan.rows.append(request.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        if start == len(request.token_ids):  # the host has not seen this token yet
            plan.token_ids.append(IN_FLIGHT)
        else:
            plan.token_ids += request.token_ids[start:end]
            self.counters.prefilled_tokens += max(min(end, request.prompt_length) - start, 0)
        if end >= (request.num_published + 1) * size:
            self._publish(request)
        return end - start

    def _plan_plain_decodes(self, step: ScheduledStep) -> list[Request]:
        """A faster `_plan_chunk` for its most common case: one token in flight, which starts no new block.

        So a block that decoding has filled is published by `_plan_chunk`, when the next block starts.
        These requests were all in the step before, so they fit the budget. Returns the other running
        requests that have tokens to plan.
        """
        plan, size, others = step.plan, self.limits.block_size, []
        for request in self.running:
            if request.num_tokens == request.max_length:
                continue  # its last token is in flight
            start = request.num_planned
            if start % size and start == len(request.token_ids):  # inside a block, and still in flight
                request.num_planned = request.num_tokens
                request.num_tokens += 1
                step.sampled.append(request)
                plan.rows.append(request.row)
                plan.starts.append(start)
            else:
                others.append(request)
        count = len(plan.rows)
        plan.counts, plan.sampled = [1] * count, list(range(count))
        plan.token_ids = array("i", [IN_FLIGHT]) * count
        return others

    def _plan_scoring(self, request: Request, first: int, chunk_start: int, step: ScheduledStep) -> None:
        """Ask for prompt log-probabilities from position `first` on. The logits at p - 1 score position p."""
        end = min(request.num_planned + 1, request.prompt_length)
        index = len(step.plan.token_ids) + first - 1 - chunk_start
        successors = request.token_ids[first:end].tolist()
        step.plan.scored.append(ScoreSpan(index, successors, request.params.prompt_logprobs or 0))
        step.scored.append(request)
        request.next_scored = end if end < request.prompt_length else None

    def _hash_blocks(self, request: Request) -> None:
        """With prefix caching off a request has no hashes, so it finds and publishes nothing."""
        if self._prefix_caching:
            extend_block_hashes(request.block_hashes, request.token_ids, self.limits.block_size)

    def _publish(self, request: Request) -> None:
        """Enter in the prefix cache each full block whose ids the host knows, once its write is planned.

        That is before the write has run. It is safe because a layer stores all of a step's keys and values
        before its attention reads any. So even a request that is admitted to this same step may share them.
        """
        self._hash_blocks(request)
        first = request.num_published
        end = min(request.num_planned, len(request.token_ids)) // self.limits.block_size
        self.block_manager.publish(request.block_hashes[first:end], request.blocks[first:end])
        request.num_published = end

    def _release(self, request: Request) -> None:
        """Take back a running request's row and blocks. Its full blocks stay in the prefix cache."""
        self._publish(request)
        if request.error:  # whatever the error was, its blocks may hold NaN
            self.block_manager.withdraw(request.block_hashes)
        self.block_manager.release(request.blocks)
        self._free_rows.append(request.row)
        del self.running[request]
        self._growing.discard(request)
        request.row, request.blocks, request.num_planned = -1, [], 0

"""Continuous batching: one token budget a step, for running requests first and new prompts after them."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from nanovllm.engine.blocks import BlockManager, extend_block_hashes
from nanovllm.engine.request import Request
from nanovllm.engine.waiting import ArrivalOrder, PrefixOrder
from nanovllm.step import IN_FLIGHT, Admission, Limits, NewBlocks, ScoreSpan, StepPlan

# A request is admitted with room for this many generated tokens, or a 32nd of the pool if that is less.
# With none, a wave of requests fills the pool, and then grows by evicting its own youngest's prompts.
HEADROOM = 64


@dataclass
class ScheduledStep:
    """A plan, and whom its results are for. Rows cannot say: one may have changed hands by then."""

    plan: StepPlan = field(default_factory=StepPlan)
    sampled: list[Request] = field(default_factory=list)
    scored: list[Request] = field(default_factory=list)


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    computed_tokens: int = 0
    prefilled_tokens: int = 0  # the computed tokens that were part of a prompt
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Plans steps while the one before is still running.

    The device runs steps in order, so the blocks of a launched step may be freed and reused at once.
    Within a step there is no order, so nothing is freed while a plan is being made.
    """

    def __init__(self, limits: Limits, counters: Counters, prefix_caching: bool, cache_aware: bool) -> None:
        self.limits, self.counters, self._prefix_caching = limits, counters, prefix_caching
        self._cache_aware = cache_aware
        self.reset()

    def reset(self) -> None:
        limits = self.limits
        self.waiting = PrefixOrder() if self._prefix_caching and self._cache_aware else ArrivalOrder()
        self.preempted: deque[Request] = deque()  # they go before all that wait
        self.running: dict[Request, None] = {}  # oldest first
        self.pool = BlockManager(limits.num_blocks, self.waiting.wanted)
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._headroom = min(HEADROOM, limits.num_blocks * limits.block_size // 32)
        self._growing: set[Request] = set()  # running, and admitted with fewer blocks than they may need

    def add(self, batch: list[Request]) -> None:
        """Queue requests that arrive together. Each must fit the pool when it runs alone."""
        if self._prefix_caching:
            for request in batch:
                extend_block_hashes(request.keys, request.token_ids, self.limits.block_size)
        self.waiting.add(batch, self.pool)

    def remove(self, request: Request) -> None:
        """The one way out, whether a request finished, failed or was cancelled."""
        if request in self.running:
            self._vacate(request)
        elif request.num_cached_tokens is None:
            self.waiting.remove(request)
        else:
            self.preempted.remove(request)

    def has_room(self) -> bool:
        """Whether each running request that is about to start a new block can have one."""
        if self.pool.num_free >= len(self._growing):
            return True
        size = self.limits.block_size
        return self.pool.num_free >= sum(
            len(r.blocks) * size < r.num_tokens < r.max_length for r in self._growing
        )

    def make_room(self) -> None:
        """Preempt the youngest requests until the others can go on. No step may be in flight."""
        while not self.has_room():
            request = next(reversed(self.running))
            self._vacate(request)
            self.preempted.appendleft(request)
            self.counters.preemptions += 1

    def plan(self) -> ScheduledStep | None:
        """The next step, which the caller must launch. It has seen to `has_room()`."""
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

    def _plan_plain_decodes(self, step: ScheduledStep) -> list[Request]:
        """_plan_chunk's most common case, in a tight loop: a token in flight, for a block already begun.

        These were all in the step before, so they fit the budget. Returns the other requests that owe tokens.
        """
        plan, size, others = step.plan, self.limits.block_size, []
        for request in self.running:
            if request.num_tokens == request.max_length:
                continue  # its last token is in flight
            start = request.num_planned
            if start % size and start == len(request.token_ids):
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

    def _admit_next(self, plan: StepPlan) -> Request | None:
        """Give the next request a row, and blocks for its tokens and some headroom, if there is room."""
        if not self._free_rows or not (self.preempted or self.waiting):
            return None
        request = self.preempted[0] if self.preempted else self.waiting.first()
        size = self.limits.block_size
        # Logits come only from tokens that are computed: the last one, and those before a scored one.
        first_needed = (request.next_scored or request.num_tokens) - 1
        cached = self.pool.lookup(request.keys[: first_needed // size])
        most_stored = request.max_length - 1  # the last token is never an input
        num_new = -(-min(request.num_tokens + self._headroom, most_stored) // size) - len(cached)
        # A spare block for each request that may grow keeps a newcomer from being preempted right away.
        if num_new + self.pool.count_free(cached) + len(self._growing) > self.pool.num_free:
            return None

        if self.preempted:
            self.preempted.popleft()
        else:
            self.waiting.remove(request)
            request.num_cached_tokens = len(cached) * size
            self.counters.prompt_tokens += request.prompt_length
            self.counters.cached_prompt_tokens += request.num_cached_tokens
        self.pool.share(cached)
        request.blocks = cached + self.pool.allocate(num_new)
        request.num_published, request.num_planned = len(cached), len(cached) * size
        request.row = row = self._free_rows.pop()
        self.running[request] = None
        if len(request.blocks) * size < most_stored:
            self._growing.add(request)
        plan.admitted.append(
            Admission(row, request.params, request.noise_key, request.prompt_length, request.stop_ids)
        )
        plan.new_blocks.append(NewBlocks(row, 0, request.blocks.copy()))
        return request

    def _plan_chunk(self, request: Request, budget: int, step: ScheduledStep) -> int:
        """Put as much of what the request owes into the step as the budget allows. Returns how much."""
        plan, size, start = step.plan, self.limits.block_size, request.num_planned
        end = request.num_planned = min(request.num_tokens, start + budget)
        if end > len(request.blocks) * size:
            plan.new_blocks.append(NewBlocks(request.row, len(request.blocks), self.pool.allocate(1)))
            request.blocks += plan.new_blocks[-1].blocks
        if request.next_scored is not None and request.next_scored <= end:
            self._plan_scoring(request, request.next_scored, start, step)
        if end == request.num_tokens:
            plan.sampled.append(len(plan.rows))
            step.sampled.append(request)
            request.num_tokens += 1
        plan.rows.append(request.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        if start == len(request.token_ids):
            plan.token_ids.append(IN_FLIGHT)
        else:
            plan.token_ids += request.token_ids[start:end]
            self.counters.prefilled_tokens += max(min(end, request.prompt_length) - start, 0)
        if end >= (request.num_published + 1) * size:
            self._publish(request)
        return end - start

    def _plan_scoring(self, request: Request, first: int, chunk_start: int, step: ScheduledStep) -> None:
        """The token at position p is scored by the logits at p - 1."""
        end = min(request.num_planned + 1, request.prompt_length)
        index = len(step.plan.token_ids) + first - 1 - chunk_start
        successors = request.token_ids[first:end].tolist()
        step.plan.scored.append(ScoreSpan(index, successors, request.params.prompt_logprobs or 0))
        step.scored.append(request)
        request.next_scored = end if end < request.prompt_length else None

    def _publish(self, request: Request) -> None:
        """Offer the cache each full block whose ids the host knows, as soon as its write is planned.

        A layer stores all of a step's keys and values before it attends, so even a request that is
        admitted to this same step may read them.
        """
        if self._prefix_caching:
            extend_block_hashes(request.keys, request.token_ids, self.limits.block_size)
        first = request.num_published
        end = min(request.num_planned, len(request.token_ids)) // self.limits.block_size
        self.pool.publish(request.keys[first:end], request.blocks[first:end])
        request.num_published = end

    def _vacate(self, request: Request) -> None:
        self._publish(request)
        if request.error:  # its blocks may hold NaN
            self.pool.withdraw(request.keys)
        self.pool.release(request.blocks)
        self._free_rows.append(request.row)
        del self.running[request]
        self._growing.discard(request)
        request.row, request.blocks, request.num_planned = -1, [], 0

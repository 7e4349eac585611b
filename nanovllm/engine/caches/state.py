"""Scheduling for a model with recurrent layers. docs/hybrid.md gives the reasons at length.

A KV cache can be cut back to any block, but a state cannot. So a request can reuse a prefix only up to a
block at whose end a copy of the state was saved. This file decides where to save copies.
"""

from collections import Counter
from collections.abc import Container

from nanovllm.engine.caches.state_copies import StateCopies
from nanovllm.engine.request import Request, WaitingQueue
from nanovllm.engine.scheduler import ScheduledStep, Scheduler
from nanovllm.step import StepPlan

# A chat's prompt ends in a few tokens, such as "<think>\n", that its next turn's prompt may not repeat.
TEMPLATE_TAIL = 4
GUESSES_PER_STEP = 16  # enough for one prompt of any length; a step of many prompts would flood the pool


class RecurrentScheduler(Scheduler):
    """A *depth* is a number of whole blocks. The copy at depth d has the hash `block_hashes[d - 1]`."""

    waiting: "_HoldingQueue"

    def reset(self) -> None:
        super().reset()
        self.waiting = _HoldingQueue(self.waiting, self.limits.block_size)
        self.copies = StateCopies(
            range(self.limits.max_num_seqs, self.limits.num_states), self.waiting.demand
        )
        # For each running request: the depths at which its prompt saves a copy, and whether each is a guess.
        self._saves: dict[Request, dict[int, bool]] = {}
        self._latest: dict[Request, bytes] = {}  # the pinned copy at the last full block of its reply

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self.copies.withdraw_all()
        self._latest.clear()

    def plan(self) -> ScheduledStep | None:
        self.copies.begin_step()
        self._guesses_left = GUESSES_PER_STEP
        try:
            return super().plan()
        finally:
            self.waiting.release_held()

    def _find_prefix(self, request: Request) -> list[int]:
        blocks = super()._find_prefix(request)
        return blocks[: self._deepest_copy(request, len(blocks), excluded=self.copies.written)]

    def _admit_next(self, plan: StepPlan) -> Request | None:
        # A request whose best copy is being saved in this step waits for the next, and lets others pass.
        while not self.preempted and self.waiting and self.copies.written:
            first = self.waiting.first()
            depth = self._deepest_copy(first, len(super()._find_prefix(first)))
            if not depth or self.copies.find(first.block_hashes[depth - 1]) not in self.copies.written:
                break
            if self.waiting.num_held >= len(self._free_rows):
                return None
            self.waiting.hold(first)
        if not (self.preempted or self.waiting):
            return None
        first = self.preempted[0] if self.preempted else self.waiting.first()
        num_known = len(super()._find_prefix(first))
        is_shared = any(
            self.waiting.demand[each] > 1 for each in first.block_hashes[num_known : num_known + 1]
        )
        if is_shared and self.copies.are_all_taken():
            return None  # others will need a copy of its prefix, and this step has none left to write
        if request := super()._admit_next(plan):
            if depth := request.num_planned // self.limits.block_size:
                plan.restored.append((len(plan.rows), self.copies.read(request.block_hashes[depth - 1])))
            self._saves[request] = self._choose_saves(request, depth, num_known)
        return request

    def _choose_saves(self, request: Request, start: int, num_known: int) -> dict[int, bool]:
        """The request resumes at depth `start`, though the KV cache had its first `num_known` blocks."""
        hashes, demand = request.block_hashes, self.waiting.demand
        saves = {}
        # Where the chat's next turn resumes, if the template rewrites this turn's reply.
        last = min((request.prompt_length - TEMPLATE_TAIL) // self.limits.block_size, len(hashes))
        # A later prompt may leave this one anywhere. With guesses at 1, 2, 4, ... blocks before its end,
        # that prompt computes at most as many tokens again as this one has after the common prefix.
        distance = 1
        while last - distance > start and self._guesses_left:
            saves[last - distance] = True
            self._guesses_left -= 1
            distance *= 2
        # If waiting prompts share the next block too, a deeper copy matters more. This one is then a guess.
        saves[last] = any(each in demand for each in hashes[last : last + 1])
        saves[num_known] = False  # an earlier prompt left this one here, so a third may too
        for depth in range(start + 1, len(hashes) + 1):  # where waiting prompts leave this one
            if not (count := demand[hashes[depth - 1]]):
                break
            if depth == len(hashes) or demand[hashes[depth]] < count:
                saves[depth] = False
        return {depth: guess for depth, guess in saves.items() if depth > start}

    def _plan_chunk(self, request: Request, budget: int, step: ScheduledStep) -> int:
        size, start, chunk = self.limits.block_size, request.num_planned, len(step.plan.rows)
        count = super()._plan_chunk(request, budget, step)
        saves, hashes = self._saves[request], request.block_hashes
        # A chunk saves the state from before one of its tokens. Ordinary copies come first, shortest first.
        due = sorted((guess, depth) for depth, guess in saves.items() if depth * size < start + count)
        for guess, depth in due:
            del saves[depth]
            if copy := self.copies.write(hashes[depth - 1], guess):
                step.plan.saved.append((chunk, depth * size - start, copy))
        if (
            start >= request.prompt_length
            and count == 1
            and start % size == 0
            and start // size <= len(hashes)
        ):
            self._save_reply(request, hashes[start // size - 1], chunk, step.plan)
        return count

    def _save_reply(self, request: Request, block_hash: bytes, chunk: int, plan: StepPlan) -> None:
        """A reply may end at any token, so its copy moves along. Such copies may take half of the pool."""
        if request in self._latest:
            self.copies.drop_pinned(self._latest.pop(request))
        if self.copies.num_pinned < self.copies.size // 2 and (
            copy := self.copies.write(block_hash, pin=True)
        ):
            self._latest[request] = block_hash
            plan.saved.append((chunk, 0, copy))

    def _release(self, request: Request) -> None:
        super()._release(request)
        del self._saves[request]
        if request in self._latest:
            self.copies.unpin(self._latest.pop(request))
        if request.error:  # its states may hold NaN
            self.copies.withdraw(request.block_hashes)

    def _deepest_copy(self, request: Request, limit: int, excluded: Container[int] = ()) -> int:
        for depth in range(limit, 0, -1):
            if (copy := self.copies.find(request.block_hashes[depth - 1])) and copy not in excluded:
                return depth
        return 0


class _HoldingQueue(WaitingQueue):
    """Another queue, whose first request can be held back for one step. It also counts shared prefixes."""

    def __init__(self, queue: WaitingQueue, block_size: int) -> None:
        self._queue, self._block_size, self.wanted = queue, block_size, queue.wanted
        self.demand: Counter[bytes] = Counter()  # for each block hash, the requests that could start after it
        self._held: dict[Request, None] = {}  # empty except while a step is planned
        self._released: dict[Request, None] = {}  # they were held, and come before all of `_queue`

    def __len__(self) -> int:
        return len(self._queue) + len(self._released)

    @property
    def num_held(self) -> int:
        return len(self._held)

    def add(self, batch: list[Request], cached: Container[object]) -> None:
        self._queue.add(batch, cached)
        for request in batch:
            self.demand.update(request.reusable_hashes(self._block_size))

    def first(self) -> Request:
        return next(iter(self._released)) if self._released else self._queue.first()

    def remove(self, request: Request) -> None:
        self._take(request)
        for block_hash in request.reusable_hashes(self._block_size):
            if (count := self.demand.pop(block_hash)) > 1:
                self.demand[block_hash] = count - 1

    def hold(self, request: Request) -> None:
        self._take(request)
        self._held[request] = None

    def release_held(self) -> None:
        if self._held:
            self._released, self._held = self._held | self._released, {}

    def _take(self, request: Request) -> None:
        if request in self._released:
            del self._released[request]
        else:
            self._queue.remove(request)

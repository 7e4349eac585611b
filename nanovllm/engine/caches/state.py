"""The states of recurrent layers. docs/hybrid.md gives the reasons at length.

A KV cache can be cut back to any block, but a state cannot. So a request can reuse a prefix only up to a
block at whose end a copy of the state was saved. This file decides where to save copies.

A draft never changes a row's state. The runner keeps the drafted tokens' inputs aside, and applies the
accepted ones at the start of the row's next chunk. So that chunk can also save a state from among them.
The host may not know yet which chunk that is, nor the tokens. So it asks each chunk for the copy until one
has surely saved it, and only then gives the copy its hash.
"""

from collections import Counter
from dataclasses import dataclass

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.caches.state_copies import StateCopies
from nanovllm.engine.request import Request, State
from nanovllm.step import Limits, StepPlan

# A chat's prompt ends in a few tokens, such as "<think>\n", that its next turn's prompt may not repeat.
TEMPLATE_TAIL = 4
GUESSES_PER_STEP = 16  # enough for one prompt of any length; a step of many prompts would flood the pool


@dataclass
class _Progress:
    """What is known of a running request's state."""

    saves: dict[int, bool]  # the depths at which its prompt saves a copy, and whether each is a guess
    next_depth: int  # the first at which its reply may save a copy: its state has not passed that edge
    latest: bytes | None = None  # the pinned copy at the last full block of its reply
    # The pinned copy that will take its place, under a name that stands for its hash, and its depth.
    unnamed: bytes | None = None
    depth: int = 0
    is_saved: bool = False  # a planned step fills that copy


class StateCache(Cache):
    """A *depth* is a number of whole blocks. The copy at depth d has the hash `block_hashes[d - 1]`.

    A row's own state has the row's number, so a running request always has memory. The rest are copies.
    """

    def __init__(self, limits: Limits, pool: BlockPool, demand: Counter[bytes]) -> None:
        """`demand` counts, for each block hash, the waiting requests that could start after that block."""
        self._pool, self._demand = pool, demand
        self._block_size, self._num_rows = limits.block_size, limits.max_num_seqs
        self.copies = StateCopies(range(limits.max_num_seqs, limits.cache_sizes["state"]), demand)
        self._running: dict[Request, _Progress] = {}
        self._num_known = 0  # for the request that is being admitted: its leading blocks in the prefix cache
        self.begin_step()

    def begin_step(self) -> None:
        self.copies.begin_step()
        self._guesses_left = GUESSES_PER_STEP
        self._passed: set[Request] = set()

    def match(self, request: Request, limit: int) -> int:
        for depth in range(min(limit // self._block_size, len(request.block_hashes)), 0, -1):
            if self.copies.find(request.block_hashes[depth - 1]):
                return depth * self._block_size
        return 0

    def should_wait(self, request: Request) -> bool:
        """A request whose best copy is being saved in this step waits for the next, and lets others pass.

        The free rows are kept for those that wait, or others would take them and evict the copy.
        """
        if not self.copies.written or len(self._running) + len(self._passed - {request}) >= self._num_rows:
            return False
        start = self.match(request, self._count_known(request) * self._block_size)
        if self._is_being_saved(request, start):
            self._passed.add(request)
        return request in self._passed

    def fits(self, request: Request, start: int, end: int) -> int:
        if request.state is State.RUNNING:
            return end
        if self._is_being_saved(request, start) or len(self._running) + len(self._passed) >= self._num_rows:
            return start
        self._num_known = known = self._count_known(request)
        is_shared = any(self._demand[each] > 1 for each in request.block_hashes[known : known + 1])
        # Others will need a copy of its prefix, so it must not start in a step that has none left to write.
        return start if is_shared and self.copies.are_all_taken() else end

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        size, hashes = self._block_size, request.block_hashes
        if request not in self._running:
            if start:
                plan.restored_states.append((request.row, self.copies.read(hashes[start // size - 1])))
            self._running[request] = _Progress(self._choose_saves(request, start // size), 0)
        progress, end = self._running[request], min(end, request.num_tokens)
        # A chunk saves the state from before one of its tokens. Ordinary copies come first, shortest first.
        for guess, depth in sorted((guess, d) for d, guess in progress.saves.items() if d * size < end):
            del progress.saves[depth]
            if copy := self.copies.write(hashes[depth - 1], guess):
                plan.saved_states.append((request.row, depth * size, copy))
        if hashes and end - start == 1 and start >= request.prompt_length:
            self._save_reply(request, progress, start, plan)
        progress.next_depth = -(-end // size)

    def release(self, request: Request, is_reusable: bool) -> None:
        progress = self._running.pop(request)
        self._name_reply(request, progress)
        if progress.unnamed:
            self.copies.drop_pinned(progress.unnamed)
        if progress.latest:
            self.copies.unpin(progress.latest)
        if not is_reusable:
            self.copies.withdraw(request.block_hashes)

    def clear(self) -> None:
        self.copies.withdraw_all()
        for progress in self._running.values():
            progress.latest = progress.unnamed = None

    def _count_known(self, request: Request) -> int:
        return len(self._pool.lookup(request.block_hashes[: request.first_needed // self._block_size]))

    def _is_being_saved(self, request: Request, length: int) -> bool:
        """The chunks of a step run together, so none may start from a copy that another writes."""
        depth = length // self._block_size
        return depth > 0 and self.copies.find(request.block_hashes[depth - 1]) in self.copies.written

    def _choose_saves(self, request: Request, start: int) -> dict[int, bool]:
        """The request resumes at depth `start`."""
        hashes, demand = request.block_hashes, self._demand
        saves = {}
        # Where the chat's next turn resumes, if the template rewrites this turn's reply.
        last = min((request.prompt_length - TEMPLATE_TAIL) // self._block_size, len(hashes))
        # A later prompt may leave this one anywhere. With guesses at 1, 2, 4, ... blocks before its end,
        # that prompt computes at most as many tokens again as this one has after the common prefix.
        distance = 1
        while last - distance > start and self._guesses_left:
            saves[last - distance] = True
            self._guesses_left -= 1
            distance *= 2
        # If waiting prompts share the next block too, a deeper copy matters more. This one is then a guess.
        saves[last] = any(each in demand for each in hashes[last : last + 1])
        saves[self._num_known] = False  # an earlier prompt left this one here, so a third may too
        for depth in range(start + 1, len(hashes) + 1):  # where waiting prompts leave this one
            if not (count := demand[hashes[depth - 1]]):
                break
            if depth == len(hashes) or demand[hashes[depth]] < count:
                saves[depth] = False
        return {depth: guess for depth, guess in saves.items() if depth > start}

    def _save_reply(self, request: Request, progress: _Progress, start: int, plan: StepPlan) -> None:
        """A reply may end at any token, so its copy moves along. Such copies may take half of the pool."""
        size, copies = self._block_size, self.copies
        self._name_reply(request, progress)
        if not progress.unnamed and 0 < progress.next_depth * size <= start:
            name = id(request).to_bytes(8, "little")
            if copies.num_pinned - bool(progress.latest) < copies.size // 2 and copies.write(name, pin=True):
                progress.unnamed, progress.depth, progress.is_saved = name, progress.next_depth, False
        if progress.unnamed and not progress.is_saved:
            copy = copies.write_again(progress.unnamed)
            plan.saved_states.append((request.row, progress.depth * size, copy))
            progress.is_saved = progress.depth * size <= min(start, len(request.token_ids))
            self._name_reply(request, progress)

    def _name_reply(self, request: Request, progress: _Progress) -> None:
        if progress.unnamed and progress.is_saved and progress.depth <= len(request.block_hashes):
            if progress.latest:
                self.copies.drop_pinned(progress.latest)
            block_hash = request.block_hashes[progress.depth - 1]
            progress.latest = block_hash if self.copies.rename(progress.unnamed, block_hash) else None
            progress.unnamed = None

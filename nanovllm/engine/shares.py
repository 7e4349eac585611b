"""Keeps one caller of a server from taking every row, or a step's whole budget."""

from collections import Counter
from collections.abc import Hashable

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.request import Request, State
from nanovllm.step import Limits, StepPlan

ROW_SHARE = 0.875  # once this share of the rows is taken, the rest go only to callers that have none
BUDGET_SHARE = 0.75  # of a step's tokens, for one caller


class CallerShares(Cache):
    """It stores no tokens, but it rations like a cache, so the scheduler asks it the same questions.

    A request whose caller is None has no limit: offline, all requests are one user's.
    """

    def __init__(self, limits: Limits) -> None:
        self._max_rows = int(ROW_SHARE * limits.max_num_seqs)
        self._max_tokens = max(int(BUDGET_SHARE * limits.max_num_batched_tokens), 1)
        self._running: set[Request] = set()
        self._rows: Counter[Hashable] = Counter()
        self._tokens: Counter[Hashable] = Counter()  # in the step that is being planned

    def begin_step(self) -> None:
        self._tokens.clear()

    def should_wait(self, request: Request) -> bool:
        if (caller := request.caller) is None:
            return False
        has_its_rows = caller in self._rows and len(self._running) >= self._max_rows
        return has_its_rows or self._tokens[caller] >= self._max_tokens

    def fits(self, request: Request, start: int, end: int) -> int:
        """It always allows one token, since a running request that gets none would cause a preemption."""
        if request.caller is None or (request.state is State.RUNNING and end > request.num_tokens):
            return end  # drafts use only what no waiting request needs
        return min(end, start + max(self._max_tokens - self._tokens[request.caller], 1))

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        if (caller := request.caller) is None:
            return
        self._tokens[caller] += end - start
        if request not in self._running:
            self._running.add(request)
            self._rows[caller] += 1

    def release(self, request: Request, is_reusable: bool) -> None:
        if request in self._running:
            self._running.remove(request)
            if (count := self._rows.pop(request.caller)) > 1:
                self._rows[request.caller] = count - 1

"""One request's position in a grammar, and the masks of all the requests in a step."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from nanovllm.text.constraints.string_ends import StringEnds
from nanovllm.text.constraints.unique import Open, Uniqueness

# Every request of a step waits for its masks. A schema's work for a token does not grow with the reply, and
# llguidance limits it by counting. But a grammar that a user wrote may be ambiguous, and get ever slower. So
# its masks have this much CPU time on average, and a request fails once it is SPARE_SECONDS behind.
MASK_SECONDS, SPARE_SECONDS = 0.025, 0.25
_USUAL_WORDS = 2**17 // 32  # in a mask. A larger vocabulary gets more time in proportion
_TIMED_MASKS = 16  # after a slow step, so many of each matcher's masks are timed one by one


class Grammar(NamedTuple):
    start: LLMatcher  # before any token. It is shared, so each request advances a copy
    threads: LLExecutor
    eos_ids: frozenset[int]  # the matcher allows these exactly where the text is complete
    may_be_ambiguous: bool
    uniqueness: Uniqueness | None
    string_ends: StringEnds | None


class Matcher:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._inner = grammar, grammar.start.deep_copy()
        self._open: list[Open] = [()]  # before the first token, and after each, if the grammar has sets
        self._error = ""
        self._num_to_time, self._overrun = 0, 0.0

    def error(self) -> str:
        """Test this after each mask. A failed matcher allows EOS, which would look like a complete reply."""
        return self._error or self._inner.get_error()

    def is_complete(self) -> bool:
        return self._inner.is_accepting()

    def advance(self, token_id: int) -> None:
        if self._grammar.uniqueness and not self._error:
            try:
                self._open.append(self._grammar.uniqueness.read(self._open[-1], self._inner, token_id))
            except ValueError as error:
                self._error = str(error)
        self._inner.consume_token(token_id)

    def rollback(self, count: int) -> bool:
        """False if it cannot: a matcher that has failed cannot go back, and some grammars never can."""
        del self._open[max(len(self._open) - count, 1) :]
        return not self._error and self._inner.rollback(count)

    @staticmethod
    def fill(jobs: Sequence[tuple["Matcher", int]], masks: np.ndarray) -> None:
        """Write each matcher's mask to its row of `masks`, on several cores and without the GIL."""
        rooms = [matcher._fill_string() for matcher, _ in jobs]
        if others := [job for job in jobs if not job[0]._fill_timed(masks, job[1])]:
            # A thread takes neighbouring jobs, and copies of one matcher cannot run at the same time.
            others.sort(key=lambda job: id(job[0]._grammar.start))
            threads, start = others[0][0]._grammar.threads, time.perf_counter()
            fill_next_token_bitmask_par(threads, [(matcher._inner, row) for matcher, row in others], masks)
            if time.perf_counter() - start > MASK_SECONDS:  # a mask was slow, or the machine is busy
                for matcher, _ in others:
                    matcher._num_to_time = _TIMED_MASKS * matcher._grammar.may_be_ambiguous
        for (matcher, row), room in zip(jobs, rooms):
            matcher._finish(masks[row], room)

    def _fill_string(self) -> int:
        """Near a string's maxLength, write fillers up to it. Returns how many."""
        ends = self._grammar.string_ends
        if ends and (room := ends.room(self._inner)):
            self._inner.consume_tokens(ends.fillers[:room])
            return room
        return 0

    def _fill_timed(self, masks: np.ndarray, row: int) -> bool:
        """Writes nothing, and returns False, unless this matcher is being timed."""
        if not self._num_to_time:
            return False
        start = time.thread_time()  # unlike the clock, it stands still while other threads have the core
        fill_next_token_bitmask(self._inner, masks, row)
        limit = MASK_SECONDS * max(masks.shape[1] / _USUAL_WORDS, 1)
        self._overrun = max(self._overrun + time.thread_time() - start - limit, 0)
        self._num_to_time = _TIMED_MASKS if self._overrun else self._num_to_time - 1
        if self._overrun > SPARE_SECONDS:
            hint = "Is it ambiguous, or does a rule end with itself where + or * would do?"
            self._error = f"the grammar takes over {limit * 1000:.0f} ms a token. {hint}"
        return True

    def _finish(self, mask: np.ndarray, room: int) -> None:
        uniqueness, ends = self._grammar.uniqueness, self._grammar.string_ends
        if ends and room:
            self._inner.rollback(room)
            mask[:] = ends.mask(room, mask.tobytes())
        if uniqueness and not self.error():
            self._open[-1] = uniqueness.narrow(self._open[-1], self._inner, mask)
            if not mask.any():
                self._error = "no item is left that would not be a repeat"

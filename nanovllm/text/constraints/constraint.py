"""Works out which tokens a request may sample next. docs/structured-output.md explains the design.

A *mask* has one bit for each token of the vocabulary, packed into int32 words. A set bit allows the token.
"""

from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nanovllm.text.constraints.matcher import Grammar, Matcher
from nanovllm.text.constraints.thinking import Thinking
from nanovllm.text.reasoning import Phase

QUICK_ROLLBACK = 64  # to take back more tokens than this, a Guide reads the whole reply again


class Rules(NamedTuple):
    """All that restricts the tokens of one prompt's replies. It never changes."""

    allowed: np.ndarray  # a mask, from allowed_token_ids and the bad words that are a single token
    allows_all: bool  # whether that mask has every bit set
    # The other bad words: {length of a prefix: {prefix: the tokens that would complete a word}}.
    bad_endings: Mapping[int, Mapping[tuple[int, ...], Sequence[int]]]
    grammar: Grammar | None = None
    thinking: Thinking | None = None  # the state at the prompt's end; None if the answer starts there


class Guide:
    """One request's progress through its rules: the engine's `Constraint`.

    It follows only token ids, so preemption leaves it valid. It reads them when a mask is next needed.
    """

    __slots__ = "_before", "_ids", "_matcher", "_min_tokens", "_num_read", "_rules", "_stop_ids", "_thinking"

    def __init__(self, rules: Rules, stop_ids: frozenset[int], min_tokens: int) -> None:
        self._rules, self._stop_ids, self._min_tokens = rules, stop_ids, min_tokens
        self._ids = array("i")  # the generated tokens
        self._restart()

    def _restart(self) -> None:
        self._thinking = self._rules.thinking  # None once the answer has begun
        self._matcher: Matcher | None = None  # copied on first use, so a waiting request takes no memory
        self._num_read = 0
        self._before: list[Thinking | None] = []  # `_thinking` before each of the last tokens that were read

    def advance(self, token_id: int) -> None:
        self._ids.append(token_id)

    def rollback(self, count: int) -> None:
        del self._ids[len(self._ids) - count :]
        num_matched = 0
        while self._num_read > len(self._ids) and self._before:
            num_matched += self._thinking is None
            self._thinking = self._before.pop()
            self._num_read -= 1
        is_stuck = self._matcher and num_matched and not self._matcher.rollback(num_matched)
        if is_stuck or self._num_read > len(self._ids):
            self._restart()

    @staticmethod
    def mask(constraints: Sequence["Guide"]) -> list[np.ndarray | str]:
        """For each, its mask for the next token, or the cause if it cannot go on."""
        if not constraints:
            return []
        matchers = [guide._read() for guide in constraints]
        bits = np.empty((len(constraints), len(constraints[0]._rules.allowed)), np.int32)
        Matcher.fill([(matcher, i) for i, matcher in enumerate(matchers) if matcher], bits)
        return [guide._narrow(mask, each) or mask for guide, each, mask in zip(constraints, matchers, bits)]

    def _read(self) -> Matcher | None:
        """Catch up with the tokens. Returns the matcher, if a grammar binds the next token."""
        if self._matcher is None and self._rules.grammar:
            self._matcher = Matcher(self._rules.grammar)
        for token_id in self._ids[self._num_read :]:
            self._before.append(self._thinking)
            if self._thinking:
                self._thinking = self._thinking.after(token_id)
            if self._matcher and not self._thinking:
                self._matcher.advance(token_id)
        self._num_read = len(self._ids)
        del self._before[:-QUICK_ROLLBACK]
        return None if self._thinking and self._thinking.tracker.phase is Phase.REASONING else self._matcher

    def _narrow(self, mask: np.ndarray, matcher: Matcher | None) -> str | None:
        """Apply the other rules to `mask`, which is the matcher's. Returns the cause if no token is left."""
        rules, stop_ids = self._rules, self._stop_ids
        offered, is_forced = self._thinking.offer() if self._thinking else ((), False)
        if matcher is None:
            mask[:] = rules.allowed
            set_bits(mask, self._thinking.barred if self._thinking else (), False)
        elif cause := matcher.error():
            return f"structured_outputs failed during the reply: {cause}"
        elif not rules.allows_all:
            mask &= rules.allowed
        if is_forced:
            mask[:] = 0
            set_bits(mask, offered, True)
            return None
        may_be_empty = not rules.allows_all
        if rules.grammar and (matcher is None or stop_ids != rules.grammar.eos_ids):
            set_bits(mask, stop_ids, matcher is not None and matcher.is_complete())
            may_be_empty = True
        set_bits(mask, offered, True)
        for length, endings in rules.bad_endings.items():
            if length <= self._num_read:
                set_bits(mask, endings.get(tuple(self._ids[-length:]), ()), False)
                may_be_empty = True
        if self._num_read < self._min_tokens:
            longer = mask.copy()
            set_bits(longer, stop_ids, False)
            if longer.any():  # otherwise the reply cannot go on, and ends before min_tokens
                mask[:] = longer
        if may_be_empty and not mask.any():
            return (
                "no token passes all of structured_outputs, allowed_token_ids, bad_words and stop_token_ids"
            )
        return None


def set_bits(mask: np.ndarray, token_ids: Collection[int], allow: bool) -> None:
    octets = mask.view(np.uint8).data
    for id_ in token_ids:
        bit = 1 << id_ % 8
        octets[id_ // 8] = octets[id_ // 8] | bit if allow else octets[id_ // 8] & ~bit

"""Works out which tokens a request may sample next. docs/structured-output.md explains the design.

A *mask* has one bit for each token of the vocabulary, packed into int32 words. A set bit allows the token.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nanovllm.step import Masks
from nanovllm.text.thinking import Phase, Thinking

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

    from nanovllm.engine.request import Request


class Grammar(NamedTuple):
    start: "LLMatcher"  # before any token. It is shared, so each request advances a copy
    threads: "LLExecutor"
    eos_ids: frozenset[int]  # the matcher allows these exactly where the text is complete


class Rules(NamedTuple):
    """All that restricts the tokens of one prompt's replies. It never changes."""

    allowed: np.ndarray  # a mask, from allowed_token_ids and the bad words that are a single token
    allows_all: bool  # whether that mask has every bit set
    # The other bad words: {length of a prefix: {prefix: the tokens that would complete a word}}.
    bad_endings: Mapping[int, Mapping[tuple[int, ...], Sequence[int]]]
    grammar: Grammar | None = None
    thinking: Thinking | None = None  # the state at the prompt's end; None if the answer starts there


class Constraint:
    """One request's progress through its rules. It follows only token ids, so preemption leaves it valid."""

    __slots__ = "_matcher", "_num_matched", "_num_read", "_thinking", "rules"

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._restart()

    def _restart(self) -> None:
        self._thinking = self.rules.thinking
        self._matcher: LLMatcher | None = None  # copied on first use, so a waiting request takes no memory
        self._num_read = 0  # generated tokens
        self._num_matched = 0  # those of them that the matcher was given

    def read(self, request: "Request") -> "LLMatcher | None":
        """Catch up with the request's tokens. Returns the matcher, if a grammar binds the next token."""
        if self._matcher is None and self.rules.grammar:
            self._matcher = self.rules.grammar.start.deep_copy()
        for token_id in request.token_ids[request.prompt_length + self._num_read :]:
            self._num_read += 1
            if self._thinking:
                thinking = self._thinking.after(token_id)
                self._thinking = None if thinking.phase is Phase.ANSWER else thinking
            if self._matcher and not self._thinking:
                self._matcher.consume_token(token_id)
                self._num_matched += 1
        return None if self._thinking and self._thinking.phase is Phase.REASONING else self._matcher

    @contextmanager
    def tentative(self, request: "Request") -> Iterator[None]:
        """For drafts: tokens that are appended to the request inside this block are taken back at its end."""
        length, before = len(request.token_ids), (self._thinking, self._num_read, self._num_matched)
        try:
            yield
        finally:
            del request.token_ids[length:]
            count = self._num_matched - before[2]
            self._thinking, self._num_read, self._num_matched = before
            # A matcher that has failed cannot go back, and some grammars never can.
            if self._matcher and count and not self._matcher.rollback(count):
                self._restart()

    def narrow(self, request: "Request", mask: np.ndarray, matcher: "LLMatcher | None") -> str | None:
        """Apply the other rules to `mask`, which is the matcher's. Returns the cause if no token is left."""
        rules, thinking, stop_ids = self.rules, self._thinking, request.stop_ids
        if matcher is None:
            mask[:] = rules.allowed
        elif matcher.is_error():  # its mask allows EOS, which would look like a complete reply
            return f"structured_outputs failed during the reply: {matcher.get_error()}"
        elif not rules.allows_all:
            mask &= rules.allowed
        if thinking and thinking.forced:
            mask[:] = 0
            set_bits(mask, thinking.forced[:1], True)
            return None
        may_be_empty = not rules.allows_all
        if rules.grammar and (matcher is None or stop_ids != rules.grammar.eos_ids):
            set_bits(mask, stop_ids, matcher is not None and matcher.is_accepting())
            may_be_empty = True
        if thinking:
            set_bits(mask, thinking.optional[:1], True)
        for length, endings in rules.bad_endings.items():
            if length <= self._num_read:
                set_bits(mask, endings.get(tuple(request.token_ids[-length:]), ()), False)
                may_be_empty = True
        if self._num_read < request.params.min_tokens:
            longer = mask.copy()
            set_bits(longer, stop_ids, False)
            if longer.any():  # otherwise the reply cannot go on, and ends before min_tokens
                mask[:] = longer
        if may_be_empty and not mask.any():
            return (
                "no token passes all of structured_outputs, allowed_token_ids, bad_words and stop_token_ids"
            )
        return None


def fill_masks(requests: Sequence["Request"]) -> tuple[Masks | None, list[tuple["Request", str]]]:
    """The masks for a step's samples, and the requests that cannot go on, each with the cause.

    `requests` has an entry for each sample. The host must know all their earlier tokens.
    """
    active = [
        (sample, request, request.constraint, request.constraint.read(request))
        for sample, request in enumerate(requests)
        if request.constraint and not request.finish_reason
    ]
    if not active:
        return None, []
    bits = np.empty((len(active), len(active[0][2].rules.allowed)), np.int32)
    if jobs := [(matcher, i) for i, (*_, matcher) in enumerate(active) if matcher]:
        from llguidance.numpy import fill_next_token_bitmask_par

        # A thread takes neighbouring jobs, and copies of one matcher cannot run at the same time.
        starts = [id(each.rules.grammar and each.rules.grammar.start) for _, _, each, _ in active]
        jobs.sort(key=lambda job: starts[job[1]])
        grammar = active[jobs[0][1]][2].rules.grammar
        assert grammar
        fill_next_token_bitmask_par(grammar.threads, jobs, bits)  # on several cores, without the GIL
    failures = [
        (request, cause)
        for (_, request, constraint, matcher), mask in zip(active, bits)
        if (cause := constraint.narrow(request, mask, matcher))
    ]
    return Masks([sample for sample, *_ in active], bits), failures


def set_bits(mask: np.ndarray, token_ids: Collection[int], allow: bool) -> None:
    octets = mask.view(np.uint8).data
    for id_ in token_ids:
        bit = 1 << id_ % 8
        octets[id_ // 8] = octets[id_ // 8] | bit if allow else octets[id_ // 8] & ~bit

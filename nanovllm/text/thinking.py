"""Follows a reply through its reasoning: <think> reasoning </think>, a blank line, and then the answer."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"


class Tags(NamedTuple):
    """How one tokenizer writes the tags. Each may be one token or several."""

    open: tuple[int, ...]
    close: tuple[int, ...]
    bracket: tuple[int, ...]  # the last character of a tag
    blank_line: tuple[int, ...]
    text_of: Callable[[int], str]


class Phase(Enum):
    START = auto()  # the model may open the tag, or answer at once
    REASONING = auto()
    BLANK_LINE = auto()  # the model may leave a blank line, or answer at once
    ANSWER = auto()


class Thinking(NamedTuple):
    """The state after some tokens of a reply. It is immutable: `after` returns the next one."""

    tags: Tags
    phase: Phase
    budget: float = math.inf  # how many more tokens of reasoning may come before the tag is closed
    tail: str = ""  # the last characters of this phase
    forced: tuple[int, ...] = ()  # the tokens that must come next
    optional: tuple[int, ...] = ()  # tokens that may come next, even if the answer's grammar bars them

    def after(self, token_id: int) -> "Thinking":
        """The phase of the result is ANSWER if the token is a part of the answer."""
        text, was_offered = self.tail + self.tags.text_of(token_id), (token_id,) == self.optional[:1]
        if self.phase is Phase.REASONING:
            if CLOSE in text:
                return Thinking(self.tags, Phase.BLANK_LINE, optional=self.tags.blank_line)
            # Where the tag is several tokens, its last one must not carry the start of the answer too.
            forced = self.forced[1:] or (self.tags.bracket if text.endswith(CLOSE[:-1]) else ())
            return reasoning(self.tags, self.budget - 1, text[-len(CLOSE) :], forced)
        if self.phase is Phase.BLANK_LINE and was_offered:
            return self._replace(optional=self.optional[1:])
        if self.phase is Phase.START:
            if text.lstrip().startswith(OPEN):
                return reasoning(self.tags, self.budget)
            # Under a grammar, a tag that has begun must be finished. Without one, wait and see.
            if was_offered or self.forced or (not self.optional and OPEN.startswith(text.lstrip())):
                return self._replace(tail=text, forced=(self.forced or self.optional)[1:], optional=())
        return Thinking(self.tags, Phase.ANSWER)


def reasoning(tags: Tags, budget: float, tail: str = "", forced: tuple[int, ...] = ()) -> Thinking:
    return Thinking(tags, Phase.REASONING, budget, tail, forced or (tags.close if budget <= 0 else ()))

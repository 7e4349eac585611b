"""Which token may or must come next around a reply's reasoning, under a grammar or a budget."""

from collections.abc import Callable
from typing import NamedTuple

from nanovllm.text.reasoning import Phase, Tracker


class Thinking(NamedTuple):
    """A Tracker that is given tokens. Like that, it is immutable."""

    tracker: Tracker
    budget: float  # how many more tokens of reasoning may come before the closing marker is forced
    has_grammar: bool
    text_of: Callable[[int], str]
    encode: Callable[[str], list[int]]  # a marker may be one token or several
    # The marker of calls, which is barred while the model reasons. Some models would call without closing
    # their reasoning, where the grammar does not see it.
    barred: tuple[int, ...] = ()

    def after(self, token_id: int) -> "Thinking | None":
        """None from the answer's first token on."""
        is_reasoning = self.tracker.phase is Phase.REASONING
        if self.has_grammar and not is_reasoning and token_id not in self.offer()[0]:
            return None
        tracker = self.tracker.read(self.text_of(token_id))[0]
        # A later header may open reasoning again, which the budget must see.
        if tracker.phase is Phase.ANSWER and not (self.has_grammar or tracker.markers.header):
            return None
        return self._replace(tracker=tracker, budget=self.budget - is_reasoning)

    def offer(self) -> tuple[list[int], bool]:
        """A marker's next token, if one may come although a grammar bars it, and whether it must come."""
        markers, phase, held, gap = self.tracker
        is_spent, has_headers = self.budget <= 0, markers.header is not None
        # Where the closing marker is several tokens, its last one must not carry the answer's start too.
        if phase is Phase.REASONING and (is_spent or (self.has_grammar and held == markers.closing[:-1])):
            text, is_forced = markers.closing, True
        elif phase is Phase.START and self.has_grammar:
            # A marker that has begun must be finished. A model that writes headers always reasons.
            text, is_forced = markers.opening, bool(held) or has_headers
        elif phase is Phase.GAP and (self.has_grammar or is_spent):
            text, is_forced = "".join(gap), has_headers
        else:
            return [], False
        return self.encode(text.removeprefix(held))[:1], is_forced

"""Follows a reply through its reasoning. The parser, stop strings, grammars and the budget all use this."""

from enum import Enum, auto
from typing import NamedTuple

import regex


class Markers(NamedTuple):
    """How a model family writes its reasoning: `opening`, the reasoning, `closing`, `gap`, the answer."""

    opening: str
    closing: str
    gap: tuple[str, ...] = ()  # in pieces. A model may leave out the last ones
    ends: tuple[str, ...] = ()  # tokens that end a reply, even if the checkpoint's files do not say so
    efforts: tuple[str, ...] = ()  # the levels of reasoning_effort, if the template does not check them
    # Only if a reply is a series of messages, each with a header. The group "reasoning" is a header that
    # opens reasoning, and "call" one that the parser of calls needs. Any other match is dropped.
    header: "regex.Pattern[str] | None" = None

    @property
    def markup(self) -> str:
        return self.opening + self.closing + "".join(self.gap)


_FIELDS = r"(?:[^<\n]|<\|constrain\|>|<\|channel\|>){0,400}<\|message\|>"  # the rest of a Harmony header
HARMONY_CALL = rf"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[^\s<]+)(?=[ <]){_FIELDS}"

# By a text that shows in the family's chat template. The last row also serves a template with none of them.
MARKERS = {
    "<|channel|>": Markers(  # gpt-oss's Harmony
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        gap=("<|start|>assistant", "<|channel|>final<|message|>"),
        ends=("<|return|>", "<|call|>"),
        efforts=("low", "medium", "high"),
        header=regex.compile(
            rf"(?P<call>{HARMONY_CALL})|(?P<reasoning><\|channel\|>analysis{_FIELDS})"
            rf"|<\|channel\|>{_FIELDS}|<\|end\|>|<\|start\|>assistant"
        ),
    ),
    "<|channel>": Markers("<|channel>thought", "<channel|>", ends=("<turn|>", "<|tool_response>")),  # Gemma 4
    "[THINK]": Markers("[THINK]", "[/THINK]"),  # Mistral
    "<think>": Markers("<think>", "</think>", gap=("\n", "\n")),
}


def markers_of(template: str) -> Markers:
    return next((markers for sign, markers in MARKERS.items() if sign in template), MARKERS["<think>"])


class Phase(Enum):
    START = auto()  # the model may open its reasoning, or answer at once
    REASONING = auto()
    GAP = auto()
    ANSWER = auto()


class Tracker(NamedTuple):
    """The state after some of a reply's text. It is immutable, so a caller can go back to an earlier one."""

    markers: Markers
    phase: Phase
    held: str = ""  # the last characters, whose meaning depends on what follows
    gap: tuple[str, ...] = ()  # the pieces of the gap that have not come yet

    @classmethod
    def after_prompt(cls, markers: Markers, turn: str, may_open: bool) -> "Tracker":
        """`turn` is the prompt's text from its last turn on. It may have opened or closed the reasoning."""
        if turn.rfind(markers.opening) > turn.rfind(markers.closing):
            return cls(markers, Phase.REASONING)
        is_closed = turn.rstrip().endswith(markers.closing)
        return cls(markers, Phase.START if may_open and not is_closed else Phase.ANSWER)

    def read(self, text: str, is_last: bool = False) -> tuple["Tracker", str, str]:
        """The next state, and what is new of the reasoning and of the answer, without the markers.

        The result does not depend on how the text is cut into pieces.
        """
        markers, phase, text, gap = self.markers, self.phase, self.held + text, self.gap
        reasoning = answer = ""
        while True:
            if phase is Phase.START:  # a marker opens reasoning only at the very start
                if text.lstrip().startswith(markers.opening):
                    phase, text = Phase.REASONING, text.lstrip().removeprefix(markers.opening)
                elif markers.opening.startswith(text.lstrip()) and not is_last:
                    break
                else:
                    phase = Phase.ANSWER
            elif phase is Phase.REASONING:
                if (end := text.find(markers.closing)) < 0:
                    end = len(text) if is_last else start_of_unfinished(text, markers.closing)
                    reasoning, text = reasoning + text[:end], text[end:]
                    break
                reasoning, text = reasoning + text[:end], text[end + len(markers.closing) :]
                phase, gap = Phase.GAP, markers.gap
            elif phase is Phase.GAP:
                if gap and text.startswith(gap[0]):
                    text, gap = text.removeprefix(gap[0]), gap[1:]
                elif gap and gap[0].startswith(text) and not is_last:
                    break
                else:
                    phase = Phase.ANSWER
            elif not (header := markers.header and markers.header.search(text, partial=True)):
                answer, text = answer + text, ""
                break
            elif header.partial:
                # At the reply's end this is text, unless it has a special token: then it is a cut header.
                end = len(text) if is_last and "|>" not in header[0] else header.start()
                answer, text = answer + text[:end], text[end:]
                break
            else:
                answer, text = answer + text[: header.start()] + (header["call"] or ""), text[header.end() :]
                phase = Phase.REASONING if header["reasoning"] else phase
        return Tracker(markers, phase, text, gap), reasoning, answer


def start_of_unfinished(text: str, marker: str) -> int:
    """Where the longest ending of `text` begins that more text could turn into `marker`."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))

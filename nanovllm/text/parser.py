"""Splits a chat's reply into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut into pieces. Whatever is not a valid call is content.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nanovllm.text.messages import Json
from nanovllm.text.thinking import CLOSE, OPEN, Phase
from nanovllm.text.tools.dialects import Format, without_spaces

_HEAD_CHARS = 256  # are enough to see whether a call begins


class Tools(NamedTuple):
    format: Format
    schemas: Mapping[str, Json]  # of each tool's parameters, by its name
    allows_many: bool


class ReplyFormat(NamedTuple):
    """What a parser must know of its request."""

    phase: Phase  # where the prompt leaves the model
    tools: Tools | None
    tags: Mapping[int, str]  # the special tokens that it must see, even if the reply's text hides them


class ToolCall(NamedTuple):
    number: int  # counted from 0 within the reply
    id: str
    name: str
    arguments: str  # a JSON object

    def as_json(self) -> Json:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


class Parsed(NamedTuple):
    """A reply, or a piece of one."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


def join(pieces: Sequence[Parsed]) -> Parsed:
    reasoning, content, calls = zip(*pieces)
    return Parsed("".join(reasoning), "".join(content), sum(calls, ()))


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self.num_calls = 0
        self._phase, self._tools = form.phase, form.tools
        self._unread = ""  # its meaning depends on what follows
        self._spaces = ""  # white space before `_unread`. It is dropped if only calls follow
        self._has_reasoning = self._has_content = False
        self._num_tried = 0  # characters of `_unread` that are known not to hold a whole call

    def feed(self, text: str, is_last: bool) -> Parsed:
        """Returns what is now certain. After the last piece, that is everything."""
        self._unread += text
        reasoning = ""
        if self._phase is Phase.START:
            self._read_start(is_last)
        if self._phase is Phase.REASONING:
            reasoning = self._read_reasoning(is_last)
        if self._phase is Phase.BLANK_LINE and (is_last or self._unread not in ("", "\n")):
            self._phase, self._unread = Phase.ANSWER, self._unread.removeprefix("\n").removeprefix("\n")
        if self._phase is not Phase.ANSWER:
            return Parsed(reasoning)
        if self._tools is None:
            return Parsed(reasoning, self._take(len(self._unread)))
        return Parsed(reasoning, *self._read_answer(self._tools, is_last))

    def _read_start(self, is_last: bool) -> None:
        """Only a tag at the very start opens reasoning."""
        start = self._unread.lstrip()
        if start.startswith(OPEN):
            self._phase, self._unread = Phase.REASONING, start.removeprefix(OPEN)
        elif is_last or not OPEN.startswith(start):
            self._phase = Phase.ANSWER

    def _read_reasoning(self, is_last: bool) -> str:
        """The line breaks next to the tags are left out, since a template writes them again."""
        text, closing, self._unread = self._unread.partition(CLOSE)
        end = len(text)
        if closing:
            self._phase = Phase.BLANK_LINE
        elif not is_last and (last := text.rfind("<")) >= 0 and CLOSE.startswith(text[last:]):
            end = last
        reasoning = text[:end].rstrip("\n")
        if not closing:
            self._unread = text[len(reasoning) :]
        reasoning = reasoning if self._has_reasoning else reasoning.lstrip("\n")
        self._has_reasoning |= bool(reasoning)
        return reasoning

    def _read_answer(self, tools: Tools, is_last: bool) -> tuple[str, tuple[ToolCall, ...]]:
        content, calls, form = "", [], tools.format
        while (tools.allows_many or not self.num_calls) and (start := self._unread.find(form.marker[0])) >= 0:
            content += self._as_content(self._take(start))
            head = without_spaces(self._unread[:_HEAD_CHARS])
            may_be_call = any(each.startswith(head) or head.startswith(each) for each in form.heads)
            if may_be_call and (call := self._read_call(tools)):
                calls.append(call)
            elif may_be_call and not is_last:
                return content, tuple(calls)
            else:
                content += self._as_content(self._take(1))
        content += self._as_content(self._take(len(self._unread)))
        return content + (self._spaces if is_last and not self.num_calls else ""), tuple(calls)

    def _read_call(self, tools: Tools) -> ToolCall | None:
        """Reading starts from the call's beginning, so it is tried only when another closing tag has come."""
        closing = tools.format.closing.split()[-1]
        is_new = self._unread.find(closing, max(self._num_tried - len(closing) + 1, 0)) >= 0
        self._num_tried = len(self._unread)
        call = tools.format.read(self._unread, tools.schemas) if is_new else None
        if not (call and (arguments := _to_json(call.name, call.arguments))):
            return None
        self._take(call.end)
        self.num_calls += 1
        return ToolCall(self.num_calls - 1, "call_" + secrets.token_hex(12), call.name, arguments)

    def _as_content(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._spaces += text
            return ""
        content, self._spaces = self._spaces + body, text[len(body) :]
        content = content.lstrip() if self.num_calls and not self._has_content else content
        self._has_content = True
        return content

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        if count:
            self._num_tried = 0
        return taken


def _to_json(name: str, arguments: Any) -> str | None:
    """None for what a client could not read or send back, such as NaN or a lone surrogate."""
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()
    except (ValueError, TypeError, RecursionError):
        return None
    return text

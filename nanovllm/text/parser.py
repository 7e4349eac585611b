"""Splits a chat's reply into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut into pieces. Whatever is not a valid call is content.
That is why we do not use transformers' parser, which raises on a call that is cut short.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.messages import Json, short_id
from nanovllm.text.reasoning import Phase, Tracker
from nanovllm.text.tools.dialects import Dialect
from nanovllm.text.tools.values import write_json


class Tools(NamedTuple):
    dialect: Dialect
    schemas: Mapping[str, Json]  # of each tool's parameters, by its name
    allows_many: bool


class ReplyFormat(NamedTuple):
    """What must be known of a conversation to decode, constrain and parse its reply."""

    tracker: Tracker  # where the prompt leaves the model
    tools: Tools | None
    tags: Mapping[int, str]  # special tokens that the parser must see, even if the reply's text hides them
    is_new_text: bool = False  # the reply does not continue the prompt's text, so it is decoded by itself
    grammar: StructuredOutputsParams | None = None  # for the answer and its calls


class ToolCall(NamedTuple):
    number: int  # counted from 0 within the reply
    id: str
    name: str
    arguments: str  # a JSON object

    def as_json(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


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
        self._tracker, self._tools = form.tracker, form.tools
        self._reader = form.tools and CallReader(form.tools)
        self._held = ""  # reasoning that may turn out to be its last line breaks, or calls
        self._has_reasoning = False

    def feed(self, text: str, finish_reason: str | None) -> Parsed:
        """Returns what is now certain. With a finish reason, that is everything."""
        self._tracker, reasoning, answer = self._tracker.read(text, is_last=finish_reason is not None)
        reasoning = self._held + reasoning
        end = len(reasoning)
        # Some models call a tool without closing their reasoning. That shows only when the reply stops.
        if self._tools and self._tracker.phase is Phase.REASONING:
            if finish_reason == "stop":
                end = _start_of_last_calls(reasoning, self._tools)
                answer += reasoning[end:]
            elif not finish_reason and (head := self._tools.dialect.head.search(reasoning, partial=True)):
                end = head.start()
        # The line breaks next to the markers are left out, since a template writes them again.
        certain = reasoning[:end].rstrip("\n")
        self._held = reasoning[len(certain) :]
        certain = certain if self._has_reasoning else certain.lstrip("\n")
        self._has_reasoning |= bool(certain)
        if not self._reader:
            return Parsed(certain, answer)
        content, calls = self._reader.feed(answer, is_last=finish_reason is not None)
        self.num_calls += len(calls)
        return Parsed(certain, content, calls)


def _start_of_last_calls(text: str, tools: Tools) -> int:
    """From where `text` holds nothing but calls. Its length if it does not end with one."""
    for head in tools.dialect.head.finditer(text):
        content, calls = CallReader(tools).feed(text[head.start() :], is_last=True)
        if calls and not content:
            return head.start()
    return len(text)


class CallReader:
    """Splits an answer into content and calls."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._num_calls = tools, 0
        self._unread = ""  # its meaning depends on what follows
        self._spaces = ""  # white space before `_unread`. It is dropped if only calls follow
        self._has_content = False
        self._num_tried = 0  # characters of `_unread` that are known not to hold a whole block

    def feed(self, text: str, is_last: bool) -> tuple[str, tuple[ToolCall, ...]]:
        self._unread += text
        content, calls = "", []
        while self._unread and (self._tools.allows_many or not self._num_calls):
            if not (head := self._tools.dialect.head.search(self._unread, partial=not is_last)):
                break
            content += self._as_content(self._take(head.start()))
            if not head.partial and (found := self._read_block()):
                calls += found
            elif not is_last:
                return content, tuple(calls)
            else:
                content += self._as_content(self._take(1))
        content += self._as_content(self._take(len(self._unread)))
        return content + (self._spaces if is_last and not self._num_calls else ""), tuple(calls)

    def _read_block(self) -> list[ToolCall]:
        """Reading starts from the block's beginning, so it is tried only after each closing tag."""
        dialect = self._tools.dialect
        closing = (dialect.closing or "}").split()[-1]
        is_new = self._unread.find(closing, max(self._num_tried - len(closing) + 1, 0)) >= 0
        self._num_tried = len(self._unread)
        if not (is_new and (block := dialect.read(self._unread, self._tools.schemas))):
            return []
        calls: list[ToolCall] = []
        for name, arguments in block[0]:
            try:  # a client could not read or send back a lone surrogate
                text = write_json(arguments)
                (name + text).encode()
            except (ValueError, RecursionError):
                return []
            id_ = "call_" + secrets.token_hex(12)
            id_ = short_id(id_) if dialect.has_short_ids else id_
            calls.append(ToolCall(self._num_calls + len(calls), id_, name, text))
        if len(calls) > 1 and not self._tools.allows_many:
            return []
        self._take(block[1])
        self._num_calls += len(calls)
        return calls

    def _as_content(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._spaces += text
            return ""
        content, self._spaces = self._spaces + body, text[len(body) :]
        content = content.lstrip() if self._num_calls and not self._has_content else content
        self._has_content = True
        return content

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        if count:
            self._num_tried = 0
        return taken

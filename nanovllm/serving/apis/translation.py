"""What the Responses and Messages APIs share. Each is translated to a chat request, and back from its reply.

Both give a reply as a list of blocks: reasoning, text and calls. In a stream, one block is open at a time.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from nanovllm.client.updates import Update
from nanovllm.serving.apis.bodies import Entry, Json, Many, T, plain_fields
from nanovllm.serving.apis.completion import Completion, Prepared
from nanovllm.serving.apis.openai_bodies import SAMPLING
from nanovllm.text.parser import Parsed, ToolCall

# The fields of a chat that these APIs take too. Their replies have no place for what the others ask for.
CHAT_FIELDS = {*SAMPLING, "stream", "chat_template_kwargs"} - {"n", "logprobs", "prompt_logprobs"}


def _text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


ByType = Many[Annotated[T, Field(discriminator="type")]]
Content = Annotated[ByType[T], BeforeValidator(_text_as_parts)]


class TextEntry(Entry):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    def chat_part(self) -> Json:
        return {"type": "text", "text": self.text}


def chat_function(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description or None, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": plain_fields(function)}


def add_to_reply(messages: list[Json], key: str, value: Any) -> None:
    """Put a block of an earlier reply back into its message, so that the prompt repeats the cached tokens."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "reasoning": "", "content": "", "tool_calls": []})
    messages[-1][key] += value


def add_call(messages: list[Json], call_id: str, name: str, arguments: str | Json) -> None:
    function = {"name": name, "arguments": arguments}
    add_to_reply(messages, "tool_calls", [{"id": call_id, "type": "function", "function": function}])


@dataclass
class ReplyBlock:
    index: int
    kind: str  # "reasoning", "message" or a kind of call
    call: ToolCall | None
    text: str = ""  # of a call: its arguments
    status: str = "in_progress"  # then "completed", or "incomplete" if max_tokens cut it
    key: str = field(default_factory=lambda: secrets.token_hex(16))


class Translation(Completion, ABC):
    """A subclass writes the events of its API. A plain reply is what a stream of one update adds up to."""

    names_events = True

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._blocks: list[ReplyBlock] = []

    def reply(self) -> Json:
        list(self._news(self._take()))
        return self._whole()

    def _news(self, updates: list[Update]) -> Iterator[Json]:
        for update in updates:
            if update.is_first:
                yield from self._beginning()
            reasoning, content, calls = update.parsed or Parsed()
            for kind, text in ("reasoning", reasoning), ("message", content):
                if text:
                    yield from self._write(kind, text)
            for call in calls:  # a call comes whole
                yield from self._write(*self._kind_and_text(call), call)
                yield from self._close()
            if update.finish_reason:
                yield from self._close("incomplete" if update.finish_reason == "length" else "completed")

    def _write(self, kind: str, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if call or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._close()
            self._blocks.append(ReplyBlock(len(self._blocks), kind, call))
            yield from self._opened(self._blocks[-1])
        self._blocks[-1].text += text
        yield self._grown(self._blocks[-1], text)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._blocks and self._blocks[-1].status == "in_progress":
            self._blocks[-1].status = status
            yield from self._closed(self._blocks[-1])

    def _kind_and_text(self, call: ToolCall) -> tuple[str, str]:
        return "function_call", call.arguments

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _beginning(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: ReplyBlock, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: ReplyBlock) -> Iterator[Json]: ...

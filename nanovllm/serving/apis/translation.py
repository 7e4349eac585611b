"""What the Responses and Messages APIs share. Each is translated to a chat request, and back from its reply.

Both give a reply as a list of blocks: reasoning, text and calls. In a stream, one block is open at a time.
"""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from nanovllm.serving.apis.bodies import Entry, Json, Many, T, plain_fields
from nanovllm.serving.apis.choices import Choice
from nanovllm.serving.apis.completion import Completion
from nanovllm.serving.apis.openai_bodies import SAMPLING, GenerationBody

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
    kind: str  # "reasoning", "content" or "call"
    call_id: str = ""
    name: str = ""  # of the tool
    text: str = ""  # of a call: its arguments
    is_open: bool = True
    is_cut: bool = False  # by max_tokens
    key: str = field(default_factory=lambda: secrets.token_hex(16))


class Translation(Completion, ABC):
    """A subclass writes the events of its API. A plain reply is what a stream of one piece adds up to."""

    names_events = True

    def __init__(self, body: GenerationBody, model: str, choices: list[Choice]) -> None:
        super().__init__(body, model, choices)
        (self._choice,) = choices
        self._model, self._key = model, secrets.token_hex(16)
        self._blocks: list[ReplyBlock] = []

    def reply(self) -> Json:
        self._news()
        return self._whole()

    def _news(self) -> list[Json]:
        events = [] if self._choice.has_begun else self._beginning()
        if not (self._choice.has_news() and (piece := self._choice.take(streamed=True))):
            return events
        for kind in "reasoning", "content":
            if text := piece["delta"].get(kind):
                is_open = self._blocks and self._blocks[-1].kind == kind
                events += ([] if is_open else self._open(kind)) + self._write(text)
        for call in piece["delta"].get("tool_calls", ()):  # a call comes whole
            events += self._open("call", call["id"], call["function"]["name"])
            events += self._write(call["function"]["arguments"]) + self._close()
        return events + (self._close(piece["finish_reason"] == "length") if self._choice.is_closed else [])

    def _open(self, kind: str, call_id: str = "", name: str = "") -> list[Json]:
        events = self._close()
        self._blocks.append(ReplyBlock(len(self._blocks), kind, call_id, name))
        return events + self._opened(self._blocks[-1])

    def _write(self, text: str) -> list[Json]:
        self._blocks[-1].text += text
        return [self._grown(self._blocks[-1], text)]

    def _close(self, is_cut: bool = False) -> list[Json]:
        if not (self._blocks and self._blocks[-1].is_open):
            return []
        self._blocks[-1].is_open, self._blocks[-1].is_cut = False, is_cut
        return self._closed(self._blocks[-1])

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _beginning(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, block: ReplyBlock) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: ReplyBlock, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: ReplyBlock) -> list[Json]: ...

"""A request to OpenAI's Responses API, as a chat request. Stored state and hosted tools are refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from nanovllm.serving.apis.bodies import Body, Entry, Json, Many, plain_fields
from nanovllm.serving.apis.openai_bodies import BOOKKEEPING, Effort
from nanovllm.serving.apis.translation import (
    CHAT_FIELDS,
    ByType,
    Content,
    TextEntry,
    add_call,
    add_to_reply,
    chat_function,
)

# Models call only functions. So a custom tool, which takes free text, is a function of one string.
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputImage(Entry):
    type: Literal["input_image"]
    image_url: str

    def chat_part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


class Named(Entry):
    name: str
    namespace: str | None = None

    @property
    def chat_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class MessageItem(Entry):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content[TextEntry | InputImage]

    def add_to(self, messages: list[Json]) -> None:
        texts = [part.text for part in self.content if isinstance(part, TextEntry)]
        if self.role == "assistant" and len(texts) == len(self.content):
            add_to_reply(messages, "content", "".join(texts))
        elif self.role == "assistant":
            raise ValueError("input: an assistant's message cannot hold an image")
        else:
            messages.append({"role": self.role, "content": [part.chat_part() for part in self.content]})


class ReasoningItem(Entry):
    type: Literal["reasoning"]
    content: Many[TextEntry] = []
    summary: Many[TextEntry] = []

    def add_to(self, messages: list[Json]) -> None:
        add_to_reply(messages, "reasoning", "".join(part.text for part in self.content or self.summary))


class CallItem(Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    arguments: str = ""
    input: str = ""

    def add_to(self, messages: list[Json]) -> None:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        add_call(messages, self.call_id, self.chat_name, arguments)


class ResultItem(Entry):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content[TextEntry | InputImage]

    def add_to(self, messages: list[Json]) -> None:
        content = [part.chat_part() for part in self.output]
        messages.append({"role": "tool", "tool_call_id": self.call_id, "content": content})


class ClientTool(Named):
    type: Literal["function", "custom"]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: dict[str, str] = {}  # of a custom tool's text

    def chat_tool(self) -> Json:
        if self.type == "function":
            return chat_function(self.chat_name, self.description, self.parameters, self.strict)
        description = self.description or ""
        if grammar := self.format.get("definition"):
            description += f"\nThe input must follow this grammar ({self.format.get('syntax')}):\n{grammar}"
        return chat_function(self.chat_name, description, _ONE_STRING, None)


class ToolNamespace(Entry):
    """Codex sends the tools of each MCP server as one."""

    type: Literal["namespace"]
    name: str
    tools: Many[ClientTool]


class AllowedTools(Entry):
    type: Literal["allowed_tools"]
    mode: str
    tools: Many[ClientTool]


class ReasoningOptions(Body):
    ignored = "summary", "generate_summary"  # a reply has the reasoning itself
    neutral = {"context": ["auto"], "mode": ["standard"]}
    effort: Effort | None = None


class TextOptions(Body):
    ignored = ("verbosity",)
    format: Json | None = None


def _as_items(given: Any) -> Any:
    """The input may be one user's text, and a message need not name its type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message", **plain_fields(each)} if isinstance(each, dict) else each for each in items]


class ResponsesBody(Body):
    passed_on = {*CHAT_FIELDS, "parallel_tool_calls", "tool_choice"}
    # max_tool_calls counts only hosted tools. Too long an input is an error, whatever truncation says.
    ignored = *BOOKKEEPING, "client_metadata", "stream_options", "max_tool_calls", "truncation"
    neutral = {"background": [False], "top_logprobs": [0], "context_management": [[]]}

    input: Annotated[ByType[MessageItem | ReasoningItem | CallItem | ResultItem], BeforeValidator(_as_items)]
    instructions: str = ""
    tools: ByType[ClientTool | ToolNamespace] = []
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Many[str] = []

    def chat_fields(self) -> Json:
        if "message.output_text.logprobs" in self.include:  # the others add to items that we never write
            raise ValueError("include: 'message.output_text.logprobs' is not supported; a chat has logprobs")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            item.add_to(messages)
        fields = self.given(self.passed_on) | {
            "messages": messages,
            "tools": [tool.chat_tool() for tool in self.client_tools()],
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
        }
        if form := self.text.format:
            fields["response_format"] = {"type": form.get("type"), "json_schema": form}
        if isinstance(choice := fields.get("tool_choice"), dict):
            fields["tool_choice"] = _chat_tool_choice(choice)
        return fields

    def client_tools(self) -> Iterator[ClientTool]:
        for tool in self.tools:
            if isinstance(tool, ToolNamespace):
                yield from (each.model_copy(update={"namespace": tool.name}) for each in tool.tools)
            else:
                yield tool


def _chat_tool_choice(choice: Json) -> Json:
    def named(tool: ClientTool) -> Json:
        return {"type": "function", "function": {"name": tool.chat_name}}

    try:
        if choice.get("type") != "allowed_tools":
            return named(ClientTool.read(choice))
        allowed = AllowedTools.read(choice)
    except ValueError as error:
        raise ValueError(f"tool_choice of the type {str(choice.get('type'))[:80]!r}: {error}") from None
    tools = list(map(named, allowed.tools))
    return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": tools}}

"""A request to Anthropic's Messages API, as a chat request. Hosted tools and documents are refused."""

import json
import re
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from nanovllm.serving.apis.bodies import Body, Entry, Json, Many
from nanovllm.serving.apis.openai_bodies import Effort
from nanovllm.serving.apis.translation import (
    CHAT_FIELDS,
    Content,
    TextEntry,
    add_call,
    add_to_reply,
    chat_function,
)

# Claude Code starts its system prompt with this line. It changes in each request, and spoils the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class ImageSource(Entry):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class ImageBlock(Entry):
    type: Literal["image"]
    source: ImageSource

    def chat_part(self) -> Json:
        source = self.source
        url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
        return {"type": "image_url", "image_url": {"url": url}}


class ToolResultBlock(Entry):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content[TextEntry | ImageBlock] = []
    is_error: bool = False

    def chat_message(self) -> Json:
        failure = [{"type": "text", "text": "The call failed."}]  # templates have no such flag
        content = failure * self.is_error + [part.chat_part() for part in self.content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ToolUseBlock(Entry):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(Entry):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class UserTurn(Entry):
    role: Literal["user", "system"]
    content: Content[TextEntry | ImageBlock | ToolResultBlock]

    def add_to(self, messages: list[Json]) -> None:
        for _, group in groupby(self.content, lambda block: block.type == "tool_result"):
            blocks = list(group)
            messages += [each.chat_message() for each in blocks if isinstance(each, ToolResultBlock)]
            if parts := [each.chat_part() for each in blocks if not isinstance(each, ToolResultBlock)]:
                messages.append({"role": self.role, "content": parts})


class AssistantTurn(Entry):
    role: Literal["assistant"]
    content: Content[TextEntry | ThinkingBlock | ToolUseBlock]

    def add_to(self, messages: list[Json]) -> None:
        for block in self.content:
            if isinstance(block, ToolUseBlock):
                add_call(messages, block.id, block.name, block.input)
            elif isinstance(block, ThinkingBlock):
                add_to_reply(messages, "reasoning", block.thinking)
            else:
                add_to_reply(messages, "content", block.text)


class AnthropicTool(Entry):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Many[Json] = []
    strict: bool | None = None

    def chat_tool(self) -> Json:
        examples = (f"\nExample: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples)
        return chat_function(self.name, self.description + "".join(examples), self.input_schema, self.strict)


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    ignored = ("display",)  # the client must have the thinking, since the server keeps nothing
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    budget_tokens: int | None = None


class OutputFormat(Entry):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputOptions(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Entry):
    type: Literal["clear_thinking_20251015"]  # the chat template decides which earlier thinking it keeps


class ContextOptions(Body):
    edits: Many[ContextEdit] = []


class MessagesBody(Body):
    passed_on = CHAT_FIELDS
    ignored = "model", "metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"
    neutral = {"mcp_servers": [[]]}

    messages: Many[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]]
    system: Content[TextEntry] = []
    tools: Many[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    stop_sequences: Many[str] | None = None
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")  # so programs read content[0].text
    output_config: OutputOptions = OutputOptions()
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    context_management: ContextOptions | None = None

    def chat_fields(self) -> Json:
        system = "\n".join(filter(None, (_BILLING_LINE.sub("", each.text) for each in self.system)))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for turn in self.messages:
            turn.add_to(messages)
        choice, thinks = self.tool_choice, self.thinking.type != "disabled"
        choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        fields: Json = {
            "messages": messages,
            "tools": [tool.chat_tool() for tool in self.tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "stop": self.stop_sequences,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "thinking_token_budget": self.thinking.budget_tokens,
        }
        if form := self.output_config.format or self.output_format:
            fields["structured_outputs"] = {"json": form.json_schema}
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}  # a prefill
        fields |= self.given(CHAT_FIELDS)
        if isinstance(kwargs := fields.get("chat_template_kwargs", {}), dict):
            fields["chat_template_kwargs"] = {"enable_thinking": thinks, **kwargs}
        return fields

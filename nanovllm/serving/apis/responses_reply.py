"""A chat's reply as a response of OpenAI's Responses API, or as its events."""

import itertools
import json
from collections.abc import Callable

from nanovllm.serving.apis.bodies import Json, to_json
from nanovllm.serving.apis.choices import Choice
from nanovllm.serving.apis.completion import openai_error
from nanovllm.serving.apis.openai_bodies import GenerationBody
from nanovllm.serving.apis.responses_body import ResponsesBody
from nanovllm.serving.apis.translation import ReplyBlock, Translation

# The settings that a response repeats, each with its default.
_REPEATED: Json = {
    "tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "instructions": None, "metadata": None,
    "max_output_tokens": None, "reasoning": None, "text": None,
}  # fmt: skip
# By an item's type: the start of its id, what the events call its text, and the key of that text.
_ITEM_NAMES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesReply(Translation):
    def __init__(
        self,
        body: GenerationBody,
        model: str,
        choices: list[Choice],
        request: ResponsesBody,
        fields: Json,
        count_tokens: Callable[[str], int],
    ) -> None:
        """`request` was read from `fields`, and `body` is its translation."""
        super().__init__(body, model, choices)
        self._tools = {tool.chat_name: tool for tool in request.client_tools()}
        self._settings = {name: fields.get(name, default) for name, default in _REPEATED.items()}
        self._settings |= {"temperature": body.params.temperature, "top_p": body.params.top_p, "store": False}
        to_json(self._settings)  # a NaN is refused now, and not in the middle of a stream
        self._count_tokens, self._numbers = count_tokens, itertools.count()

    def error_event(self, status: int, message: str) -> Json:
        # The specification has the fields in the event, and the openai package looks for them under "error".
        error = openai_error(status, message)
        return self._event("error", code=error["error"]["type"], message=message, param=None, **error)

    def _whole(self) -> Json:
        usage, is_cut = self.usage(), self._choice.latest.finish_reason == "length"
        reasoning = sum(self._count_tokens(each.text) for each in self._blocks if each.kind == "reasoning")
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": min(reasoning, usage["completion_tokens"])},
                "total_tokens": usage["total_tokens"],
            },
        }

    def _beginning(self) -> list[Json]:
        return [self._event("response.created", response=self._response("in_progress")), *self._keep_alive()]

    def _keep_alive(self) -> list[Json]:
        return [self._event("response.in_progress", response=self._response("in_progress"))]

    def _ending(self) -> list[Json]:
        response = self._whole()
        return [self._event(f"response.{response['status']}", response=response)]

    def _opened(self, block: ReplyBlock) -> list[Json]:
        item = self._item(block)
        if block.kind == "call":
            return [self._event("response.output_item.added", output_index=block.index, item=item)]
        return [
            self._event("response.output_item.added", output_index=block.index, item=item | {"content": []}),
            self._item_event(block, "content_part.added", part=item["content"][0]),
        ]

    def _grown(self, block: ReplyBlock, text: str) -> Json:
        _, name, _ = _ITEM_NAMES[self._type(block)]
        delta = self._text(block) if block.kind == "call" else text
        return self._item_event(block, f"{name}.delta", delta=delta)

    def _closed(self, block: ReplyBlock) -> list[Json]:
        item = self._item(block)
        _, name, key = _ITEM_NAMES[item["type"]]
        events = [self._item_event(block, f"{name}.done", **{key: self._text(block)})]
        if block.kind != "call":
            events.append(self._item_event(block, "content_part.done", part=item["content"][0]))
        return [*events, self._event("response.output_item.done", output_index=block.index, item=item)]

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self._key}", "object": "response", "created_at": self._head["created"]}
        nothing_yet: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**head, "model": self._model, "status": status, **nothing_yet, **self._settings}

    def _type(self, block: ReplyBlock) -> str:
        if block.kind != "call":
            return "reasoning" if block.kind == "reasoning" else "message"
        is_custom = block.name in self._tools and self._tools[block.name].type == "custom"
        return "custom_tool_call" if is_custom else "function_call"

    def _text(self, block: ReplyBlock) -> str:
        if not (block.text and self._type(block) == "custom_tool_call"):
            return block.text
        given = json.loads(block.text).get("input")
        return given if isinstance(given, str) else block.text

    def _item(self, block: ReplyBlock) -> Json:
        kind = self._type(block)
        prefix, name, key = _ITEM_NAMES[kind]
        status = "in_progress" if block.is_open else "incomplete" if block.is_cut else "completed"
        item: Json = {"type": kind, "id": f"{prefix}_{block.key}", "status": status}
        part = {"type": name, key: block.text}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [part]}
        if block.kind == "content":
            return item | {"role": "assistant", "content": [part | {"annotations": []}]}
        tool = self._tools.get(block.name)  # a model may make a name up
        names = {"name": tool.name, "namespace": tool.namespace} if tool and tool.namespace else {}
        return item | {"call_id": block.call_id, "name": block.name, **names, key: self._text(block)}

    def _item_event(self, block: ReplyBlock, name: str, **fields: object) -> Json:
        prefix, _, _ = _ITEM_NAMES[self._type(block)]
        fields |= {"item_id": f"{prefix}_{block.key}", "output_index": block.index}
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(f"response.{name}", **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

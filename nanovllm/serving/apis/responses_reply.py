"""A chat's reply as a response of OpenAI's Responses API, or as its events."""

import itertools
import json
from collections.abc import Iterator

from nanovllm.serving.apis.bodies import Json, to_json
from nanovllm.serving.apis.completion import Prepared, openai_error
from nanovllm.serving.apis.responses_body import ResponsesBody
from nanovllm.serving.apis.translation import ReplyBlock, Translation
from nanovllm.text.parser import ToolCall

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
    def __init__(self, prepared: Prepared, request: ResponsesBody, fields: Json) -> None:
        """`request` was read from `fields`, and `prepared` is its translation."""
        super().__init__(prepared)
        self._tools = {tool.chat_name: tool for tool in request.client_tools()}
        self._numbers, params = itertools.count(), self.body.params
        self._settings = {name: fields.get(name, default) for name, default in _REPEATED.items()}
        self._settings |= {"temperature": params.temperature, "top_p": params.top_p, "store": False}
        to_json(self._settings)  # a NaN is refused now, and not in the middle of a stream

    def error_event(self, status: int, message: str) -> Json:
        # The specification has the fields in the event, and the openai package looks for them under "error".
        error = openai_error(status, message)
        return self._event("error", code=error["error"]["type"], message=message, param=None, **error)

    def _whole(self) -> Json:
        usage, is_cut = self.usage(), self.latest[0].finish_reason == "length"
        thoughts = (block.text for block in self._blocks if block.kind == "reasoning")
        reasoning = sum(len(self._spelling.tokenizer.encode(text, False)) for text in thoughts)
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
        return [self._event("response.created", response=self._response("in_progress")), self._keep_alive(0)]

    def _keep_alive(self, number: int) -> Json:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def _ending(self) -> list[Json]:
        response = self._whole()
        return [self._event(f"response.{response['status']}", response=response)]

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block)
        empty = item if block.call else item | {"content": []}
        yield self._event("response.output_item.added", output_index=block.index, item=empty)
        if not block.call:
            yield self._item_event(block, "content_part.added", part=item["content"][0])

    def _grown(self, block: ReplyBlock, text: str) -> Json:
        _, name, _ = _ITEM_NAMES[block.kind]
        return self._item_event(block, f"{name}.delta", delta=text)

    def _closed(self, block: ReplyBlock) -> Iterator[Json]:
        item, (_, name, key) = self._item(block), _ITEM_NAMES[block.kind]
        yield self._item_event(block, f"{name}.done", **{key: block.text})
        if not block.call:
            yield self._item_event(block, "content_part.done", part=item["content"][0])
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self._key}", "object": "response", "created_at": self._created}
        nothing_yet: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**head, "model": self._model, "status": status, **nothing_yet, **self._settings}

    def _kind_and_text(self, call: ToolCall) -> tuple[str, str]:
        if call.name not in self._tools or self._tools[call.name].type != "custom":
            return super()._kind_and_text(call)
        given = json.loads(call.arguments).get("input")
        return "custom_tool_call", given if isinstance(given, str) else call.arguments

    def _item(self, block: ReplyBlock) -> Json:
        prefix, name, key = _ITEM_NAMES[block.kind]
        item: Json = {"type": block.kind, "id": f"{prefix}_{block.key}", "status": block.status}
        if call := block.call:
            tool = self._tools.get(call.name)  # a model may make a name up
            names = {"name": tool.name, "namespace": tool.namespace} if tool and tool.namespace else {}
            return item | {"call_id": call.id, "name": call.name, **names, key: block.text}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [{"type": name, key: block.text}]}
        return item | {"role": "assistant", "content": [{"type": name, key: block.text, "annotations": []}]}

    def _item_event(self, block: ReplyBlock, name: str, **fields: object) -> Json:
        prefix, _, _ = _ITEM_NAMES[block.kind]
        fields |= {"item_id": f"{prefix}_{block.key}", "output_index": block.index}
        fields |= {} if block.call else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(f"response.{name}", **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

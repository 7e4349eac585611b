"""A chat's reply as a message of Anthropic's Messages API, or as its events."""

import json
from collections.abc import Iterator

from nanovllm.serving.apis.bodies import Json
from nanovllm.serving.apis.translation import ReplyBlock, Translation

_ERROR_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large",
    429: "rate_limit_error", 500: "api_error", 503: "overloaded_error",
}  # fmt: skip
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# By a block's kind: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "message": ("text_delta", "text"),
    "function_call": ("input_json_delta", "partial_json"),
}


def anthropic_error(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesReply(Translation):
    def error_event(self, status: int, message: str) -> Json:
        return anthropic_error(status, message)

    def _whole(self) -> Json:
        return self._message() | {"content": list(map(_content, self._blocks)), **self._stop()}

    def _beginning(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _keep_alive(self, number: int) -> Json:
        return {"type": "ping"}

    def _ending(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._message()["usage"]}
        return [last, {"type": "message_stop"}]

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grown(self, block: ReplyBlock, text: str) -> Json:
        return _delta(block, *_DELTAS[block.kind], text)

    def _closed(self, block: ReplyBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", block.key)
        yield {"type": "content_block_stop", "index": block.index}

    def _message(self) -> Json:
        chat_usage = self.usage()
        cached = chat_usage["prompt_tokens_details"]["cached_tokens"]
        usage = {
            "input_tokens": chat_usage["prompt_tokens"] - cached,  # Anthropic counts only the uncached here
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": chat_usage["completion_tokens"],
        }
        head = {"id": f"msg_{self._key}", "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _stop(self) -> Json:
        (last,) = self.latest
        if last.finish_reason == "stop" and last.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        return {"stop_reason": _STOP_REASONS[str(last.finish_reason)], "stop_sequence": None}


def _content(block: ReplyBlock) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":  # clients do not send unsigned thinking back. Nothing checks the signature
        return {"type": "thinking", "thinking": block.text, "signature": block.key if block.text else ""}
    return {"type": "text", "text": block.text}


def _delta(block: ReplyBlock, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

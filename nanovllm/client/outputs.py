"""What callers get back: plain dicts, ready for json.dumps."""

import json
import time
from typing import Any, TypedDict

from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update
from nanovllm.step import Logprobs
from nanovllm.text.parser import Parsed


class _IfFailed(TypedDict, total=False):
    error: str


class _IfAskedFor(TypedDict, total=False):
    message: dict[str, Any]
    parsed: Any
    document_order: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    prompt_logprobs: list[float | None]
    top_prompt_logprobs: list[dict[int, float] | None]


class Output(_IfFailed, _IfAskedFor):
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str
    num_cached_tokens: int


class Result(TypedDict):
    outputs: list[Output]
    ttft: float | None
    ttft_token: float | None
    per_request_ttft: list[float | None]
    per_request_completion_time: list[float | None]
    ttfd_decode_step: float | None
    total_time: float


class Delta(_IfFailed, _IfAskedFor):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Score(_IfFailed):
    logprob: float
    is_greedy: bool


class Chosen(_IfFailed):
    choice: str | None
    index: int | None
    logprobs: list[float]
    probabilities: list[float]


def make_output(spec: RequestSpec, update: Update) -> Output:
    """`update` covers the whole request."""
    output = Output(
        text=update.text,
        token_ids=list(update.token_ids),
        prompt_token_ids=spec.prompt_ids.tolist(),
        finish_reason=str(update.finish_reason),
        num_cached_tokens=update.num_cached_tokens,
    )
    if update.error:
        output["error"] = update.error
    if update.parsed:
        output["message"] = make_message(update.parsed)
    if spec.is_json:
        output["parsed"] = _json_value(spec, update) if update.finish_reason == "stop" else None
    _add_logprobs(output, spec, update)
    return output


def _json_value(spec: RequestSpec, update: Update) -> Any:
    answer = update.parsed.content if update.parsed else update.text
    if not update.parsed and spec.rules and spec.rules.thinking:  # the prompt was not a conversation
        answer = spec.rules.thinking.tracker.read(answer, is_last=True)[2]
    try:
        return json.loads(answer)
    except (ValueError, RecursionError):  # Python limits an integer's digits, and nesting
        return None


def make_message(parsed: Parsed) -> dict[str, Any]:
    """A whole reply, in OpenAI's form."""
    message: dict[str, Any] = {"role": "assistant", "content": parsed.content}
    if parsed.reasoning:
        message["reasoning"] = parsed.reasoning
    if parsed.calls:
        message["content"] = parsed.content or None
        message["tool_calls"] = [call.as_json() for call in parsed.calls]
    return message


def make_message_delta(parsed: Parsed) -> dict[str, Any]:
    """A piece of a reply, in the form of OpenAI's stream. A call comes whole."""
    delta: dict[str, Any] = {"content": parsed.content}
    if parsed.reasoning:
        delta["reasoning"] = parsed.reasoning
    if parsed.calls:
        delta["tool_calls"] = [{"index": call.number, **call.as_json()} for call in parsed.calls]
    return delta


def _add_logprobs(output: _IfAskedFor, spec: RequestSpec, update: Update) -> None:
    params = spec.params
    if params.logprobs is not None:
        output["logprobs"] = [entry.own for entry in update.logprobs]
        output["top_logprobs"] = [alternatives(entry, params.logprobs) for entry in update.logprobs]
    if params.prompt_logprobs is not None and update.is_first and spec.prompt_ids:
        scores = update.prompt_logprobs
        output["prompt_logprobs"] = [None, *(entry.own for entry in scores)]
        tops = [alternatives(entry, params.prompt_logprobs) for entry in scores]
        output["top_prompt_logprobs"] = [None, *tops]


def alternatives(entry: Logprobs, count: int) -> dict[int, float]:
    """The `count` likeliest tokens. An entry may hold more, if another request of its step asked for more."""
    return dict(zip(entry.top_ids[:count], entry.top_values))


def make_delta(spec: RequestSpec, update: Update) -> Delta:
    delta = Delta(
        index=update.number,
        text=update.text,
        token_ids=list(update.token_ids),
        finish_reason=update.finish_reason,
    )
    if update.error:
        delta["error"] = update.error
    if update.parsed:
        delta["message"] = make_message_delta(update.parsed)
    _add_logprobs(delta, spec, update)
    return delta


def make_result(updates: list[Update], outputs: list[Output], start: float) -> Result:
    def since_start(moment: float | None) -> float | None:
        return None if moment is None else moment - start

    first_token = min((u.first_token_time for u in updates if u.first_token_time), default=None)
    second_token = min((u.second_token_time for u in updates if u.second_token_time), default=None)
    return Result(
        outputs=outputs,
        ttft=since_start(first_token),
        ttft_token=since_start(first_token),
        per_request_ttft=[since_start(u.first_token_time) for u in updates],
        per_request_completion_time=[since_start(u.finish_time) for u in updates],
        ttfd_decode_step=since_start(second_token),
        total_time=time.perf_counter() - start,
    )

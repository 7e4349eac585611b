"""What callers get back: plain dicts, ready for json.dumps."""

import functools
import json
import time
from array import array
from typing import Any

import numpy as np
from typing_extensions import NotRequired, TypedDict

from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update
from nanovllm.step import Logprobs
from nanovllm.text.parser import Parsed


class _Generated(TypedDict):
    """What an output has of a whole request, and a delta of its newest tokens."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    error: NotRequired[str]
    message: NotRequired[dict[str, Any]]
    logprobs: NotRequired[list[float]]
    top_logprobs: NotRequired[list[dict[int, float]]]
    prompt_logprobs: NotRequired[list[float | None]]
    top_prompt_logprobs: NotRequired[list[dict[int, float] | None]]


class Output(_Generated):
    prompt_token_ids: list[int]
    num_cached_tokens: int
    parsed: NotRequired[Any]
    document_order: NotRequired[list[int]]


class Delta(_Generated):
    index: int


class Score(TypedDict):
    logprob: float
    is_greedy: bool
    error: NotRequired[str]


class Chosen(TypedDict):
    choice: str | None
    index: int | None
    logprobs: list[float]
    probabilities: list[float]
    error: NotRequired[str]


class Result(TypedDict):
    outputs: list[Output]
    ttft: float | None
    ttft_token: float | None
    per_request_ttft: list[float | None]
    per_request_completion_time: list[float | None]
    ttfd_decode_step: float | None
    total_time: float


def make_output(spec: RequestSpec, update: Update) -> Output:
    """`update` covers the whole request."""
    output: Output = {
        **_generated(spec, update),
        "prompt_token_ids": _shared_ints(spec.prompt_ids),
        "num_cached_tokens": update.num_cached_tokens,
    }
    if update.parsed:
        output["message"] = make_message(update.parsed)
    if spec.is_json:
        output["parsed"] = _json_value(spec, update) if update.finish_reason == "stop" else None
    return output


def _shared_ints(ids: "array[int]") -> list[int]:
    """As ids.tolist(), but with no new object for each token. That saves memory, and time on long prompts."""
    numbers = np.frombuffer(ids, np.int32)
    return _ints_below(1 << int(numbers.max(initial=0)).bit_length()).take(numbers).tolist()


@functools.cache
def _ints_below(limit: int) -> np.ndarray:
    return np.arange(limit).astype(object)


def make_delta(spec: RequestSpec, update: Update) -> Delta:
    delta: Delta = {"index": update.number, **_generated(spec, update)}
    if update.parsed:
        delta["message"] = make_message_delta(update.parsed)
    return delta


def _generated(spec: RequestSpec, update: Update) -> _Generated:
    params = spec.params
    found = _Generated(text=update.text, token_ids=list(update.token_ids), finish_reason=update.finish_reason)
    if update.error:
        found["error"] = update.error
    if params.logprobs is not None:
        found["logprobs"] = [entry.own for entry in update.logprobs]
        found["top_logprobs"] = [alternatives(entry, params.logprobs) for entry in update.logprobs]
    if (count := params.prompt_logprobs) is not None and update.is_first and spec.prompt_ids:
        scores = update.prompt_logprobs
        found["prompt_logprobs"] = [None, *(entry.own for entry in scores)]
        found["top_prompt_logprobs"] = [None, *(alternatives(entry, count) for entry in scores)]
    return found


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


def alternatives(entry: Logprobs, count: int) -> dict[int, float]:
    """The `count` likeliest tokens. An entry may hold more, if another request of its step asked for more."""
    return dict(zip(entry.top_ids[:count], entry.top_values))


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

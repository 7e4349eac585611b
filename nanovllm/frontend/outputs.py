"""What callers get back: plain dicts, ready for json.dumps."""

import math
import time
from typing import TypedDict

from nanovllm.frontend.prompts import RequestSpec
from nanovllm.frontend.updates import Update
from nanovllm.step import Logprobs


class _IfFailed(TypedDict, total=False):
    error: str


class _IfAskedFor(TypedDict, total=False):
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


class Delta(_IfFailed):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Score(_IfFailed):
    logprob: float
    is_greedy: bool


def make_output(spec: RequestSpec, update: Update) -> Output:
    """`update` covers the whole request."""
    params, prompt_ids = spec.params, spec.prompt_ids.tolist()
    output = Output(
        text=update.text,
        token_ids=list(update.token_ids),
        prompt_token_ids=prompt_ids,
        finish_reason=str(update.finish_reason),
        num_cached_tokens=update.num_cached_tokens,
    )
    if update.error:
        output["error"] = update.error
    if params.logprobs is not None:
        output["logprobs"] = [entry.own for entry in update.logprobs]
        output["top_logprobs"] = [alternatives(entry, params.logprobs) for entry in update.logprobs]
    if params.prompt_logprobs is not None and prompt_ids:
        scores = update.prompt_logprobs
        output["prompt_logprobs"] = [None, *(entry.own for entry in scores)]
        tops = [alternatives(entry, params.prompt_logprobs) for entry in scores]
        output["top_prompt_logprobs"] = [None, *tops]
    return output


def alternatives(entry: Logprobs, count: int) -> dict[int, float]:
    """The `count` likeliest tokens. An entry may hold more, if another request of its step asked for more."""
    return dict(zip(entry.top_ids[:count], entry.top_values))


def make_score(update: Update) -> Score:
    if update.error:
        return Score(logprob=math.nan, is_greedy=False, error=update.error)
    return Score(
        logprob=math.fsum(entry.own for entry in update.prompt_logprobs),
        is_greedy=all(entry.own >= entry.top_values[0] for entry in update.prompt_logprobs),
    )


def make_delta(update: Update) -> Delta:
    delta = Delta(
        index=update.number,
        text=update.text,
        token_ids=list(update.token_ids),
        finish_reason=update.finish_reason,
    )
    if update.error:
        delta["error"] = update.error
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

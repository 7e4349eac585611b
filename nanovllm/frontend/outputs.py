"""What callers get back: plain dicts, ready for json.dumps."""

import math
import time
from typing import TypedDict

from nanovllm.engine.request import Request
from nanovllm.frontend.tokenizer import Tokenizer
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


def make_output(request: Request, tokenizer: Tokenizer) -> Output:
    """The output of a request that has ended."""
    params, ids = request.params, request.token_ids.tolist()
    prompt_ids, generated = ids[: request.prompt_length], ids[request.prompt_length :]
    detokenizer = request.detokenizer
    if detokenizer is None and generated:
        detokenizer = tokenizer.detokenizer(prompt_ids, params)
        detokenizer.push_all(generated[:-1] if generated[-1] in request.stop_ids else generated)
        detokenizer.flush()
    output = Output(
        text=detokenizer.text if detokenizer else "",
        token_ids=generated,
        prompt_token_ids=prompt_ids,
        finish_reason=str(request.finish_reason),
        num_cached_tokens=request.num_cached_tokens or 0,
    )
    if request.error:
        output["error"] = request.error
    if params.logprobs is not None:
        output["logprobs"] = [entry.own for entry in request.logprobs]
        output["top_logprobs"] = [alternatives(entry, params.logprobs) for entry in request.logprobs]
    if params.prompt_logprobs is not None and prompt_ids:
        scores = request.prompt_logprobs
        output["prompt_logprobs"] = [None, *(entry.own for entry in scores)]
        tops = [alternatives(entry, params.prompt_logprobs) for entry in scores]
        output["top_prompt_logprobs"] = [None, *tops]
    return output


def alternatives(entry: Logprobs, count: int) -> dict[int, float]:
    """The `count` likeliest tokens. An entry may hold more, if another request of its step asked for more."""
    return dict(zip(entry.top_ids[:count], entry.top_values))


def make_score(request: Request) -> Score:
    if request.error:
        return Score(logprob=math.nan, is_greedy=False, error=request.error)
    return Score(
        logprob=math.fsum(entry.own for entry in request.prompt_logprobs),
        is_greedy=all(entry.own >= entry.top_values[0] for entry in request.prompt_logprobs),
    )


def make_delta(request: Request) -> Delta:
    """What is new, each time that a streamed request's listener is called."""
    has_token = not request.error and len(request.token_ids) > request.prompt_length
    delta = Delta(
        index=request.index,
        text=request.detokenizer.take() if request.detokenizer else "",
        token_ids=[request.token_ids[-1]] if has_token else [],
        finish_reason=request.finish_reason,
    )
    if request.error:
        delta["error"] = request.error
    return delta


def make_result(requests: list[Request], outputs: list[Output], start: float) -> Result:
    def since_start(moment: float | None) -> float | None:
        return None if moment is None else moment - start

    first_token = min((r.first_token_time for r in requests if r.first_token_time), default=None)
    second_token = min((r.second_token_time for r in requests if r.second_token_time), default=None)
    return Result(
        outputs=outputs,
        ttft=since_start(first_token),
        ttft_token=since_start(first_token),
        per_request_ttft=[since_start(r.first_token_time) for r in requests],
        per_request_completion_time=[since_start(r.finish_time) for r in requests],
        ttfd_decode_step=since_start(second_token),
        total_time=time.perf_counter() - start,
    )

"""Outputs in vLLM's form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update
from nanovllm.step import Logprobs
from nanovllm.text.spelling import Spelling


@dataclass
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str
    stop_reason: int | str | None  # the caller's stop token or stop string, or an error's cause; None for EOS

    def finished(self) -> bool:
        return True


@dataclass
class RequestStateStats:
    """Of all a prompt's samples. `arrival_time` is from time.time(), each `_ts` from a monotonic clock."""

    num_generation_tokens: int
    arrival_time: float
    queued_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    metrics: RequestStateStats
    finished: bool = True

    def __getitem__(self, key: str) -> Any:
        """nano-vllm's outputs are dicts with these two keys."""
        return {"text": self.outputs[0].text, "token_ids": self.outputs[0].token_ids}[key]


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]


@dataclass
class PoolingRequestOutput:
    request_id: str
    outputs: Any  # one of the two above
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


def make_completion(spelling: Spelling, spec: RequestSpec, update: Update) -> CompletionOutput:
    """`update` covers the whole request. The caller sets the index."""
    params, token_ids = spec.params, list(update.token_ids)
    reason = "stop" if update.finish_reason == "tool_calls" else str(update.finish_reason)
    stop_reason = update.stop_string or update.error
    output = CompletionOutput(0, update.text, token_ids, None, None, reason, stop_reason)
    if reason == "stop" and token_ids[-1] in (params.stop_token_ids or ()):
        output.stop_reason = token_ids[-1]
    if params.logprobs is not None:
        output.cumulative_logprob = math.fsum(entry.own for entry in update.logprobs)
        output.logprobs = make_logprobs(spelling, token_ids, update.logprobs, params.logprobs)
    return output


def make_metrics(updates: Sequence[Update], arrival_time: float, queued: float) -> RequestStateStats:
    last = max(update.finish_time or queued for update in updates)
    first = min(update.first_token_time or last for update in updates)
    num_tokens = sum(len(update.token_ids) for update in updates)
    return RequestStateStats(num_tokens, arrival_time, queued, first, last, first - queued)


def make_logprobs(
    spelling: Spelling, token_ids: Sequence[int], entries: Sequence[Logprobs], count: int
) -> list[dict[int, Logprob]]:
    """For each token: itself first, and then the `count` likeliest, which may include it."""

    def one(token_id: int, entry: Logprobs) -> dict[int, Logprob]:
        likeliest = zip(entry.top_ids, entry.top_values, range(1, count + 1))
        candidates = (token_id, entry.own, entry.rank), *likeliest
        return {id_: Logprob(value, rank, spelling[id_][0]) for id_, value, rank in candidates}

    return list(map(one, token_ids, entries))

"""Requests that give a continuation its log-probability, and generate nothing."""

from typing import Any

from nanovllm import checks
from nanovllm.engine import Engine
from nanovllm.prompts import RequestFactory, as_prompts
from nanovllm.sampling_params import SamplingParams
from nanovllm.scheduling.request import Request
from nanovllm.splicing import encode_inner, split_pair

_PARAMS = SamplingParams(temperature=0, seed=0, max_tokens=0, prompt_logprobs=1)


def scoring_requests(
    factory: RequestFactory, engine: Engine, contexts: Any, continuations: Any
) -> list[Request]:
    contexts, continuations = as_prompts(contexts), as_prompts(continuations)
    if len(contexts) != len(continuations):
        raise checks.refuse(
            "the number of continuations", f"{len(contexts)}, one a context", len(continuations)
        )
    requests = []
    for index, (context, continuation) in enumerate(zip(contexts, continuations)):
        try:
            requests.append(_request(factory, engine, context, continuation))
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
    return requests


def _request(factory: RequestFactory, engine: Engine, context: Any, continuation: Any) -> Request:
    if isinstance(continuation, str):
        if isinstance(context, str) and continuation:
            context, continuation = split_pair(engine.tokenizer, context, continuation)
        else:
            (continuation,) = encode_inner(engine.tokenizer, [continuation])
    parts = []
    for name, part in ("context", context), ("continuation", continuation):
        try:
            parts.append(factory.token_ids(part))
        except ValueError as error:
            raise ValueError(f"the {name}: {error}") from None
    ids, limit = parts[0] + parts[1], engine.limits.max_model_len
    if len(ids) > limit:
        raise ValueError(f"its {len(ids)} tokens exceed max_model_len={limit}")
    (request,) = factory.requests(ids, _PARAMS)
    request.next_scored = len(parts[0])  # so the context may come from the prefix cache
    return request

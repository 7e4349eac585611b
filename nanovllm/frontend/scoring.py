"""Requests that give a continuation its log-probability, and generate nothing."""

from typing import Any

from nanovllm import checks
from nanovllm.frontend.prompts import RequestFactory, RequestSpec, as_prompts
from nanovllm.sampling_params import SamplingParams

# The one alternative is the likeliest token, which tells whether a continuation is the greedy one.
_PARAMS = SamplingParams(temperature=0, seed=0, max_tokens=0, prompt_logprobs=1)


def scoring_requests(factory: RequestFactory, contexts: Any, continuations: Any) -> list[RequestSpec]:
    contexts, continuations = as_prompts(contexts), as_prompts(continuations)
    if len(contexts) != len(continuations):
        expected = f"{len(contexts)}, one a context"
        raise checks.refuse("the number of continuations", expected, len(continuations))
    requests = []
    for index, (context, continuation) in enumerate(zip(contexts, continuations)):
        try:
            requests.append(_request(factory, context, continuation))
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
    return requests


def _request(factory: RequestFactory, context: Any, continuation: Any) -> RequestSpec:
    if isinstance(continuation, str):
        if isinstance(context, str) and continuation:
            context, continuation = factory.tokenizer.encode_pair(context, continuation)
        else:
            (continuation,) = factory.tokenizer.encode_inner([continuation])
    parts = []
    for name, part in ("context", context), ("continuation", continuation):
        try:
            parts.append(factory.token_ids(part))
        except ValueError as error:
            raise ValueError(f"the {name}: {error}") from None
    ids, limit = parts[0] + parts[1], factory.max_model_len
    if len(ids) > limit:
        raise ValueError(f"its {len(ids)} tokens exceed max_model_len={limit}")
    (spec,) = factory.requests(ids, _PARAMS)
    return spec._replace(first_scored=len(parts[0]))  # so the context may come from the prefix cache

"""Requests that give a continuation its log-probability, and generate nothing."""

import functools
from collections.abc import Callable
from typing import Any

from nanovllm.client.requests import RequestFactory, RequestSpec, as_prompts
from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.text.chat import Chat
from nanovllm.text.messages import as_list

# The one alternative is the likeliest token, which tells whether a continuation is the greedy one.
_PARAMS = SamplingParams(temperature=0, seed=0, max_tokens=0, prompt_logprobs=1)


def scoring_requests(
    factory: RequestFactory, chat: Chat, contexts: Any, continuations: Any
) -> list[RequestSpec]:
    contexts, continuations = as_prompts(contexts), as_prompts(continuations)
    if len(contexts) != len(continuations):
        expected = f"{len(contexts)}, one a context"
        raise checks.refuse("the number of continuations", expected, len(continuations))
    requests = []
    for index, (context, continuation) in enumerate(zip(contexts, continuations)):
        try:
            requests += _requests(factory, chat, context, [continuation])
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
    return requests


def choosing_requests(
    factory: RequestFactory, chat: Chat, prompts: Any, choices: Any
) -> tuple[list[list[str]], list[RequestSpec]]:
    """Each prompt's choices, and a request for each of those, in the same order."""
    prompts, choices = as_prompts(prompts), as_list(choices)
    if not isinstance(choices, list | tuple):
        raise checks.refuse("choices", "a list of strings, or such a list for each prompt", choices)
    if prompts and not (choices and isinstance(as_list(choices[0]), list | tuple)):
        choices = [choices] * len(prompts)
    elif prompts and len(choices) != len(prompts):
        raise ValueError(f"got {len(choices)} lists of choices for {len(prompts)} prompts")
    all_choices, requests = [], []
    for index, (prompt, own) in enumerate(zip(prompts, choices)):
        try:
            all_choices.append(_checked_choices(as_list(own)))
            requests += _requests(factory, chat, prompt, all_choices[-1])
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
    return all_choices, requests


def _checked_choices(choices: Any) -> list[str]:
    if not (isinstance(choices, list | tuple) and choices and all(isinstance(c, str) and c for c in choices)):
        raise checks.refuse("choices", "a non-empty list of non-empty strings", choices)
    if len(set(choices)) < len(choices):
        raise checks.refuse("choices", "all different", choices)
    return list(choices)


def _requests(
    factory: RequestFactory, chat: Chat, context: Any, continuations: list[Any]
) -> list[RequestSpec]:
    encode: Callable[[str], list[int]] = factory.tokenizer.encode
    if chat.applies_to(context):
        context, encode = chat.render(context), chat.encode
    encode = functools.cache(encode) if len(continuations) > 1 else encode
    specs = [_request(factory, encode, context, continuation) for continuation in continuations]
    # A space at the context's end may join some continuations only. All must be scored from one position.
    first = min(spec.first_scored or 1 for spec in specs)
    return [spec._replace(first_scored=first) for spec in specs]


def _request(
    factory: RequestFactory, encode: Callable[[str], list[int]], context: Any, continuation: Any
) -> RequestSpec:
    if isinstance(context, str) and isinstance(continuation, str) and continuation:
        context, continuation = factory.tokenizer.encode_pair(context, continuation, encode)
    elif isinstance(continuation, str):
        (continuation,) = factory.tokenizer.encode_inner([continuation])
    parts = []
    for name, part in ("context", context), ("continuation", continuation):
        try:
            parts.append(factory.token_ids(encode(part) if isinstance(part, str) else part))
        except ValueError as error:
            raise ValueError(f"the {name}: {error}") from None
    ids, limit = parts[0] + parts[1], factory.max_model_len
    if len(ids) > limit:
        raise ValueError(f"its {len(ids)} tokens exceed max_model_len={limit}")
    (spec,) = factory.requests(ids, _PARAMS)
    return spec._replace(first_scored=len(parts[0]))  # so the context may come from the prefix cache

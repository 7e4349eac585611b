"""Requests that give a continuation its log-probability, and generate nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from nanovllm.client.gathering import Gather
from nanovllm.client.outputs import Chosen, Score
from nanovllm.client.requests import RequestFactory, RequestSpec, as_prompts, skipped
from nanovllm.client.updates import Update
from nanovllm.models.vision.pictures import Picture
from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.text.chat import Chat
from nanovllm.text.messages import as_list

# The one alternative is the likeliest token, which tells whether a continuation is the greedy one.
_PARAMS = SamplingParams(temperature=0, seed=0, max_tokens=0, prompt_logprobs=1)
_LEAST_SHARE = 2.0**-24  # in float32, a probability that is nearer than this to 1 is 1


def scoring(
    factory: RequestFactory, chat: Chat, contexts: Any, continuations: Any, use_tqdm: bool, skip_invalid: bool
) -> Gather[list[Score]]:
    contexts, continuations = as_prompts(contexts), as_prompts(continuations)
    if len(contexts) != len(continuations):
        expected = f"{len(contexts)}, one a context"
        raise checks.refuse("the number of continuations", expected, len(continuations))
    specs = []
    for index, (context, continuation) in enumerate(zip(contexts, continuations)):
        try:
            specs += _requests(factory, chat, context, [continuation])
        except ValueError as error:
            specs.append(skipped(f"pair {index}", error, _PARAMS, skip_invalid))
    return Gather(specs, _score, lambda _, scores: scores, use_tqdm)


def choosing(
    factory: RequestFactory, chat: Chat, prompts: Any, choices: Any, use_tqdm: bool, skip_invalid: bool
) -> Gather[list[Chosen]]:
    prompts, choices = as_prompts(prompts), as_list(choices)
    if not isinstance(choices, list | tuple):
        raise checks.refuse("choices", "a list of strings, or such a list for each prompt", choices)
    if prompts and not any(isinstance(as_list(own), list | tuple) for own in choices):
        choices = [_checked_choices(choices)] * len(prompts)
    elif prompts and len(choices) != len(prompts):
        raise ValueError(f"got {len(choices)} lists of choices for {len(prompts)} prompts")
    groups: list[tuple[list[str], list[RequestSpec]]] = []  # each prompt's choices, and their requests
    for index, (prompt, given) in enumerate(zip(prompts, choices)):
        own = []
        try:
            own = _checked_choices(as_list(given))
            groups.append((own, _requests(factory, chat, prompt, own, are_answers=True)))
        except ValueError as error:
            groups.append((own, [skipped(f"prompt {index}", error, _PARAMS, skip_invalid)]))

    def finish(updates: list[Update], _: list[Score]) -> list[Chosen]:
        rest = iter(updates)
        return [_chosen(own, specs, [next(rest) for _ in specs]) for own, specs in groups]

    return Gather([spec for _, specs in groups for spec in specs], _score, finish, use_tqdm)


def _score(spec: RequestSpec, update: Update) -> Score:
    if update.error:
        return Score(logprob=math.nan, is_greedy=False, error=update.error)
    is_greedy = all(entry.own >= entry.top_values[0] for entry in update.prompt_logprobs)
    return Score(logprob=_sum_from(update, 0), is_greedy=is_greedy)


def _chosen(choices: list[str], specs: Sequence[RequestSpec], updates: Sequence[Update]) -> Chosen:
    """A choice's probability is that of a reply that starts with it, and with no longer choice.

    With a token for each digit, every reply that starts with "10" starts with "1". So "1" gets P(1) - P(10).
    """
    if error := next((update.error for update in updates if update.error), None):
        unknown = [math.nan] * len(choices)
        return Chosen(choice=None, index=None, logprobs=unknown, probabilities=unknown[:], error=error)
    tokens = [tuple(spec.prompt_ids[spec.first_scored :]) for spec in specs]
    index_of = {ids: index for index, ids in enumerate(tokens)}
    kept = [1.0] * len(choices)  # of the replies that start with a choice, the share that is its own
    for ids, update in zip(tokens, updates):
        # Only the longest choice that it starts with: a shorter one gives up all of that one.
        if length := next((n for n in range(len(ids) - 1, 0, -1) if ids[:n] in index_of), 0):
            kept[index_of[ids[:length]]] -= math.exp(_sum_from(update, length))
    logprobs = [_sum_from(update, 0) + math.log(max(own, _LEAST_SHARE)) for update, own in zip(updates, kept)]
    best = logprobs.index(max(logprobs))
    weights = [math.exp(logprob - logprobs[best]) for logprob in logprobs]
    total = math.fsum(weights)
    probabilities = [weight / total for weight in weights]
    return Chosen(choice=choices[best], index=best, logprobs=logprobs, probabilities=probabilities)


def _sum_from(update: Update, first: int) -> float:
    return math.fsum(entry.own for entry in update.prompt_logprobs[first:])


def _checked_choices(choices: Any) -> list[str]:
    if not (isinstance(choices, list | tuple) and choices and all(isinstance(c, str) and c for c in choices)):
        raise checks.refuse("choices", "a non-empty list of non-empty strings", choices)
    if len(set(choices)) < len(choices):
        raise checks.refuse("choices", "all different", choices)
    return list(choices)


def _requests(
    factory: RequestFactory, chat: Chat, context: Any, continuations: list[Any], are_answers: bool = False
) -> list[RequestSpec]:
    encode: Callable[[str], list[int]] = factory.tokenizer.encode
    context, pictures = factory.without_images(context, chat)
    if chat.applies_to(context):
        context, encode = chat.render(context)
        context = chat.before_answer(context) if are_answers else context
    encode = functools.cache(encode) if len(continuations) > 1 else encode
    specs = [_request(factory, encode, context, pictures, each) for each in continuations]
    # A space at the context's end may join some continuations only. All must be scored from one position.
    first = min(spec.first_scored or 1 for spec in specs)
    return [spec._replace(first_scored=first) for spec in specs]


def _request(
    factory: RequestFactory,
    encode: Callable[[str], list[int]],
    context: Any,
    pictures: list[Picture],
    continuation: Any,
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
    parts[0], images = factory.with_images(parts[0], pictures) if pictures else (parts[0], ())
    ids, limit = parts[0] + parts[1], factory.max_model_len
    if len(ids) > limit:
        raise ValueError(f"its {len(ids)} tokens exceed max_model_len={limit}")
    (spec,) = factory.requests(ids, _PARAMS)
    # Only the continuation is scored, so the context may come from the prefix cache.
    return spec._replace(first_scored=len(parts[0]), images=images)

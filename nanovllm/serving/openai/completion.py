"""A request body becomes a Completion: the engine's requests, and the reply that is read off them."""

import secrets
import time
from typing import Any

from nanovllm import checks
from nanovllm.engine.loop import Engine
from nanovllm.frontend.prompts import RequestFactory
from nanovllm.serving.openai.bodies import Json, ParsedBody, read_body
from nanovllm.serving.openai.choices import Choice
from nanovllm.serving.openai.spelling import Spelling

# A text that could never fit is refused untokenised: it would keep the tokenizer from everyone for seconds.
MAX_CHARS_PER_TOKEN, MIN_CHAR_LIMIT = 32, 1 << 18
MAX_PROMPT_LOGPROBS = 1 << 22  # values in one reply


class Completion:
    """It only reads its requests, so one thread may use it while another steps the engine."""

    def __init__(self, ask: ParsedBody, model: str, choices: list[Choice]) -> None:
        self.ask, self.choices = ask, choices
        self.requests = [choice.request for choice in choices]
        self._head = {
            "id": ("chatcmpl-" if ask.is_chat else "cmpl-") + secrets.token_hex(16),
            "created": int(time.time()),
            "model": model,
        }

    @property
    def error(self) -> str | None:
        return next((request.error for request in self.requests if request.error), None)

    @property
    def has_ended(self) -> bool:
        """One failed choice fails the whole call."""
        return all(request.finish_reason for request in self.requests) or self.error is not None

    def reply(self) -> Json:
        kind = "chat.completion" if self.ask.is_chat else "text_completion"
        choices = [choice.take(streamed=False) for choice in self.choices]
        return {**self._head, "object": kind, "choices": choices, "usage": self.usage()}

    def chunks(self) -> list[Json]:
        """All that is new since the last time, as one chunk for each choice that has something to say."""
        news = [choice.take(streamed=True) for choice in self.choices if choice.has_news()]
        return [self._chunk([each], None) for each in news if each]

    def usage_chunk(self) -> Json:
        return self._chunk([], self.usage())

    def usage(self) -> Json:
        firsts = self.requests[:: self.ask.params.n]  # a prompt counts once
        prompt = sum(request.prompt_length for request in firsts)
        completion = sum(len(request.token_ids) - request.prompt_length for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.num_cached_tokens or 0 for each in firsts)},
        }

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self.ask.is_chat else "text_completion"
        tail = {"usage": usage} if self.ask.include_usage else {}
        return {**self._head, "object": kind, "choices": choices, **tail}


class Api:
    """It touches nothing that a step changes, so any thread may call it."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self.model_name = model_name
        self._factory, self._tokenizer = RequestFactory(engine), engine.tokenizer
        self._spelling = Spelling(engine.tokenizer)
        self._sampling_defaults = engine.checkpoint.sampling_defaults
        self._max_chars = max(MAX_CHARS_PER_TOKEN * engine.limits.max_model_len, MIN_CHAR_LIMIT)

    def prepare(self, url: str, body: Json) -> Completion:
        """Check and tokenise. Whatever is wrong with the body is a ValueError."""
        ask = read_body(url, body, self._sampling_defaults)
        choices: list[Choice] = []
        num_scores = 0
        for index, prompt in enumerate(ask.prompts):
            try:
                requests = self._factory.requests(self._encode(prompt, ask), ask.params)
            except ValueError as error:
                raise ValueError(f"{'messages' if ask.is_chat else f'prompt {index}'}: {error}") from None
            if ask.params.prompt_logprobs is not None:
                num_scores += requests[0].prompt_length * len(requests) * (ask.params.prompt_logprobs + 1)
                checks.integer("the number of prompt log-probabilities", num_scores, 0, MAX_PROMPT_LOGPROBS)
            for request in requests:
                request.index = len(choices)
                choices.append(Choice(request, ask, self._tokenizer, self._spelling))
        return Completion(ask, self.model_name, choices)

    def _encode(self, prompt: Any, ask: ParsedBody) -> Any:
        if ask.is_chat:
            prompt = self._tokenizer.render_chat(prompt, ask.template_kwargs)
        if isinstance(prompt, str) and len(prompt) > self._max_chars:
            raise ValueError(f"its {len(prompt)} characters are beyond the limit of {self._max_chars}")
        return self._tokenizer.with_chat_bos(self._tokenizer.encode(prompt, False)) if ask.is_chat else prompt

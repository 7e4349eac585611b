"""A request's body becomes a Completion: the requests to submit, and the reply that their updates make."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from nanovllm.client.client import EngineClient
from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Subscription, Update
from nanovllm.serving.apis.bodies import Json, ParsedBody, read_body
from nanovllm.serving.apis.choices import Choice
from nanovllm.text.chat import Chat, ChatOptions
from nanovllm.text.spelling import Spelling
from nanovllm.text.tokenizer import check_length

# A text is refused without being tokenized if it has more characters than this for each token that fits.
MAX_CHARS_PER_TOKEN, MIN_CHAR_LIMIT = 32, 1 << 18
MAX_LOGPROBS = 1 << 22  # values in one reply


def most_logprobs(spec: RequestSpec) -> int:
    """How many values a request returns if it runs to its max_tokens."""
    length, params = len(spec.prompt_ids), spec.params
    parts = (length, params.prompt_logprobs), (spec.max_length - length, params.logprobs)
    return sum(tokens * (alternatives + 1) for tokens, alternatives in parts if alternatives is not None)


class Completion:
    """One thread may deliver its updates while another builds its reply."""

    def __init__(self, body: ParsedBody, model: str, choices: list[Choice]) -> None:
        self.body, self.choices = body, choices
        self.specs = [choice.spec for choice in choices]
        self.error: str | None = None  # one failed choice fails the whole completion
        self._num_unfinished = len(choices)
        self._head = {
            "id": ("chatcmpl-" if body.is_chat else "cmpl-") + secrets.token_hex(16),
            "created": int(time.time()),
            "model": model,
        }

    def subscription(self) -> Subscription:
        """To submit `specs` with. Only a text completion's log-probabilities have offsets."""
        offsets = not self.body.is_chat and self.body.params.logprobs is not None
        return Subscription(self.receive, self.body.stream, offsets=offsets)

    def receive(self, update: Update) -> None:
        self.error = self.error or update.error
        self.choices[update.number].receive(update)
        self._num_unfinished -= update.finish_reason is not None

    @property
    def has_ended(self) -> bool:
        return not self._num_unfinished or self.error is not None

    def reply(self) -> Json:
        kind = "chat.completion" if self.body.is_chat else "text_completion"
        choices = [choice.take(streamed=False) for choice in self.choices]
        reply = {**self._head, "object": kind, "choices": choices, "usage": self.usage()}
        if self.body.is_chat and choices[0] and "prompt_logprobs" in choices[0]:  # where vLLM has them
            reply["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        return reply

    def chunks(self) -> list[Json]:
        """What is new since the last call, as one chunk for each choice that has something to show."""
        news = []
        for choice in filter(Choice.has_news, self.choices):
            opening = [choice.opening()] if self.body.is_chat and not choice.has_begun else []
            if piece := choice.take(streamed=True):
                news += [*opening, piece]
        usage = self.usage() if self.body.continuous_usage else None
        return [self._chunk([each], usage) for each in news]

    def usage_chunk(self) -> Json:
        return self._chunk([], self.usage())

    def usage(self) -> Json:
        firsts = self.choices[:: self.body.params.n]  # a prompt counts once
        prompt = sum(len(choice.spec.prompt_ids) for choice in firsts)
        cached = sum(choice.latest.num_cached_tokens for choice in firsts)
        completion = sum(choice.num_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self.body.is_chat else "text_completion"
        tail = {"usage": usage} if usage or self.body.include_usage else {}
        return {**self._head, "object": kind, "choices": choices, **tail}


class Api:
    """Turns bodies into Completions. Any thread may call it."""

    def __init__(self, client: EngineClient, model_name: str) -> None:
        self.model_name = model_name
        self._factory, self._tokenizer = client.factory, client.tokenizer
        self._spelling = Spelling(client.tokenizer)
        self._sampling_defaults = client.checkpoint.sampling_defaults
        self._config = client.config
        self.max_chars = max(MAX_CHARS_PER_TOKEN * client.limits.max_model_len, MIN_CHAR_LIMIT)

    def prepare(
        self, url: str, fields: Json, check_cancelled: Callable[[], None] = lambda: None
    ) -> Completion:
        """Check and tokenize. Whatever is wrong with the body is a ValueError."""
        body = read_body(url, fields, self._sampling_defaults)
        # Clients of a plain chat expect the reasoning in the content. With tools or a schema, none does.
        splits = bool(
            self._config.reasoning_parser or body.chat_options.tools or body.params.structured_outputs
        )
        chat = self.chat(body.chat_options, splits) if body.is_chat else None
        choices: list[Choice] = []
        num_scores = 0
        for index, prompt in enumerate(body.prompts):
            check_cancelled()
            try:
                if chat:
                    specs = self._factory.chat_requests(prompt, body.params, chat)
                else:
                    specs = self._factory.requests(self._encode(prompt, body), body.params)
            except ValueError as error:
                raise ValueError(f"{'messages' if body.is_chat else f'prompt {index}'}: {error}") from None
            if (num_scores := num_scores + most_logprobs(specs[0]) * len(specs)) > MAX_LOGPROBS:
                raise ValueError(
                    f"the reply could hold more than {MAX_LOGPROBS} log-probabilities: "
                    "lower max_tokens, n, the number of prompts or the number of alternatives"
                )
            for spec in specs:
                choices.append(Choice(len(choices), spec, body, self._tokenizer, self._spelling))
        return Completion(body, self.model_name, choices)

    def chat(self, options: ChatOptions, splits_reasoning: bool = False) -> Chat:
        return Chat(self._tokenizer, options, self._config.tool_call_parser, splits_reasoning, self.max_chars)

    def _encode(self, prompt: Any, body: ParsedBody) -> Any:
        if not isinstance(prompt, str):
            return prompt
        return self._tokenizer.encode(check_length(prompt, self.max_chars), body.add_special_tokens)

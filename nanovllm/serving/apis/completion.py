"""A Completion: the requests that one body asks for, and the reply or the events that their updates make."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update, merge
from nanovllm.serving.apis.bodies import Json
from nanovllm.serving.apis.choices import ChoiceWriter
from nanovllm.serving.apis.openai_bodies import ChatBody, TextBody
from nanovllm.text.spelling import Spelling

# A tool call is sent once it is whole, which may take minutes, and clients give up on a silent stream.
# Some count only events, so a comment line would not do.
KEEP_ALIVE_SECONDS = 2.0
_ERROR_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "queue_full"}


def most_logprobs(spec: RequestSpec) -> int:
    """How many values a request returns if it runs to its max_tokens."""
    length, params = len(spec.prompt_ids), spec.params
    parts = (length, params.prompt_logprobs), (spec.max_length - length, params.logprobs)
    return sum(tokens * (alternatives + 1) for tokens, alternatives in parts if alternatives is not None)


def openai_error(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": _ERROR_CODES.get(status)}}


class Prepared(NamedTuple):
    """A checked body with its requests, and what a reply must know of the model."""

    body: ChatBody | TextBody
    specs: list[RequestSpec]
    model: str
    spelling: Spelling


class Completion:
    """Give it the updates of `specs`, and then take its reply, or its events as they come.

    It writes OpenAI's chat and text completions. A subclass writes the forms of another API.
    """

    names_events = False  # True: each event is sent under its "type", and no [DONE] follows the last

    def __init__(self, prepared: Prepared) -> None:
        body, specs, self._model, self._spelling = prepared
        offsets = not body.is_chat and body.params.logprobs is not None  # only those have `text_offset`
        self.body, self.specs = body, [spec._replace(offsets=offsets) for spec in specs]
        self.latest = [Update(number) for number in range(len(specs))]
        self.num_tokens = [0] * len(specs)
        self.error: str | None = None  # one failed request fails the whole completion
        self._num_unfinished = len(specs)
        self._unsent: defaultdict[int, list[Update]] = defaultdict(list)
        self._last_event_time = time.monotonic()
        self._writer = ChoiceWriter(body, self._spelling)
        self._key, self._created = secrets.token_hex(16), int(time.time())

    def receive(self, update: Update) -> None:
        self.error = self.error or update.error
        self.latest[update.number] = update
        self.num_tokens[update.number] += len(update.token_ids)
        self._num_unfinished -= update.finish_reason is not None
        self._unsent[update.number].append(update)

    @property
    def has_ended(self) -> bool:
        return not self._num_unfinished or self.error is not None

    def reply(self) -> Json:
        choices = [self._writer.write(self.specs[each.number], each) for each in self._take()]
        kind = "chat.completion" if self.body.is_chat else "text_completion"
        reply = {**self._head(kind), "choices": choices, "usage": self.usage()}
        if self.body.is_chat and "prompt_logprobs" in choices[0]:  # where vLLM has them
            reply["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        return reply | self._prompt_ids()

    def events(self) -> list[Json]:
        """What is new in the stream since the last call."""
        updates, now = self._take(), time.monotonic()
        events = list(self._news(updates))
        if self.error:
            events.append(self.error_event(500, self.error))
        elif self.has_ended:
            events += self._ending()
        elif updates and not events and now - self._last_event_time >= KEEP_ALIVE_SECONDS:
            events.append(self._keep_alive(updates[0].number))
        if events:
            self._last_event_time = now
        return events

    def error_event(self, status: int, message: str) -> Json:
        return openai_error(status, message)

    def usage(self) -> Json:
        firsts = slice(0, None, self.body.n)  # a prompt counts once
        prompt = sum(len(spec.prompt_ids) for spec in self.specs[firsts])
        cached = sum(update.num_cached_tokens for update in self.latest[firsts])
        completion = sum(self.num_tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _take(self) -> list[Update]:
        """One update for each request that has news and has not failed, in their order."""
        unsent, self._unsent = self._unsent, defaultdict(list)
        return [merge(unsent[number]) for number in sorted(unsent) if not self.latest[number].error]

    def _news(self, updates: list[Update]) -> Iterator[Json]:
        body = self.body
        usage = self.usage() if body.stream_options.continuous_usage_stats else None
        shows_tokens = body.return_token_ids or body.params.logprobs is not None
        for update in updates:
            # The role has a chunk of its own: the openai package would count log-probabilities in it twice.
            if update.is_first and body.is_chat:
                role = self._empty_choice(update.number, role="assistant", refusal=None)
                yield self._chunk([role], usage) | self._prompt_ids()
            has_text = any(update.parsed) if update.parsed else update.text
            if has_text or shows_tokens or update.is_first or update.finish_reason:
                choice = self._writer.write(self.specs[update.number], update, streamed=True)
                yield self._chunk([choice], usage)

    def _ending(self) -> list[Json]:
        return [self._chunk([], self.usage())] if self.body.stream_options.include_usage else []

    def _keep_alive(self, number: int) -> Json:
        usage = self.usage() if self.body.stream_options.continuous_usage_stats else None
        return self._chunk([self._empty_choice(number)], usage)

    def _empty_choice(self, number: int, **delta: str | None) -> Json:
        nothing = {"delta": {"content": "", **delta}} if self.body.is_chat else {"text": ""}
        return {"index": number, "finish_reason": None, "logprobs": None, **nothing}

    def _prompt_ids(self) -> Json:
        is_wanted = self.body.is_chat and self.body.return_token_ids
        return {"prompt_token_ids": list(self.specs[0].prompt_ids)} if is_wanted else {}

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self.body.is_chat else "text_completion"
        tail = {"usage": usage} if usage or self.body.stream_options.include_usage else {}
        return {**self._head(kind), "choices": choices, **tail}

    def _head(self, kind: str) -> Json:
        prefix = "chatcmpl-" if self.body.is_chat else "cmpl-"
        return {"id": prefix + self._key, "created": self._created, "model": self._model, "object": kind}

"""A Completion: the requests that one body asks for, and the reply or the events that their updates make."""

import secrets
import time

from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update
from nanovllm.serving.apis.bodies import Json
from nanovllm.serving.apis.choices import Choice
from nanovllm.serving.apis.openai_bodies import GenerationBody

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


class Completion:
    """Give it the updates of `specs`, and then take its reply, or its events as they come."""

    names_events = False  # True: each event is sent under its "type", and no [DONE] follows the last

    def __init__(self, body: GenerationBody, model: str, choices: list[Choice]) -> None:
        self.body, self.choices = body, choices
        offsets = not body.is_chat and body.params.logprobs is not None  # only those have `text_offset`
        self.specs = [choice.spec._replace(offsets=offsets) for choice in choices]
        self.error: str | None = None  # one failed choice fails the whole completion
        self.is_closed = False  # its last event has been taken
        self._num_unfinished = len(choices)
        self._last_event_time = time.monotonic()
        reply_id = ("chatcmpl-" if body.is_chat else "cmpl-") + secrets.token_hex(16)
        self._head: Json = {"id": reply_id, "created": int(time.time()), "model": model}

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
        return reply | self._prompt_ids()

    def events(self) -> list[Json]:
        """What is new in the stream since the last call."""
        events, now = self._news(), time.monotonic()
        self.is_closed = all(choice.is_closed for choice in self.choices)
        if error := self.error:
            self.is_closed = True
            events.append(self.error_event(500, error))
        elif self.is_closed:
            events += self._ending()
        elif not events and now - self._last_event_time >= KEEP_ALIVE_SECONDS:
            events = self._keep_alive()
        if events:
            self._last_event_time = now
        return events

    def error_event(self, status: int, message: str) -> Json:
        return openai_error(status, message)

    def usage(self) -> Json:
        firsts = self.choices[:: self.body.n]  # a prompt counts once
        prompt = sum(len(choice.spec.prompt_ids) for choice in firsts)
        cached = sum(choice.latest.num_cached_tokens for choice in firsts)
        completion = sum(choice.num_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _news(self) -> list[Json]:
        """One chunk for each choice that has something to show."""
        pieces = []
        is_first = not any(choice.has_begun for choice in self.choices)
        for choice in filter(Choice.has_news, self.choices):
            # The role has a chunk of its own: the openai package would count log-probabilities in it twice.
            needs_role = self.body.is_chat and not choice.has_begun
            if piece := choice.take(streamed=True):
                pieces += [choice.empty_piece(role="assistant", refusal=None)] * needs_role + [piece]
        chunks = self._chunks(pieces)
        if chunks and is_first:
            chunks[0] |= self._prompt_ids()
        return chunks

    def _ending(self) -> list[Json]:
        return [self._chunk([], self.usage())] if self.body.stream_options.include_usage else []

    def _keep_alive(self) -> list[Json]:
        running = (choice for choice in self.choices if choice.has_begun and not choice.is_closed)
        return self._chunks([choice.empty_piece() for choice in running][:1])

    def _prompt_ids(self) -> Json:
        is_wanted = self.body.is_chat and self.body.return_token_ids
        return {"prompt_token_ids": list(self.specs[0].prompt_ids)} if is_wanted else {}

    def _chunks(self, pieces: list[Json]) -> list[Json]:
        usage = self.usage() if self.body.stream_options.continuous_usage_stats else None
        return [self._chunk([piece], usage) for piece in pieces]

    def _chunk(self, pieces: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self.body.is_chat else "text_completion"
        tail = {"usage": usage} if usage or self.body.stream_options.include_usage else {}
        return {**self._head, "object": kind, "choices": pieces, **tail}

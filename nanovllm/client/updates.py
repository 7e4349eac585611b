"""What a caller hears of a running request. This is the only place where its tokens become text."""

import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from nanovllm.client.requests import RequestSpec
from nanovllm.engine.request import Request
from nanovllm.step import Logprobs
from nanovllm.text.detokenizer import Detokenizer
from nanovllm.text.parser import Parsed, ReplyParser, join
from nanovllm.text.tokenizer import Tokenizer


class Update(NamedTuple):
    """What a request has produced since its last update. It shares nothing that the engine still writes."""

    number: int  # of the request, as given when it was submitted
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()  # one for each token, if asked for
    offsets: Sequence[int] = ()  # where each token starts in the request's whole text, if asked for
    prompt_logprobs: Sequence[Logprobs] = ()  # in the first update
    # These describe the request so far. Times are from time.perf_counter().
    num_cached_tokens: int = 0
    first_token_time: float | None = None
    second_token_time: float | None = None
    finish_time: float | None = None
    finish_reason: str | None = None  # set in the last update
    error: str | None = None
    parsed: Parsed | None = None  # for a conversation: what is new of the reply's message
    stop_string: str | None = None  # the one that ended the request
    is_first: bool = True  # of its request's updates
    vector: np.ndarray | None = None  # of a pooled request


def merge(updates: Sequence[Update]) -> Update:
    """Consecutive updates of one request, as one."""
    if len(updates) == 1:
        return updates[0]
    return updates[-1]._replace(
        text="".join(update.text for update in updates),
        token_ids=tuple(chain.from_iterable(update.token_ids for update in updates)),
        logprobs=tuple(chain.from_iterable(update.logprobs for update in updates)),
        offsets=tuple(chain.from_iterable(update.offsets for update in updates)),
        prompt_logprobs=updates[0].prompt_logprobs,
        is_first=updates[0].is_first,
        parsed=updates[0].parsed and join([update.parsed or Parsed() for update in updates]),
    )


class Reporter:
    """Listens to one engine Request, and turns its new tokens into Updates.

    Tokens are decoded as late as possible, many in one call. Only stop strings need each token at once.
    """

    def __init__(
        self,
        number: int,
        spec: RequestSpec,
        tokenizer: Tokenizer,
        deliver: Callable[[Update], None],
        interval: Callable[[], float],  # the least seconds between two updates. The first and last never wait
    ) -> None:
        self._number, self._spec, self._tokenizer = number, spec, tokenizer
        self._deliver, self._interval = deliver, interval
        self._detokenizer: Detokenizer | None = None  # made on first use: queueing many requests stays quick
        self._parser = ReplyParser(spec.reply_format) if spec.reply_format else None
        self._num_decoded = self._num_reported = 0  # generated tokens
        self._offsets: list[int] = []  # of decoded tokens that have not been reported
        self._next_time = 0.0

    def push(self, token_id: int) -> bool:
        """Decode one token. True if it completes a stop string."""
        detokenizer = self._started()
        self._num_decoded += 1
        if self._spec.offsets:
            self._offsets.append(detokenizer.num_visible)
        return detokenizer.push(token_id, may_stop=self._num_decoded > self._spec.params.min_tokens)

    def report(self, request: Request) -> None:
        now, reason = time.perf_counter(), request.finish_reason
        if request.vector is not None:
            ended = Update(self._number, finish_time=now, finish_reason=reason, vector=request.vector)
            return self._deliver(ended._replace(num_cached_tokens=request.num_cached_tokens))
        if now < self._next_time and not reason:
            return
        self._next_time = now + self._interval()
        first = self._num_reported
        token_ids = tuple(request.token_ids[request.prompt_length + first :])
        text, tagged = self._decode(token_ids[self._num_decoded - first :], is_last=reason is not None)
        parsed = self._parser.feed(tagged, reason) if self._parser else None
        if reason == "stop" and self._parser and self._parser.num_calls:
            reason = "tool_calls"
        # A stop string cuts the text, and a stop token has none, so those tokens start at the text's end.
        length = self._started().num_visible
        offsets = [min(offset, length) for offset in (*self._offsets, length)] if self._spec.offsets else []
        self._num_reported, self._offsets = first + len(token_ids), []
        update = Update(
            self._number,
            text,
            token_ids,
            tuple(request.logprobs[first:]),
            tuple(offsets[: len(token_ids)]),
            tuple(request.prompt_logprobs) if first == 0 else (),
            request.num_cached_tokens,
            request.first_token_time,
            request.second_token_time,
            now if reason else None,
            reason,
            request.error,
            parsed,
            self._started().stop_string,
            first == 0,
        )
        self._deliver(update)

    def _decode(self, token_ids: Sequence[int], is_last: bool) -> tuple[str, str]:
        detokenizer = self._started()
        has_stop_token = token_ids and token_ids[-1] in self._spec.stop_ids
        if has_stop_token and not self._spec.params.include_stop_str_in_output:
            token_ids = token_ids[:-1]
        if self._spec.offsets:
            for token_id in token_ids:
                self.push(token_id)
        elif token_ids:
            detokenizer.push_all(token_ids)
            self._num_decoded += len(token_ids)
        if is_last:
            detokenizer.flush()
        return detokenizer.take()

    def _started(self) -> Detokenizer:
        if self._detokenizer is None:
            spec = self._spec
            self._detokenizer = self._tokenizer.detokenizer(spec.prompt_ids, spec.params, spec.reply_format)
        return self._detokenizer

"""Runs a Completion on the engine, and sends its reply or its stream of events."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException

from nanovllm.client.call import Call
from nanovllm.client.client import Client
from nanovllm.client.updates import Update
from nanovllm.log import logger
from nanovllm.serving.apis.bodies import Json, to_json
from nanovllm.serving.apis.completion import Completion, most_logprobs
from nanovllm.serving.http.exchange import Exchange
from nanovllm.serving.http.lanes import SMALL_BYTES, Lanes, check_cancelled
from nanovllm.serving.http.metrics import Metrics

Encoder = Callable[[Json], bytes]

# The event loop and the engine share the GIL, and the GPU goes idle if the host is a few milliseconds late.
# So all streams share this rate: the more there are, the more tokens each chunk carries.
CHUNKS_PER_SECOND = 500
_CHOICE_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 128, 8, 64  # typical sizes as JSON
_SLICE = 64  # entries of a list that are encoded at once


class Replier:
    """For the event loop's thread."""

    def __init__(self, client: Client, lanes: Lanes, metrics: Metrics) -> None:
        self.failure: str | None = None  # from a failed step until a request next ends well
        self._client, self._lanes, self._metrics = client, lanes, metrics
        self._num_streamed = 0

    async def answer(self, completion: Completion, exchange: Exchange) -> None:
        specs, stream = completion.specs, completion.body.stream
        exchange.ticket.hold_choices(len(specs))
        exchange.ticket.expect_bytes(_LOGPROB_BYTES * sum(map(most_logprobs, specs)))  # the rest is small
        num_streamed, size = stream * len(specs), 0
        self._num_streamed += num_streamed
        try:
            with self._client.submit(specs, stream=stream, interval=self._interval, caller=object()) as call:
                if stream:
                    return await self._stream(completion, call, exchange)
                while not completion.has_ended:
                    size += await self._receive(completion, call)
        finally:
            self._num_streamed -= num_streamed
            for update, num_tokens in zip(completion.latest, completion.num_tokens):
                self._metrics.observe(update, num_tokens, exchange.arrival)
        if completion.error:
            raise HTTPException(500, completion.error)
        await exchange.reply(await self._write(size, exchange, lambda encoder: encoder(completion.reply())))

    async def _stream(self, completion: Completion, call: Call, exchange: Exchange) -> None:
        def new_events(encoder: Encoder) -> bytes:
            return _lines(completion, completion.events(), encoder, completion.has_ended)

        def error_event(status: int, message: str) -> bytes:
            return _lines(completion, [completion.error_event(status, message)], encode, True)

        await exchange.start_stream(error_event)
        while not completion.has_ended:
            data = await self._write(await self._receive(completion, call), exchange, new_events)
            await exchange.write(data, more=not completion.has_ended)

    async def _receive(self, completion: Completion, call: Call) -> int:
        """Wait for updates. Returns about how many bytes of JSON they will make."""
        try:
            updates = await call.wait_async()
        except Exception as error:
            if not self.failure:
                logger.exception("the engine failed, and so did all its requests")
            self.failure = failure = f"the engine failed: {error!r}"
            unfinished = (update.number for update in completion.latest if not update.finish_reason)
            updates = [Update(number, finish_reason="error", error=failure) for number in unfinished]
        size = 0
        for update in updates:
            completion.receive(update)
            size += _update_bytes(completion, update)
            if update.finish_reason and not update.error:
                self.failure = None
        return size

    async def _write(self, size: int, exchange: Exchange, write: Callable[[Encoder], bytes]) -> bytes:
        """A little is written at once, which costs less than a change of threads."""
        if size <= SMALL_BYTES:
            return write(encode)
        with exchange.ticket.holding(size):
            return await self._lanes.run(size, partial(write, encode_in_pieces))

    def _interval(self) -> float:
        """Streams that wait in the queue send nothing, so they take no share."""
        return (min(self._num_streamed, self._client.limits.max_num_seqs) - 1) / CHUNKS_PER_SECOND


def _update_bytes(completion: Completion, update: Update) -> int:
    spec = completion.specs[update.number]
    echoes = update.is_first and (completion.body.echo or completion.body.return_token_ids)
    repeats = update.finish_reason and completion.names_events  # a response's last event has all its text
    num_tokens = completion.num_tokens[update.number] if repeats else len(update.token_ids)
    num_tokens += echoes * len(spec.prompt_ids)
    num_values = len(update.logprobs) * (1 + (spec.params.logprobs or 0))
    num_values += len(update.prompt_logprobs) * (1 + (spec.params.prompt_logprobs or 0))
    num_values += 0 if update.vector is None else len(update.vector) // 3  # bare numbers are shorter
    return _CHOICE_BYTES + _TOKEN_BYTES * num_tokens + _LOGPROB_BYTES * num_values


def _lines(completion: Completion, events: list[Json], encoder: Encoder, is_last: bool) -> bytes:
    """As server-sent events."""
    lines = [b"data: %b\n\n" % encoder(each) for each in events]
    if completion.names_events:
        return b"".join(b"event: %b\n" % each["type"].encode() + line for each, line in zip(events, lines))
    return b"".join(lines) + b"data: [DONE]\n\n" * is_last


def encode(value: Json) -> bytes:
    return to_json(value).encode()


def encode_in_pieces(value: Json) -> bytes:
    """JSON's encoder holds the GIL until it returns, so a large value would stop every other thread."""
    pieces = []
    for piece in _pieces(value):
        check_cancelled()
        pieces.append(piece.encode())
    return b"".join(pieces)


def _pieces(value: Any, name: str = "") -> Iterator[str]:
    """Only `choices` and `data` have entries that can be large themselves. Others are tokens or numbers."""
    if isinstance(value, dict) and value:
        for index, (key, child) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(str(key))}:"
            yield from _pieces(child, key)
        yield "}"
    elif isinstance(value, list) and value:
        has_large_entries = name in ("choices", "data")
        for start in range(0, len(value), 1 if has_large_entries else _SLICE):
            yield "," if start else "["
            if has_large_entries:
                yield from _pieces(value[start])
            else:
                yield to_json(value[start : start + _SLICE])[1:-1]
        yield "]"
    else:
        yield to_json(value)

"""Replies and events as bytes, and estimates of their size, which decide where they are written."""

from collections.abc import Callable, Iterator
from typing import Any

from nanovllm.client.updates import Update
from nanovllm.serving.apis.bodies import Json, to_json
from nanovllm.serving.apis.completion import Completion, most_logprobs

Encoder = Callable[[Json], bytes]

DONE = b"data: [DONE]\n\n"
_CHOICE_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 128, 8, 64  # typical sizes as JSON
_SLICE = 64  # entries of a list that are encoded at once


def expected_bytes(completion: Completion) -> int:
    """The most that its log-probabilities can take. Nothing else in a reply is large."""
    return _LOGPROB_BYTES * sum(map(most_logprobs, completion.specs))


def update_bytes(completion: Completion, update: Update) -> int:
    params, choice = completion.body.params, completion.choices[update.number]
    num_tokens = len(update.token_ids)
    if (completion.body.echo or completion.body.return_token_ids) and not choice.num_tokens:
        num_tokens += len(choice.spec.prompt_ids)
    num_values = len(update.logprobs) * (1 + (params.logprobs or 0))
    num_values += len(update.prompt_logprobs) * (1 + (params.prompt_logprobs or 0))
    return _CHOICE_BYTES + _TOKEN_BYTES * num_tokens + _LOGPROB_BYTES * num_values


def encode(value: Json) -> bytes:
    return to_json(value).encode()


def encode_in_pieces(value: Json, check_cancelled: Callable[[], None]) -> bytes:
    """JSON's encoder holds the GIL until it returns, so a large value would stop every other thread."""
    pieces = []
    for piece in _pieces(value):
        check_cancelled()
        pieces.append(piece.encode())
    return b"".join(pieces)


def event(value: Json, encoder: Encoder = encode) -> bytes:
    return b"data: %b\n\n" % encoder(value)


def whole(completion: Completion, encoder: Encoder) -> bytes:
    return encoder(completion.reply())


def events(completion: Completion, encoder: Encoder) -> tuple[bytes, bool]:
    """The stream's new events, and whether more will follow."""
    lines = [event(each, encoder) for each in completion.events()]
    return b"".join([*lines, DONE] if completion.is_closed else lines), not completion.is_closed


def _pieces(value: Any, name: str = "") -> Iterator[str]:
    """Only `choices` has entries that can be large themselves. Other lists have one entry for each token."""
    if isinstance(value, dict) and value:
        for index, (key, child) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(str(key))}:"
            yield from _pieces(child, key)
        yield "}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), 1 if name == "choices" else _SLICE):
            yield "," if start else "["
            if name == "choices":
                yield from _pieces(value[start])
            else:
                yield to_json(value[start : start + _SLICE])[1:-1]
        yield "]"
    else:
        yield to_json(value)

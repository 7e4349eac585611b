"""A request inside the engine: its tokens, how far they are computed, and the hashes of its prefixes."""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_128_digest

from nanovllm.options.sampling_params import SamplingParams
from nanovllm.step import Logprobs, Masks


class Constraint(Protocol):
    """Says which tokens one request may sample, as for a JSON schema."""

    def advance(self, token_id: int) -> None:
        """The engine calls this for each generated token, in order, and for drafted ones."""

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens. This always works, even after a failure or a barred token."""

    @staticmethod
    def mask(constraints: Sequence[Any]) -> list[np.ndarray | str]:
        """For each, its int32 bit mask for the next token, or the cause if it cannot go on.

        It takes many at once, so that it can use several cores.
        """


class State(Enum):
    WAITING = auto()  # it has never run
    RUNNING = auto()  # it has a row and blocks
    PREEMPTED = auto()  # it gave up its row and blocks to make room, and will run again
    FINISHED = auto()


@dataclass(eq=False, slots=True)
class Request:
    """One prompt, and the tokens generated for it. Once it is added to the engine, only the engine writes it.

    The host plans a step while the one before is in flight, so a request has three lengths:

    - `len(token_ids)`: the tokens whose ids the host knows.
    - `num_tokens`: those, plus the tokens that are being sampled in flight.
    - `num_planned`: the tokens whose keys and values are in the KV cache, or will be once the launched
      steps have run.

    The scheduler still has to plan `num_tokens - num_planned` tokens: the prompt at first, then one a step.
    Both count a draft in flight as accepted, and shrink again when the host sees how much of it was.
    """

    token_ids: "array[int]"  # the prompt, then the generated tokens
    params: SamplingParams
    max_length: int  # of the prompt and the output together; always more than the prompt's length
    stop_ids: frozenset[int] = frozenset()
    noise_key: int = 0
    # The first prompt position that still needs a log-probability. None if there is none, as is usual.
    # It is never 0, since nothing predicts the first token.
    next_scored: int | None = None
    # Extra bytes that enter the block hashes, by position. Two requests with equal ids but different extras
    # share nothing from that position on. A caller who wants to share with nobody gives one at position 0.
    keys: dict[int, bytes] = field(default_factory=dict)
    images: Sequence[Any] = ()  # in the prompt. Each also has an entry in `keys`
    is_pooled: bool = False  # it ends with its last token's `vector`, and samples nothing
    caller: Hashable = None  # who sent it, if several callers must get fair shares of the engine

    # `listener` is called when the request finishes and, if `streamed`, after each earlier token.
    listener: Callable[["Request"], None] = lambda request: None
    streamed: bool = False
    # Only for a request with stop strings. It is given each token, and says whether that completes one.
    finds_stop_string: Callable[[int], bool] | None = None
    constraint: Constraint | None = None  # only if some tokens are barred, as by a JSON schema

    # Written by the scheduler.
    state: State = State.WAITING
    prompt_length: int = field(init=False)
    num_tokens: int = field(init=False)
    num_planned: int = 0
    row: int = -1  # while it is running
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks; none without prefix caching
    num_cached_tokens: int = 0  # prompt tokens found in the prefix cache when it was first admitted

    # Written by the loop. Times are from time.perf_counter().
    finish_reason: str | None = None
    error: str | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    vector: np.ndarray | None = None
    first_token_time: float | None = None
    second_token_time: float | None = None

    def __post_init__(self) -> None:
        self.prompt_length = self.num_tokens = len(self.token_ids)

    @property
    def first_needed(self) -> int:
        """The first position that must be computed, even if it is in the prefix cache.

        The cache holds no logits, so the tokens whose logits we need must be computed: the last one, which
        predicts the next token, and those that predict a prompt token that is to be scored.
        """
        return (self.next_scored or self.num_tokens) - 1

    @property
    def num_committed(self) -> int:
        """The leading tokens that are planned and whose ids the host knows. No draft is among them."""
        return min(self.num_planned, len(self.token_ids))

    def record(self, token_id: int, now: float) -> str | None:
        """Append a sampled token. Returns the finish reason if it is the request's last."""
        self.token_ids.append(token_id)
        if self.constraint:
            self.constraint.advance(token_id)
        if self.first_token_time is None:
            self.first_token_time = now
        elif self.second_token_time is None:
            self.second_token_time = now
        if token_id in self.stop_ids:
            return "stop"
        if self.finds_stop_string and self.finds_stop_string(token_id):
            # A stop string cuts structured output short, and "stop" would promise that it is complete.
            return "length" if self.params.structured_outputs else "stop"
        return "length" if len(self.token_ids) == self.max_length else None


def extend_block_hashes(
    hashes: list[bytes],
    token_ids: "array[int]",
    block_size: int,
    keys: Mapping[int, bytes] | None = None,
    lookahead: int = 0,
) -> None:
    """Append a hash for each full block of `token_ids` that has none yet. `keys` is as in `Request`.

    What is computed for a block depends on all earlier tokens, so its hash covers its own ids and the hash
    before it. Equal hashes therefore mean equal prefixes. At 128 bits, we need not compare the tokens too.
    A hash also covers the `lookahead` tokens after its block: see `Limits`.
    """
    data = token_ids[len(hashes) * block_size :].tobytes()
    size, more = block_size * token_ids.itemsize, lookahead * token_ids.itemsize
    block_hash = hashes[-1] if hashes else b""
    for end in range(size, len(data) + 1 - more, size):
        content = block_hash + data[end - size : end + more]
        if keys and (own := sorted(item for item in keys.items() if item[0] // block_size == len(hashes))):
            content += repr(own).encode()
        block_hash = xxh3_128_digest(content)
        hashes.append(block_hash)


def fill_masks(requests: Sequence[Request]) -> tuple[Masks | None, list[tuple[Request, str]]]:
    """The masks for a step's samples, and the requests that cannot go on, each with the cause.

    `requests` has an entry for each sample. The host must know all their earlier tokens.
    """
    active = {i: r.constraint for i, r in enumerate(requests) if r.constraint and not r.finish_reason}
    constraints = list(active.values())
    results = dict(zip(active, constraints[0].mask(constraints))) if active else {}
    bits = {i: mask for i, mask in results.items() if not isinstance(mask, str)}
    failures = [(requests[i], cause) for i, cause in results.items() if isinstance(cause, str)]
    return Masks(list(bits), np.stack(list(bits.values()))) if bits else None, failures

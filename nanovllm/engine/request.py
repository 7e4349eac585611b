"""One prompt on its way to one output."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nanovllm.frontend.detokenizer import Detokenizer
from nanovllm.sampling_params import SamplingParams
from nanovllm.step import Logprobs


@dataclass(eq=False, slots=True)
class Request:
    """The host plans a step ahead, so a request has three lengths.

    `token_ids` is what the host has seen. `num_tokens` also counts what launched steps are sampling.
    `num_planned` tokens have their keys and values written, or will have once those steps have run.
    The request owes the model `num_tokens - num_planned` tokens: a whole prompt at first, then one a step.
    """

    token_ids: "array[int]"  # the prompt, then what was generated
    params: SamplingParams
    max_length: int  # of the prompt and the output together
    stop_ids: frozenset[int] = frozenset()
    noise_key: int = 0
    next_scored: int | None = None  # the first prompt position still to be given a log-probability

    # The caller's: `listener` hears of the request's end, and of every token if `streamed`.
    index: int = 0
    listener: Callable[["Request"], None] | None = None
    streamed: bool = False
    detokenizer: Detokenizer | None = None  # only if text is needed before the end

    # The scheduler's.
    prompt_length: int = field(init=False)
    num_tokens: int = field(init=False)
    num_planned: int = 0
    tree: Any = None  # the prefix tree that it waits in
    row: int = -1  # while it is running
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of the full blocks of `token_ids`
    num_published: int = 0  # leading blocks that have been offered to the prefix cache
    num_cached_tokens: int | None = None  # at first admission

    # The outcome. Times are time.perf_counter()'s.
    finish_reason: str | None = None
    error: str | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    first_token_time: float | None = None
    second_token_time: float | None = None
    finish_time: float | None = None

    def __post_init__(self) -> None:
        self.prompt_length = self.num_tokens = len(self.token_ids)

    def record(self, token_id: int, now: float) -> str | None:
        """Take a sampled token. Returns the finish reason if it is the last."""
        self.token_ids.append(token_id)
        num_generated = len(self.token_ids) - self.prompt_length
        if num_generated == 1:
            self.first_token_time = now
        elif num_generated == 2:
            self.second_token_time = now
        if token_id in self.stop_ids:
            return "stop"
        if self.detokenizer and self.detokenizer.push(token_id, num_generated > self.params.min_tokens):
            return "stop"
        return "length" if len(self.token_ids) == self.max_length else None

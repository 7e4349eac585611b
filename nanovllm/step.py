"""What crosses between the scheduler and the runner. Plain data, so that it also fits down a pipe."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from nanovllm.sampling_params import SamplingParams

IN_FLIGHT = -1  # as an input: the token that the step before is sampling for this row
NOT_FINITE = -1  # as a result: this row's logits held NaN or infinity


class Limits(NamedTuple):
    """What the runner was sized for, and so what the scheduler must keep to."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    block_size: int
    num_blocks: int


class Admission(NamedTuple):
    """A request takes a row, and keeps it until it ends or is preempted."""

    row: int
    params: SamplingParams
    noise_key: int  # 64 bits, from the seed and the sample number
    prompt_length: int
    stop_ids: frozenset[int]


class NewBlocks(NamedTuple):
    row: int
    first: int  # where they go in the row's block table
    blocks: list[int]


class ScoreSpan(NamedTuple):
    """A run of the step's tokens whose successors are known, and are to be given log-probabilities."""

    first: int  # an index into StepPlan.token_ids
    successors: list[int]
    num_alternatives: int


@dataclass
class StepPlan:
    """One forward pass. Chunk i is counts[i] tokens of the request in rows[i], from position starts[i]."""

    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))  # the chunks, end to end
    sampled: list[int] = field(default_factory=list)  # the chunks that reach their request's end
    scored: list[ScoreSpan] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)


class Logprobs(NamedTuple):
    own: float
    top_ids: list[int]  # best first
    top_values: list[float]


class StepResult(NamedTuple):
    token_ids: list[int]  # aligned with StepPlan.sampled
    logprobs: list[Logprobs]  # likewise, or empty if no request of the step asked
    scores: list[list[Logprobs]]  # aligned with StepPlan.scored

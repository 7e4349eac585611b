"""The data that passes between the scheduler and the runner. It holds no tensors, so it can be pickled.

The scheduler chooses the tokens of each step, and the runner computes them. Terms that both use:

- The *host* is the CPU that runs Python. The *device* is the GPU, and a *kernel* is a function that it runs.
- *Logits* are the model's scores for each possible next token. To *sample* is to pick a token from them.
- A *step* is one forward pass of the model, over tokens of many requests, and the sampling after it.
  It is *in flight* from its launch until the host has read its result.
- A *chunk* is a run of tokens that one request has in a step: part of its prompt (prefill), or the one
  token that it sampled last (decode).
- A *row* is a running request's index in the runner's tables, from 0 to max_num_seqs - 1.
- A *cache* is what layers keep of a request's earlier tokens, so that each token is computed once.
  Attention layers keep every token's key and value, in the *KV cache*. Recurrent layers, which some models
  also have, keep one *state* of a fixed size for each row.
- The KV cache is cut into *blocks* of block_size tokens. A row's *block table* lists its blocks in order, so
  position p is stored in block `table[p // block_size]`.
- The *prefix cache* finds blocks that were computed for the same leading tokens, so that they are reused.
- When blocks run out, a request is *preempted*: it gives up its row and blocks, and runs again later.
- A layer with a *sliding window* reads only a request's newest tokens, so its older blocks can be freed.
- Sampling is random through *noise*, which is a hash of the request's seed and the position. A *grammar*,
  such as a JSON schema, bars some tokens from being sampled.
- A *draft* is a guess at a request's next tokens. One step checks them all, and the right ones are kept.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nanovllm.options.sampling_params import SamplingParams

# In place of an input token that the host does not know, because the step in flight is still sampling it.
# The runner fills it in on the device.
IN_FLIGHT = -1
# In place of a sampled token, if the logits held NaN or +infinity.
NOT_FINITE = -1
MAX_PASS_ROWS = 64  # the most requests that a draft model or a head drafts for in one step


class Limits(NamedTuple):
    """The sizes of the runner's buffers. The scheduler must stay within them."""

    max_num_seqs: int  # running requests
    max_num_batched_tokens: int  # tokens in a step: the token budget
    max_model_len: int  # tokens in a request, prompt and output together
    block_size: int
    # Each kind of cache that the model's layers declare, and its size: "paged" in blocks, "state" in states.
    cache_sizes: Mapping[str, int]
    spare_chunks: int = 0  # a step has room for a chunk of each row, and for this many more, which drafts use
    # Layers with a sliding window take blocks from the same pool. A block is too small for all of them, so
    # they are divided into groups that each fill one, and each group has its own block tables.
    window_groups: int = 0
    window_tail: int = 0  # how many blocks a window reaches back, from the start of a block
    max_drafts: int = 0  # tokens in a draft
    # 1 if what a block holds also depends on the first token after it, as with a model's own draft head.
    lookahead: int = 0
    draft_model: "Limits | None" = None  # it has rows and caches of its own
    max_image_tokens: int = 0  # of a large square image. It is 0 if the model takes no images

    @property
    def image_rows(self) -> int:
        """The runner's table of image embeddings holds this many: a step's, and some that are kept."""
        rows = 2 * (self.max_num_batched_tokens + self.max_image_tokens)
        return rows + -rows % self.block_size

    @property
    def num_blocks(self) -> int:
        return self.cache_sizes["paged"]

    @property
    def max_num_chunks(self) -> int:
        return self.max_num_seqs + self.spare_chunks


class Admission(NamedTuple):
    """Tells the runner that a request now has this row. The row is its own until it stops running."""

    row: int
    params: SamplingParams  # the caller's settings: temperature, top_p and so on
    noise_key: int  # 64 bits, from its seed; all its randomness follows from this key
    prompt_length: int
    stop_ids: frozenset[int]  # tokens that end the request, such as end-of-sequence (EOS)


class NewBlocks(NamedTuple):
    """Extends a row's block table: `table[first:] = blocks`."""

    row: int
    first: int
    blocks: list[int]


class Readout(NamedTuple):
    """Asks for the log-probabilities of prompt tokens, which is called *scoring* them.

    With no successors, it asks for the vector of the token at `first`, as for an embedding.
    """

    first: int  # an index into StepPlan.token_ids
    successors: list[int]  # successors[i] is scored by the logits of the token at first + i
    num_alternatives: int  # how many of the likeliest tokens to report as well


class NewImage(NamedTuple):
    """The vision tower turns these pixels into embeddings, which go to these rows of the runner's table."""

    pixels: Mapping[str, np.ndarray]
    rows: list[int]


class ImageChunk(NamedTuple):
    """More about a chunk of a prompt that has images. Some tokens take their embedding from the table."""

    row: int
    first: int  # the chunk's first token, as an index into StepPlan.token_ids
    tokens: list[int]  # those that do, likewise
    rows: list[int]  # in the table, one for each of `tokens`
    new: list[NewImage]
    # Only for Qwen's M-RoPE: [the chunk's tokens, 3], and what is added to positions behind all images.
    positions: np.ndarray | None = None
    shift: int = 0


@dataclass
class StepPlan:
    """One step. Chunk i is counts[i] tokens of the request in rows[i], starting at position starts[i].

    Each token of a draft is one more chunk of the same row, right after the request's own. Its id is
    IN_FLIGHT. While a draft is in flight, the row's next start assumes that all of it will be accepted.
    """

    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))  # all chunks, concatenated
    admitted: list[Admission] = field(default_factory=list)
    image_chunks: list[ImageChunk] = field(default_factory=list)

    # What the step returns. `sampled` has the indices of the chunks whose last token samples the next one.
    sampled: list[int] = field(default_factory=list)
    readouts: list[Readout] = field(default_factory=list)
    # The rows that get a draft for their next step, each with the position up to which it has slots.
    drafting: list[tuple[int, int]] = field(default_factory=list)
    num_passes: int = 0  # tokens in the longest of those drafts
    draft_model: "StepPlan | None" = None  # its own step, whose `drafting` lists the same requests

    # What the caches ask of their memory on the device. The paged cache needs only `new_blocks`. The others
    # reach the device through the runner's `Memory` and `WorkCutter`, and most steps have none.
    new_blocks: list[NewBlocks] = field(default_factory=list)
    # As `new_blocks`, but `blocks` has one for each group at table index `first`, then the next, and so on.
    new_window_blocks: list[NewBlocks] = field(default_factory=list)
    copied_blocks: list[tuple[int, int]] = field(default_factory=list)  # (source, target), before the step
    # A *copy* is a state that was saved after a prefix, so that other requests can start from it.
    restored_states: list[tuple[int, int]] = field(default_factory=list)  # (row, copy to start from)
    saved_states: list[tuple[int, int, int]] = field(default_factory=list)  # (row, tokens seen, copy to fill)

    def add_chunk(self, row: int, start: int, token_ids: Iterable[int], samples: bool) -> None:
        first = len(self.token_ids)
        self.token_ids.extend(token_ids)
        if samples:
            self.sampled.append(len(self.rows))
        self.rows.append(row)
        self.starts.append(start)
        self.counts.append(len(self.token_ids) - first)


class Masks(NamedTuple):
    """Which tokens some of a step's samples may be, as under a JSON schema."""

    samples: list[int]  # indices into StepPlan.sampled
    bits: np.ndarray  # int32, a bit mask for each of them. If its bit i is set, token i is allowed


class Logprobs(NamedTuple):
    own: float  # of the token that was sampled or scored
    top_ids: Sequence[int]  # the likeliest tokens, best first
    top_values: Sequence[float]
    rank: int  # of the token itself: 1 + the number of tokens that are likelier


class StepResult(NamedTuple):
    token_ids: list[int]  # one for each of StepPlan.sampled
    logprobs: dict[int, Logprobs]  # by the index in `token_ids`, for the requests that asked for them
    readouts: list[list[Logprobs] | np.ndarray]  # one for each of StepPlan.readouts
    drafts: Sequence[list[int]] = ()  # one for each of StepPlan.drafting. A negative id ends one

"""The operations that a model is made of, and the tensors that they take."""

from typing import NamedTuple, Protocol

from torch import Tensor

FP8_BLOCK = 128  # input channels that share a weight's scale
# The height of an attention tile with several queries, in query heads of one token each.
PREFILL_ROWS = 128
SHARED_ROWS = 64
PIECE_STEP = 64  # a tile starts at the edge of a block, plus a multiple of this
WHOLE = -1  # in Batch.parts: the token has no other part, so this one's result is final


class Weight(NamedTuple):
    data: Tensor  # [out, in], or [experts, out, in]; in the model's dtype or float8_e4m3fn
    scales: Tensor | None = None  # FP8 only: [..., out / rows_per_scale, ceil(in / FP8_BLOCK)] fp32 factors
    bias: Tensor | None = None  # [out]

    @property
    def rows_per_scale(self) -> int:
        """1 or FP8_BLOCK."""
        return 1 if self.scales is None else self.data.shape[-2] // self.scales.shape[-2]


class Norm(NamedTuple):
    weight: Tensor  # fp32
    eps: float


class Normed(NamedTuple):
    """A tensor, and the norm that it still needs, if any. A kernel on either side may apply that for free."""

    x: Tensor
    norm: Norm | None = None


class Experts(NamedTuple):
    router: Weight
    gate_up: Weight
    down: Weight
    top_k: int
    renormalize: bool  # make the chosen experts' probabilities add up to 1


class Rotary(NamedTuple):
    """What happens to each query and key head between its projection and attention, in this order."""

    q_norm: Norm | None
    k_norm: Norm | None
    table: Tensor  # [positions, head_dim] fp32: the cosines, then the sines
    balance: Tensor | None = None  # [kv_heads, head_dim / 2] fp32: multiplies queries and divides keys


class KVCache(NamedTuple):
    """One layer's pool. Slot s is place s % block_size of block s // block_size."""

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim]
    values: Tensor
    key_scales: Tensor | None = None  # [blocks, kv_heads, block_size] fp32, if the keys are 8-bit
    value_scales: Tensor | None = None


class Batch(NamedTuple):
    """A step's tokens, and the attention work that they need. All int32; padding is all zeros.

    Attention is cut into tiles: (row, kv_start, kv_end, first, count) says that `count` queries read
    positions [kv_start, kv_end) of the request in `row`.

    A prefill tile's queries are tokens first, first + 1, ..., the last of them at position kv_end - 1.
    A decoding token may be spread over several tiles: pieces of its own context, and prefixes that it
    shares with others. There `first` indexes `parts`, and the parts are merged afterwards.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] where each token's key and value go; block 0 takes the padding's
    block_tables: Tensor  # [rows, blocks of the longest request]
    prefill_tiles: Tensor  # [n, 5]
    chunks: Tensor  # for flash-attn, in place of prefill tiles. Flat [4, n + 1]: row, first, count, kv_end
    own_tiles: Tensor  # [n, 5]: pieces of a decoding token's own context, one query each
    shared_tiles: Tensor  # [n, 5]
    parts: Tensor  # [n, 2]: (token, where its partial result goes, or WHOLE)
    merges: Tensor  # [n, 3]: (a token with several parts, its first partial result, how many it has)


class SamplingTensors(NamedTuple):
    """[rows] each. Zeros mean greedy."""

    temperature: Tensor  # fp32
    top_p: Tensor  # fp32
    min_p: Tensor  # fp32
    top_k: Tensor  # int32; 0 is off
    noise_a: Tensor  # int32: with noise_b, 64 bits that follow from the seed, sample number and position
    noise_b: Tensor


class Ops(Protocol):
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(self, x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
        """norm(x) @ weight.T + bias. If `gated`, silu(first half of that) * second half."""

    def add_linear(self, residual: Tensor, x: Tensor, weight: Weight, scale: float, norm: Norm) -> Normed:
        """residual += scale * linear(x, weight). Returns the next branch's input: residual, with `norm`."""

    def add_experts(self, residual: Tensor, x: Tensor, experts: Experts, scale: float, norm: Norm) -> Normed:
        """The same, with the weighted sum of the MLPs that the router picks for each token."""

    def rope_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
        """Put the keys and values of `qkv` in the cache. Returns the queries, [tokens, heads, head_dim]."""

    def attention(self, q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """[tokens, heads * head_dim]. The rows of padding tokens hold anything."""

    def sample(self, logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
        """[rows] int32: an id, or -1 for a row with NaN or +infinity. Filters apply only if `filtered`."""

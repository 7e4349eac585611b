"""The operations that a model is made of, and the tensors that they take.

The KV cache holds the key and the value of every token that the model has seen. Terms:

- Attention is computed several times side by side. Each is a *head*, with head_dim channels of its own.
- A *block* holds the keys and values of `block_size` consecutive tokens of a request.
- A *slot* is the place of one token in the cache: block * block_size + offset in the block.
- A *block table* lists a request's blocks in order. They can be anywhere in the cache.
- A *row* is the number of a running request. It is the index of that request's block table.
- A *chunk* is the consecutive tokens of one request that a step computes: all or a part of its prompt
  (prefill), or its one newest token (decode). A step's tokens are its chunks, one after the other.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor, dtype

# An input of a step: a NumPy array while the host prepares it, and a Tensor once it is on the device.
Array: TypeAlias = Any


class WeightFormat(Protocol):
    """A way to store a matrix in fewer bits. It is then *quantized*: small codes, and scales for them."""

    codes_per_element: int

    def dequantize(self, weight: "Weight", dtype: dtype) -> Tensor:
        """The values of the matrix."""


class Weight(NamedTuple):
    """The matrix of a linear layer: [out, in], or [experts, out, in]."""

    data: Tensor  # the values, or the codes if it has a format
    format: WeightFormat | None = None
    scales: Tensor | None = None  # only with a format, which defines their shape
    bias: Tensor | None = None  # [out], or [experts, out]
    activation: str = "silu"  # of a gated matmul: a key of ACTIVATIONS in reference.py

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, columns = self.data.shape
        return *rows, columns * (self.format.codes_per_element if self.format else 1)

    def values(self, dtype: dtype) -> Tensor:
        return self.format.dequantize(self, dtype) if self.format else self.data.to(dtype)

    def of_expert(self, index: int) -> "Weight":
        scales, bias = (None if x is None else x[index] for x in (self.scales, self.bias))
        return self._replace(data=self.data[index], scales=scales, bias=bias)


class Norm(NamedTuple):
    """RMSNorm: x / sqrt(mean(x**2) + eps) * weight."""

    weight: Tensor  # fp32
    eps: float


class Experts(NamedTuple):
    """A mixture of experts: many small MLPs, of which the router picks `top_k` for each token."""

    router: Weight
    gate_up: Weight
    down: Weight
    top_k: int
    renormalize: bool  # make the chosen experts' probabilities add up to 1
    # If given, the scores are sigmoids instead of a softmax, and this is added to them only to rank them.
    choice_bias: Tensor | None = None
    scale: float = 1.0  # of the result; the caller of `add_experts` applies it
    expert_scales: Tensor | None = None  # [experts] fp32: each multiplies its expert's final routing weight


class Rotary(NamedTuple):
    """What is applied to each query head and key head before attention, in this order."""

    q_norm: Norm | None
    k_norm: Norm | None
    # For RoPE, the rotary position embedding. [positions, width] fp32: cosines, then sines.
    # It rotates the first `width` channels of a head, which in most models is all of them.
    table: Tensor
    # Only with a quantized cache: [kv_heads, head_dim] fp32. Keys are divided by it and queries are
    # multiplied by it. That changes no attention score, but the keys lose less when they are rounded.
    balance: Tensor | None = None
    normalizes_values: bool = False  # as k_norm does the keys, but without a weight
    only_queries: bool = False  # there are no keys or values to store: the layer reads another layer's


class KVCache(NamedTuple):
    """One layer's keys and values, for all requests. Other layers' may lie between two of its blocks."""

    keys: Tensor  # [blocks, kv_heads, block_size, head_dim]
    values: Tensor
    key_scales: Tensor | None = None  # [blocks, kv_heads, block_size] fp32, if the keys are quantized
    value_scales: Tensor | None = None
    group: int | None = None  # only with a sliding window: which of `Batch.windows`' tables lists its blocks


class Batch(NamedTuple):
    """Where a step's tokens are in their requests and in the KV cache. On the device, all is int32.

    A CUDA graph (a recording of GPU work) needs fixed shapes, so each array may end in padding of zeros.
    A padding token therefore writes to slot 0. No request has block 0 here, because the runner adds 1 to the
    scheduler's block numbers.
    """

    positions: Array  # [tokens]: each token's position in its request
    slots: Array  # [tokens]: where each token's key and value are stored
    # [chunks, 4]: the request's row, the index of the chunk's first token in the step, its token count,
    # and its context length (the request's tokens up to the end of this chunk).
    chunks: Array
    block_tables: Array  # [rows, blocks of the longest possible request]
    # The same work as `chunks`, cut into the pieces that a GPU computes in parallel.
    tiles: Any  # for attention
    segments: Any = None  # for recurrent layers, if the model has any
    # If layers have a sliding window: their own block tables and tiles. Its `locate` computes their slots,
    # and `select` then gives the Batch for one group of those layers.
    windows: Any = None
    # If the last layers store nothing: the step's `tokens` whose logits are wanted. Its `take` gives the
    # Residual and the Batch of only those, and `places` maps each of the step's tokens to its row there.
    wanted: Any = None
    drafts: Any = None  # with speculative decoding: which tokens the device must fill in, and from where
    rope_rows: Array = None  # [tokens]: the positions for RoPE, in a model where images make them differ
    images: Any = None  # the embeddings of the step's image tokens, if it has any


class SamplingTensors(NamedTuple):
    """Each is [samples]: an entry for each request that samples a token. All zeros means greedy."""

    temperature: Array  # fp32
    top_p: Array  # fp32
    min_p: Array  # fp32
    top_k: Array  # int32; 0 turns it off
    noise_a: Array  # int32: with noise_b, a 64-bit seed made from the request's seed and the position
    noise_b: Array


@dataclass(slots=True)
class Residual:
    """The residual stream: the hidden states that each layer reads and adds its results to.

    A GPU kernel may leave its addition in `pending`. The next op that normalizes the stream then adds and
    normalizes in one kernel. So call `Ops.flush` before you read `hidden` yourself.
    """

    hidden: Tensor  # [tokens, hidden_size]; it is updated in place
    pending: Any = None
    per_layer: Tensor | None = None  # [tokens, layers, width], if each layer has an embedding of its own


class Ops(Protocol):
    """Some ops do two things, such as a norm and a matmul, because one GPU kernel can do both."""

    is_capturable: bool  # a CUDA graph can record these ops, since they read no tensor's values on the host

    def normalize(self, x: Residual, norm: Norm) -> Tensor:
        """norm(x)."""

    def linear(self, x: Tensor, weight: Weight, *, gated: bool = False) -> Tensor:
        """`norm_linear` without the norm."""

    def norm_linear(self, x: Residual, norm: Norm, weight: Weight, gated: bool = False) -> Tensor:
        """norm(x) @ weight.T + bias. If `gated`, the weight's activation joins the two halves of that."""

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        """x += scale * (inputs @ weight.T + bias)."""

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        """x += scale * the weighted sum of the MLPs that the router picks for each token of `inputs`."""

    def project(self, inputs: Tensor, weight: Weight) -> Residual:
        """What `add_linear` would add, as a stream of its own."""

    def project_experts(self, x: Residual, router_norm: Norm, norm: Norm, experts: Experts) -> Residual:
        """Likewise for `add_experts`. The router reads router_norm(x), and the experts read norm(x)."""

    def add_normalized(self, x: Residual, term: Residual, norm: Norm, scale: Tensor | None = None) -> None:
        """x = (x + norm(term)) * scale. `scale` is one fp32 number."""

    def flush(self, x: Residual) -> None:
        """Finish any pending addition, so that `x.hidden` is up to date."""

    def rope_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
        """Apply `rotary`, and store the keys and values. Returns the queries: [tokens, heads, head_dim]."""

    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention: [tokens, heads * head_dim]. The results of padding tokens are undefined.

        With a sliding `window`, a token sees only that many positions, its own included. `sinks` is [heads]
        fp32: one more score in each head's softmax, whose value is zero.
        """

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate). `gate` has the width of `x`, or a width of 1."""

    def gelu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * gelu(gate). The rows of `x` may have any stride."""

    def look_up(self, table: Tensor, token_ids: Tensor) -> Tensor:
        """table[token_ids], on the device. The table is in the host's memory, which is pinned for a GPU."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). It may overwrite `logits`."""

    def gated_delta_rule(self, qkvz: Tensor, ba: Tensor, rule: Any, states: Any, batch: Batch) -> Tensor:
        """What a recurrent layer does in place of attention. It updates one state for each request."""

    def edit_logits(self, logits: Tensor, edits: Any, tables: Any) -> Tensor:
        """The logits in fp32, after each request's biases, then its penalties, then its mask of tokens."""

    def sample(self, logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
        """[samples] int32: a token id, or -1 where the logits hold NaN or +infinity.

        Top-k, top-p and min-p apply only if `filtered`.
        """

    def logprobs(
        self, logits: Tensor, ids: Tensor, counts: Tensor, sampling: SamplingTensors | None, out: Any
    ) -> None:
        """Write to `out` the log-probability of token ids[i], and of the counts[i] - 1 likeliest tokens."""

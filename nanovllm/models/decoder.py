"""The forward pass of every supported model: token ids -> hidden states -> logits."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.ops.types import Batch, KVCache, Norm, Ops, Residual, Rotary, Weight


class Mixer(Protocol):
    """The part of a layer that lets a token see earlier tokens: attention, or a recurrent rule."""

    @property
    def cache_spec(self) -> Any:
        """What it keeps of those tokens. The caches' memory and their scheduling follow from these."""

    def add(self, ops: Ops, x: Residual, norm: Norm, cache: Any, batch: Batch) -> None:
        """x += mixer(norm(x))."""


class FeedForward(Protocol):
    """The part of a layer that works on each token alone: an MLP, or a mixture of experts."""

    def add(self, ops: Ops, x: Residual, norm: Norm) -> None:
        """x += mlp(norm(x))."""


class RankGroup(Protocol):
    """With tensor parallelism, several processes (ranks) each hold a part of every matrix.

    These methods combine their results. With one process there is nothing to combine.
    """

    def look_up(self, embedding: Tensor, token_ids: Tensor, out: Tensor) -> None:
        """out[:] = embedding[token_ids]."""

    def with_all_reduce(self, ops: Ops) -> Ops:
        """`ops`, with each addition to the residual stream summed over the ranks."""

    def join_columns(self, x: Tensor, total: int) -> Tensor:
        """The ranks' matrices side by side."""


class KVSpec(NamedTuple):
    """An attention layer stores a key and a value for each token and KV head. The sizes are this rank's."""

    num_heads: int  # of the queries. Each KV head serves an equal share of them
    num_kv_heads: int
    head_dim: int
    keeps_unquantized_keys: bool = False  # even in an 8-bit KV cache, because they are too large to round


@dataclass(frozen=True)
class Attention:
    qkv: Weight  # the query, key and value matrices, stacked so that one matmul computes them all
    rotary: Rotary
    out: Weight
    cache_spec: KVSpec
    is_gated: bool = False  # `qkv` ends with a gate's matrix, which has a row for each channel of the result
    scale: float = 1.0  # of what it adds to x

    def add(self, ops: Ops, x: Residual, norm: Norm, cache: KVCache, batch: Batch) -> None:
        qkv = ops.norm_linear(x, norm, self.qkv)
        if self.is_gated:
            qkv, gate = qkv.tensor_split([-self.out.shape[1]], 1)
        q = ops.rope_and_store(qkv, self.rotary, cache, batch)  # all chunks are stored before any attends
        attended = ops.attention(q, cache, batch)
        if self.is_gated:
            attended = ops.sigmoid_gate(attended, gate)
        ops.add_linear(x, attended, self.out, self.scale)


@dataclass(frozen=True)
class MLP:
    """down(silu(gate(x)) * up(x))."""

    gate_up: Weight  # the gate and up matrices, stacked
    down: Weight
    scale: float = 1.0

    def add(self, ops: Ops, x: Residual, norm: Norm) -> None:
        ops.add_linear(x, ops.norm_linear(x, norm, self.gate_up, gated=True), self.down, self.scale)


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward


@dataclass(frozen=True)
class Decoder:
    """A model's weights, as plain tensors."""

    config: ModelConfig
    ops: Ops
    ranks: RankGroup
    embedding: Tensor  # [vocab_size, hidden_size]
    layers: list[Layer]
    final_norm: Norm  # its weight is already multiplied by config.logit_scale
    lm_head: Weight

    def embed(self, token_ids: Tensor, hidden: Tensor) -> None:
        """hidden[:] = embedding[token_ids]."""
        self.ranks.look_up(self.embedding, token_ids, out=hidden)
        if self.config.embedding_scale != 1:
            hidden *= self.config.embedding_scale

    def forward(self, hidden: Tensor, batch: Batch, caches: list[Any]) -> None:
        """Take `hidden`, which is [tokens, hidden_size], through all layers in place. Each has a cache."""
        ops = self.ranks.with_all_reduce(self.ops)
        x = Residual(hidden)
        for layer, cache in zip(self.layers, caches):
            layer.mixer.add(ops, x, layer.mixer_norm, cache, batch)
            layer.mlp.add(ops, x, layer.mlp_norm)
        ops.flush(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab_size]. It is separate from forward(), because few of a step's tokens need logits."""
        logits = self.ops.norm_linear(Residual(hidden), self.final_norm, self.lm_head)
        return self.ranks.join_columns(logits, self.config.vocab_size)

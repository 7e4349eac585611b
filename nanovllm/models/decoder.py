"""The forward pass of every supported model: token ids -> hidden states -> logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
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
    window: int | None = None  # with a sliding window, it reads only this many of the newest tokens
    owner: int | None = None  # if several layers read one cache: the layer that writes it


@dataclass(frozen=True)
class Attention:
    qkv: Weight  # the query, key and value matrices, stacked so that one matmul computes them all
    rotary: Rotary
    out: Weight
    cache_spec: KVSpec
    is_gated: bool = False  # `qkv` ends with a gate's matrix, which has a row for each channel of the result
    scale: float = 1.0  # of what it adds to x
    sinks: Tensor | None = None
    post_norm: Norm | None = None  # of what it adds to x, in place of `scale`

    def add(self, ops: Ops, x: Residual, norm: Norm, cache: KVCache, batch: Batch) -> None:
        if window := self.cache_spec.window:  # such a layer has its own slots, block tables and tiles
            batch = batch.windows.select(batch, cache.group)
        rotary, places = self.rotary, batch
        if batch.rope_rows is not None:
            places = batch._replace(positions=batch.rope_rows)
            if batch.images:
                rotary, places = batch.images.rotations(rotary, places)
        qkv = ops.norm_linear(x, norm, self.qkv)
        if self.is_gated:
            qkv, gate = qkv.tensor_split([-self.out.shape[1]], 1)
        q = ops.rope_and_store(qkv, rotary, cache, places)  # all chunks are stored before any attends
        attended = ops.attention(q, cache, batch, window, self.sinks)
        if window and batch.images:
            batch.images.attend_both_ways(q, attended, cache, batch, window)
        if self.is_gated:
            attended = ops.sigmoid_gate(attended, gate)
        if self.post_norm:
            ops.add_normalized(x, ops.project(attended, self.out), self.post_norm)
        else:
            ops.add_linear(x, attended, self.out, self.scale)


@dataclass(frozen=True)
class MLP:
    """down(silu(gate(x)) * up(x)), or the same with another activation."""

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

    @property
    def stores_nothing(self) -> bool:
        return isinstance(self.mixer, Attention) and self.mixer.rotary.only_queries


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
    per_layer: Callable[[Ops, Tensor, Tensor], Tensor] | None = None  # computes `Residual.per_layer`
    classifier: Weight | None = None  # [labels, hidden_size]: a reward model has this in place of an lm_head
    drafter: Any = None  # with speculative decoding: the weights that make drafts
    tower: Any = None  # it turns images into embeddings

    def embed(self, token_ids: Tensor, hidden: Tensor) -> None:
        """hidden[:] = embedding[token_ids]."""
        self.ranks.look_up(self.embedding, token_ids, out=hidden)
        if self.config.embedding_scale != 1:
            hidden *= self.config.embedding_scale

    def forward(self, hidden: Tensor, token_ids: Tensor, batch: Batch, caches: list[Any]) -> None:
        """Take `hidden`, which is [tokens, hidden_size], through all layers in place. Each has a cache."""
        ops = self.ranks.with_all_reduce(self.ops)
        if images := batch.images:
            token_ids = images.embed(hidden, token_ids)
        x = Residual(hidden, per_layer=self.per_layer(ops, hidden, token_ids) if self.per_layer else None)
        wanted = batch.wanted
        for index, (layer, cache) in enumerate(zip(self.layers, caches)):
            # If the last layers store nothing, only the tokens whose logits are wanted go through them.
            # The new batch has no `wanted`, so this happens once.
            if batch.wanted and len(wanted.tokens) and layer.stores_nothing:
                ops.flush(x)
                x, batch = wanted.take(x, batch)
            layer.mixer.add(ops, x, layer.mixer_norm, cache, batch)
            layer.mlp.add(ops, x, layer.mlp_norm)
            if images:
                images.add_after(index, ops, x)
        ops.flush(x)
        if x.hidden is not hidden:  # put those tokens back in their places
            torch.index_select(x.hidden, 0, wanted.places, out=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab_size]. It is separate from forward(), because few of a step's tokens need logits."""
        logits = self.ops.norm_linear(Residual(hidden), self.final_norm, self.lm_head)
        if self.config.logit_cap:
            logits = self.ops.soft_cap(logits, self.config.logit_cap)
        return self.ranks.join_columns(logits, self.config.vocab_size)

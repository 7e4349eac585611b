"""The forward pass of every supported model: token ids -> hidden states -> logits."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.mixers import DeltaNet
from nanovllm.models.ranks import Ranks
from nanovllm.models.shared_expert import SharedExpert
from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Ops, Residual, Rotary, Weight


@dataclass(frozen=True)
class MLP:
    """down(silu(gate(x)) * up(x))."""

    gate_up: Weight  # the gate and up matrices, stacked so that one matmul computes both
    down: Weight


@dataclass(frozen=True)
class Attention:
    qkv: Weight  # the query, key and value matrices, stacked. With gated attention, the gate's comes last
    rotary: Rotary
    out: Weight
    keeps_unquantized_keys: bool = False  # even in a quantized KV cache, because they are too large to round


@dataclass(frozen=True)
class Layer:
    """The *mixer* lets a token see earlier tokens. The MLP then works on each token alone."""

    mixer_norm: Norm
    mixer: Attention | DeltaNet  # only hybrid models have DeltaNet layers: skip them on a first reading
    mlp_norm: Norm
    mlp: MLP | Experts
    shared_expert: SharedExpert | None = None  # beside Experts: an MLP that every token uses, unscaled


@dataclass(frozen=True)
class Decoder:
    """A model's weights, as plain tensors.

    With tensor parallelism, several processes (ranks) each hold a part of every matrix, and `ranks`
    combines their results. With one process there is nothing to combine.
    """

    config: ModelConfig
    ops: Ops
    ranks: Ranks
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
            if isinstance(layer.mixer, Attention):  # x = x + attention(norm(x))
                self._add_attention(ops, x, layer.mixer_norm, layer.mixer, cache, batch)
            else:
                layer.mixer.add(ops, x, layer.mixer_norm, cache, batch)
            self._add_mlp(ops, x, layer)  # x = x + mlp(norm(x))
        ops.flush(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab_size]. It is separate from forward(), because few of a step's tokens need logits."""
        logits = self.ops.norm_linear(Residual(hidden), self.final_norm, self.lm_head)
        return self.ranks.join_columns(logits, self.config.vocab_size)

    def _add_attention(
        self, ops: Ops, x: Residual, norm: Norm, attention: Attention, cache: KVCache, batch: Batch
    ) -> None:
        qkv = ops.norm_linear(x, norm, attention.qkv)
        if self.config.gated_attention:  # the gate has a channel for each channel of attention's output
            qkv, gate = qkv.tensor_split([-attention.out.shape[1]], 1)
        q = ops.rope_and_store(qkv, attention.rotary, cache, batch)
        attended = ops.attention(q, cache, batch)
        if self.config.gated_attention:
            attended = ops.sigmoid_gate(attended, gate)
        ops.add_linear(x, attended, attention.out, self.config.residual_scale)

    def _add_mlp(self, ops: Ops, x: Residual, layer: Layer) -> None:
        if isinstance(layer.mlp, MLP):
            inner = ops.norm_linear(x, layer.mlp_norm, layer.mlp.gate_up, gated=True)
            ops.add_linear(x, inner, layer.mlp.down, self.config.residual_scale)
        else:
            inputs = ops.normalize(x, layer.mlp_norm)
            if layer.shared_expert:
                layer.shared_expert.add(ops, x, inputs)
            ops.add_experts(x, inputs, layer.mlp, self.config.residual_scale * layer.mlp.scale)

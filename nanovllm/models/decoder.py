"""The forward pass of every supported model: token ids -> hidden states -> logits."""

from dataclasses import dataclass

from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.ranks import Ranks
from nanovllm.ops.interface import Batch, Experts, KVCache, Norm, Ops, Residual, Rotary, Weight


@dataclass(frozen=True)
class MLP:
    """down(silu(gate(x)) * up(x))."""

    gate_up: Weight  # the gate and up matrices, stacked so that one matmul computes both
    down: Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Weight  # the query, key and value matrices, stacked
    rotary: Rotary
    out: Weight
    mlp_norm: Norm
    mlp: MLP | Experts
    keeps_unquantized_keys: bool = False  # even in a quantized KV cache, because they are too large to round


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

    def forward(self, hidden: Tensor, batch: Batch, caches: list[KVCache]) -> None:
        """Take `hidden`, which is [tokens, hidden_size], through all layers in place."""
        ops = self.ranks.with_all_reduce(self.ops)
        x = Residual(hidden)
        for layer, cache in zip(self.layers, caches):
            self._add_attention(ops, x, layer, cache, batch)  # x = x + attention(norm(x))
            self._add_mlp(ops, x, layer)  # x = x + mlp(norm(x))
        ops.flush(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab_size]. It is separate from forward(), because few of a step's tokens need logits."""
        logits = self.ops.norm_linear(Residual(hidden), self.final_norm, self.lm_head)
        return self.ranks.join_columns(logits, self.config.vocab_size)

    def _add_attention(self, ops: Ops, x: Residual, layer: Layer, cache: KVCache, batch: Batch) -> None:
        qkv = ops.norm_linear(x, layer.attention_norm, layer.qkv)
        q = ops.rope_and_store(qkv, layer.rotary, cache, batch)
        attended = ops.attention(q, cache, batch)
        ops.add_linear(x, attended, layer.out, self.config.residual_scale)

    def _add_mlp(self, ops: Ops, x: Residual, layer: Layer) -> None:
        if isinstance(layer.mlp, MLP):
            inner = ops.norm_linear(x, layer.mlp_norm, layer.mlp.gate_up, gated=True)
            ops.add_linear(x, inner, layer.mlp.down, self.config.residual_scale)
        else:
            ops.add_experts(x, ops.normalize(x, layer.mlp_norm), layer.mlp, self.config.residual_scale)

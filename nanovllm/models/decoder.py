"""The forward pass of every supported model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.ranks import Ranks
from nanovllm.ops.interface import Batch, Experts, KVCache, Norm, Ops, Rotary, Weight


@dataclass(frozen=True)
class MLP:
    gate_up: Weight  # the gate's rows, then up's
    down: Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Weight  # the queries' rows, then the keys', then the values'
    rotary: Rotary
    out: Weight
    mlp_norm: Norm
    mlp: MLP | Experts
    keeps_wide_keys: bool = False  # even in an 8-bit cache


@dataclass(frozen=True)
class Decoder:
    """Holds this rank's part of the weights. `x`, the residual stream, is [tokens, hidden] and whole."""

    config: ModelConfig
    ops: Ops
    ranks: Ranks
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm  # with logit_scale folded in
    lm_head: Weight

    def embed(self, token_ids: Tensor, x: Tensor) -> None:
        if self.ranks.size == 1:
            torch.index_select(self.embedding, 0, token_ids, out=x)
        else:  # one rank has each token's row, and the others add zeros
            wanted = token_ids - self.ranks.share(self.config.vocab_size).start
            held = wanted.clamp(0, len(self.embedding) - 1)
            self.ranks.all_reduce(torch.mul(self.embedding[held], (held == wanted)[:, None], out=x))
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale

    def forward(self, x: Tensor, batch: Batch, caches: list[KVCache]) -> None:
        """Take `x` through the layers, in place."""
        ops = self.ops
        for layer, cache in zip(self.layers, caches):
            qkv = ops.linear(x, layer.qkv, layer.attention_norm)
            q = ops.rope_and_store(qkv, layer.rotary, cache, batch)
            self._add(x, ops.add_linear, ops.attention(q, cache, batch), layer.out)
            if isinstance(mlp := layer.mlp, MLP):
                self._add(x, ops.add_linear, ops.linear(x, mlp.gate_up, layer.mlp_norm, gated=True), mlp.down)
            else:
                self._add(x, ops.add_experts, ops.rms_norm(x, layer.mlp_norm), mlp)

    def logits(self, x: Tensor) -> Tensor:
        return self.ranks.join_columns(
            self.ops.linear(x, self.lm_head, self.final_norm), self.config.vocab_size
        )

    def _add(self, x: Tensor, op: Callable[..., None], inputs: Tensor, weights: Any) -> None:
        """End a branch. Each rank has only some of its heads or width, so their results add up."""
        if self.ranks.group is None:
            op(x, inputs, weights, self.config.residual_scale)
        else:
            branch = torch.zeros_like(x)
            op(branch, inputs, weights, self.config.residual_scale)
            x += self.ranks.all_reduce(branch)

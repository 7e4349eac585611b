"""The forward pass of every supported model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.ranks import Ranks
from nanovllm.ops.interface import Batch, Experts, KVCache, Norm, Normed, Ops, Rotary, Weight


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
    keeps_unquantized_keys: bool = False  # even in an 8-bit cache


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
        first_norm, *next_norms = [layer.attention_norm for layer in self.layers] + [self.final_norm]
        h = Normed(x, first_norm)  # the next branch's input; the last goes unused, as few tokens need logits
        for layer, cache, next_norm in zip(self.layers, caches, next_norms):
            q = ops.rope_and_store(ops.linear(h.x, layer.qkv, h.norm), layer.rotary, cache, batch)
            h = self._add(x, ops.add_linear, ops.attention(q, cache, batch), layer.out, layer.mlp_norm)
            if isinstance(mlp := layer.mlp, MLP):
                inner = ops.linear(h.x, mlp.gate_up, h.norm, gated=True)
                h = self._add(x, ops.add_linear, inner, mlp.down, next_norm)
            else:
                normed = ops.rms_norm(h.x, h.norm) if h.norm else h.x
                h = self._add(x, ops.add_experts, normed, mlp, next_norm)

    def logits(self, x: Tensor) -> Tensor:
        own_columns = self.ops.linear(x, self.lm_head, self.final_norm)
        return self.ranks.join_columns(own_columns, self.config.vocab_size)

    def _add(self, x: Tensor, op: Callable[..., Normed], inputs: Tensor, weights: Any, norm: Norm) -> Normed:
        """End a branch. Each rank has only some of its heads or width, so their results add up."""
        if self.ranks.group is None:
            return op(x, inputs, weights, self.config.residual_scale, norm)
        branch = torch.zeros_like(x)
        op(branch, inputs, weights, self.config.residual_scale, norm)  # only the sum's norm is of use
        return Normed(x.add_(self.ranks.all_reduce(branch)), norm)

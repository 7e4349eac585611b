"""The weights of Gemma's feed-forward part, and its per-layer embeddings."""

import math
from dataclasses import replace

import torch

from nanovllm.models.decoder import Decoder
from nanovllm.models.gemma import (
    GemmaFeedForward,
    HostTable,
    PerLayerBranch,
    PerLayerEmbeddings,
    RoutedBranch,
)
from nanovllm.models.loading.loader import Loader
from nanovllm.models.loading.tensors import Part
from nanovllm.ops.types import Norm, Ops


class GemmaLoader(Loader):
    def decoder(self, ops: Ops, max_model_len: int) -> Decoder:
        per_layer = self._per_layer_embeddings() if self.config.per_layer_width else None
        decoder = super().decoder(ops, max_model_len)
        scale = self._rounded(self.config.embedding_scale)
        return replace(decoder, config=replace(self.config, embedding_scale=scale), per_layer=per_layer)

    def _per_layer_embeddings(self) -> PerLayerEmbeddings:
        config, width = self.config, self.config.per_layer_width
        total, half = config.num_layers * width, math.sqrt(0.5)  # the sum of the two terms is scaled by that
        table = self.table.on_host(Part("model.embed_tokens_per_layer.weight", (config.vocab_size, total)))
        matrix = self._linear(Part("model.per_layer_model_projection.weight", (total, config.hidden_size)))
        # The projection is divided by sqrt(hidden_size) before its norm. A larger eps has the same effect.
        norm = self.norm("model.per_layer_projection_norm", width, half)
        norm = norm._replace(eps=norm.eps * config.hidden_size)
        scale = self._rounded(math.sqrt(width)) * half
        return PerLayerEmbeddings(HostTable(table, self.table.tensors.device), scale, matrix, norm)

    def _rounded(self, factor: float) -> float:
        """Gemma rounds its embeddings' factors to the model's dtype."""
        return torch.tensor(factor, dtype=self.table.dtype, device="cpu").item()

    def _feed_forward(self, name: str) -> GemmaFeedForward:
        config = self.config
        return GemmaFeedForward(
            self._mlp(f"{name}.mlp", config.mlp_width),
            self.norm(f"{name}.post_feedforward_layernorm", config.hidden_size),
            self._routed(name) if config.moe else None,
            self._per_layer(name) if config.per_layer_width else None,
            self._floats(f"{name}.layer_scalar", 1) if config.has_layer_scales else None,
        )

    def _routed(self, name: str) -> RoutedBranch:
        moe, hidden = self.config.moe, self.config.hidden_size
        assert moe
        scales = self._floats(f"{name}.router.per_expert_scale", moe.num_experts)
        return RoutedBranch(
            self._experts(name, moe)._replace(expert_scales=scales),
            self.norm(f"{name}.pre_feedforward_layernorm_2", hidden),
            Norm(self._floats(f"{name}.router.scale", hidden, scale=hidden**-0.5), self.config.norm_eps),
            self.norm(f"{name}.post_feedforward_layernorm_2", hidden),
            self.norm(f"{name}.post_feedforward_layernorm_1", hidden),
        )

    def _per_layer(self, name: str) -> PerLayerBranch:
        width, hidden = self.config.per_layer_width, self.config.hidden_size
        return PerLayerBranch(
            int(name.rpartition(".")[2]),
            self._linear(Part(f"{name}.per_layer_input_gate.weight", (width, hidden))),
            self._linear(Part(f"{name}.per_layer_projection.weight", (hidden, width))),
            self.norm(f"{name}.post_per_layer_input_norm", hidden),
        )

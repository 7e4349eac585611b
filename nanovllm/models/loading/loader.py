"""Builds a Decoder, by saying which parts of which of a checkpoint's tensors make up each of its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from nanovllm.models.config import DeltaNetConfig, ModelConfig, MoEConfig, Rope
from nanovllm.models.decoder import MLP, Attention, Decoder, FeedForward, KVSpec, Layer
from nanovllm.models.loading import int4_formats
from nanovllm.models.loading.formats import Storage
from nanovllm.models.loading.names import EMBEDDING, LM_HEAD
from nanovllm.models.loading.table import Table
from nanovllm.models.loading.tensors import ALL, Part
from nanovllm.models.mixers import DeltaNet
from nanovllm.models.mixture import Mixture
from nanovllm.models.ranks import Ranks
from nanovllm.models.rope import rope_table
from nanovllm.ops import int4
from nanovllm.ops.deltanet import DeltaRule
from nanovllm.ops.types import Experts, Norm, Ops, Rotary, Weight


@dataclass
class Loader:
    """Never change a tensor that the table returned, since an update would not. Give it a `transform`."""

    config: ModelConfig
    table: Table
    ranks: Ranks

    def decoder(self, ops: Ops, max_model_len: int) -> Decoder:
        config = self.config
        embedding, lm_head = self._embeddings()
        # Layers with the same RoPE share one table.
        table_of = cache(partial(rope_table, length=max_model_len, device=self.table.tensors.device))
        layers = [
            replace(self, config=own).layer(f"model.layers.{i}", table_of)
            for i, own in enumerate(config.layers)
        ]
        final_norm = self.norm("model.norm", config.hidden_size, config.logit_scale)
        score = Part("score.weight", (len(config.labels), config.hidden_size))
        classifier = Weight(self.table.tensor(score)) if config.labels else None
        return Decoder(config, ops, self.ranks, embedding, layers, final_norm, lm_head, classifier=classifier)

    def _embeddings(self) -> tuple[Tensor, Weight]:
        """A tied model stores either matrix or both. If the two differ, both are used, as in transformers."""
        tensors, rows = self.table.tensors, self.ranks.share(self.config.vocab_size)
        embedding = Part(EMBEDDING, (self.config.vocab_size, self.config.hidden_size), rows)
        lm_head = embedding._replace(name=LM_HEAD)
        padding = rows.stop - rows.start - embedding.height  # the last rank's rows may pass the vocabulary
        if int4_formats.is_stored(tensors, lm_head):
            packed = int4.pad_rows(self.table.matrix(lm_head), padding)
            return self.table.tensor(embedding, padding=padding), packed
        tied = self.config.tied_embeddings or not self.config.has_lm_head
        if tied and embedding.name in tensors and lm_head.name in tensors:
            equal = torch.equal(*(part.read(tensors, self.table.dtype) for part in (embedding, lm_head)))
            tied = bool(self.ranks.smallest(int(equal), tensors.device))
        if tied:
            matrix = self.table.tensor(embedding._replace(alias=lm_head), padding=padding)
            return matrix, Weight(matrix)
        matrix, head = (self.table.tensor(part, padding=padding) for part in (embedding, lm_head))
        return matrix, Weight(head)

    def layer(self, name: str, table_of: Callable[[Rope], Tensor]) -> Layer:
        """The layer whose tensors are under `name`. `self.config` must be that layer's own."""
        config = self.config
        mixer: Attention | DeltaNet
        if config.deltanet:
            mixer = self._deltanet(f"{name}.linear_attn", config.deltanet)
        else:
            mixer = self._attention(f"{name}.self_attn", table_of(config.rope))
            if config.has_post_norms:
                post_norm = self.norm(f"{name}.post_attention_layernorm", config.hidden_size)
                mixer = replace(mixer, post_norm=post_norm)
        return Layer(
            mixer_norm=self.norm(f"{name}.input_layernorm", config.hidden_size),
            mixer=mixer,
            mlp_norm=self.norm(f"{name}.{config.names.mlp_norm}", config.hidden_size),
            mlp=self._feed_forward(name),
        )

    def _feed_forward(self, name: str) -> FeedForward:
        moe = self.config.moe
        return self._mixture(name, moe) if moe else self._mlp(f"{name}.mlp", self.config.mlp_width)

    def _attention(self, name: str, rotations: Tensor) -> Attention:
        config = self.config
        hidden, head_dim = config.hidden_size, config.head_dim
        q_width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
        q_rows, kv_heads = self.ranks.share(q_width), self.ranks.kv_heads(config.num_kv_heads)
        kv_rows = slice(kv_heads.start * head_dim, kv_heads.stop * head_dim)
        queries, gates = [Part(f"{name}.q_proj.weight", (q_width, hidden), q_rows)], []
        if config.gated_attention:  # q_proj has each head's query rows, followed by that head's gate rows
            tops = range(2 * q_rows.start, 2 * q_rows.stop, head_dim)
            parts = [Part(queries[0].name, (2 * q_width, hidden), slice(top, top + head_dim)) for top in tops]
            queries, gates = parts[::2], parts[1::2]
        keys = Part(f"{name}.k_proj.weight", (kv_width, hidden), kv_rows)
        values = keys if config.values_are_keys else keys._replace(name=f"{name}.v_proj.weight")
        stored = [] if config.only_queries else [*self._in_rope_order(keys), values]
        qkv = self._linear(*self._in_rope_order(*queries), *stored, *gates, bias=config.qkv_bias)
        o_proj = Part(f"{name}.o_proj.weight", (hidden, q_width), columns=q_rows)
        out = self._linear(o_proj, bias=config.out_bias)
        q_norm = k_norm = sinks = None
        if config.qk_norm:  # the ops divide scores by sqrt(head_dim), so another scale goes into the queries
            scale = config.attention_scale * head_dim**0.5 if config.attention_scale else 1.0
            q_norm = self.norm(f"{name}.q_norm", head_dim, scale, are_heads=True)
            k_norm = self.norm(f"{name}.k_norm", head_dim, are_heads=True) if stored else None
        if config.has_sinks:
            sinks = self._floats(f"{name}.sinks", config.num_heads, self.ranks.share(config.num_heads))
        rotary = Rotary(q_norm, k_norm, rotations, None, config.normalizes_values, config.only_queries)
        heads = config.num_heads // self.ranks.size, kv_heads.stop - kv_heads.start, head_dim
        spec = KVSpec(*heads, window=config.window, owner=config.kv_owner)
        return Attention(qkv, rotary, out, spec, config.gated_attention, config.residual_scale, sinks)

    def _in_rope_order(self, *parts: Part) -> list[Part]:
        """The rows of whole heads, with the channels that RoPE turns first in each, as the ops want them.

        Queries and keys get the same order, so no score changes.
        """
        rope, size = self.config.rope, self.config.head_dim
        if not rope.pairs_halves:
            return list(parts)
        turned, half = len(rope.frequencies), size // 2
        return [
            part._replace(rows=slice(top + start, top + end))
            for part in parts
            for top in range(part.shape[0])[part.rows][::size]
            for start, end in ((0, turned), (half, half + turned), (turned, half), (half + turned, size))
        ]

    def _deltanet(self, name: str, sizes: DeltaNetConfig) -> DeltaNet:
        """A rank has some of the heads. So it takes its share of the queries, the keys and the values."""
        table, ranks, hidden = self.table, self.ranks, self.config.hidden_size
        key_width, value_width = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
        keys, values, heads = ranks.share(key_width), ranks.share(value_width), ranks.share(sizes.value_heads)
        channels = 2 * key_width + value_width
        shares = [
            slice(first + share.start, first + share.stop)
            for first, share in ((0, keys), (key_width, keys), (2 * key_width, values))
        ]
        qkvz = [Part(f"{name}.in_proj_qkv.weight", (channels, hidden), rows) for rows in shares]
        qkvz.append(Part(f"{name}.in_proj_z.weight", (value_width, hidden), values))
        ba = [Part(f"{name}.in_proj_{letter}.weight", (sizes.value_heads, hidden), heads) for letter in "ba"]
        if table.storage != Storage():
            # We never quantize b and a: they are tiny, and an error in a compounds from token to token.
            as_stored = replace(table, storage=Storage(table.storage.stored))
            matrices: tuple[Weight, Weight | None] = table.matrix(*qkvz), as_stored.matrix(*ba)
        else:
            matrices = table.matrix(*qkvz, *ba), None

        taps = [Part(f"{name}.conv1d.weight", (channels, 1, sizes.taps), rows) for rows in shares]
        log_rate = self._floats(f"{name}.A_log", sizes.value_heads, heads)
        rate_bias = self._floats(f"{name}.dt_bias", sizes.value_heads, heads)
        # Unlike the model's other norms, this one stores its weight as it is used.
        norm = Norm(self._floats(f"{name}.norm.weight", sizes.value_dim), self.config.norm_eps)
        rule = DeltaRule(table.tensor(*taps).squeeze(1), log_rate, rate_bias, norm)
        out = table.matrix(Part(f"{name}.out_proj.weight", (hidden, value_width), columns=values))
        return DeltaNet(*matrices, rule, out, sizes.key_dim)

    def _mixture(self, layer: str, moe: MoEConfig) -> Mixture:
        config, experts = self.config, self._experts(layer, moe)
        name = f"{layer}.{config.names.shared_expert}"
        shared = self._mlp(name, moe.shared_width) if moe.shared_width else None
        gate = Part(f"{name}_gate.weight", (1, config.hidden_size))
        shared_gate = Weight(self.table.tensor(gate)) if moe.shared_is_gated else None
        return Mixture(experts, config.residual_scale, shared, shared_gate)

    def _mlp(self, name: str, width: int) -> MLP:
        gate, up, down = self._mlp_parts(name, width)
        bias = self.config.mlp_bias
        gate_up = self._linear(gate, up, bias=bias)._replace(activation=self.config.activation)
        return MLP(gate_up, self._linear(down, bias=bias), self.config.residual_scale)

    def _mlp_parts(self, name: str, width: int) -> tuple[Part, Part, Part]:
        hidden, share = self.config.hidden_size, self.ranks.share(width)
        return (
            Part(f"{name}.gate_proj.weight", (width, hidden), rows=share),
            Part(f"{name}.up_proj.weight", (width, hidden), rows=share),
            Part(f"{name}.down_proj.weight", (hidden, width), columns=share),
        )

    def _experts(self, layer: str, moe: MoEConfig) -> Experts:
        names = self.config.names
        experts = [self._expert_parts(f"{layer}.{names.experts}", moe, i) for i in range(moe.num_experts)]
        gate_up = self.table.experts([(gate, up) for gate, up, _ in experts])
        gate_up = gate_up._replace(activation=self.config.activation)
        down = self.table.experts([(down,) for _, _, down in experts])
        router = Part(f"{layer}.{names.router}.weight", (moe.num_experts, self.config.hidden_size))
        if moe.sigmoid_scale is None:
            return Experts(Weight(self.table.tensor(router)), gate_up, down, moe.top_k, moe.renormalize)
        # This router runs in fp32, because many of its scores are too close for 16 bits to rank them.
        matrix = self.table.tensor(router, dtype=torch.float32)
        bias = self._floats(f"{layer}.{names.router}.e_score_correction_bias", moe.num_experts)
        return Experts(Weight(matrix), gate_up, down, moe.top_k, moe.renormalize, bias, moe.sigmoid_scale)

    def _expert_parts(self, name: str, moe: MoEConfig, expert: int) -> tuple[Part, Part, Part]:
        """Most checkpoints have tensors for each expert. transformers 5 keeps them stacked."""
        count, width, hidden = moe.num_experts, moe.width, self.config.hidden_size
        gate, up, down = self._mlp_parts(f"{name}.{expert}", width)
        stacked = Part(f"{name}.gate_up_proj", (count, 2 * width, hidden), gate.rows, ALL, expert)
        up_rows = slice(width + up.rows.start, width + up.rows.stop)  # up's rows follow the gate's
        return (
            gate._replace(alias=stacked),
            up._replace(alias=stacked._replace(rows=up_rows)),
            down._replace(alias=Part(f"{name}.down_proj", (count, hidden, width), ALL, down.columns, expert)),
        )

    def _linear(self, *parts: Part, bias: bool = False) -> Weight:
        """One matrix that computes the outputs of all `parts`."""
        weight = self.table.matrix(*parts)
        if not bias:
            return weight
        biases = [Part(p.name.removesuffix("weight") + "bias", p.shape[:1], p.rows) for p in parts]
        values = self.table.tensor(*biases)
        # If the matrix is split by columns, the ranks' results are summed. So only rank 0 adds the bias.
        is_added_elsewhere = parts[0].columns != ALL and self.ranks.rank > 0
        return weight._replace(bias=None if is_added_elsewhere else values)

    def _floats(self, name: str, size: int, rows: slice = ALL, scale: float = 1.0) -> Tensor:
        """A vector in fp32, whatever the model's dtype is."""
        part = Part(name, (size,), rows)
        return self.table.tensor(part, dtype=torch.float32, transform=lambda w: w * scale)

    def norm(self, name: str, size: int, scale: float = 1.0, are_heads: bool = False) -> Norm:
        part, offset = Part(f"{name}.weight", (size,)), self.config.norm_offset
        parts = self._in_rope_order(part) if are_heads else [part]
        weight = self.table.tensor(*parts, dtype=torch.float32, transform=lambda w: (w + offset) * scale)
        return Norm(weight, self.config.norm_eps)

"""Builds a Decoder, by saying which parts of which of a checkpoint's tensors make up each of its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanovllm.models.config import ModelConfig, MoEConfig
from nanovllm.models.decoder import MLP, Attention, Decoder, Layer
from nanovllm.models.loading import int4_formats
from nanovllm.models.loading.deltanet_weights import load_deltanet
from nanovllm.models.loading.outliers import protect_keys
from nanovllm.models.loading.table import Table
from nanovllm.models.loading.tensors import ALL, Part
from nanovllm.models.mixers import DeltaNet
from nanovllm.models.ranks import Ranks
from nanovllm.models.shared_expert import SharedExpert
from nanovllm.ops import int4
from nanovllm.ops.types import Experts, Norm, Ops, Rotary, Weight


@dataclass
class Loader:
    """Never change a tensor that the table returned, since an update would not. Give it a `transform`."""

    config: ModelConfig
    table: Table
    ranks: Ranks
    quantized_cache: bool  # the KV cache will be 8-bit

    def decoder(self, ops: Ops, rope_table: Tensor) -> Decoder:
        config = self.config
        embedding, lm_head = self._embeddings()
        layers = [self._layer(f"model.layers.{i}", i, rope_table) for i in range(config.num_layers)]
        final_norm = self._norm("model.norm", config.hidden_size, config.logit_scale)
        self.table.tensors.check_all_read()
        return Decoder(config, ops, self.ranks, embedding, layers, final_norm, lm_head)

    def _embeddings(self) -> tuple[Tensor, Weight]:
        """A tied model stores either matrix or both. If the two differ, both are used, as in transformers."""
        tensors, rows = self.table.tensors, self.ranks.share(self.config.vocab_size)
        embedding = Part("model.embed_tokens.weight", (self.config.vocab_size, self.config.hidden_size), rows)
        lm_head = embedding._replace(name="lm_head.weight")
        padding = rows.stop - rows.start - embedding.height  # the last rank's rows may pass the vocabulary
        if int4_formats.is_stored(tensors, lm_head):
            packed = int4.pad_rows(self.table.matrix(lm_head), padding)
            return self.table.tensor(embedding, padding=padding), packed
        tied = self.config.tied_embeddings
        if tied and embedding.name in tensors and lm_head.name in tensors:
            equal = torch.equal(*(part.read(tensors, self.table.dtype) for part in (embedding, lm_head)))
            tied = bool(self.ranks.smallest(int(equal), tensors.device))
        if tied:
            matrix = self.table.tensor(embedding._replace(alias=lm_head), padding=padding)
            return matrix, Weight(matrix)
        matrix, head = (self.table.tensor(part, padding=padding) for part in (embedding, lm_head))
        return matrix, Weight(head)

    def _layer(self, name: str, index: int, rope_table: Tensor) -> Layer:
        config, mlp = self.config, f"{name}.mlp"
        moe = config.moe if config.moe and index in config.moe.layers else None
        mixer: Attention | DeltaNet
        if config.deltanet and index in config.deltanet.layers:
            mixer = load_deltanet(f"{name}.linear_attn", config, self.table, self.ranks)
        else:
            mixer = self._attention(f"{name}.self_attn", rope_table)
        layer = Layer(
            mixer_norm=self._norm(f"{name}.input_layernorm", config.hidden_size),
            mixer=mixer,
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", config.hidden_size),
            mlp=self._experts(mlp, moe) if moe else self._mlp(mlp, config.mlp_width),
            shared_expert=self._shared_expert(mlp, moe) if moe and moe.shared_width else None,
        )
        return protect_keys(layer, config, self.ranks) if self.quantized_cache else layer

    def _attention(self, name: str, rope_table: Tensor) -> Attention:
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
        qkv = self._linear(
            *queries,
            Part(f"{name}.k_proj.weight", (kv_width, hidden), kv_rows),
            Part(f"{name}.v_proj.weight", (kv_width, hidden), kv_rows),
            *gates,
            bias=config.qkv_bias,
        )
        out = Part(f"{name}.o_proj.weight", (hidden, q_width), columns=q_rows)
        q_norm = self._norm(f"{name}.q_norm", head_dim) if config.qk_norm else None
        k_norm = self._norm(f"{name}.k_norm", head_dim) if config.qk_norm else None
        return Attention(qkv, Rotary(q_norm, k_norm, rope_table), self._linear(out, bias=config.out_bias))

    def _shared_expert(self, name: str, moe: MoEConfig) -> SharedExpert:
        if not moe.shared_is_gated:
            mlp = self._mlp(f"{name}.shared_experts", moe.shared_width)
            return SharedExpert(mlp.gate_up, mlp.down, None)
        mlp = self._mlp(f"{name}.shared_expert", moe.shared_width)
        share = self.table.tensor(Part(f"{name}.shared_expert_gate.weight", (1, self.config.hidden_size)))
        return SharedExpert(mlp.gate_up, mlp.down, Weight(share))

    def _mlp(self, name: str, width: int) -> MLP:
        gate, up, down = self._mlp_parts(name, width)
        bias = self.config.mlp_bias
        return MLP(self._linear(gate, up, bias=bias), self._linear(down, bias=bias))

    def _mlp_parts(self, name: str, width: int) -> tuple[Part, Part, Part]:
        hidden, share = self.config.hidden_size, self.ranks.share(width)
        return (
            Part(f"{name}.gate_proj.weight", (width, hidden), rows=share),
            Part(f"{name}.up_proj.weight", (width, hidden), rows=share),
            Part(f"{name}.down_proj.weight", (hidden, width), columns=share),
        )

    def _experts(self, name: str, moe: MoEConfig) -> Experts:
        experts = [self._expert_parts(f"{name}.experts", moe, i) for i in range(moe.num_experts)]
        gate_up = self.table.experts([(gate, up) for gate, up, _ in experts])
        down = self.table.experts([(down,) for _, _, down in experts])
        router = Part(f"{name}.gate.weight", (moe.num_experts, self.config.hidden_size))
        if moe.sigmoid_scale is None:
            return Experts(Weight(self.table.tensor(router)), gate_up, down, moe.top_k, moe.renormalize)
        # This router runs in fp32, because many of its scores are too close for 16 bits to rank them.
        parts = router, Part(f"{name}.gate.e_score_correction_bias", (moe.num_experts,))
        matrix, bias = (self.table.tensor(part, dtype=torch.float32) for part in parts)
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

    def _norm(self, name: str, size: int, scale: float = 1.0) -> Norm:
        part, offset = Part(f"{name}.weight", (size,)), self.config.norm_offset
        weight = self.table.tensor(part, dtype=torch.float32, transform=lambda w: (w + offset) * scale)
        return Norm(weight, self.config.norm_eps)

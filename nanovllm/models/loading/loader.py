"""Builds a Decoder. Each tensor is sliced to this rank's part, quantized if asked, and fused with others."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nanovllm.models.config import ModelConfig, MoEConfig
from nanovllm.models.decoder import MLP, Decoder, Layer
from nanovllm.models.loading.outliers import protect_keys
from nanovllm.models.loading.tensors import MetaTensors, RandomTensors, StoredTensors
from nanovllm.models.ranks import Ranks
from nanovllm.ops.interface import FP8_BLOCK, Experts, Norm, Ops, Rotary, Weight
from nanovllm.ops.quantize import compact_scales, quantize_matrix

ALL = slice(None)


@dataclass
class Loader:
    config: ModelConfig
    tensors: StoredTensors | RandomTensors | MetaTensors
    dtype: torch.dtype
    ranks: Ranks
    quantize: bool  # quantize to FP8 the projections that are not stored in FP8
    quantized_cache: bool  # the KV cache will be 8-bit

    def decoder(self, ops: Ops, rope_table: Tensor) -> Decoder:
        config = self.config
        embedding, lm_head = self._embeddings()
        layers = [self._layer(index, rope_table) for index in range(config.num_layers)]
        final_norm = self._norm("model.norm", config.hidden_size)
        final_norm.weight.mul_(config.logit_scale)
        self.tensors.check_all_read()
        return Decoder(config, ops, self.ranks, embedding, layers, final_norm, Weight(lm_head))

    def _embeddings(self) -> tuple[Tensor, Tensor]:
        """A tied model stores either matrix or both. If the two differ, both are used, as in transformers."""
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        if self.config.tied_embeddings:
            names = [name for name in names if name in self.tensors] or names[:1]
        matrices = [self._vocabulary(name) for name in names]
        embedding, lm_head = matrices[0], matrices[-1]
        if self.config.tied_embeddings and len(matrices) == 2 and torch.equal(embedding, lm_head):
            return embedding, embedding
        return embedding, lm_head

    def _layer(self, index: int, rope_table: Tensor) -> Layer:
        config, name = self.config, f"model.layers.{index}"
        hidden, head_dim, attention = config.hidden_size, config.head_dim, f"{name}.self_attn"
        q_width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
        q_rows, kv_heads = self.ranks.share(q_width), self.ranks.kv_heads(config.num_kv_heads)
        kv_rows = slice(kv_heads.start * head_dim, kv_heads.stop * head_dim)
        qkv = _join(
            self._projection(f"{attention}.q_proj", (q_width, hidden), q_rows, ALL, config.qkv_bias),
            self._projection(f"{attention}.k_proj", (kv_width, hidden), kv_rows, ALL, config.qkv_bias),
            self._projection(f"{attention}.v_proj", (kv_width, hidden), kv_rows, ALL, config.qkv_bias),
        )
        out = self._projection(f"{attention}.o_proj", (hidden, q_width), ALL, q_rows, config.out_bias)
        q_norm = self._norm(f"{attention}.q_norm", head_dim) if config.qk_norm else None
        k_norm = self._norm(f"{attention}.k_norm", head_dim) if config.qk_norm else None
        mlp: MLP | Experts
        if config.moe and index in config.moe.layers:
            mlp = self._experts(f"{name}.mlp", config.moe)
        else:
            mlp = MLP(*map(compact_scales, self._mlp(f"{name}.mlp", config.mlp_width)))
        layer = Layer(
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=compact_scales(qkv),
            rotary=Rotary(q_norm, k_norm, rope_table),
            out=compact_scales(out),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", hidden),
            mlp=mlp,
        )
        return (
            protect_keys(layer, kv_heads.stop - kv_heads.start, self.ranks) if self.quantized_cache else layer
        )

    def _mlp(self, name: str, width: int) -> tuple[Weight, Weight]:
        hidden, part, bias = self.config.hidden_size, self.ranks.share(width), self.config.mlp_bias
        gate_up = _join(
            self._projection(f"{name}.gate_proj", (width, hidden), part, ALL, bias),
            self._projection(f"{name}.up_proj", (width, hidden), part, ALL, bias),
        )
        return gate_up, self._projection(f"{name}.down_proj", (hidden, width), ALL, part, bias)

    def _experts(self, name: str, moe: MoEConfig) -> Experts:
        """The hub's checkpoints have tensors for each expert; transformers 5 can also save them stacked."""
        if f"{name}.experts.gate_up_proj" in self.tensors:
            mlps = [self._stacked_mlp(f"{name}.experts", moe, i) for i in range(moe.num_experts)]
        elif isinstance(self.tensors, MetaTensors):  # all have the same shapes, and meta ops are slow
            mlps = [self._mlp(f"{name}.experts.0", moe.width)] * moe.num_experts
        else:
            mlps = [self._mlp(f"{name}.experts.{i}", moe.width) for i in range(moe.num_experts)]
        gate_up, down = (compact_scales(_join(*weights, stack=True)) for weights in zip(*mlps))
        shape = moe.num_experts, self.config.hidden_size
        router = Weight(self.tensors.read(f"{name}.gate.weight", shape, (), self.dtype))
        return Experts(router, gate_up, down, moe.top_k, moe.renormalize)

    def _stacked_mlp(self, name: str, moe: MoEConfig, expert: int) -> tuple[Weight, Weight]:
        count, width, hidden = moe.num_experts, moe.width, self.config.hidden_size
        part = self.ranks.share(width)
        up_part = slice(width + part.start, width + part.stop)  # up's rows follow the gate's
        gate_up = _join(
            self._matrix(f"{name}.gate_up_proj", (count, 2 * width, hidden), part, ALL, expert),
            self._matrix(f"{name}.gate_up_proj", (count, 2 * width, hidden), up_part, ALL, expert),
        )
        return gate_up, self._matrix(f"{name}.down_proj", (count, hidden, width), ALL, part, expert)

    def _projection(
        self, name: str, shape: tuple[int, int], rows: slice, columns: slice, bias: bool
    ) -> Weight:
        weight = self._matrix(f"{name}.weight", shape, rows, columns)
        if not bias:
            return weight
        values = self.tensors.read(f"{name}.bias", shape[:1], (rows,), self.dtype)
        # If the matrix is split by columns, the ranks' results are summed. So only rank 0 adds the bias.
        is_added_elsewhere = columns != ALL and self.ranks.rank > 0
        return weight._replace(bias=None if is_added_elsewhere else values)

    def _matrix(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *expert: int) -> Weight:
        """`tensor[rows, columns]`, or `tensor[expert, rows, columns]` if the experts are stacked.

        A matrix is FP8 if the checkpoint has scales for it: one for each block, or one for each row.
        The result always has a scale for each row and block of columns, so that it can be joined to others.
        """
        *experts, height, width = shape
        (top, bottom, _), (left, right, _) = rows.indices(height), columns.indices(width)
        blocks = slice(left // FP8_BLOCK, math.ceil(right / FP8_BLOCK))
        if f"{name}_scale_inv" in self.tensors:  # despite the name, value = code * scale_inv
            grid = (*experts, math.ceil(height / FP8_BLOCK), math.ceil(width / FP8_BLOCK))
            scales = self.tensors.read(f"{name}_scale_inv", grid, (*expert, ALL, blocks), torch.float32)
            scales = scales.repeat_interleave(FP8_BLOCK, 0)[top:bottom].clone()
        elif f"{name}_scale" in self.tensors:
            scales = self.tensors.read(f"{name}_scale", (*experts, height, 1), (*expert, rows), torch.float32)
            scales = scales.repeat(1, blocks.stop - blocks.start)
        elif self.quantize:
            # Quantize whole blocks, even if this rank keeps only some of their rows. Then the scales do not
            # depend on the number of ranks.
            whole = slice(top - top % FP8_BLOCK, math.ceil(bottom / FP8_BLOCK) * FP8_BLOCK)
            weight = quantize_matrix(self.tensors.read(name, shape, (*expert, whole, columns), self.dtype))
            kept = slice(top - whole.start, bottom - whole.start)
            return Weight._make(None if tensor is None else tensor[kept] for tensor in weight)
        else:
            return Weight(self.tensors.read(name, shape, (*expert, rows, columns), self.dtype))
        return Weight(self.tensors.read(name, shape, (*expert, rows, columns), torch.float8_e4m3fn), scales)

    def _vocabulary(self, name: str) -> Tensor:
        """This rank's rows of the embedding or lm_head, padded with zeros where they pass the vocabulary."""
        shape = self.config.vocab_size, self.config.hidden_size
        rows = self.ranks.share(self.config.vocab_size)
        matrix = self.tensors.read(name, shape, (rows,), self.dtype)
        missing = rows.stop - rows.start - len(matrix)
        return pad(matrix, (0, 0, 0, missing)) if missing else matrix

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self.tensors.read(f"{name}.weight", (size,), (), torch.float32), self.config.norm_eps)


def _join(*weights: Weight, stack: bool = False) -> Weight:
    """Concatenate the weights' rows. If `stack`, stack the weights along a new first dimension instead."""
    join = torch.stack if stack else torch.cat
    joined = []
    for parts in zip(*weights):  # their data, then their scales, then their biases
        if len({part is None for part in parts}) > 1:
            raise ValueError(
                "a layer's q, k and v, its gate and up, and its experts must all be FP8 or all not"
            )
        joined.append(None if parts[0] is None else join(parts))
    return Weight._make(joined)

"""Reads config.json into a ModelConfig, with one function for each model family.

An unsupported setting raises an error that names it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nanovllm.models.architectures import family_name
from nanovllm.models.fields import Fields
from nanovllm.models.quantization import Quantization, read_quantization
from nanovllm.models.rope import Rope, read_rope
from nanovllm.options import checks


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int
    width: int  # of one expert's MLP
    renormalize: bool  # the chosen experts' routing weights are scaled to add up to 1
    layers: frozenset[int]  # the indices of the MoE layers; the other layers have a dense MLP
    shared_width: int = 0  # of the shared expert, an MLP that every token goes through; 0 if there is none
    shared_is_gated: bool = False  # a sigmoid of the token weights the shared expert's output
    sigmoid_scale: float | None = None  # if set, the router is a biased sigmoid: see `Experts`


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the tokens that the convolution sees
    layers: frozenset[int]  # the indices of the recurrent layers; the other layers have attention


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    max_positions: int
    tied_embeddings: bool
    dtype: str | None  # of the checkpoint's weights
    quantization: Quantization | None
    limited_by: str = "the model's max_position_embeddings"  # for errors: what sets max_positions
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    gated_attention: bool = False  # q_proj also computes a gate for attention's output
    norm_offset: float = 0.0  # added to the stored weights of the norms
    moe: MoEConfig | None = None
    deltanet: DeltaNetConfig | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    chat_needs_bos: bool = False  # the model expects a BOS that its chat template does not write

    @property
    def is_fp8(self) -> bool:
        return self.quantization is not None and not self.quantization.is_4_bit

    @property
    def is_4_bit(self) -> bool:
        return self.quantization is not None and self.quantization.is_4_bit


def read_model_config(values: Mapping[str, Any]) -> ModelConfig:
    return FAMILIES[family_name(values, FAMILIES)](Fields(values))


def _llama(fields: Fields, partial_rope: bool = False) -> ModelConfig:
    checks.choice("'hidden_act'", fields.get("hidden_act", "silu"), ("silu", "swish"))
    hidden_size, num_heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    num_kv_heads = fields.size("num_key_value_heads", num_heads)
    head_dim = fields.size("head_dim", hidden_size // num_heads, high=4096)
    if num_heads % num_kv_heads:
        raise ValueError(
            f"'num_key_value_heads' ({num_kv_heads}) must divide 'num_attention_heads' ({num_heads})"
        )
    if head_dim % 2:
        raise checks.refuse("'head_dim'", "even, since RoPE turns pairs of channels", head_dim)
    rope = read_rope(fields, head_dim, partial_rope)
    dtype = fields.get("dtype", fields.get("torch_dtype"))
    return ModelConfig(
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_width=fields.size("intermediate_size"),
        num_layers=fields.size("num_hidden_layers", high=1024),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=fields.positive("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=rope.max_positions,
        tied_embeddings=fields.flag("tie_word_embeddings"),
        dtype=dtype if isinstance(dtype, str) else None,
        quantization=read_quantization(fields.section("quantization_config")),
        qkv_bias=fields.flag("attention_bias"),
        out_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
    )


def _mistral(fields: Fields) -> ModelConfig:
    """A sliding window changes nothing until the context is longer than it, so the context ends there."""
    config = replace(_llama(fields), qkv_bias=False, out_bias=False, mlp_bias=False)
    if (
        fields.is_null("sliding_window")
        or (window := fields.size("sliding_window", 4096)) >= config.max_positions
    ):
        return config
    limited_by = "'sliding_window': sliding-window attention is not supported"
    return replace(config, max_positions=window, limited_by=limited_by)


def _qwen(fields: Fields) -> ModelConfig:
    """What all Qwen families have in common."""
    config = _llama(fields)
    if fields.flag("use_sliding_window") and fields.get("sliding_window") is not None:
        raise ValueError(
            "sliding-window attention ('use_sliding_window') is not supported, only full attention"
        )
    for kind in fields.list_of("layer_types"):
        checks.choice("each of 'layer_types'", kind, ("full_attention",))
    return replace(config, mlp_bias=False)


def _qwen2(fields: Fields) -> ModelConfig:
    return replace(_qwen(fields), qkv_bias=True, out_bias=False)


def _qwen3(fields: Fields) -> ModelConfig:
    return replace(_qwen(fields.with_defaults(head_dim=128)), qk_norm=True)


def _qwen3_moe(fields: Fields) -> ModelConfig:
    config = replace(_qwen(fields), qk_norm=True)
    num_experts = fields.size("num_experts", fields.get("num_local_experts"), high=4096)
    period, dense = fields.size("decoder_sparse_step", 1), fields.list_of("mlp_only_layers")
    moe = MoEConfig(
        num_experts=num_experts,
        top_k=fields.size("num_experts_per_tok", high=num_experts),
        width=fields.size("moe_intermediate_size"),
        renormalize=fields.flag("norm_topk_prob"),
        layers=frozenset(i for i in range(config.num_layers) if (i + 1) % period == 0 and i not in dense),
    )
    return replace(config, moe=moe)


def _qwen3_5(fields: Fields) -> ModelConfig:
    """Qwen3.5, 3.6 and 3.8."""
    fields = fields.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    config = _llama(fields, partial_rope=True)
    fields.choice("attn_output_gate", (True,), True)
    fields.choice("output_gate_type", ("swish", "silu"), "swish")
    return replace(
        config,
        qk_norm=True,
        mlp_bias=False,
        gated_attention=True,
        norm_offset=1.0,
        deltanet=_deltanet(fields, config.num_layers),
    )


def _deltanet(fields: Fields, num_layers: int) -> DeltaNetConfig | None:
    period, linear, full = fields.size("full_attention_interval", 4), "linear_attention", "full_attention"
    kinds = fields.list_of("layer_types") or [linear if (i + 1) % period else full for i in range(num_layers)]
    for kind in kinds:
        checks.choice("each of 'layer_types'", kind, (linear, full))
    if len(kinds) != num_layers or full not in kinds:
        raise ValueError(f"'layer_types' must list {num_layers} layers, and at least one with full attention")
    key_heads, value_heads = fields.size("linear_num_key_heads"), fields.size("linear_num_value_heads")
    if value_heads % key_heads:
        raise ValueError(
            f"'linear_num_key_heads' ({key_heads}) must divide 'linear_num_value_heads' ({value_heads})"
        )
    deltanet = DeltaNetConfig(
        key_heads,
        value_heads,
        key_dim=fields.size("linear_key_head_dim", high=4096),
        value_dim=fields.size("linear_value_head_dim", high=4096),
        taps=fields.size("linear_conv_kernel_dim", 4, high=64),
        layers=frozenset(i for i, kind in enumerate(kinds) if kind == linear),
    )
    return deltanet if deltanet.layers else None


def _qwen3_5_moe(fields: Fields) -> ModelConfig:
    width, num_experts = fields.size("moe_intermediate_size"), fields.size("num_experts", high=4096)
    config = _qwen3_5(fields.with_defaults(intermediate_size=width))
    moe = MoEConfig(
        num_experts=num_experts,
        top_k=fields.size("num_experts_per_tok", high=num_experts),
        width=width,
        renormalize=True,
        layers=frozenset(range(config.num_layers)),
        shared_width=fields.size("shared_expert_intermediate_size"),
        shared_is_gated=True,
    )
    return replace(config, moe=moe)


def _text_part(family: Callable[[Fields], ModelConfig]) -> Callable[[Fields], ModelConfig]:
    """A multimodal model has its sizes in `text_config`, and may have these settings only at the top."""

    def read(fields: Fields) -> ModelConfig:
        keys = "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype"
        return family(fields.section("text_config").with_defaults(**{key: fields.get(key) for key in keys}))

    return read


def _minicpm(fields: Fields) -> ModelConfig:
    config = _llama(fields.with_defaults(tie_word_embeddings=True))
    if (sparse := fields.section("sparse_config")).values:
        dense_len = sparse.get("dense_len", 8192)
        if checks.integer("'sparse_config.dense_len'", dense_len) < 1:
            raise ValueError(
                "'sparse_config' asks for sparse attention at every length; only dense is supported"
            )
        if dense_len < config.max_positions:
            limited_by = "'sparse_config.dense_len': sparse attention is not supported"
            config = replace(config, max_positions=dense_len, limited_by=limited_by)
    return replace(
        config,
        embedding_scale=fields.positive("scale_emb", 1),
        residual_scale=fields.positive("scale_depth", 1) / math.sqrt(config.num_layers),
        logit_scale=fields.positive("dim_model_base", 1) / config.hidden_size,
        chat_needs_bos=True,
    )


def _minicpm5_moe(fields: Fields) -> ModelConfig:
    config = _llama(fields.with_defaults(head_dim=128, rope_theta=5e6))
    for key, only in ("n_group", 1), ("use_gated_attention", True):
        fields.choice(key, (only,), only)
    num_dense = checks.integer("'first_k_dense_replace'", fields.get("first_k_dense_replace", 1), 0, 1024)
    kinds = fields.list_of("mlp_layer_types") or ["dense"] * num_dense + ["sparse"] * config.num_layers
    width, num_experts = fields.size("moe_intermediate_size"), fields.size("n_routed_experts", high=4096)
    moe = MoEConfig(
        num_experts=num_experts,
        top_k=fields.size("num_experts_per_tok", high=num_experts),
        width=width,
        renormalize=fields.flag("norm_topk_prob", True),
        layers=frozenset(i for i, kind in enumerate(kinds[: config.num_layers]) if kind == "sparse"),
        shared_width=width * fields.size("n_shared_experts", 1),
        sigmoid_scale=fields.positive("routed_scaling_factor", 3.66),
    )
    return replace(config, mlp_bias=False, gated_attention=True, moe=moe)


FAMILIES: dict[str, Callable[[Fields], ModelConfig]] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _mistral,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "Qwen3_5ForCausalLM": _qwen3_5,
    "Qwen3_5ForConditionalGeneration": _text_part(_qwen3_5),
    "Qwen3_5MoeForCausalLM": _qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": _text_part(_qwen3_5_moe),
    "MiniCPMForCausalLM": _minicpm,
    "MiniCPM5MoeForCausalLM": _minicpm5_moe,
    "MiniCPM5MoEForCausalLM": _minicpm5_moe,
}

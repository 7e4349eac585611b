"""Reads the parts of config.json that several families have: Llama's sizes, kinds of layer, and experts."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nanovllm.models.config import ModelConfig, MoEConfig
from nanovllm.models.fields import Fields
from nanovllm.models.quantization import read_quantization
from nanovllm.models.rope import read_rope
from nanovllm.options import checks

FULL = "full_attention"


def llama(fields: Fields, partial_rope: bool = False) -> ModelConfig:
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    hidden_size = fields.size("hidden_size")
    num_heads, num_kv_heads = grouped_heads(fields, "num_attention_heads", "num_key_value_heads")
    head_dim = fields.size("head_dim", hidden_size // num_heads, high=4096)
    if head_dim % 2:
        raise checks.refuse("'head_dim'", "even, since RoPE turns pairs of channels", head_dim)
    rope, max_positions = read_rope(fields, head_dim, partial_rope)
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
        max_positions=max_positions,
        tied_embeddings=fields.flag("tie_word_embeddings"),
        dtype=dtype if isinstance(dtype, str) else None,
        quantization=read_quantization(fields.section("quantization_config")),
        qkv_bias=fields.flag("attention_bias"),
        out_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
    )


def grouped_heads(fields: Fields, heads_key: str, groups_key: str) -> tuple[int, int]:
    """The number of heads, and of the equal groups that they form. By default each is its own group."""
    heads = fields.size(heads_key)
    if heads % (groups := fields.size(groups_key, heads)):
        raise ValueError(
            f"{fields.name(groups_key)} ({groups}) must divide {fields.name(heads_key)} ({heads})"
        )
    return heads, groups


def layers_by_type(fields: Fields, other: str, period: int) -> tuple[list[int], list[int]]:
    """The layers with full attention, and those of the `other` type.

    If the file does not list the types, every `period`-th layer has full attention.
    """
    layers = range(fields.size("num_hidden_layers", high=1024))
    types = fields.list_of("layer_types") or [other if (i + 1) % period else FULL for i in layers]
    for each in types:
        checks.choice("each of 'layer_types'", each, (other, FULL))
    if len(types) != len(layers):
        raise ValueError(f"'layer_types' must list {len(layers)} layers, not {len(types)}")
    return [i for i in layers if types[i] == FULL], [i for i in layers if types[i] == other]


def with_experts(
    config: ModelConfig,
    fields: Fields,
    count_key: str = "num_experts",
    top_k_key: str = "num_experts_per_tok",
    dense: Iterable[int] = (),
    **settings: Any,
) -> ModelConfig:
    """All layers but the `dense` ones get a mixture of experts. `settings` are the rest of its MoEConfig."""
    count = fields.size(count_key, high=4096)
    top_k, width = fields.size(top_k_key, high=count), fields.size("moe_intermediate_size")
    return replace(config, moe=MoEConfig(count, top_k, width, **settings)).except_in(dense, moe=None)

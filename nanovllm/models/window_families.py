"""Reads the config.json of the families in which some or all layers have a sliding window.

The defaults are those of transformers, on which published files rely.
"""

import math
from dataclasses import replace
from typing import Any

from nanovllm.models.config import ModelConfig, ModuleNames
from nanovllm.models.fields import Fields
from nanovllm.models.llama import FULL, layers_by_type, llama, with_experts
from nanovllm.models.rope import rope_settings
from nanovllm.options import checks

SLIDING = "sliding_attention"
_GEMMA = {
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA3 = _GEMMA | {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}
_GEMMA4 = _GEMMA | {
    "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}  # fmt: skip
_GPT_OSS = {"head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": True, "rope_theta": 150_000}
_GPT_OSS_ROPE = {"type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def mistral(fields: Fields) -> ModelConfig:
    """All layers have the window, unless the file lists them. It changes nothing in a shorter context."""
    config = replace(llama(fields), qkv_bias=False, out_bias=False, mlp_bias=False)
    window, length = fields.size("sliding_window", 4096), fields.size("max_model_len", config.max_positions)
    if fields.is_null("sliding_window") or window >= length:
        return config
    _, sliding = layers_by_type(fields, SLIDING, period=config.num_layers + 1)
    return config.except_in(sliding, window=window)


def gpt_oss(fields: Fields) -> ModelConfig:
    rope = None if fields.get("rope_scaling") else _GPT_OSS_ROPE
    config = llama(fields.with_defaults(**_GPT_OSS, rope_parameters=rope))
    for key, only in ("swiglu_limit", 7.0), ("swiglu_alpha", 1.702):
        checks.choice(fields.name(key), fields.positive(key, only), (only,))
    if config.quantization:
        fields.section("quantization_config").choice("quant_method", ("mxfp4",))
    config = replace(config, has_sinks=True, activation="clamped", names=ModuleNames(router="mlp.router"))
    fields = fields.with_defaults(num_experts_per_tok=4, moe_intermediate_size=config.mlp_width)
    config = with_experts(config, fields, "num_local_experts", is_interleaved=True)
    _, sliding = layers_by_type(fields, SLIDING, period=2)
    return config.except_in(sliding, window=fields.size("sliding_window", 128))


def gemma3(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_GEMMA3)
    fields.only("use_bidirectional_attention", False)
    fields.only("attn_logit_softcapping", None)
    _, sliding = layers_by_type(fields, SLIDING, fields.size("sliding_window_pattern", 6))
    scale = fields.positive("query_pre_attn_scalar", 256) ** -0.5
    return replace(_gemma(fields, sliding, {}, {}), norm_offset=1.0, attention_scale=scale)


def gemma4(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_GEMMA4)
    fields.choice("use_bidirectional_attention", (None, "vision"))
    full, sliding = layers_by_type(fields, SLIDING, period=6)
    if sliding[-1:] > full[-1:]:  # the last layer always has full attention
        full.append(sliding.pop())
    width = fields.count("hidden_size_per_layer_input", 256, high=4096)
    config = _gemma(fields, sliding, _head_sizes(fields, full, FULL), _head_sizes(fields, sliding, SLIDING))
    config = replace(
        config, attention_scale=1.0, normalizes_values=True, has_layer_scales=True, per_layer_width=width
    ).except_in(full, values_are_keys=fields.flag("attention_k_eq_v"))
    if width:
        fields.only("vocab_size_per_layer_input", config.vocab_size)
    if fields.flag("enable_moe_block"):
        config = with_experts(config, fields, top_k_key="top_k_experts", shared_width=config.mlp_width)
    return _with_shared_kv(config, fields, {FULL: full, SLIDING: sliding})


def gemma4_unified(fields: Fields) -> ModelConfig:
    """The 12B has no experts and no per-layer embeddings, whatever its file says."""
    fields = fields.with_defaults(sliding_window=1024)
    return gemma4(fields.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def _gemma(
    fields: Fields, sliding: list[int], full_sizes: dict[str, Any], sliding_sizes: dict[str, Any]
) -> ModelConfig:
    """Each type of layer has its own RoPE, and may have its own sizes."""
    fields.only("hidden_activation", "gelu_pytorch_tanh")
    thetas = fields.get("rope_theta", 1e6), fields.get("rope_local_base_freq", 1e4)
    ropes = rope_settings(fields.with_values(rope_theta=None))
    # A scaling that names no type of layer is for the full ones.
    settings = ropes.section(FULL).values | ropes.values, ropes.section(SLIDING).values
    plain = fields.with_values(hidden_act=None, rope_scaling=None)
    full, local = (
        llama(plain.with_values(rope_parameters=rope, rope_theta=theta, **sizes))
        for rope, theta, sizes in zip(settings, thetas, (full_sizes, sliding_sizes))
    )
    config = replace(
        full,
        max_positions=local.max_positions,
        dtype="bfloat16",  # whatever the file says: its activations overflow float16
        qk_norm=True,
        mlp_bias=False,
        activation="gelu",
        has_post_norms=True,
        embedding_scale=math.sqrt(full.hidden_size),
        logit_cap=fields.get("final_logit_softcapping") and fields.positive("final_logit_softcapping"),
        names=ModuleNames("pre_feedforward_layernorm", "router.proj", "experts"),
    )
    own = {name: getattr(local, name) for name in ("rope", "head_dim", "num_kv_heads")}
    return config.except_in(sliding, window=fields.size("sliding_window"), **own)


def _head_sizes(fields: Fields, layers: list[int], kind: str) -> dict[str, Any]:
    """Of the `layers` of one type. Published files have `global_` keys; transformers saves them by layer."""
    if fields.get("per_layer_config") is None:
        own = {"head_dim": fields.size("global_head_dim", 512)}
        if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.size("num_global_key_value_heads")
        return own if kind == FULL else {}
    name = fields.name("per_layer_config")
    given = checks.parse(name, fields.get("per_layer_config"), dict[int, dict[str, Any]])
    own, *others = [given.get(index, {}) for index in layers] or [{}]
    for key in own:
        checks.choice(f"each key of a layer in {name}", key, ("head_dim", "num_key_value_heads"))
    if any(other != own for other in others):
        raise ValueError(f"{name} must be the same for all layers of the type {kind!r}")
    return own


def _with_shared_kv(config: ModelConfig, fields: Fields, by_type: dict[str, list[int]]) -> ModelConfig:
    """The last layers read the KV cache of the last layer of their type that has one."""
    key, count = "num_kv_shared_layers", config.num_layers
    first = count - fields.count(key, 0, high=count)
    width = config.mlp_width * (2 if fields.flag("use_double_wide_mlp") else 1)
    for kind, layers in by_type.items():
        if readers := [index for index in layers if index >= first]:
            if readers == layers:
                raise ValueError(f"{fields.name(key)} leaves no layer of the type {kind!r} with a KV cache")
            owner = layers[-len(readers) - 1]
            config = config.except_in([owner, *readers], kv_owner=owner)
    return config.except_in(range(first, count), only_queries=True, mlp_width=width)

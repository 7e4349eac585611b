"""Reads the config.json of the families in which some or all layers have a sliding window.

Each function takes `plain`, which reads what the model has in common with Llama. The defaults are those of
transformers, on which published files rely.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nanovllm.models.config import ModelConfig, ModuleNames, MoEConfig
from nanovllm.models.fields import Fields
from nanovllm.options import checks

Family = Callable[[Fields], ModelConfig]
SLIDING, FULL = "sliding_attention", "full_attention"
_GEMMA = {
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA4_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_GPT_OSS_ROPE = {
    "rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096,
}  # fmt: skip


def mistral(plain: Family, fields: Fields) -> ModelConfig:
    """All layers have the window, unless the file lists them. It changes nothing in a shorter context."""
    config = replace(plain(fields), qkv_bias=False, out_bias=False, mlp_bias=False)
    window, length = fields.size("sliding_window", 4096), fields.size("max_model_len", config.max_positions)
    if fields.is_null("sliding_window") or window >= length:
        return config
    kinds = _layer_types(fields, period=config.num_layers + 1)
    return config.except_in(_layers_of(kinds, SLIDING), window=window)


def gpt_oss(plain: Family, fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(
        head_dim=64, rms_norm_eps=1e-5, attention_bias=True, rope_theta=150_000, rope_parameters=_GPT_OSS_ROPE
    )
    config = plain(fields)
    for key, only in ("swiglu_limit", 7), ("swiglu_alpha", 1.702):
        checks.choice(fields.name(key), fields.positive(key, only), (float(only),))
    if config.quantization:
        fields.section("quantization_config").choice("quant_method", ("mxfp4",))
    count = fields.size("num_local_experts", high=4096)
    top_k = fields.size("num_experts_per_tok", 4, high=count)
    moe = MoEConfig(count, top_k, config.mlp_width, renormalize=True, is_interleaved=True)
    config = replace(
        config, moe=moe, has_sinks=True, activation="clamped", names=ModuleNames(router="mlp.router")
    )
    kinds = _layer_types(fields, period=2)
    return config.except_in(_layers_of(kinds, SLIDING), window=fields.size("sliding_window", 128))


def gemma3(plain: Family, fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_GEMMA, vocab_size=262_208, num_hidden_layers=26, sliding_window=4096)
    fields.choice("use_bidirectional_attention", (False,), False)
    fields.choice("attn_logit_softcapping", (None,))
    kinds = _layer_types(fields, fields.size("sliding_window_pattern", 6))
    scale = fields.positive("query_pre_attn_scalar", 256) ** -0.5
    return replace(_gemma(plain, fields, kinds, {}), norm_offset=1.0, attention_scale=scale)


def gemma4(plain: Family, fields: Fields, is_unified: bool = False) -> ModelConfig:
    """The unified size, 12B, has no experts and no per-layer embeddings."""
    fields = fields.with_defaults(
        **_GEMMA, vocab_size=262_144, num_hidden_layers=30, sliding_window=1024 if is_unified else 512
    ).with_defaults(rope_parameters=_GEMMA4_ROPE)
    fields.choice("use_bidirectional_attention", (None, "vision"))
    kinds = [*_layer_types(fields, period=6)[:-1], FULL]
    config = _gemma(plain, fields, kinds, _head_sizes(fields, kinds))
    config = replace(config, attention_scale=1.0, normalizes_values=True, has_layer_scales=True)
    config = config.except_in(_layers_of(kinds, FULL), values_are_keys=fields.flag("attention_k_eq_v"))
    config = _with_shared_kv(config, fields, kinds)
    if is_unified:
        return config
    key = "hidden_size_per_layer_input"
    if width := checks.integer(fields.name(key), fields.get(key, 256), 0, 4096):
        checks.choice(
            "'vocab_size_per_layer_input'",
            fields.size("vocab_size_per_layer_input", 262_144),
            (config.vocab_size,),
        )
        config = replace(config, per_layer_width=width)
    if fields.flag("enable_moe_block"):
        count = fields.size("num_experts", high=4096)
        top_k, width = fields.size("top_k_experts", high=count), fields.size("moe_intermediate_size")
        config = replace(config, moe=MoEConfig(count, top_k, width, True, shared_width=config.mlp_width))
    return config


def _gemma(plain: Family, fields: Fields, kinds: list[str], sizes: dict[str, dict[str, Any]]) -> ModelConfig:
    """Each kind of layer has its own RoPE, and may have its own `sizes`."""
    fields.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    ropes = fields.section("rope_parameters")
    # A scaling that names no kind of layer is for the full ones.
    scaling = {key: value for key, value in ropes.values.items() if key not in (SLIDING, FULL)}
    scaling |= fields.section("rope_scaling").values
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling["type"])

    def read(kind: str, rope: dict[str, Any], theta: Any) -> ModelConfig:
        own = {
            "rope_parameters": ropes.section(kind).values | rope,
            "rope_theta": theta,
            "rope_scaling": None,
        }
        return plain(fields.with_values(**own, **sizes.get(kind, {}), hidden_act=None))

    full = read(FULL, scaling, fields.get("rope_theta", 1e6))
    local = read(SLIDING, {}, fields.get("rope_local_base_freq", 1e4))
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
    return config.except_in(_layers_of(kinds, SLIDING), window=fields.size("sliding_window"), **own)


def _head_sizes(fields: Fields, kinds: list[str]) -> dict[str, dict[str, Any]]:
    """For each kind of layer. Published files have `global_` keys, and transformers saves them by layer."""
    if fields.get("per_layer_config") is None:
        own = {"head_dim": fields.size("global_head_dim", 512)}
        if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.size("num_global_key_value_heads")
        return {FULL: own}
    name = fields.name("per_layer_config")
    given = {
        key.lstrip("0") or "0": value
        for key, value in checks.parse(
            name, fields.get("per_layer_config"), dict[str, dict[str, Any]]
        ).items()
    }
    sizes: dict[str, dict[str, Any]] = {}
    for index, kind in enumerate(kinds):
        own = given.get(str(index), {})
        for key in own:
            checks.choice(f"each key of a layer in {name}", key, ("head_dim", "num_key_value_heads"))
        if sizes.setdefault(kind, own) != own:
            raise ValueError(f"{name} must be the same for all layers of the type {kind!r}")
    return sizes


def _with_shared_kv(config: ModelConfig, fields: Fields, kinds: list[str]) -> ModelConfig:
    """The last layers read the KV cache of the last layer of their kind that has one."""
    key, count = "num_kv_shared_layers", config.num_layers
    first = count - checks.integer(fields.name(key), fields.get(key, 0), 0, count)
    for kind in set(kinds[first:]):
        if not (own := _layers_of(kinds[:first], kind)):
            raise ValueError(f"{fields.name(key)} leaves no layer of the type {kind!r} with a KV cache")
        config = config.except_in((i for i in _layers_of(kinds, kind) if i >= own[-1]), kv_owner=own[-1])
    width = config.mlp_width * (2 if fields.flag("use_double_wide_mlp") else 1)
    return config.except_in(range(first, count), only_queries=True, mlp_width=width)


def _layer_types(fields: Fields, period: int) -> list[str]:
    """If the file lists none, every `period`-th layer has full attention."""
    count = fields.size("num_hidden_layers", high=1024)
    kinds = fields.list_of("layer_types") or [SLIDING if (i + 1) % period else FULL for i in range(count)]
    for kind in kinds:
        checks.choice("each of 'layer_types'", kind, (SLIDING, FULL))
    if len(kinds) != count:
        raise ValueError(f"'layer_types' must list {count} layers, not {len(kinds)}")
    return kinds


def _layers_of(kinds: list[str], kind: str) -> list[int]:
    return [index for index, each in enumerate(kinds) if each == kind]

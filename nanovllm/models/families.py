"""Reads config.json into a ModelConfig. FAMILIES has a function for each family of models.

An unsupported setting raises an error that names it.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nanovllm.models.config import DeltaNetConfig, ModelConfig, ModuleNames, MoEConfig, Rope
from nanovllm.models.fields import Fields
from nanovllm.models.quantization import read_quantization
from nanovllm.models.rope import read_rope
from nanovllm.models.window_families import Family, gemma3, gemma4, gpt_oss, mistral
from nanovllm.options import checks

_CLASSIFIER, _MULTIMODAL = "ForSequenceClassification", "ForConditionalGeneration"
_OTHER_HEAD = re.compile(r"For(\w+(?<!Sequence)Classification|QuestionAnswering|\w*Reward\w*|Score)$")
_ENCODER = re.compile(r"bert|mpnet|electra|^t5|^xlm")
# Keys of hf_overrides that no family reads. vLLM's scripts give the last two, which only repeat others.
_READ_ELSEWHERE = "eos_token_id", "pad_token_id", "problem_type", "is_causal", "max_model_len", "type"


def read_model_config(values: Mapping[str, Any], max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` is the engine's option. It chooses between LongRoPE's two lists."""
    fields = Fields({**values, "max_model_len": max_model_len})
    config = FAMILIES[_family_name(values)](fields)
    if config.quantization and config.quantization.method == "mxfp4" and not config.has_sinks:
        raise ValueError("the 'quant_method' 'mxfp4' is supported only for gpt-oss")
    if not _class_name(values).endswith(_CLASSIFIER):
        return config
    names = fields.section("id2label").values  # transformers leaves it out if it is the default
    count = len(names) or fields.size("num_labels", 2)
    labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count))
    return replace(config, labels=labels, has_lm_head=False)


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """config.json with `hf_overrides`. Objects are merged key by key, and `text_config` gets them too."""
    merged = dict(values)
    for key, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(values.get(key), Mapping)
        merged[key] = with_overrides(values[key], value) if is_nested else value
    if isinstance(text := merged.get("text_config"), Mapping):
        merged["text_config"] = with_overrides(
            text, {k: v for k, v in overrides.items() if k != "text_config"}
        )
    # RoPE's settings have several spellings. The new ones must win, however each side spells them.
    rope = {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else {}
    for key in "rope_parameters", "rope_scaling":
        rope |= overrides[key] if isinstance(overrides.get(key), Mapping) else {}
    if "type" in rope:
        rope.setdefault("rope_type", rope["type"])
    for key in "rope_parameters", "rope_scaling":
        if rope and isinstance(merged.get(key), Mapping):
            merged[key] = {**merged[key], **rope}
    return merged


def check_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any], length: int | None) -> None:
    """Refuse a misspelt key: config.json lacks it, and the model is the same whatever its value is."""
    stored, model = json.dumps(values), read_model_config(with_overrides(values, overrides), length)
    for key, spoilt in _with_each_value_spoilt(overrides):
        try:
            is_unread = read_model_config(with_overrides(values, spoilt), length) == model
        except ValueError:
            continue
        if is_unread and f'"{key}":' not in stored and key not in _READ_ELSEWHERE:
            raise ValueError(f"{key!r} is not in the file, and would change nothing. Is it misspelt?")


def _with_each_value_spoilt(overrides: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in overrides.items():
        yield key, {**overrides, key: "?"}
        if key in ("text_config", "rope_parameters", "rope_scaling") and isinstance(value, Mapping):
            yield from ((own, {**overrides, key: each}) for own, each in _with_each_value_spoilt(value))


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


def _smollm3(fields: Fields) -> ModelConfig:
    """Llama, except that some layers have no RoPE. Frequencies of zero rotate nothing."""
    config = _llama(fields.with_defaults(tie_word_embeddings=True, num_key_value_heads=4, rope_theta=2e6))
    _refuse_windows(fields)
    count, period = config.num_layers, fields.size("no_rope_layer_interval", 4)
    # Despite the key's name, 1 means that the layer has RoPE.
    has_rope = fields.list_of("no_rope_layers", list[int]) or [(i + 1) % period for i in range(count)]
    if len(has_rope) < count:
        raise ValueError(f"'no_rope_layers' must list {count} layers, not {len(has_rope)}")
    unrotated = Rope((0.0,) * len(config.rope.frequencies))
    return config.except_in((i for i in range(count) if not has_rope[i]), rope=unrotated)


def _refuse_windows(fields: Fields) -> None:
    if fields.flag("use_sliding_window") and fields.get("sliding_window") is not None:
        raise ValueError("'use_sliding_window' is not supported here, only full attention")
    for kind in fields.list_of("layer_types"):
        checks.choice("each of 'layer_types'", kind, ("full_attention",))


def _at_most(config: ModelConfig, length: int, reason: str) -> ModelConfig:
    is_shorter = length < config.max_positions
    return replace(config, max_positions=length, limited_by=reason) if is_shorter else config


def _with_experts(
    config: ModelConfig, fields: Fields, count_key: str, dense: Iterable[int] = (), **settings: Any
) -> ModelConfig:
    """All layers but the `dense` ones get a mixture of experts. `settings` are the rest of its MoEConfig."""
    count = fields.size(count_key, high=4096)
    top_k, width = fields.size("num_experts_per_tok", high=count), fields.size("moe_intermediate_size")
    return replace(config, moe=MoEConfig(count, top_k, width, **settings)).except_in(dense, moe=None)


def _qwen(fields: Fields) -> ModelConfig:
    """What all Qwen families have in common."""
    config = _llama(fields)
    _refuse_windows(fields)
    return replace(config, mlp_bias=False)


def _qwen2(fields: Fields) -> ModelConfig:
    return replace(_qwen(fields), qkv_bias=True, out_bias=False)


def _qwen3(fields: Fields) -> ModelConfig:
    return replace(_qwen(fields.with_defaults(head_dim=128)), qk_norm=True)


def _qwen3_moe(fields: Fields) -> ModelConfig:
    config = replace(_qwen(fields), qk_norm=True)
    fields = fields.with_defaults(num_experts=fields.get("num_local_experts"))
    period, listed = fields.size("decoder_sparse_step", 1), fields.list_of("mlp_only_layers")
    dense = [i for i in range(config.num_layers) if (i + 1) % period or i in listed]
    return _with_experts(config, fields, "num_experts", dense, renormalize=fields.flag("norm_topk_prob"))


def _qwen3_5(fields: Fields) -> ModelConfig:
    """Qwen3.5, 3.6 and 3.8."""
    fields = fields.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    config = _llama(fields, partial_rope=True)
    fields.choice("attn_output_gate", (True,), True)
    fields.choice("output_gate_type", ("swish", "silu"), "swish")
    config = replace(config, qk_norm=True, mlp_bias=False, gated_attention=True, norm_offset=1.0)
    return _with_deltanet(replace(config, may_have_head=True), fields)


def _with_deltanet(config: ModelConfig, fields: Fields) -> ModelConfig:
    num_layers = config.num_layers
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
    )
    attending = [i for i, kind in enumerate(kinds) if kind == full]
    return (
        replace(config, deltanet=deltanet).except_in(attending, deltanet=None) if linear in kinds else config
    )


def _qwen3_5_moe(fields: Fields) -> ModelConfig:
    config = _qwen3_5(fields.with_defaults(intermediate_size=fields.size("moe_intermediate_size")))
    width = fields.size("shared_expert_intermediate_size")
    return _with_experts(
        config, fields, "num_experts", renormalize=True, shared_width=width, shared_is_gated=True
    )


def _text_part(family: Family) -> Family:
    """A multimodal model has its sizes in `text_config`, and may have these settings only at the top."""

    def read(fields: Fields) -> ModelConfig:
        keys = "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype", "max_model_len"
        return family(fields.section("text_config").with_defaults(**{key: fields.get(key) for key in keys}))

    return read


def _with_three_positions(family: Family, sections: list[int]) -> Family:
    """Qwen's M-RoPE. Frequencies take turns among the three axes, until y and x have had their `sections`."""

    def read(fields: Fields) -> ModelConfig:
        config, rope = (
            family(fields),
            fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters"),
        )
        counts = (
            rope.list_of("mrope_section", tuple[int, int, int]) if rope.get("mrope_section") else sections
        )
        axes = (i % 3 if i < 3 * counts[i % 3] else 0 for i in range(len(config.rope.frequencies)))
        return replace(config, rope_axes=tuple(axes))

    return _text_part(read)


def _smolvlm(fields: Fields) -> ModelConfig:
    """Its files leave out what equals the defaults of transformers' LlamaConfig."""
    fields.choice("model_type", ("llama",), "llama")
    sizes = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32}
    return _llama(fields.with_defaults(**sizes, num_attention_heads=32, max_position_embeddings=2048))


def _qwen3_vl_moe(fields: Fields) -> ModelConfig:
    return _qwen3_moe(fields.with_values(norm_topk_prob=True))


def _minicpm(fields: Fields) -> ModelConfig:
    config = _llama(fields.with_defaults(tie_word_embeddings=True))
    if (sparse := fields.section("sparse_config")).values:
        dense_len = sparse.get("dense_len", 8192)
        if checks.integer("'sparse_config.dense_len'", dense_len) < 1:
            raise ValueError(
                "'sparse_config' asks for sparse attention at every length; only dense is supported"
            )
        config = _at_most(config, dense_len, "'sparse_config.dense_len': sparse attention is not supported")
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
    names = ModuleNames(shared_expert="mlp.shared_experts")
    return _with_experts(
        replace(config, mlp_bias=False, gated_attention=True, names=names),
        fields,
        "n_routed_experts",
        dense=[i for i in range(config.num_layers) if kinds[i : i + 1] != ["sparse"]],
        renormalize=fields.flag("norm_topk_prob", True),
        shared_width=fields.size("moe_intermediate_size") * fields.size("n_shared_experts", 1),
        sigmoid_scale=fields.positive("routed_scaling_factor", 3.66),
    )


FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": partial(mistral, _llama),
    "MinistralForCausalLM": partial(mistral, _llama),
    "SmolLM3ForCausalLM": _smollm3,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "Qwen3_5ForCausalLM": _qwen3_5,
    "Qwen3_5ForConditionalGeneration": _with_three_positions(_qwen3_5, [11, 11, 10]),
    "Qwen3_5MoeForCausalLM": _qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": _with_three_positions(_qwen3_5_moe, [11, 11, 10]),
    "Qwen3VLForConditionalGeneration": _with_three_positions(_qwen3, [24, 20, 20]),
    "Qwen3VLMoeForConditionalGeneration": _with_three_positions(_qwen3_vl_moe, [24, 20, 20]),
    "Idefics3ForConditionalGeneration": _text_part(_smolvlm),
    "SmolVLMForConditionalGeneration": _text_part(_smolvlm),
    "MiniCPMV4_6ForConditionalGeneration": _text_part(_qwen3_5),
    "Gemma3ForCausalLM": partial(gemma3, _llama),
    "Gemma3ForConditionalGeneration": _text_part(partial(gemma3, _llama)),
    "Gemma4ForCausalLM": partial(gemma4, _llama),
    "Gemma4ForConditionalGeneration": _text_part(partial(gemma4, _llama)),
    "Gemma4UnifiedForCausalLM": partial(gemma4, _llama, is_unified=True),
    "Gemma4UnifiedForConditionalGeneration": _text_part(partial(gemma4, _llama, is_unified=True)),
    "GptOssForCausalLM": partial(gpt_oss, _llama),
    "MiniCPMForCausalLM": _minicpm,
    "MiniCPM5MoeForCausalLM": _minicpm5_moe,
    "MiniCPM5MoEForCausalLM": _minicpm5_moe,
}


def _family_name(values: Mapping[str, Any]) -> str:
    """A key of FAMILIES, whose keys are transformers' class names.

    A trainer writes the name of the class that it held, such as FSDPQwen2ForCausalLM or Qwen2Model.
    transformers goes by 'model_type', so we do too, unless the name points to another model altogether.
    """
    name, model_type = _class_name(values), str(values.get("model_type"))
    if (plain := name.removeprefix("FSDP")) in FAMILIES:
        return plain
    if _OTHER_HEAD.search(name):
        raise ValueError(
            f"'architectures' names {name}, but the only such head supported is ...{_CLASSIFIER}"
        )
    if _ENCODER.search(model_type):
        raise ValueError(f"{name or model_type} is an encoder, and only decoder models are supported")
    stem = _stem(model_type)
    is_variant = not name or stem in _stem(name) or name.startswith("PeftModel")
    has_own_code = bool(name and values.get("auto_map"))  # it may compute something else
    for family in FAMILIES:
        is_multimodal = family.endswith(_MULTIMODAL)
        is_same = _stem(family) == stem and is_multimodal == ("text_config" in values)
        if is_same and is_variant and not has_own_code:
            return family
    raise checks.refuse("'architectures'", f"one of {', '.join(FAMILIES)}", name or None)


def _class_name(values: Mapping[str, Any]) -> str:
    names = values.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names or "")


def _stem(name: str) -> str:
    """The same for a class and its model type: Qwen3MoeForCausalLM and qwen3_moe give qwen3moe."""
    name = name.removesuffix("ForCausalLM").removesuffix(_MULTIMODAL)
    return name.removesuffix("_text").replace("_", "").lower()

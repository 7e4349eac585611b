"""Reads config.json into a ModelConfig. FAMILIES has a function for each family of models.

An unsupported setting raises an error that names it.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nanovllm.models.config import DeltaNetConfig, ModelConfig, ModuleNames, Rope
from nanovllm.models.fields import Fields
from nanovllm.models.llama import FULL, grouped_heads, layers_by_type, llama, with_experts
from nanovllm.models.rope import rope_settings
from nanovllm.models.window_families import gemma3, gemma4, gemma4_unified, gpt_oss, mistral
from nanovllm.options import checks

Family = Callable[[Fields], ModelConfig]
_CLASSIFIER, _MULTIMODAL = "ForSequenceClassification", "ForConditionalGeneration"
_OTHER_HEAD = re.compile(r"For(\w+(?<!Sequence)Classification|QuestionAnswering|\w*Reward\w*|Score)$")
_ENCODER = re.compile(r"bert|mpnet|electra|^t5|^xlm")
# Keys of hf_overrides that no family reads. vLLM's scripts give the last two, which only repeat others.
_READ_ELSEWHERE = "eos_token_id", "pad_token_id", "problem_type", "is_causal", "max_model_len", "type"


def read_model_config(values: Mapping[str, Any], max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` is the engine's option. It chooses between LongRoPE's two lists."""
    family, fields = _family_name(values), Fields(values)
    text = fields
    if family.endswith(_MULTIMODAL):  # it has its sizes in `text_config`, but may have these only at the top
        outer = "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype"
        text = fields.section("text_config").with_defaults(**{key: fields.get(key) for key in outer})
    config = FAMILIES[family](text.with_values(max_model_len=max_model_len))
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
        outer = {key: value for key, value in overrides.items() if key != "text_config"}
        merged["text_config"] = with_overrides(text, outer)
    # RoPE's settings have several spellings. The new ones must win, however each side spells them.
    for key in "rope_parameters", "rope_scaling":
        if isinstance(merged.get(key), Mapping):
            merged[key] = with_overrides(merged[key], rope_settings(Fields(overrides)).values)
    return merged


def check_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any], length: int | None) -> None:
    """Refuse a misspelt key: config.json lacks it, and the model is the same whatever its value is."""
    model = read_model_config(with_overrides(values, overrides), length)
    for key, spoilt in _with_each_value_spoilt(overrides):
        try:
            is_unread = read_model_config(with_overrides(values, spoilt), length) == model
        except ValueError:
            continue
        if is_unread and f'"{key}":' not in json.dumps(values) and key not in _READ_ELSEWHERE:
            raise ValueError(f"{key!r} is not in the file, and would change nothing. Is it misspelt?")


def _with_each_value_spoilt(overrides: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in overrides.items():
        yield key, {**overrides, key: "?"}
        if key in ("text_config", "rope_parameters", "rope_scaling") and isinstance(value, Mapping):
            yield from ((own, {**overrides, key: each}) for own, each in _with_each_value_spoilt(value))


def _without_windows(fields: Fields) -> ModelConfig:
    """For the families whose files could ask for windows, though no published one does."""
    if fields.flag("use_sliding_window") and fields.get("sliding_window") is not None:
        raise ValueError("'use_sliding_window' is not supported here, only full attention")
    for kind in fields.list_of("layer_types"):
        checks.choice("each of 'layer_types'", kind, (FULL,))
    return llama(fields)


def _smollm3(fields: Fields) -> ModelConfig:
    """Llama, except that some layers have no RoPE. Frequencies of zero rotate nothing."""
    fields = fields.with_defaults(tie_word_embeddings=True, num_key_value_heads=4, rope_theta=2e6)
    config = _without_windows(fields)
    count, period = config.num_layers, fields.size("no_rope_layer_interval", 4)
    # Despite the key's name, 1 means that the layer has RoPE.
    has_rope = fields.list_of("no_rope_layers", list[int]) or [(i + 1) % period for i in range(count)]
    if len(has_rope) < count:
        raise ValueError(f"'no_rope_layers' must list {count} layers, not {len(has_rope)}")
    unrotated = Rope((0.0,) * len(config.rope.frequencies))
    return config.except_in((i for i in range(count) if not has_rope[i]), rope=unrotated)


def _smolvlm(fields: Fields) -> ModelConfig:
    """Its files leave out what equals the defaults of transformers' LlamaConfig."""
    fields.only("model_type", "llama")
    sizes = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32}
    return llama(fields.with_defaults(**sizes, num_attention_heads=32, max_position_embeddings=2048))


def _qwen2(fields: Fields) -> ModelConfig:
    return replace(_without_windows(fields), qkv_bias=True, out_bias=False, mlp_bias=False)


def _qwen3(fields: Fields, head_dim: int | None = 128) -> ModelConfig:
    return replace(_without_windows(fields.with_defaults(head_dim=head_dim)), qk_norm=True, mlp_bias=False)


def _qwen3_moe(fields: Fields) -> ModelConfig:
    config = _qwen3(fields, head_dim=None)
    fields = fields.with_defaults(num_experts=fields.get("num_local_experts"))
    period, listed = fields.size("decoder_sparse_step", 1), fields.list_of("mlp_only_layers")
    dense = [i for i in range(config.num_layers) if (i + 1) % period or i in listed]
    return with_experts(config, fields, dense=dense, renormalize=fields.flag("norm_topk_prob"))


def _qwen3_vl_moe(fields: Fields) -> ModelConfig:
    return _qwen3_moe(fields.with_values(norm_topk_prob=True))


def _qwen3_5(fields: Fields) -> ModelConfig:
    """Qwen3.5, 3.6 and 3.8."""
    fields.only("attn_output_gate", True)
    fields.choice("output_gate_type", ("swish", "silu"), "swish")
    config = llama(fields.with_defaults(head_dim=256, partial_rotary_factor=0.25), partial_rope=True)
    config = replace(config, qk_norm=True, mlp_bias=False, gated_attention=True, norm_offset=1.0)
    full, recurrent = layers_by_type(fields, "linear_attention", fields.size("full_attention_interval", 4))
    if not full:
        raise ValueError("'layer_types' must have at least one with full attention")
    value_heads, key_heads = grouped_heads(fields, "linear_num_value_heads", "linear_num_key_heads")
    key_dim, value_dim = (fields.size(f"linear_{kind}_head_dim", high=4096) for kind in ("key", "value"))
    taps = fields.size("linear_conv_kernel_dim", 4, high=64)
    deltanet = DeltaNetConfig(key_heads, value_heads, key_dim, value_dim, taps) if recurrent else None
    return replace(config, deltanet=deltanet, may_have_head=True).except_in(full, deltanet=None)


def _qwen3_5_moe(fields: Fields) -> ModelConfig:
    config = _qwen3_5(fields.with_defaults(intermediate_size=fields.size("moe_intermediate_size")))
    width = fields.size("shared_expert_intermediate_size")
    return with_experts(config, fields, shared_width=width, shared_is_gated=True)


def _with_three_positions(family: Family, sections: list[int], fields: Fields) -> ModelConfig:
    """Qwen's M-RoPE. Frequencies take turns among the three axes, until y and x have had their `sections`."""
    config, rope = family(fields), rope_settings(fields).with_defaults(mrope_section=sections)
    counts = rope.list_of("mrope_section", tuple[int, int, int])
    axes = (i % 3 if i < 3 * counts[i % 3] else 0 for i in range(len(config.rope.frequencies)))
    return replace(config, rope_axes=tuple(axes))


def _minicpm(fields: Fields) -> ModelConfig:
    config = llama(fields.with_defaults(tie_word_embeddings=True))
    if (sparse := fields.section("sparse_config")).values:
        if (length := checks.integer(sparse.name("dense_len"), sparse.get("dense_len", 8192))) < 1:
            raise ValueError(
                "'sparse_config' asks for sparse attention at any length, and we have only dense"
            )
        if length < config.max_positions:
            reason = "'sparse_config.dense_len': sparse attention is not supported"
            config = replace(config, max_positions=length, limited_by=reason)
    return replace(
        config,
        embedding_scale=fields.positive("scale_emb", 1),
        residual_scale=fields.positive("scale_depth", 1) / math.sqrt(config.num_layers),
        logit_scale=fields.positive("dim_model_base", 1) / config.hidden_size,
        chat_needs_bos=True,
    )


def _minicpm5_moe(fields: Fields) -> ModelConfig:
    fields.only("n_group", 1)
    fields.only("use_gated_attention", True)
    config = llama(fields.with_defaults(head_dim=128, rope_theta=5e6))
    num_dense = fields.count("first_k_dense_replace", 1, high=1024)
    kinds = fields.list_of("mlp_layer_types") or ["dense"] * num_dense + ["sparse"] * config.num_layers
    names = ModuleNames(shared_expert="mlp.shared_experts")
    return with_experts(
        replace(config, mlp_bias=False, gated_attention=True, names=names),
        fields,
        "n_routed_experts",
        dense=[i for i in range(config.num_layers) if kinds[i : i + 1] != ["sparse"]],
        renormalize=fields.flag("norm_topk_prob", True),
        shared_width=fields.size("moe_intermediate_size") * fields.size("n_shared_experts", 1),
        sigmoid_scale=fields.positive("routed_scaling_factor", 3.66),
    )


FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "MinistralForCausalLM": mistral,
    "SmolLM3ForCausalLM": _smollm3,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "Qwen3_5ForCausalLM": _qwen3_5,
    "Qwen3_5ForConditionalGeneration": partial(_with_three_positions, _qwen3_5, [11, 11, 10]),
    "Qwen3_5MoeForCausalLM": _qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": partial(_with_three_positions, _qwen3_5_moe, [11, 11, 10]),
    "Qwen3VLForConditionalGeneration": partial(_with_three_positions, _qwen3, [24, 20, 20]),
    "Qwen3VLMoeForConditionalGeneration": partial(_with_three_positions, _qwen3_vl_moe, [24, 20, 20]),
    "Idefics3ForConditionalGeneration": _smolvlm,
    "SmolVLMForConditionalGeneration": _smolvlm,
    "MiniCPMV4_6ForConditionalGeneration": _qwen3_5,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": gemma3,
    "Gemma4ForCausalLM": gemma4,
    "Gemma4ForConditionalGeneration": gemma4,
    "Gemma4UnifiedForCausalLM": gemma4_unified,
    "Gemma4UnifiedForConditionalGeneration": gemma4_unified,
    "GptOssForCausalLM": gpt_oss,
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
        raise ValueError(f"'architectures' names {name}, but the only such head we run is ...{_CLASSIFIER}")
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

"""What vLLM calls its options, for nanovllm.compat and for the errors of those who come from there."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

RENAMED = {"block_size": "kvcache_block_size", "num_gpu_blocks_override": "num_kvcache_blocks"}
_RENAMED_VALUES: dict[str, dict[Any, Any]] = {
    "kv_cache_dtype": {"int8_per_token_head": "int8", "fp8_per_token_head": "fp8"},
    "quantization": {"awq_marlin": "awq", "gptq_marlin": "gptq"},
    "tool_call_parser": {"qwen3_coder": "qwen3_xml"},
    "max_model_len": {-1: None},
    "num_kvcache_blocks": {-1: None},
}
# Options of vLLM's that we have nothing for. These cannot change what is generated.
_HARMLESS = [
    "async_scheduling", "calculate_kv_scales", "compilation_config", "cudagraph_capture_sizes",
    "disable_cascade_attn", "disable_custom_all_reduce", "disable_log_stats", "distributed_executor_backend",
    "enable_chunked_prefill", "enable_expert_parallel", "enable_sleep_mode",
    "limit_mm_per_prompt", "max_logprobs", "max_seq_len_to_capture", "served_model_name", "swap_space",
    "use_tqdm_on_load", "enable_flashinfer_autotune", "max_cudagraph_capture_size", "optimization_level",
    "performance_mode", "stream_interval",
]  # fmt: skip
# These can, or they ask for something that we would not do. Each has the values that ask for nothing.
_MISSING: dict[str, tuple[Any, ...]] = {
    "additional_config": ({},), "allowed_local_media_path": ("",), "attention_config": (),
    "chat_template_content_format": ("auto", "string"), "config_format": ("auto", "hf"),
    "convert": ("auto", "none", "embed", "classify"), "cpu_offload_gb": (0,), "data_parallel_size": (1,),
    "disable_sliding_window": (False,), "enable_lora": (False,),
    "enable_prompt_embeds": (False,), "generation_config": ("auto",), "guided_decoding_backend": ("auto",),
    "hf_token": (), "kv_cache_memory_bytes": (), "kv_transfer_config": (),
    "logits_processors": ([],), "lora_request": (), "max_cpu_loras": (), "max_lora_rank": (), "max_loras": (),
    "model_impl": ("auto",), "override_generation_config": ({},),
    "pipeline_parallel_size": (1,), "pooler_config": (), "priority": (), "rope_scaling": ({},),
    "rope_theta": (), "runner": ("auto", "generate", "pooling"), "scheduling_policy": ("fcfs",),
    "skip_tokenizer_init": (False,), "structured_outputs_config": (),
    "task": ("auto", "generate", "embed", "classify"),
    "tokenization_kwargs": ({},), "tokenizer": (), "tokenizer_mode": ("auto", "hf"), "tokenizer_revision": (),
    "worker_extension_cls": ("",), "allowed_media_domains": (), "enable_return_routed_experts": (False,),
    "profiler_config": (), "quantization_config": (), "return_sampling_mask": (False,),
}  # fmt: skip
NAMES = [*RENAMED, *_HARMLESS, *_MISSING]


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's options in our terms, without those that ask for nothing. Any that we lack is refused."""
    ours: dict[str, Any] = {}
    for name, value in options.items():
        if name in _MISSING and value not in (None, *_MISSING[name]):
            raise TypeError(explain_unknown(name, ()))
        if name in _MISSING or name in _HARMLESS:
            continue
        name = RENAMED.get(name, name)
        if name in ours:
            raise TypeError(f"{name} is given twice, once under vLLM's name for it")
        if isinstance(value, str | int):
            value = _RENAMED_VALUES.get(name, {}).get(value, value)
        if value is not None:  # in vLLM, None asks for the default
            ours[name] = value
    return ours


def explain_unknown(name: str, ours: Sequence[str]) -> str:
    """The message for an option that is not one of `ours`."""
    if name in RENAMED:
        return f"unknown option {name!r}: that is vLLM's name for {RENAMED[name]!r}"
    if name in _MISSING or name in _HARMLESS:
        hint = "; adapter= merges one LoRA at load" if "lora" in name else ""
        return f"unknown option {name!r}: it is one of vLLM's that nanovllm does not have{hint}"
    near = difflib.get_close_matches(name, ours, n=1, cutoff=0.75)
    return f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else "")

"""What vLLM calls its options, so that someone who comes from there gets a useful error."""

import difflib
from collections.abc import Sequence

RENAMED = {"block_size": "kvcache_block_size", "num_gpu_blocks_override": "num_kvcache_blocks"}
# Options of vLLM's LLM class that we have nothing for.
_MISSING = [
    "additional_config", "allowed_local_media_path", "attention_config", "calculate_kv_scales",
    "compilation_config", "config_format", "convert", "cpu_offload_gb", "cudagraph_capture_sizes",
    "data_parallel_size", "disable_cascade_attn", "disable_custom_all_reduce", "disable_log_stats",
    "disable_sliding_window", "distributed_executor_backend", "download_dir", "enable_chunked_prefill",
    "enable_expert_parallel", "enable_lora", "enable_prompt_embeds", "enable_sleep_mode", "generation_config",
    "guided_decoding_backend", "hf_overrides", "hf_token", "kv_cache_memory_bytes", "kv_transfer_config",
    "language_model_only", "limit_mm_per_prompt", "logits_processors", "max_cpu_loras", "max_logprobs",
    "max_lora_rank", "max_loras", "max_seq_len_to_capture", "mm_processor_kwargs", "model_impl",
    "override_generation_config", "pipeline_parallel_size", "pooler_config", "rope_scaling", "rope_theta",
    "runner", "scheduling_policy", "served_model_name", "skip_tokenizer_init", "structured_outputs_config",
    "swap_space", "task", "tokenizer", "tokenizer_mode", "tokenizer_revision", "worker_extension_cls",
]  # fmt: skip


def explain_unknown(name: str, ours: Sequence[str]) -> str:
    """The message for an option that is not one of `ours`."""
    if name in RENAMED:
        return f"unknown option {name!r}: that is vLLM's name for {RENAMED[name]!r}"
    if name in _MISSING:
        hint = "; adapter= merges one LoRA at load" if "lora" in name else ""
        return f"unknown option {name!r}: it is one of vLLM's that nanovllm does not have{hint}"
    near = difflib.get_close_matches(name, ours, n=1, cutoff=0.75)
    return f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else "")

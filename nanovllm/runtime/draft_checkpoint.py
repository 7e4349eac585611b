"""The draft model's files and options. It is a second, small model, which is never split over ranks."""

from dataclasses import replace

import torch
from tokenizers import Tokenizer

from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.speculative_config import SpeculativeConfig
from nanovllm.runtime.devices import choose_dtype

DRAFT_STEPS = 64, 1024  # its max_num_seqs and max_num_batched_tokens


def open_draft(
    config: EngineConfig, settings: SpeculativeConfig, main: Checkpoint, with_weights: bool
) -> tuple[EngineConfig, Checkpoint]:
    """Raises if it cannot draft for the main model, before its weights are downloaded."""
    draft_config = _draft_config(config, settings)
    draft = open_checkpoint(draft_config, with_weights=False)
    if draft.model.deltanet:
        raise ValueError("a recurrent model, such as Qwen3.5, cannot draft")
    _check_vocabulary(draft, main)
    draft = open_checkpoint(draft_config) if with_weights else draft
    return draft_config, replace(draft, model=replace(draft.model, frees_blocks=False))  # it has one table


def with_cache_size(
    config: EngineConfig, draft: Checkpoint, device: torch.device, memory: float, max_model_len: int | None
) -> EngineConfig:
    """Its options, with a KV cache of at most `memory` bytes. A request that outgrows it gets no drafts."""
    model, size = draft.model, config.kvcache_block_size
    element = 1 if config.kv_cache_quant else choose_dtype(config.dtype, model, device).itemsize
    per_token = (
        2 * element * sum(each.num_kv_heads * each.head_dim for each in model.layers if not each.only_queries)
    )
    length = min(max_model_len or model.max_positions, model.max_positions)
    fitting = int(memory) // (per_token * size)
    num_blocks = config.num_kvcache_blocks or max(min(fitting, DRAFT_STEPS[0] * -(-length // size)), 1)
    return replace(config, num_kvcache_blocks=num_blocks, max_model_len=min(length, num_blocks * size))


def _draft_config(config: EngineConfig, settings: SpeculativeConfig) -> EngineConfig:
    shared = (
        "device", "dtype", "load_format", "gpu_memory_utilization", "kvcache_block_size", "kv_cache_quant",
        "attention_backend", "enforce_eager", "download_dir",
    )  # fmt: skip
    return EngineConfig(
        settings.model,
        revision=settings.revision,
        quantization=settings.quantization,
        num_kvcache_blocks=settings.num_kvcache_blocks or config.num_kvcache_blocks,
        max_num_seqs=DRAFT_STEPS[0],
        max_num_batched_tokens=DRAFT_STEPS[1],
        shared_prefix_attention=False,
        **{name: getattr(config, name) for name in shared},
    )


def _check_vocabulary(draft: Checkpoint, main: Checkpoint) -> None:
    if draft.model.vocab_size != main.model.vocab_size:
        raise ValueError(
            f"its vocabulary has {draft.model.vocab_size:,} tokens, but the main model's has "
            f"{main.model.vocab_size:,}; they must be the same"
        )
    files = [checkpoint.tokenizer_folder / "tokenizer.json" for checkpoint in (draft, main)]
    if all(file.is_file() for file in files):
        try:
            ours, theirs = (Tokenizer.from_file(str(file)).get_vocab(False) for file in files)
        except Exception as error:  # the library raises no more specific type
            raise ValueError(f"cannot compare {files[0]} with {files[1]}: {error}") from None
        if ours != theirs:
            raise ValueError("its tokenizer.json has another vocabulary than the main model's")

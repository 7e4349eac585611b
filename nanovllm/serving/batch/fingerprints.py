"""Hashes of what an answer depends on: its request, the defaults, the options and the model.

They are stored in the records, so later releases must compute the same values.
"""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.bodies import Defaults, Json, plain_fields

_IGNORED_FIELDS = "model", "stream", "stream_options"
_MODEL_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
    "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
)  # fmt: skip
_ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", *_MODEL_FILES
# For images and embeddings. They have a hash of their own, since the released one must keep its value.
_PROCESSOR_FILES = (
    "preprocessor_config.json", "processor_config.json", "chat_template.json", "modules.json",
    "?_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
_MODEL_OPTIONS = "quantization", "kv_cache_quant", "tool_call_parser", "reasoning_parser"
# Every option counts as changing the answers, unless it is listed here.
_HASHED_ELSEWHERE = {"model", "revision", "adapter", "load_format", "seed", *_MODEL_OPTIONS}
_HARMLESS = {  # these change an answer by rounding at most
    "device", "dtype", "tensor_parallel_size", "attention_backend", "enforce_eager", "download_dir",
    "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kvcache_block_size",
    "num_kvcache_blocks", "num_state_copies", "enable_prefix_caching", "cache_aware",
    "shared_prefix_attention", "speculative_config",
}  # fmt: skip


def request_fingerprints(url: str, body: Json) -> dict[str, str]:
    """Spacing, nulls, 8.0 for 8, and the order of a body's or a message's own keys make no difference.

    The order of deeper keys does, since the model reads and writes a schema's properties in their order.
    """
    given = {name: value for name, value in sorted(plain_fields(body).items()) if name not in _IGNORED_FIELDS}
    if isinstance(messages := given.get("messages"), list):
        given["messages"] = [dict(sorted(m.items())) if isinstance(m, dict) else m for m in messages]
    return {"request": _hash_json([url, given]), "order": _hash_json(given, sort_keys=False)}


def command_fingerprints(config: EngineConfig, defaults: Defaults) -> dict[str, str]:
    values = {**defaults.sampling, "system": defaults.system, "seed": config.seed}
    names = {field.name for field in fields(config)} - _HASHED_ELSEWHERE - _HARMLESS
    return {
        "defaults": _hash_json({name: value for name, value in values.items() if value is not None}),
        "options": _hash_json(_changed_options(config, names)),
    }


def model_fingerprints(config: EngineConfig) -> dict[str, str]:
    """From all of the files' bytes: the folder may move, and a fine-tune may change only a few weights."""
    from nanovllm.models.loading.checkpoint import open_checkpoint  # it imports torch

    checkpoint = open_checkpoint(config)
    files = [path for name in _MODEL_FILES if (path := checkpoint.folder / name).is_file()]
    if adapter := checkpoint.adapter:
        files += [path for name in _ADAPTER_FILES if (path := adapter.file.parent / name).is_file()]
    with ThreadPoolExecutor(8) as threads:
        hashes = list(threads.map(_hash_file, [*files, *checkpoint.weight_files]))
    model = _hash_json([hashes, _changed_options(config, _MODEL_OPTIONS)])
    others = [_hash_file(path) for name in _PROCESSOR_FILES for path in sorted(checkpoint.folder.glob(name))]
    return {"model": model, "processor": _hash_json(others)}


def _changed_options(config: EngineConfig, names: Iterable[str]) -> Json:
    """Options at their defaults are left out, so that a release may add one."""
    return {name: value for name in names if (value := getattr(config, name)) != getattr(EngineConfig, name)}


def _hash_json(value: Any, sort_keys: bool = True) -> str:
    return xxh3_64_hexdigest(json.dumps(value, sort_keys=sort_keys).encode())


def _hash_file(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()

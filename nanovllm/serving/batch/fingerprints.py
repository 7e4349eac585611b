"""Hashes of what an answer depends on: its request, the defaults and the model.

They are stored in the records, so later releases must compute the same values.
"""

import json
from concurrent.futures import ThreadPoolExecutor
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
# The options that change an answer by more than rounding. The others may differ between two runs of a job.
_MODEL_OPTIONS = "quantization", "kv_cache_quant", "tool_call_parser", "reasoning_parser"


def request_fingerprint(url: str, body: Json) -> str:
    """Spacing, the order of keys, nulls and 8.0 for 8 make no difference."""
    fields = {name: value for name, value in plain_fields(body).items() if name not in _IGNORED_FIELDS}
    return _hash_json([url, fields])


def defaults_fingerprint(defaults: Defaults, seed: int | None) -> str:
    values = {**defaults.sampling, "system": defaults.system, "seed": seed}
    return _hash_json({name: value for name, value in values.items() if value is not None})


def model_fingerprint(config: EngineConfig) -> str:
    """From all of the files' bytes: the folder may move, and a fine-tune may change only a few weights."""
    from nanovllm.models.loading.checkpoint import open_checkpoint  # it imports torch

    checkpoint = open_checkpoint(config)
    files = [path for name in _MODEL_FILES if (path := checkpoint.folder / name).is_file()]
    if adapter := checkpoint.adapter:
        files += [path for name in _ADAPTER_FILES if (path := adapter.file.parent / name).is_file()]
    with ThreadPoolExecutor(8) as threads:
        hashes = list(threads.map(_hash_file, [*files, *checkpoint.weight_files]))
    # Options at their defaults are left out, so that a release may add one.
    values = {name: getattr(config, name) for name in _MODEL_OPTIONS}
    return _hash_json([hashes, {k: v for k, v in values.items() if v != getattr(EngineConfig, k)}])


def _hash_json(value: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _hash_file(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()

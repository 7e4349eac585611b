"""Finding a checkpoint, in a folder or on the hub, and reading its JSON files."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanovllm import checks
from nanovllm.config import EngineConfig
from nanovllm.models.config import ModelConfig, read_model_config
from nanovllm.models.loading.names import is_spare, plain_name
from nanovllm.models.quantization import check_option
from nanovllm.sampling_params import SamplingParams

MAX_JSON_BYTES = 64 << 20
_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = [
    "config.json", "generation_config.json", _INDEX, "*.jinja", "tokenizer.json", "tokenizer_config.json",
    "tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
]  # fmt: skip
_QUIET_SECONDS = 2  # before a download shows its progress bar


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: ModelConfig
    weight_files: list[Path]  # empty for dummy weights
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


def open_checkpoint(config: EngineConfig, with_weights: bool = True) -> Checkpoint:
    """Weights are fetched last, once the config is known to be one that we can run."""
    folder = Path(os.path.expanduser(config.model))
    on_hub = not folder.exists() and isinstance(config.model, str) and bool(_HUB_ID.fullmatch(config.model))
    if on_hub:
        folder = _download(str(config.model), config.revision, _SMALL_FILES)
    elif not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: give the one that holds the model's config.json")

    values = _read_json(folder / "config.json")
    generation_path = folder / "generation_config.json"
    generation = _read_json(generation_path) if generation_path.exists() else {}
    try:
        model = read_model_config(values)
    except ValueError as error:
        raise ValueError(f"{folder / 'config.json'}: {error}") from None
    check_option(config.quantization, model.quantization)
    eos_ids = _eos_ids(values, "config.json") | _eos_ids(generation, "generation_config.json")
    if isinstance(text_config := values.get("text_config"), dict):
        eos_ids |= _eos_ids(text_config, "config.json")
    sampling_defaults = _sampling_defaults(generation)

    files = []
    if with_weights and config.load_format != "dummy":
        shards = _shard_names(folder)
        if on_hub:  # a snapshot's folder is named after its commit
            _download(str(config.model), folder.name, shards or ["model*.safetensors"])
        files = _weight_files(folder, shards)
    return Checkpoint(folder, model, files, eos_ids, sampling_defaults)


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """A progress bar that appears after a delay, so that a model that is already cached shows none."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": _QUIET_SECONDS})

        def display(self, *args: Any, **options: Any) -> Any:
            return self.format_dict["elapsed"] >= _QUIET_SECONDS and super().display(*args, **options)

    try:
        folder = snapshot_download(
            hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=LateBar
        )
    except Exception as error:  # the hub's errors share no base class
        raise FileNotFoundError(
            f"{hub_id!r} is not a folder, and the Hugging Face hub did not provide it: {error}"
        ) from error
    return Path(folder)


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB")
    try:
        values = json.loads(path.read_bytes())  # given bytes, json copes with a BOM and with UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise checks.refuse(str(path), "a JSON object", values)
    return values


def _eos_ids(values: dict[str, Any], file: str) -> frozenset[int]:
    if (given := values.get("eos_token_id")) is None:
        return frozenset()
    ids = given if isinstance(given, list) else [given]
    return frozenset(checks.integer(f"{file}: 'eos_token_id'", id_, 0) for id_ in ids)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    values = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        SamplingParams(**values)
    except ValueError as error:
        raise ValueError(f"generation_config.json: {error}") from None
    return values


def _shard_names(folder: Path) -> list[str]:
    if not (folder / _INDEX).exists():
        return []
    weight_map = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(file, str) and Path(file).name == file for file in weight_map.values()
    ):
        raise ValueError(f"{folder / _INDEX}: 'weight_map' must map each tensor to a file in the same folder")
    return sorted({file for name, file in weight_map.items() if not is_spare(plain_name(name))})


def _weight_files(folder: Path, shards: list[str]) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    files = [folder / name for name in shards] or sorted(folder.glob("*.safetensors"))
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{folder} lacks the shard {file.name}")
    if not files:
        raise FileNotFoundError(
            f"{folder} has no .safetensors weights. Pickled ones (.bin, .pt) are not supported, since "
            "loading them can run code. For random weights, use load_format='dummy'."
        )
    return files

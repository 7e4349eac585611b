"""Opens a checkpoint: its config, its weight files, and any adapter that goes on top of them."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nanovllm.log import logger
from nanovllm.models.config import ModelConfig
from nanovllm.models.families import check_overrides, read_model_config, with_overrides
from nanovllm.models.fields import Fields, naming
from nanovllm.models.loading.adapters import Adapter, read_adapter
from nanovllm.models.loading.files import CONFIG_FILE, TOKENIZER_FILES, Files
from nanovllm.models.loading.merging import MergedTensors
from nanovllm.models.loading.names import EMBEDDING, LM_HEAD
from nanovllm.models.loading.tensors import META, RandomTensors, StoredTensors, Tensors
from nanovllm.models.pooling import Pooling, read_pooling
from nanovllm.models.quantization import check_option
from nanovllm.models.vision.processors import Vision, read_vision
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.sampling_params import SamplingParams

# In transformers these bar or force tokens too.
_UNAPPLIED = "bad_words_ids", "begin_suppress_tokens", "no_repeat_ngram_size", "sequence_bias", "stop_strings"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: ModelConfig
    weight_files: list[Path]  # empty for dummy weights
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    adapter: Adapter | None
    generation_config: dict[str, Any]  # as it is in the file
    options: EngineConfig  # that it was opened with
    pooling: Pooling
    vision: Vision | str  # a text says why it takes no images
    draft: "Checkpoint | None" = None  # speculative_config's model

    @property
    def tokenizer_folder(self) -> Path:
        """The adapter's, if a tokenizer was saved with it."""
        folder = self.adapter.file.parent if self.adapter else self.folder
        return folder if any((folder / name).is_file() for name in TOKENIZER_FILES) else self.folder

    def tensors(self, device: torch.device, for_update: bool = False) -> Tensors:
        # Tied matrices are stored once. But an adapter may change only one, and an engine may hold two.
        twins = (EMBEDDING, LM_HEAD) if self.model.tied_embeddings and (self.adapter or for_update) else ()
        base = StoredTensors(self.weight_files, device, twins) if self.weight_files else RandomTensors(device)
        return MergedTensors(base, self.adapter, self.adapter.tensors(), self.model) if self.adapter else base


def open_checkpoint(config: EngineConfig, with_weights: bool = True, base: Path | None = None) -> Checkpoint:
    """Weights are fetched last, once the config is known to be one that we can run.

    If `config.model` is only an adapter, it goes onto `base`, or else onto the model that it names.
    """
    files, adapter_files = _find_files(config, base)
    stored, generation = files.json("config.json"), files.json("generation_config.json", is_optional=True)
    with naming(f"{files.folder / 'config.json'}{' with hf_overrides' if config.hf_overrides else ''}"):
        values = with_overrides(stored, config.hf_overrides or {})
        model = read_model_config(values, config.max_model_len)
        check_overrides(stored, config.hf_overrides or {}, config.max_model_len)
        eos_ids = _token_ids(values) | _token_ids(Fields(values).section("text_config").values)
    with naming(files.folder / "generation_config.json"):
        eos_ids, defaults = eos_ids | _token_ids(generation), _sampling_defaults(generation)
        model = replace(model, suppressed_ids=_token_ids(generation, "suppress_tokens"))
    check_option(config.quantization, model.quantization)

    adapter = None
    if adapter_files:
        if model.quantization and model.quantization.method != "mxfp4":  # that format has only experts
            raise ValueError(
                f"an adapter cannot be merged into {files.folder}, whose weights are quantized. Give the "
                "unquantized model and adapter=, with quantization='fp8' to save memory."
            )
        adapter = read_adapter(adapter_files)
        if with_weights:
            adapter_files.adapter_weights()
            model = adapter.change_config(model)
    also = ("mtp.",) if (config.speculative_config or {}).get("method") == "mtp" else ()
    vision, has_files = read_vision(files, values, config), with_weights and config.load_format != "dummy"
    weight_files = files.weights(also, isinstance(vision, Vision)) if has_files else []
    if weight_files and files.has("modules.json") and not model.tied_embeddings:  # an embedding model
        model = replace(model, has_lm_head=LM_HEAD in StoredTensors(weight_files, META))
    pooling = read_pooling(files, values, len(model.labels))
    return Checkpoint(
        files.folder, model, weight_files, eos_ids, defaults, adapter, generation, config, pooling, vision
    )


def _find_files(config: EngineConfig, base: Path | None) -> tuple[Files, Files | None]:
    """The base model's files, and the adapter's. `config.model` may hold either, or both."""
    find = partial(Files, download_dir=config.download_dir)
    files = find(config.model, config.revision)
    if not files.has(CONFIG_FILE):
        return files, find(config.adapter) if config.adapter else None
    if config.adapter and find(config.adapter).folder.resolve() != files.folder.resolve():
        raise ValueError(
            f"{files.folder} holds an adapter already, and only one can be merged: drop adapter="
        )
    if files.has("config.json") and files.has_weights():  # some trainers save config.json with an adapter
        return files, files
    if base:
        return find(base), files
    values, where = files.json(CONFIG_FILE), files.folder / CONFIG_FILE
    name, revision = values.get("base_model_name_or_path"), values.get("revision")
    advice = f"Give the base model yourself: LLM(base, adapter={str(config.model)!r})"
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise ValueError(f"{where} names no model in 'base_model_name_or_path'. {advice}")
    try:
        named = find(name, revision)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{where} names a base model that is missing: {error}. {advice}") from None
    if named.has(CONFIG_FILE):
        raise ValueError(f"{where} names a base model that holds an adapter too. {advice}")
    return named, files


def _token_ids(values: dict[str, Any], key: str = "eos_token_id") -> frozenset[int]:
    """The key may hold one id, or a list of them."""
    given = Fields(values).get(key, [])
    ids = given if isinstance(given, list) else [given]
    return frozenset(checks.integer(repr(key), id_, 0) for id_ in ids)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    values = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    SamplingParams(**values)  # it checks them
    if ignored := [name for name in _UNAPPLIED if generation.get(name)]:
        logger.warning("generation_config.json sets %s, which the engine does not apply", ", ".join(ignored))
    return values

"""Reads a PEFT LoRA adapter, from its files or from a model in memory. merging.py applies it.

For a matrix W, LoRA trains two thin matrices A and B, and the model computes with W + scale * B @ A.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.fields import FACTOR_RANGE, Fields, naming
from nanovllm.models.loading.files import CONFIG_FILE, WEIGHTS_FILE, Files
from nanovllm.models.loading.names import EMBEDDING, plain_name
from nanovllm.models.loading.tensors import open_safetensors
from nanovllm.options import checks

_APPLIED = {
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights",
    "lora_bias", "trainable_token_indices", "target_parameters",
}  # fmt: skip
# These affect only training, or say which tensors the adapter has, which its file shows too.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core",
    "modules_to_save", "peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules",
    "task_type", "use_dora", "velora_config", "corda_config", "loftq_config", "lora_ga_config",
}  # fmt: skip
# The last two take A and B out of the base model's weights, and loading repeats that. The ways that are not
# listed do so with data or with random numbers, which cannot be repeated.
_INITS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora"
# An adapter's tensor in a model: the module, the kind of tensor, the adapter's name, and perhaps ".weight".
_IN_MEMORY = re.compile(r"(.+?)\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)(\..+)?")


@dataclass(frozen=True)
class Adapter:
    file: Path  # for a model in memory, only a name for errors
    rank: int
    alpha: float
    rank_stabilized: bool  # rsLoRA
    # Exceptions to `rank` and `alpha`, for the modules whose names match. The first match counts.
    ranks: dict[re.Pattern[str], int]
    alphas: dict[re.Pattern[str], float]
    init: bool | str
    has_biases: bool  # B has a bias
    has_parameters: bool  # it changes single parameters, such as stacked experts, and not only modules
    tokens: dict[str, list[int]]  # by the end of an embedding's name: the rows that were trained whole
    scales: Mapping[str, float] = field(default_factory=dict)  # a model in memory knows each module's

    def rank_and_scale(self, path: str, parameter: str = "") -> tuple[int, float]:
        """`path` is that of the module in training. PEFT's patterns see it without PEFT's own wrappers."""
        name = f"{path}.{parameter}".strip(".").split("base_model.model.")[-1].replace(".base_layer", "")
        rank = next((rank for pattern, rank in self.ranks.items() if pattern.match(name)), self.rank)
        alpha = next((alpha for pattern, alpha in self.alphas.items() if pattern.match(name)), self.alpha)
        return rank, self.scales.get(path, alpha / (math.sqrt(rank) if self.rank_stabilized else rank))

    def trained_rows(self, module: str, count: int) -> list[int]:
        """A head that is tied to the embedding has the embedding's."""
        named = (rows for name, rows in self.tokens.items() if module.endswith(name))
        rows = next(named, None) or next(iter(self.tokens.values()), [])
        checks.integer("each of 'trainable_token_indices'", max(rows, default=0), 0, count - 1)
        return rows

    def tensors(self) -> dict[str, Tensor]:
        """Those of its file, by their stored names."""
        stored = open_safetensors(self.file)
        return {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118 (not a dict)

    def change_config(self, model: ModelConfig) -> ModelConfig:
        """Training may have added biases, and tokens."""
        if self.has_biases:
            model = replace(model, qkv_bias=True, out_bias=True, mlp_bias=True)
        sizes = [len(tensor) for key, tensor in self.tensors().items() if plain_name(key) == EMBEDDING]
        return replace(model, vocab_size=sizes[0]) if sizes else model


def read_adapter(files: Files) -> Adapter:
    values = files.json(CONFIG_FILE)
    with naming(files.folder / CONFIG_FILE):
        return _read_settings(files.folder / WEIGHTS_FILE, Fields(values))


def split_model(model: Any) -> tuple[dict[str, Tensor], list[tuple[Adapter, dict[str, Tensor]]]]:
    """A torch module's own tensors, and each adapter that it now applies, with the tensors it would save.

    PEFT's get_peft_model_state_dict would take longer than all the rest of an update.
    """
    base: dict[str, Tensor] = {}
    saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
    modules = dict(model.named_modules())
    scalings = {path: module.scaling for path, module in modules.items() if "lora_A" in module._modules}
    for key, tensor in model.state_dict().items():
        if key.endswith((".absmax", ".SCB")):
            raise ValueError("bitsandbytes has quantized the model's weights: give its adapter's folder")
        if not (match := _IN_MEMORY.fullmatch(key)):
            base[key] = tensor
            continue
        path, kind, name, rest = match.groups("")
        wrapper = modules[path]
        # A merged adapter is in the base model's weights already.
        is_off = wrapper.disable_adapters or (path in scalings and wrapper.merged)
        if name in wrapper.active_adapters and not is_off:
            endings = {"modules_to_save": rest, "lora_magnitude_vector": f".{kind}"}
            saved[name][path + endings.get(kind, f".{kind}{rest}")] = tensor
    adapters = []
    configs: Any = next((each.peft_config for each in modules.values() if hasattr(each, "peft_config")), {})
    for name, config in configs.items():
        # Whatever the initialization took out of the base model's weights is already gone from them.
        settings = Fields({**config.to_dict(), "init_lora_weights": True})
        scales = {path: scaling[name] for path, scaling in scalings.items() if name in scaling}
        adapter = _read_settings(Path(f"adapter {name}"), settings)
        adapters.append((replace(adapter, scales=scales), saved[name]))
    return base, adapters


def _read_settings(file: Path, fields: Fields) -> Adapter:
    """A setting that we do not apply is an error."""
    for key, only in ("peft_type", "LORA"), ("task_type", "CAUSAL_LM"):
        if fields.get(key, only) != only:
            raise checks.refuse(fields.name(key), repr(only), fields.get(key))
    for key, value in fields.values.items():
        if value and key not in _APPLIED | _HARMLESS:
            raise ValueError(f"{key!r} is not supported. Save the model after peft's merge_and_unload()")
    ranks, alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
    tokens = fields.get("trainable_token_indices", {})
    tokens = {"embed_tokens": tokens} if isinstance(tokens, list) else tokens
    return Adapter(
        file,
        fields.size("r", 8),
        checks.number("'lora_alpha'", fields.get("lora_alpha", 8), 0, FACTOR_RANGE[1]),
        fields.flag("use_rslora"),
        ranks={_module_pattern(key): ranks.size(key) for key in ranks.values},
        alphas={_module_pattern(key): alphas.positive(key) for key in alphas.values},
        init=fields.choice("init_lora_weights", _INITS, True),
        has_biases=fields.flag("lora_bias"),
        has_parameters=bool(fields.get("target_parameters")),
        tokens=checks.parse("'trainable_token_indices'", tokens, dict[str, list[checks.Count]]),
    )


def _module_pattern(key: str) -> re.Pattern[str]:
    """A key must match the end of a module's name, from a dot or from the start."""
    return checks.parse(f"the pattern {key!r}", rf"(?:.*\.)?(?:{key})$", re.Pattern[str])

"""Merges a PEFT LoRA adapter into a checkpoint's tensors, as they are read.

For a matrix W, LoRA trains two thin matrices A and B, and the model computes with W + scale * B @ A.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanovllm.models.fields import FACTOR_RANGE, Fields
from nanovllm.models.loading.tensors import Index, StoredTensors, Tensors
from nanovllm.options import checks

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_APPLIED = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
}
# These affect only training, or say which tensors the adapter has, which its file shows too.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core",
    "modules_to_save", "peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules",
    "task_type", "use_dora",
}  # fmt: skip
# The other ways to initialize an adapter, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal"


@dataclass(frozen=True)
class Adapter:
    file: Path
    rank: int
    alpha: float
    rank_stabilized: bool  # rsLoRA
    # Exceptions to `rank` and `alpha`, for the modules whose names match. The first match counts.
    ranks: dict[re.Pattern[str], int]
    alphas: dict[re.Pattern[str], float]

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = next((rank for pattern, rank in self.ranks.items() if pattern.match(module)), self.rank)
        alpha = next((alpha for pattern, alpha in self.alphas.items() if pattern.match(module)), self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.rank_stabilized else rank)


def read_adapter(folder: Path, values: dict[str, Any]) -> Adapter:
    """`values` are those of the folder's adapter_config.json. A setting that we do not apply is an error."""
    try:
        return _read_settings(folder / WEIGHTS_FILE, Fields(values))
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG_FILE}: {error}") from None


def _read_settings(file: Path, fields: Fields) -> Adapter:
    fields.choice("peft_type", ("LORA",))
    fields.choice("task_type", ("CAUSAL_LM",), "CAUSAL_LM")
    fields.choice("init_lora_weights", _PLAIN_INITS, True)
    for key, value in fields.values.items():
        if value and key not in _APPLIED | _HARMLESS:
            raise ValueError(f"{key!r} is not supported. Save the model after peft's merge_and_unload()")
    ranks, alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
    return Adapter(
        file,
        fields.size("r", 8),
        checks.number("'lora_alpha'", fields.get("lora_alpha", 8), 0, FACTOR_RANGE[1]),
        fields.flag("use_rslora"),
        ranks={_module_pattern(key): ranks.size(key) for key in ranks.values},
        alphas={_module_pattern(key): alphas.positive(key) for key in alphas.values},
    )


def _module_pattern(key: str) -> re.Pattern[str]:
    """A key must match the end of a module's name, from a dot or from the start."""
    try:
        return re.compile(rf"(?:.*\.)?(?:{key})$")
    except re.error as error:
        raise ValueError(f"the pattern {key!r} is not a regular expression: {error}") from None


class MergedTensors:
    """The tensors of `base`, with the adapter's changes. Those that the adapter holds whole replace them."""

    def __init__(self, base: Tensors, adapter: Adapter, tied_embeddings: bool) -> None:
        self.device = base.device
        self._base, self._adapter = base, adapter
        self._own = StoredTensors([adapter.file], base.device)
        # An adapter may change only one of two tied matrices. So both must be there, though one is stored.
        self._stand_ins: dict[str, str] = {}
        if tied_embeddings and (self._changes(_EMBEDDING) or self._changes(_LM_HEAD)):
            pairs = (_EMBEDDING, _LM_HEAD), (_LM_HEAD, _EMBEDDING)
            self._stand_ins = {name: other for name, other in pairs if name not in base}

    def __contains__(self, name: str) -> bool:
        return name in self._base or name in self._stand_ins

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        base_name = self._stand_ins.get(name, name)
        if not self._changes(name):
            return self._base.read(base_name, shape, index, dtype)
        if not (a_name := self._a_name(name)):
            self._base.read(base_name, shape, index, dtype)  # the base must have the tensor that is replaced
            return self._read_own(name, shape, index, dtype)
        rows = index[:1]  # all their columns, because DoRA needs the length of each row
        values = self._base.read(base_name, shape, rows, torch.float32)
        if name in self._own:
            values = self._read_own(name, shape, rows)
        values = self._merge(values, name.removesuffix(".weight"), a_name, shape, rows)
        return values[(slice(None), *index[1:])].to(dtype).contiguous()

    def check_all_read(self) -> None:
        self._base.check_all_read()
        with self._naming_the_adapter():
            self._own.check_all_read()

    def _changes(self, name: str) -> bool:
        return name in self._own or self._a_name(name) is not None

    def _a_name(self, name: str) -> str | None:
        """The name of LoRA's A for this tensor, if it has one."""
        module, _, kind = name.rpartition(".")
        names = f"{module}.lora_A.weight", f"{module}.lora_embedding_A"
        return next((each for each in names if kind == "weight" and each in self._own), None)

    def _merge(self, weight: Tensor, module: str, a_name: str, shape: tuple[int, ...], rows: Index) -> Tensor:
        if len(shape) != 2:
            raise ValueError(f"the adapter changes {module}, which is not a linear layer or an embedding")
        height, width = shape
        # The patterns refer to the name that the module had in training.
        trained_as = self._own.stored_name(a_name).removeprefix("base_model.model.").rpartition(".lora_")[0]
        rank, scale = self._adapter.rank_and_scale(trained_as)
        magnitudes = f"{module}.lora_magnitude_vector"
        if a_name.endswith("lora_embedding_A"):  # an embedding's rows are its inputs, so all is transposed
            if magnitudes in self._own:
                raise ValueError("'use_dora' is not supported for an embedding")
            left = self._read_own(a_name, (rank, height)).T[rows]
            right = self._read_own(f"{module}.lora_embedding_B", (width, rank)).T
        else:
            left = self._read_own(f"{module}.lora_B.weight", (height, rank))[rows]
            right = self._read_own(a_name, (rank, width))
        weight = weight.addmm_(left, right, alpha=scale)
        if magnitudes in self._own:  # DoRA trains the length of each row by itself
            weight *= (self._read_own(magnitudes, (height,))[rows] / weight.norm(dim=1))[:, None]
        return weight

    def _read_own(
        self, name: str, shape: tuple[int, ...], index: Index = (), dtype: torch.dtype = torch.float32
    ) -> Tensor:
        with self._naming_the_adapter():
            return self._own.read(name, shape, index, dtype)

    @contextmanager
    def _naming_the_adapter(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self._adapter.file} does not fit the model: {error}") from None

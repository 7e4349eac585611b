"""Checks what a caller gives to `update_weights`: a folder, or tensors in memory. Nothing is written here."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.models.loading.names import is_redundant, is_spare, likely_cause, plain_name, some_of
from nanovllm.models.loading.tensors import Index
from nanovllm.models.loading.writer import Writer
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig

_SCALE_SUFFIXES = "_scale_inv", "_scale"  # after the name of an FP8 matrix
_META = torch.device("meta")
# The fields of ModelConfig that may differ between the engine and a folder of new weights.
_FREE_FIELDS = {
    "dtype", "quantization", "max_positions", "limited_by", "tied_embeddings", "rope",
}  # fmt: skip


class Group(NamedTuple):
    """What is written in one go: a weight, and its scales if it is given in FP8."""

    name: str
    tensors: dict[str, tuple[torch.Size, torch.dtype]]  # empty if they are read from files


class Update(NamedTuple):
    """It has been checked. The values are in either `checkpoint` or `given`."""

    groups: list[Group]
    checkpoint: Checkpoint | None
    given: dict[str, Tensor]


def check_updatable(checkpoint: Checkpoint, action: str) -> None:
    if (stored := checkpoint.model.quantization) and stored.is_4_bit:
        raise ValueError(
            f"{action} is not supported for 4-bit weights, which {checkpoint.folder} has ({stored.method})"
        )


def plan_update(source: Any, writer: Writer, loaded: Checkpoint) -> Update:
    check_updatable(loaded, "update_weights")
    if isinstance(source, str | os.PathLike):
        checkpoint = open_checkpoint(EngineConfig(source))
        check_updatable(checkpoint, "update_weights")
        _check_same_model(checkpoint, loaded.model)
        names = writer.check(checkpoint.tensors(torch.device("cpu")), checkpoint.tensors(_META))
        return Update([Group(name, {}) for name in names], checkpoint, {})

    given = _by_plain_name(source)
    for device in {tensor.device for tensor in given.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # the engine reads them on another stream
    groups = []
    for name in writer.check(GivenTensors(given, writer.device), GivenTensors(given, _META)):
        members = filter(given.__contains__, [name, *(name + suffix for suffix in _SCALE_SUFFIXES)])
        groups.append(Group(name, {each: (given[each].shape, given[each].dtype) for each in members}))
    return Update(groups, None, given)


def _check_same_model(checkpoint: Checkpoint, old: ModelConfig) -> None:
    """Shapes do not show all differences: the same weights mean another model under another RoPE base."""
    new = checkpoint.model
    names = [field.name for field in fields(old) if field.name not in _FREE_FIELDS]
    changed = [name for name in names if getattr(old, name) != getattr(new, name)]
    if not all(np.array_equal(value, getattr(new.rope, key)) for key, value in _rotation(old).items()):
        changed.append("RoPE settings")
    if changed:
        raise ValueError(
            f"the model in {checkpoint.folder} differs from the engine's in its {some_of(changed)}. An "
            "update changes only weights: create a new LLM."
        )


def _rotation(model: ModelConfig) -> dict[str, Any]:
    return {key: value for key, value in vars(model.rope).items() if key != "max_positions"}


def _by_plain_name(source: Any) -> dict[str, Tensor]:
    """`source` is what the caller gave: a mapping, or an iterable of (name, tensor)."""
    pairs = source.items() if isinstance(source, Mapping) else source
    if not isinstance(pairs, Iterable) or isinstance(source, torch.nn.Module | Tensor):
        expected = "a folder, a mapping, or pairs of a name and a tensor such as model.named_parameters()"
        raise checks.refuse("the weights", expected, type(source))
    tensors: dict[str, Tensor] = {}
    for pair in pairs:
        match pair:
            case (str(name), Tensor() as tensor):
                pass
            case _:
                raise checks.refuse("each weight", "a pair of a name and a tensor", pair)
        if hasattr(tensor, "full_tensor"):
            raise ValueError(f"the tensor {name} is a DTensor: give its full_tensor()")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"the tensor {name} must be dense and hold values, so not be on the meta device")
        if tensors.setdefault(plain_name(name), tensor) is not tensor:
            raise ValueError(f"the tensor {plain_name(name)} is given twice")
    if not tensors:
        raise ValueError("no weights were given. Was an iterator such as named_parameters() used up before?")
    return {name: tensor.detach() for name, tensor in tensors.items()}


class GivenTensors:
    """Tensors in memory. A read is not a copy, unless the device or the dtype differs."""

    def __init__(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        self.device, self._tensors, self._unread = device, tensors, set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise ValueError(f"the tensor {name} has shape {list(tensor.shape)}, but must have {list(shape)}")
        if not tensor.is_floating_point():
            raise ValueError(f"the tensor {name} is {tensor.dtype}, but must have a float type")
        if tensor.dtype != dtype and 1 in (tensor.itemsize, dtype.itemsize):
            raise ValueError(
                f"the tensor {name} is {tensor.dtype}. Only float8_e4m3fn has a scale, and it needs one in "
                f"the same call: {name}_scale_inv or {name}_scale"
            )
        self._unread.discard(name)
        return tensor[index].to(self.device, dtype)

    def check_all_read(self) -> None:
        if unknown := sorted(name for name in self._unread if not (is_redundant(name) or is_spare(name))):
            raise ValueError(f"the model has no weight named {some_of(unknown)}{likely_cause(unknown)}")

"""Checks what a caller gives to `update_weights`: a folder, a model, or tensors. Nothing is written here."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.adapters import split_model
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.models.loading.formats import scales_name
from nanovllm.models.loading.merging import MergedTensors
from nanovllm.models.loading.names import plain_name, some_of
from nanovllm.models.loading.tensors import META, GivenTensors, Shape, Tensors
from nanovllm.models.loading.writer import Writer
from nanovllm.options import checks

# The fields of ModelConfig that may differ between the engine and a folder of new weights.
_FREE_FIELDS = {"dtype", "quantization", "max_positions", "limited_by", "tied_embeddings", "suppressed_ids"}


class WeightGroup(NamedTuple):
    """What is written in one go: a weight, and its scales if it is given in FP8."""

    name: str
    tensors: dict[str, tuple[Shape, torch.dtype]]  # as rank 0 sends them; empty if they are read from files


class WeightUpdate(NamedTuple):
    """It has been checked. The values are in either `checkpoint` or `given`."""

    groups: list[WeightGroup]
    checkpoint: Checkpoint | None = None
    given: Tensors | None = None


def check_updatable(checkpoint: Checkpoint, action: str) -> None:
    if (stored := checkpoint.model.quantization) and stored.is_4_bit:
        raise ValueError(
            f"{action} is not supported for 4-bit weights, which {checkpoint.folder} has ({stored.method})"
        )


def plan_update(source: Any, writer: Writer, loaded: Checkpoint) -> WeightUpdate:
    check_updatable(loaded, "update_weights")
    if isinstance(source, str | os.PathLike):
        own: Any = {"revision": None, "adapter": None, "quantization": None, "load_format": "auto"}
        checkpoint = open_checkpoint(replace(loaded.options, model=source, **own), base=loaded.folder)
        check_updatable(checkpoint, "update_weights")
        _check_same_model(checkpoint, loaded.model)
        stored, shapes = (checkpoint.tensors(to, for_update=True) for to in (torch.device("cpu"), META))
        names = writer.check(stored, shapes, loaded.model)
        return WeightUpdate([WeightGroup(name, {}) for name in names], checkpoint)

    source, adapters = split_model(source) if isinstance(source, torch.nn.Module) else (source, [])
    tensors = _by_plain_name(source)
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # the engine reads them on another stream

    def read_to(device: torch.device) -> Tensors:
        merged: Tensors = GivenTensors(tensors, device)
        for adapter, own in adapters:
            merged = MergedTensors(merged, adapter, own, loaded.model)
        return merged

    def as_sent(name: str) -> tuple[Shape, torch.dtype]:
        return given.shape_of(name) or (), torch.float32 if adapters else tensors[name].dtype

    given = read_to(writer.device)
    groups = [
        WeightGroup(name, {each: as_sent(each) for each in (name, scales_name(given, name)) if each})
        for name in writer.check(given, read_to(META), loaded.model)
    ]
    return WeightUpdate(groups, given=given)


def _check_same_model(checkpoint: Checkpoint, old: ModelConfig) -> None:
    """Shapes do not show all differences: the same weights mean another model under another RoPE base."""
    names = [field.name for field in fields(old) if field.name not in _FREE_FIELDS]
    if changed := [name for name in names if getattr(old, name) != getattr(checkpoint.model, name)]:
        raise ValueError(
            f"the model in {checkpoint.folder} differs from the engine's in its {some_of(changed)}. An "
            "update changes only weights: create a new LLM."
        )


def _by_plain_name(source: Any) -> dict[str, Tensor]:
    """`source` is what the caller gave: a mapping, or an iterable of (name, tensor)."""
    pairs = source.items() if isinstance(source, Mapping) else source
    if not isinstance(pairs, Iterable) or isinstance(source, Tensor):
        expected = "a folder, a model, a mapping, or pairs of a name and a tensor"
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

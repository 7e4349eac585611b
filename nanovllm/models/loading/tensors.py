"""Where tensors come from: memory, safetensors files, or a seeded generator."""

import heapq
from collections.abc import Collection, Iterable, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh32_intdigest

from nanovllm.log import logger
from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.names import is_spare, likely_cause, plain_name, some_of, without_redundant

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]
ALL = slice(None)
META = torch.device("meta")  # its tensors have shapes and dtypes, but no values and no memory

_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
# The types that a tensor may have, by the type that is asked for. Integers are packed codes or indices.
_READABLE = {
    torch.float8_e4m3fn: (torch.float8_e4m3fn,), torch.int32: (torch.int32,),
    torch.int64: (torch.int64, torch.int32), torch.uint8: (torch.uint8,),
}  # fmt: skip
_REMAP_AFTER = 128 << 20  # the files are closed and opened again after this many bytes


class Tensors:
    """Tensors by their plain names (see names.py), which are read to `device`."""

    device: torch.device

    def __contains__(self, name: str) -> bool:
        return self.shape_of(name) is not None

    def shape_of(self, name: str) -> Shape | None:
        """None if no such tensor is stored."""
        return None

    def read(self, name: str, shape: Shape, index: Index, dtype: torch.dtype) -> Tensor:
        """`tensor[index]` in `dtype`. `shape` is what the whole tensor must have."""
        raise NotImplementedError

    def check_all_read(self, model: ModelConfig) -> None:
        """Raise if a tensor was never read, unless it is known to be of no use to `model`."""


class Part(NamedTuple):
    """The part of a checkpoint's tensor that this rank needs for one weight."""

    name: str
    shape: Shape  # of the whole tensor
    rows: slice = ALL
    columns: slice = ALL
    expert: int | None = None  # only if the tensor is [experts, rows, columns]
    alias: "Part | None" = None  # where other checkpoints keep the same values
    is_transposed: bool = False  # an expert's matrix is stored as [columns, rows], unlike `shape`

    @property
    def selection(self) -> Index:
        if self.expert is not None:
            return self.expert, self.rows, self.columns
        return (self.rows, self.columns)[: len(self.shape)]

    @property
    def height(self) -> int:
        return len(range(self.shape[0 if self.expert is None else 1])[self.rows])

    def as_in(self, tensors: Tensors) -> "Part":
        """This part, or its alias if that is what `tensors` has."""
        return self.alias if self.alias and self.name not in tensors and self.alias.name in tensors else self

    def read(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        if self.is_transposed:
            (count, height, width), (expert, rows, columns) = self.shape, self.selection
            stored = tensors.read(self.name, (count, width, height), (expert, columns, rows), dtype)
            return stored.T.contiguous()
        return tensors.read(self.name, self.shape, self.selection, dtype)


def read_scales(tensors: Tensors, name: str, shapes: list[Shape]) -> Tensor:
    """The whole tensor in fp32. It may have any of `shapes`; if it has none, the error is about the first."""
    shape = next((shape for shape in shapes if shape == tensors.shape_of(name)), shapes[0])
    return tensors.read(name, shape, (), torch.float32)


class GivenTensors(Tensors):
    """Tensors in memory, by their plain names. A read is no copy, unless the device or the dtype differs."""

    _copies = False

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.device, self._tensors = device, tensors
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._unread = set(tensors)

    def shape_of(self, name: str) -> Shape | None:
        return self._shapes.get(name)

    def read(self, name: str, shape: Shape, index: Index, dtype: torch.dtype) -> Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint lacks the tensor {name}{self._closest_to(name)}")
        whole = self._whole(name)
        if ".experts." in name and whole.ndim == 3 and whole.shape != shape == whole.mT.shape:
            whole = whole.mT  # as Qwen3-VL's were published
        if whole.shape != shape:
            raise ValueError(f"the tensor {name} has shape {list(whole.shape)}, but must have {list(shape)}")
        if whole.dtype not in _READABLE.get(dtype, _FLOATS):
            if whole.dtype == torch.float8_e4m3fn:
                raise ValueError(f"the FP8 tensor {name} has no scale: {name}_scale_inv or {name}_scale")
            expected = "a float type" if dtype in _FLOATS else f"the type {dtype}"
            raise ValueError(f"the tensor {name} is {whole.dtype}, but must have {expected}")
        self._unread.discard(name)
        return whole[index].to(self.device, dtype, copy=self._copies, memory_format=torch.contiguous_format)

    def check_all_read(self, model: ModelConfig) -> None:
        unread = sorted(name for name in without_redundant(self._unread, model) if not self._is_filler(name))
        if surplus := [name for name in unread if not is_spare(name)]:
            raise ValueError(f"the model has no place for {some_of(surplus)}{likely_cause(surplus)}")
        if unread and self.device != META:
            logger.info("passing over %s, which generating text does not need", some_of(unread))

    def _whole(self, name: str) -> Tensor:
        return self._tensors[name]

    def _is_filler(self, name: str) -> bool:
        """AutoGPTQ gives every matrix a bias, which is all zeros if the model has none."""
        module, _, kind = name.rpartition(".")
        return kind == "bias" and f"{module}.qweight" in self and not self._whole(name).any()

    def _closest_to(self, name: str) -> str:
        """For a message: the unread tensors that have the most words in common with `name`."""
        words = set(name.split("."))
        closest = heapq.nlargest(3, sorted(self._unread), lambda other: len(words & set(other.split("."))))
        return f". The closest that it has are {some_of(closest)}" if closest else ""


class StoredTensors(GivenTensors):
    """Tensors in safetensors files, which are mapped into memory. Only the part that is read is loaded."""

    _copies = True  # the model must stay valid if a file is later changed or deleted

    def __init__(self, files: Iterable[Path], device: torch.device, twins: Collection[str] = ()) -> None:
        """If only one of the two `twins` is stored, it is read under both names."""
        super().__init__({}, device)
        self._place_of: dict[str, tuple[Path, str]] = {}  # the file, and the tensor's name in it
        self._open: dict[Path, Any] = {}
        self._bytes_mapped = 0
        for file in files:
            handle = self._open[file] = open_safetensors(file)
            for key in handle.keys():  # noqa: SIM118 (not a dict)
                if first := self._place_of.get(name := plain_name(key)):
                    raise ValueError(f"the tensor {name} is in both {first[0].name} and {file.name}")
                self._place_of[name], self._shapes[name] = (file, key), (*handle.get_slice(key).get_shape(),)
        self._unread = set(self._place_of)
        for name, other in permutations(twins, 2):
            if name not in self and other in self:
                self._place_of[name], self._shapes[name] = self._place_of[other], self._shapes[other]

    def read(self, name: str, shape: Shape, index: Index, dtype: torch.dtype) -> Tensor:
        part = super().read(name, shape, index, dtype)
        if self.device != META:  # whole rows are loaded, even for some columns
            self._bytes_mapped += part.nbytes * (shape[-1] // max(part.shape[-1], 1) if shape else 1)
        if self._bytes_mapped > _REMAP_AFTER:  # a file's loaded pages count as our memory while it is open
            self._open, self._bytes_mapped = {}, 0
        return part

    def _whole(self, name: str) -> Tensor:
        file, key = self._place_of[name]
        if file not in self._open:
            self._open[file] = open_safetensors(file)
        return self._open[file].get_tensor(key)


def open_safetensors(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot read {file}, which may be an unfinished download: {error}") from None


class RandomTensors(Tensors):
    """Dummy weights: norms are 1, and the rest N(0, 0.02). A tensor's name seeds it, so ranks agree."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def read(self, name: str, shape: Shape, index: Index, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(shape, dtype=dtype, device=self.device)
        if whole.is_meta:
            return whole[index]
        if name.endswith("norm.weight"):
            return whole.fill_(1)[index]
        generator = torch.Generator(self.device).manual_seed(xxh32_intdigest(name.encode()))
        if dtype == torch.uint8:  # MXFP4's scales, which are 2**-7 here, or its codes
            whole.random_(*(120, 121) if name.endswith("_scales") else (0, 256), generator=generator)
        else:
            whole.normal_(0, 0.02, generator=generator)
        part = whole[index]
        return part if part.numel() == whole.numel() else part.clone(memory_format=torch.contiguous_format)

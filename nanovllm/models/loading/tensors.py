"""Where tensors come from: safetensors files, a seeded generator, or only their shapes."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh32_intdigest

from nanovllm.log import logger
from nanovllm.models.loading.names import is_redundant, is_spare, likely_cause, plain_name, some_of

Index = tuple[int | slice, ...]
ALL = slice(None)

_FLOAT_TYPES = "F64", "F32", "F16", "BF16", "F8_E4M3"
_INTEGER_TYPES = {torch.int32: ("I32",), torch.int64: ("I64", "I32")}  # for packed codes, and for indices
_REMAP_AFTER = 128 << 20  # the files are closed and opened again after this many bytes


class Tensors(Protocol):
    """Tensors by their plain names (see names.py)."""

    device: torch.device

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        """`tensor[index]` in `dtype`, on `device`. `shape` is what the whole tensor must have."""

    def check_all_read(self) -> None:
        """Raise if a tensor was never read, unless it is known to be of no use."""


class Part(NamedTuple):
    """The part of a checkpoint's tensor that this rank needs for one weight."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: slice = ALL
    columns: slice = ALL
    expert: int | None = None  # only if the tensor is [experts, rows, columns]
    alias: "Part | None" = None  # where other checkpoints keep the same values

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
        return tensors.read(self.name, self.shape, self.selection, dtype)


def read_scales(tensors: Tensors, name: str, shapes: list[tuple[int, ...]]) -> Tensor:
    """The whole tensor in fp32. It may have any of `shapes`; if it has none, the error is about the first."""
    errors = []
    for shape in shapes:
        try:
            return tensors.read(name, shape, (), torch.float32)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


class StoredTensors:
    """Reads slices of tensors straight to the device, and remembers which were never asked for."""

    def __init__(self, files: list[Path], device: torch.device) -> None:
        self.device = device
        self._place_of: dict[str, tuple[Path, str]] = {}  # the file, and the tensor's name in it
        self._open: dict[Path, Any] = {}
        self._bytes_mapped = 0
        for file in files:
            for key in self._handle(file).keys():  # noqa: SIM118 (not a dict)
                if (first := self._place_of.setdefault(plain_name(key), (file, key))) != (file, key):
                    raise ValueError(
                        f"the tensor {plain_name(key)} is in both {first[0].name} and {file.name}"
                    )
        self._unread = set(self._place_of)

    def __contains__(self, name: str) -> bool:
        return name in self._place_of

    def stored_name(self, name: str) -> str:
        return self._place_of[name][1]

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        if name not in self._place_of:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        if self._bytes_mapped > _REMAP_AFTER:
            # Pages of a mapped file count as our memory for as long as it is open.
            self._open.clear()
            self._bytes_mapped = 0
        file, key = self._place_of[name]
        stored = self._handle(file).get_slice(key)
        kind, found = stored.get_dtype(), stored.get_shape()
        if tuple(found) != shape:
            raise ValueError(f"the tensor {name} has shape {found}, but config.json implies {list(shape)}")
        if kind not in (kinds := _INTEGER_TYPES.get(dtype, _FLOAT_TYPES)):
            supported = ", ".join(kinds)
            raise ValueError(f"the tensor {name} is stored as {kind}; supported are {supported}")
        if kind == "F8_E4M3" and dtype != torch.float8_e4m3fn:
            raise ValueError(f"the FP8 tensor {name} has no scale: expected {name}_scale_inv or {name}_scale")
        if kind != "F8_E4M3" and dtype == torch.float8_e4m3fn:
            raise ValueError(f"the tensor {name} has an FP8 scale, but is stored as {kind}")
        self._unread.discard(name)
        part = stored[:][index] if shape else self._handle(file).get_tensor(key)[None]
        self._bytes_mapped += len(part) * part.stride(0) * part.itemsize  # whole rows, even for some columns
        # Always copy: the model must stay valid if the file is later changed or deleted.
        return part.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def check_all_read(self) -> None:
        unread = sorted(name for name in self._unread if not (is_redundant(name) or self._is_filler(name)))
        if surplus := [name for name in unread if not is_spare(name)]:
            raise ValueError(
                f"config.json has no place for the checkpoint's {some_of(surplus)}{likely_cause(surplus)}"
            )
        if unread:
            logger.info("passing over %s, which generating text does not need", some_of(unread))

    def _is_filler(self, name: str) -> bool:
        """AutoGPTQ gives every matrix a bias, which is all zeros if the model has none."""
        module, _, kind = name.rpartition(".")
        file, key = self._place_of[name]
        return kind == "bias" and f"{module}.qweight" in self and not self._handle(file).get_tensor(key).any()

    def _handle(self, file: Path) -> Any:
        if file not in self._open:
            try:
                self._open[file] = safe_open(file, framework="pt")
            except (SafetensorError, OSError) as error:
                raise ValueError(
                    f"cannot read {file}, which may be an unfinished download: {error}"
                ) from None
        return self._open[file]


class RandomTensors:
    """Dummy weights: norms are 1, and the rest N(0, 0.02). A tensor's name seeds it, so ranks agree."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False  # the loader asks only about optional tensors

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(shape, dtype=dtype, device=self.device)
        if name.endswith("norm.weight"):
            return whole.fill_(1)
        self._generator.manual_seed(xxh32_intdigest(name.encode()))
        part = whole.normal_(0, 0.02, generator=self._generator)[index]
        return part if part.numel() == whole.numel() else part.clone(memory_format=torch.contiguous_format)

    def check_all_read(self) -> None:
        """Nothing is stored, so nothing is left over."""


class MetaTensors:
    """Tensors on torch's meta device, which have shapes and dtypes but no values and no memory."""

    device = torch.device("meta")

    def __contains__(self, name: str) -> bool:
        return False  # the loader asks only about optional tensors

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")[index]

    def check_all_read(self) -> None:
        """Nothing is stored, so nothing is left over."""

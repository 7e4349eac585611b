"""Where tensors come from: safetensors files, a seeded generator, or only their shapes."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh32_intdigest

Index = tuple[int | slice, ...]

_FLOAT_TYPES = "F64", "F32", "F16", "BF16", "F8_E4M3"
# Tensors that are safe to ignore: we compute RoPE frequencies and activation and KV scales ourselves.
_REDUNDANT = re.compile(r".*\.(rotary_emb\.inv_freq|input_scale|activation_scale|[kv]_scale)")
_REMAP_AFTER = 128 << 20  # the files are closed and opened again after this many bytes


class StoredTensors:
    """Reads slices of tensors straight to the device, and remembers which were never asked for."""

    def __init__(self, files: list[Path], device: torch.device) -> None:
        self._device = device
        self._file_of: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}
        self._bytes_mapped = 0
        for file in files:
            for name in self._handle(file).keys():  # noqa: SIM118 (not a dict)
                if (first := self._file_of.setdefault(name, file)) != file:
                    raise ValueError(f"the tensor {name} is in both {first.name} and {file.name}")
        self._unread = set(self._file_of)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        """`tensor[index]` in `dtype`. `shape` is what the whole tensor must have."""
        if name not in self._file_of:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        if self._bytes_mapped > _REMAP_AFTER:
            # Pages of a mapped file count as our memory for as long as it is open.
            self._open.clear()
            self._bytes_mapped = 0
        stored = self._handle(self._file_of[name]).get_slice(name)
        kind, found = stored.get_dtype(), stored.get_shape()
        if tuple(found) != shape:
            raise ValueError(f"the tensor {name} has shape {found}, but config.json implies {list(shape)}")
        if kind not in _FLOAT_TYPES:
            supported = ", ".join(_FLOAT_TYPES)
            raise ValueError(f"the tensor {name} is stored as {kind}; supported are {supported}")
        if kind == "F8_E4M3" and dtype != torch.float8_e4m3fn:
            raise ValueError(f"the FP8 tensor {name} has no scale: expected {name}_scale_inv or {name}_scale")
        if kind != "F8_E4M3" and dtype == torch.float8_e4m3fn:
            raise ValueError(f"the tensor {name} has an FP8 scale, but is stored as {kind}")
        self._unread.discard(name)
        part = stored[:][index]
        self._bytes_mapped += len(part) * part.stride(0) * part.itemsize  # whole rows, even for some columns
        # Always copy: the model must stay valid if the file is later changed or deleted.
        return part.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def check_all_read(self) -> None:
        if surplus := sorted(name for name in self._unread if not _REDUNDANT.fullmatch(name)):
            more = f" and {len(surplus) - 3} more" if len(surplus) > 3 else ""
            raise ValueError(f"config.json has no place for the checkpoint's {', '.join(surplus[:3])}{more}")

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
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False  # the loader asks only about optional tensors

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(shape, dtype=dtype, device=self._generator.device)
        if name.endswith("norm.weight"):
            return whole.fill_(1)
        self._generator.manual_seed(xxh32_intdigest(name.encode()))
        part = whole.normal_(0, 0.02, generator=self._generator)[index]
        return part if part.numel() == whole.numel() else part.clone(memory_format=torch.contiguous_format)

    def check_all_read(self) -> None:
        """Nothing is stored, so nothing is left over."""


class MetaTensors:
    """Tensors on torch's meta device, which have shapes and dtypes but no values and no memory."""

    def __contains__(self, name: str) -> bool:
        return False  # the loader asks only about optional tensors

    def read(self, name: str, shape: tuple[int, ...], index: Index, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")[index]

    def check_all_read(self) -> None:
        """Nothing is stored, so nothing is left over."""

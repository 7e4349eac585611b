"""Copies to the device that do not make the host wait: they go through pinned memory."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray]  # of integers, which travel as int32, or of float32


def host_buffer(size: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """torch's allocator does not hand pinned memory out again before the copies from it have run."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Layout:
    """Where each of a step's arrays lies in one int32 buffer, so that a single copy uploads them all."""

    def __init__(self, arrays: Arrays, lengths: Mapping[str, int] | None = None) -> None:
        """Room for arrays like these: for exactly these, or for `lengths` entries of each."""
        self.size = 0
        self._places: dict[str, tuple[slice, tuple[int, ...], torch.dtype]] = {}
        for name, array in arrays.items():
            shape = (lengths[name] if lengths else len(array), *array.shape[1:])
            dtype = torch.float32 if array.dtype == np.float32 else torch.int32
            self._places[name] = slice(self.size, self.size + math.prod(shape)), shape, dtype
            # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
            self.size += -(-math.prod(shape) // 4) * 4

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[at].view(dtype).view(shape) for name, (at, shape, dtype) in self._places.items()}


class Upload:
    """A layout, bound to the start of a host buffer and of a device buffer."""

    def __init__(self, layout: Layout, host: Tensor, device: Tensor) -> None:
        self._host, self._device = host[: layout.size], device[: layout.size]
        self._words = self._host.numpy()
        self._rooms = {name: view.numpy() for name, view in layout.views(host).items()}
        self.tensors = layout.views(device)

    def send(self, arrays: Arrays) -> bool:
        """Pad each array with zeros to fill its room, and start the copy. False if one does not fit."""
        self._words.fill(0)
        for name, array in arrays.items():
            if length := len(array):
                if length > len(room := self._rooms[name]):
                    return False
                room[:length] = array
        self._device.copy_(self._host, non_blocking=True)
        return True


def upload_once(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    layout = Layout(arrays)
    buffer = torch.empty(layout.size, dtype=torch.int32, device=device)
    upload = Upload(layout, host_buffer(layout.size, device), buffer)
    upload.send(arrays)
    return upload.tensors

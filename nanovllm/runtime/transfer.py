"""Copies to the device that do not make the host wait.

They go through pinned memory from torch's caching allocator, which reuses none before its copy has run.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray]  # int32 or float32


def _host_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Layout:
    """Where each of a step's arrays lies in one buffer, so that a single copy uploads them all."""

    def __init__(self, arrays: Arrays, lengths: Mapping[str, int] | None = None) -> None:
        """Room for arrays like these: for exactly these, or for `lengths` entries of each."""
        self.size = 0
        self._places: dict[str, tuple[int, tuple[int, ...], bool]] = {}
        for name, array in arrays.items():
            shape = (lengths[name] if lengths else len(array), *array.shape[1:])
            self._places[name] = self.size, shape, array.dtype == np.float32
            # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
            self.size += -(-math.prod(shape) // 4) * 4

    def upload(self, arrays: Arrays, buffer: Tensor) -> None:
        """What an array leaves of its room becomes zeros."""
        host = _host_buffer(self.size, buffer.device)
        words = host.numpy()
        words.fill(0)
        for name, array in arrays.items():
            start, _, is_float = self._places[name]
            words[start : start + array.size] = array.view(np.int32) if is_float else array.reshape(-1)
        buffer[: self.size].copy_(host, non_blocking=True)

    def tensors(self, buffer: Tensor) -> dict[str, Tensor]:
        return {
            name: buffer[start : start + math.prod(shape)]
            .view(torch.float32 if is_float else torch.int32)
            .view(shape)
            for name, (start, shape, is_float) in self._places.items()
        }

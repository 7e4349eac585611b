"""Uploads to the device. They go through pinned memory, so the host does not wait for them.

A step's inputs are a tree: a NamedTuple whose fields are arrays or more NamedTuples. This module takes
any such tree. Integer arrays are uploaded as int32, and float32 arrays as they are. A field that is a
Tensor is on the device already, and is passed through. So is None.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Tree = TypeVar("Tree", bound=tuple)


def step_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Always the same stream, whichever thread asks: work on one stream runs in the order of the calls."""
    return torch.cuda.default_stream(device) if device.type == "cuda" else None


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Run without autograd, and on `stream` if there is one, whatever the calling thread uses."""
    # Leaving a stream's block selects the device from before, which would create a context on GPU 0.
    # Leaving a device's block does not, so it goes outside.
    with torch.inference_mode(), torch.cuda.device(stream.device if stream else -1), stream or nullcontext():
        yield


def host_buffer(size: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Safe to drop after starting a copy: torch does not reuse pinned memory until its copies have run."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Layout(Generic[Tree]):
    """Where each array of a tree lies in one int32 buffer, so that a single copy uploads them all."""

    def __init__(self, like: Tree, lengths: Tree | None = None) -> None:
        """Room for the arrays of `like`. `lengths` has the same fields, and overrides their lengths."""
        self.size, self._like = 0, like
        self._places: list[Tensor | tuple[slice, tuple[int, ...], torch.dtype]] = []
        arrays = _leaves(like)
        for array, length in zip(arrays, _leaves(lengths) if lengths else [None] * len(arrays)):
            if not isinstance(array, np.ndarray):
                self._places.append(array)
                continue
            shape = array.shape if length is None else (length, *array.shape[1:])
            dtype = torch.float32 if array.dtype == np.float32 else torch.int32
            self._places.append((slice(self.size, self.size + math.prod(shape)), shape, dtype))
            # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
            self.size += -(-math.prod(shape) // 4) * 4

    def host_views(self, words: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """For each array to upload: its index among the tree's leaves, and its part of `words`."""
        views = []
        for index, place in enumerate(self._places):
            if isinstance(place, tuple):
                at, shape, dtype = place
                part = words[at].view(np.float32) if dtype == torch.float32 else words[at]
                views.append((index, part.reshape(shape)))
        return views

    def device_views(self, buffer: Tensor) -> Tree:
        """The tree, with a view of `buffer` in place of each array."""
        views = (
            buffer[place[0]].view(place[2]).view(place[1]) if isinstance(place, tuple) else place
            for place in self._places
        )
        return _rebuild(self._like, views)


class Upload(Generic[Tree]):
    """A layout, applied to the start of a host buffer and to the start of a device buffer."""

    def __init__(self, layout: Layout[Tree], host: Tensor, device: Tensor) -> None:
        self._host, self._device = host[: layout.size], device[: layout.size]
        self._words = self._host.numpy()
        self._host_views = layout.host_views(self._words)
        self.tensors = layout.device_views(device)

    def send(self, tree: Tree) -> bool:
        """Pad the arrays with zeros and start the copy. Returns False, with no copy, if one is too long."""
        self._words.fill(0)
        arrays = _leaves(tree)
        for index, view in self._host_views:
            if length := len(array := arrays[index]):
                if length > len(view):
                    return False
                view[:length] = array
        self._device.copy_(self._host, non_blocking=True)
        return True


def upload_once(tree: Tree, device: torch.device) -> Tree:
    """Upload to a new buffer, with no padding."""
    layout = Layout(tree)
    buffer = torch.empty(layout.size, dtype=torch.int32, device=device)
    upload = Upload(layout, host_buffer(layout.size, device), buffer)
    upload.send(tree)
    return upload.tensors


def _leaves(tree: tuple) -> list[Any]:
    """The fields that are not tuples, depth first."""
    leaves = []
    for field in tree:
        if isinstance(field, tuple):
            leaves += _leaves(field)
        else:
            leaves.append(field)
    return leaves


def _rebuild(like: Any, leaves: Iterator[Any]) -> Any:
    """The reverse of `_leaves`: a tree with the structure of `like`."""
    return like._make(_rebuild(field, leaves) if isinstance(field, tuple) else next(leaves) for field in like)

"""Frees the memory of a model's tensors, and gives it back later.

Only the storage under each tensor is resized. So the tensors, and all views of them, stay the same objects.
Their addresses do change, so CUDA graphs must be recorded again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nanovllm.options import checks

TAGS = "weights", "kv_cache"  # what sleeps, and can be woken by itself


def read_tags(tags: Any) -> set[str]:
    if not isinstance(tags, list | tuple | set | None):
        raise checks.refuse("tags", f"a list such as {list(TAGS)}", tags)
    return {checks.choice("each of tags", tag, TAGS) for tag in (TAGS if tags is None else tags)}


@dataclass
class _Sleeper:
    storage: UntypedStorage
    size: int  # in bytes, while awake
    is_weight: bool  # otherwise it is derived, like the RoPE table, and nobody could give it again
    copies: list[Tensor] | None = None  # its `pieces`, on the host

    def bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)

    def pieces(self) -> list[Tensor]:
        """Its bytes, cut into powers of two, because torch rounds each block of pinned memory up to one."""
        sizes = [1 << bit for bit in reversed(range(self.size.bit_length())) if self.size >> bit & 1]
        return list(self.bytes().split_with_sizes(sizes))


class Offloaded:
    """Both methods may be called again, as after running out of memory."""

    def __init__(self, weights: Iterable[Tensor], all_tensors: Iterable[Tensor]) -> None:
        of_weights = _storages(weights)
        self._stored = [
            _Sleeper(storage, storage.nbytes(), is_weight=address in of_weights)
            for address, storage in (of_weights | _storages(all_tensors)).items()
        ]

    def free(self, keep_weights: bool, wait: Callable[[], None]) -> None:
        """`wait` returns when the device has done all that is queued."""
        freed = []
        for stored in self._stored:
            if stored.is_weight and not keep_weights:
                stored.copies = None
            elif stored.storage.device.type == "cpu":
                continue  # it is on the host already
            elif stored.storage.nbytes():
                # Pinned memory is copied several times faster. torch keeps it for the next sleep.
                stored.copies = [
                    torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece, non_blocking=True)
                    for piece in stored.pieces()
                ]
            freed.append(stored.storage)
        wait()  # or another thread's stream could get the memory, and overwrite it before it is copied
        for storage in freed:
            storage.resize_(0)

    def restore(self) -> None:
        for stored in self._stored:
            if stored.storage.nbytes():
                continue
            stored.storage.resize_(stored.size)
            if stored.copies is None:
                stored.bytes().zero_()  # for padding rows, which no update writes
            else:
                for piece, copy in zip(stored.pieces(), stored.copies):
                    piece.copy_(copy, non_blocking=True)


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}

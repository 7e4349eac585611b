"""Frees the memory of a model's tensors, and gives it back later.

Only the storage under each tensor is resized. So the tensors, and all views of them, stay the same objects.
Their addresses do change, so CUDA graphs must be recorded again.
"""

from collections.abc import Iterable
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
    copy: Tensor | None = None  # its bytes, on the host

    def bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


class Offloaded:
    """Both methods may be called again, as after running out of memory."""

    def __init__(self, weights: Iterable[Tensor], all_tensors: Iterable[Tensor]) -> None:
        of_weights = _storages(weights)
        self._stored = [
            _Sleeper(storage, storage.nbytes(), is_weight=address in of_weights)
            for address, storage in (of_weights | _storages(all_tensors)).items()
        ]

    def free(self, keep_weights: bool) -> None:
        for stored in self._stored:
            if stored.is_weight and not keep_weights:
                stored.copy = None
            elif stored.storage.device.type == "cpu":
                continue  # it is on the host already
            elif stored.storage.nbytes():
                # Pinned memory is copied several times faster. torch keeps it for the next sleep.
                copy = torch.empty(stored.size, dtype=torch.uint8, device="cpu", pin_memory=True)
                stored.copy = copy.copy_(stored.bytes(), non_blocking=True)
            stored.storage.resize_(0)

    def restore(self) -> None:
        for stored in self._stored:
            if stored.storage.nbytes():
                continue
            stored.storage.resize_(stored.size)
            if stored.copy is None:
                stored.bytes().zero_()  # for padding rows, which no update writes
            else:
                stored.bytes().copy_(stored.copy, non_blocking=True)


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}

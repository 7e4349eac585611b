"""How much memory an engine may use, and how much of it is left for the caches."""

import gc
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import psutil
import torch

from nanovllm.models.decoder import Attention, Decoder
from nanovllm.options.engine_config import EngineConfig

MIB, GIB = 1 << 20, 1 << 30
CPU_CACHE_BYTES = 4 * GIB
# A reserve for what torch does not count: the driver's copies of kernels and graphs, and fragmentation.
UNTRACKED_BYTES = 256 * MIB
UNTRACKED_SHARE = 0.005
# The driver keeps part of a card's memory: one that is sold as 8 GB reports about 7.65 GiB. A process's CUDA
# context then takes some of that.
DRIVER_BYTES = 358 * MIB
CONTEXT_BYTES = 400 * MIB


class NotEnoughMemory(ValueError):
    """The options are valid, but the engine does not fit."""


class DryRun(NamedTuple):
    """Asks for a start on torch's meta device, whose tensors have shapes and no memory."""

    card_gib: float | None = None  # plan for a card that is sold with this much memory, not for this machine


class CpuBudget:
    """The caches may take a quarter of the free memory, up to a limit. The weights are not part of that."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self.size = psutil.virtual_memory().available // num_ranks
        self.planned = 0  # in a dry run, the bytes that the meta tensors stand for

    def left(self) -> int:
        free = psutil.virtual_memory().available // self._num_ranks - self.planned
        return min(CPU_CACHE_BYTES // self._num_ranks, free // 4)

    def exceeded(self, what: str) -> NotEnoughMemory:
        return NotEnoughMemory(
            f"not enough memory for {what}: {self.size / GIB:.2f} GiB is free. Use dtype='bfloat16', "
            "quantization='fp8' or a 4-bit checkpoint."
        )


class GpuBudget:
    """Counts only what torch allocates from now on, so other engines and processes are not included."""

    def __init__(self, device: torch.device, utilization: float, card_gib: float | None = None) -> None:
        self._device, self._utilization, self._is_real = device, utilization, card_gib is None
        if card_gib is None:
            gc.collect()  # an engine that nobody refers to any more may still hold GPU memory
            torch.cuda.empty_cache()
            self.free, self.total = torch.cuda.mem_get_info(device)
        else:
            self.total = max(int(card_gib * GIB) - DRIVER_BYTES, 1)
            self.free = max(self.total - CONTEXT_BYTES, 0)
        self._reserved_before = self._reserved()
        self.size = min(int(utilization * self.total), self.free)
        self.planned = 0  # in a dry run, the bytes that the meta tensors stand for

    @property
    def used(self) -> int:
        """Freed tensors count until torch.cuda.empty_cache(), so after a step this reflects its peak."""
        return self._reserved() - self._reserved_before + self.planned

    def left(self) -> int:
        return int(self.size * (1 - UNTRACKED_SHARE)) - UNTRACKED_BYTES - self.used

    def exceeded(self, what: str) -> NotEnoughMemory:
        return NotEnoughMemory(
            f"not enough GPU memory for {what}: the engine may use {self.size / GIB:.2f} GiB, the smaller of "
            f"gpu_memory_utilization={self._utilization} of {self.total / GIB:.2f} GiB and the "
            f"{self.free / GIB:.2f} GiB that is free. Raise gpu_memory_utilization, free the card, lower "
            "max_num_batched_tokens and max_num_seqs, or use quantization='fp8', a 4-bit checkpoint or "
            "tensor_parallel_size."
        )

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved(self._device) if self._is_real else 0


def new_budget(config: EngineConfig, device: torch.device, dry: DryRun | None) -> CpuBudget | GpuBudget:
    if device.type == "cpu":
        return CpuBudget(config.tensor_parallel_size)
    return GpuBudget(device, config.gpu_memory_utilization, dry.card_gib if dry else None)


def tensors_in(value: Any, kind: type = torch.Tensor) -> list[Any]:
    """All tensors, or all of another `kind`, in a tree of dataclasses, tuples and lists, each once."""
    found, stack = {}, [value]
    while stack:
        item = stack.pop()
        if isinstance(item, kind):
            found[id(item)] = item
        elif isinstance(item, tuple | list):
            stack += item
        elif is_dataclass(item):
            stack += vars(item).values()
    return list(found.values())


def tensor_bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


def allocated_bytes(value: Any) -> int:
    """torch takes a GPU's memory in multiples of 2 MiB for a large tensor. Smaller tensors share theirs."""
    sizes = (tensor.nbytes for tensor in tensors_in(value))
    return sum(size + -size % (2 * MIB) if size >= 10 * MIB else size for size in sizes)


def weight_bytes(decoder: Decoder) -> int:
    """The size of this rank's weights. The RoPE tables are not weights, and a `HostTable` is elsewhere."""
    own = decoder.drafter and decoder.drafter.decoder
    layers = decoder.layers + (own.layers if own else [])
    tables = [layer.mixer.rotary.table for layer in layers if isinstance(layer.mixer, Attention)]
    return tensor_bytes(decoder) - tensor_bytes(tables)

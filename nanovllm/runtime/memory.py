"""How much memory an engine may use, and how much of it is left for the KV cache."""

import gc
import os
from array import array
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import torch

from nanovllm.models.decoder import Attention, Decoder
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.runtime.outputs.logits import slice_rows
from nanovllm.step import Admission, Limits, ScoreSpan, StepPlan

GIB = 1 << 30
CPU_CACHE_BYTES = 4 * GIB
# A reserve for what torch does not count: the driver's copies of kernels and graphs, and fragmentation.
UNTRACKED_BYTES = 256 << 20
UNTRACKED_SHARE = 0.005


class GpuBudget:
    """Counts only what torch allocates from now on, so other engines and processes are not included."""

    def __init__(self, device: torch.device, utilization: float) -> None:
        self._device, self._utilization = device, utilization
        gc.collect()  # an engine that nobody refers to any more may still hold GPU memory
        torch.cuda.empty_cache()
        self._free, self._total = torch.cuda.mem_get_info(device)
        self._reserved_before = torch.cuda.memory_reserved(device)
        self.size = min(int(utilization * self._total), self._free)

    def left(self) -> int:
        """Freed tensors count until torch.cuda.empty_cache(), so after a step this reflects its peak."""
        used = torch.cuda.memory_reserved(self._device) - self._reserved_before
        return int(self.size * (1 - UNTRACKED_SHARE)) - UNTRACKED_BYTES - used

    def exceeded(self, what: str) -> ValueError:
        return ValueError(
            f"not enough GPU memory for {what}: the engine may use {self.size / GIB:.2f} GiB, the smaller of "
            f"gpu_memory_utilization={self._utilization} of {self._total / GIB:.2f} GiB and the "
            f"{self._free / GIB:.2f} GiB that is free. Raise gpu_memory_utilization, free the card, lower "
            "max_num_batched_tokens and max_num_seqs, or use quantization='fp8', a 4-bit checkpoint or "
            "tensor_parallel_size."
        )


def cpu_cache_bytes() -> int:
    try:
        lines = Path("/proc/meminfo").read_text().splitlines()
        free = next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
    except (OSError, StopIteration):  # not Linux: assume that half is free
        has_sysconf = hasattr(os, "sysconf")
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if has_sysconf else 8 * GIB
    return min(CPU_CACHE_BYTES, free // 4)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """All tensors in a tree of dataclasses, tuples and lists, each once."""
    found, stack = {}, [value]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor):
            found[id(item)] = item
        elif isinstance(item, tuple | list):
            stack += item
        elif is_dataclass(item):
            stack += vars(item).values()
    return list(found.values())


def tensor_bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


def weight_bytes(decoder: Decoder) -> int:
    """The size of this rank's weights. The RoPE table is not a weight."""
    attention = next(layer.mixer for layer in decoder.layers if isinstance(layer.mixer, Attention))
    return tensor_bytes(decoder) - attention.rotary.table.nbytes


def trial_plans(limits: Limits) -> list[StepPlan]:
    """Steps that together reach the peak memory use, and run every kind of sampling. They use block 0."""
    plain = _largest_plan(limits, SamplingParams(top_k=2))
    processed = _largest_plan(limits, SamplingParams(top_k=2, presence_penalty=1, logprobs=20))
    processed.scored = [
        ScoreSpan(0, [0] * min(len(processed.token_ids), 2 * slice_rows(limits.max_num_seqs)), 20)
    ]
    one_token = limits._replace(max_num_batched_tokens=1, max_model_len=1)
    return [plain, processed, _largest_plan(one_token, SamplingParams(logprobs=0))]


def _largest_plan(limits: Limits, params: SamplingParams) -> StepPlan:
    """As many tokens and rows as the limits allow, one of them with the longest context."""
    rows = list(range(min(limits.max_num_seqs, limits.max_num_batched_tokens)))
    counts, spare = [], limits.max_num_batched_tokens - len(rows)
    for _ in rows:
        counts.append(1 + min(spare, limits.max_model_len - 1))
        spare -= counts[-1] - 1
    starts = [0] * (len(rows) - 1) + [limits.max_model_len - counts[-1]]
    admitted = [Admission(row, params, 0, 1, frozenset()) for row in rows]
    return StepPlan(rows, starts, counts, array("i", [0]) * sum(counts), sampled=rows, admitted=admitted)

"""One process's place among those that share a model."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.ops.interface import FP8_BLOCK


@dataclass(frozen=True)
class Ranks:
    """The default is a model that lives in one process, for which every collective does nothing."""

    rank: int = 0
    size: int = 1
    group: Any = None  # a ProcessGroupNCCL or a ProcessGroupGloo
    stopped: threading.Event | None = None  # set when a rank is lost

    def share(self, total: int) -> slice:
        """This rank's part of `total` rows. If they do not divide, the last parts run past the end."""
        length = -(-total // self.size)
        return slice(self.rank * length, (self.rank + 1) * length)

    def kv_heads(self, total: int) -> slice:
        """With fewer KV heads than ranks, neighbours hold copies of the same one."""
        first = self.rank * total // self.size
        return slice(first, first + max(total // self.size, 1))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""
        if self.group is not None:
            self._run(self.group.allreduce, [x], options=dist.AllreduceOptions())
        return x

    def join_columns(self, x: Tensor, total: int) -> Tensor:
        """The ranks' matrices side by side, without the padding beyond `total` columns."""
        if self.group is None:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._run(self.group.allgather, [parts], [x], options=dist.distributed_c10d.AllgatherOptions())
        return torch.cat(parts, 1)[:, :total].contiguous()

    def smallest(self, value: int, device: torch.device) -> int:
        if self.group is None:
            return value
        return int(self.join_columns(torch.tensor([[value]], device=device), self.size).min())

    def barrier(self, device: torch.device) -> None:
        self.all_reduce(torch.zeros(1, device=device)).item()

    def _run(self, collective: Callable[..., Any], *tensors: Any, options: Any) -> None:
        # A call on a communicator that is being aborted would wait for the abort, which waits for our graphs.
        if self.stopped and self.stopped.is_set():
            raise RuntimeError("another rank has been lost")
        options.asyncOp = False  # NCCL then uses the current stream, and returns nothing to wait for
        if (work := collective(*tensors, options)) is not None:
            work.wait()


def check_divisible(model: ModelConfig, size: int, fp8: bool) -> None:
    if size == 1:
        return
    option = f"tensor_parallel_size={size}"
    if model.num_heads % size:
        raise ValueError(f"{option} does not divide the model's {model.num_heads} attention heads")
    if model.num_kv_heads % size and size % model.num_kv_heads:
        raise ValueError(f"{option} neither divides nor is a multiple of the {model.num_kv_heads} KV heads")
    widths = {"attention": model.num_heads * model.head_dim}
    if model.moe:
        widths["expert"] = model.moe.width
    if not model.moe or len(model.moe.layers) < model.num_layers:
        widths["MLP"] = model.mlp_width
    for name, width in widths.items():
        if width % size:
            raise ValueError(f"{option} does not divide the {name} width of {width}")
        if fp8 and width // size % FP8_BLOCK:
            raise ValueError(f"{option} cuts the {name} width of {width} inside an FP8 block of {FP8_BLOCK}")

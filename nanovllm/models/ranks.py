"""Tensor parallelism, as the model sees it: which part of each matrix a rank holds, and the collectives."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nanovllm.models.config import ModelConfig
from nanovllm.ops.int4 import RUN
from nanovllm.ops.quantize import FP8_BLOCK
from nanovllm.ops.types import Experts, Norm, Ops, Residual, Weight


@dataclass(frozen=True)
class Ranks:
    """This process is rank `rank` of `size`. By default it is alone, and every collective does nothing."""

    rank: int = 0
    size: int = 1
    group: Any = None  # a ProcessGroupNCCL or a ProcessGroupGloo
    stopped: threading.Event | None = None  # set when any rank has failed or died

    def share(self, total: int) -> slice:
        """This rank's part of `total` rows. If they do not divide, the last parts run past the end."""
        length = -(-total // self.size)
        return slice(self.rank * length, (self.rank + 1) * length)

    def kv_heads(self, total: int) -> slice:
        """With fewer KV heads than ranks, neighbouring ranks hold copies of the same head."""
        first = self.rank * total // self.size
        return slice(first, first + max(total // self.size, 1))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""
        if self.group is not None:
            self._run(self.group.allreduce, [x], options=dist.AllreduceOptions())
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x`, which must be contiguous, with rank 0's."""
        if self.group is not None:
            options = dist.BroadcastOptions()
            options.rootRank = options.rootTensor = 0
            self._run(self.group.broadcast, [x.view(-1).view(torch.uint8)], options=options)  # gloo lacks FP8
        return x

    def with_all_reduce(self, ops: Ops) -> Ops:
        """`ops`, changed so that whatever is added to the residual stream is first summed over the ranks."""
        return ops if self.group is None else AllReduceOps(ops, self)

    def look_up(self, embedding: Tensor, token_ids: Tensor, out: Tensor) -> None:
        """out[:] = the whole embedding's rows for `token_ids`. `embedding` is this rank's part of it."""
        if self.size == 1:
            torch.index_select(embedding, 0, token_ids, out=out)
        else:  # one rank has each token's row, and the others add zeros
            wanted = token_ids - self.rank * len(embedding)
            held = wanted.clamp(0, len(embedding) - 1)
            self.all_reduce(torch.mul(embedding[held], (held == wanted)[:, None], out=out))

    def join_columns(self, x: Tensor, total: int) -> Tensor:
        """All-gather: the ranks' matrices side by side, without the padding beyond `total` columns."""
        if self.group is None:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._run(self.group.allgather, [parts], [x], options=dist.distributed_c10d.AllgatherOptions())
        return torch.cat(parts, 1)[:, :total].contiguous()

    def smallest(self, value: int, device: torch.device) -> int:
        """The minimum of `value` over the ranks."""
        if self.group is None:
            return value
        return self._read(self.join_columns(torch.tensor([[value]], device=device), self.size).min())

    def barrier(self, device: torch.device) -> None:
        self._read(self.all_reduce(torch.zeros(1, device=device)))

    def wait_for(self, work: torch.cuda.Event | torch.cuda.Stream, seconds: float = math.inf) -> None:
        """Like `work.synchronize()`, but Ctrl-C can end it: a collective waits for ever for a stuck rank."""
        deadline = time.monotonic() + seconds
        while not work.query() and time.monotonic() < deadline:
            time.sleep(5e-5)

    def _read(self, value: Tensor) -> int:
        if value.is_cuda:
            self.wait_for(torch.cuda.current_stream(value.device))
        return int(value)

    def _run(self, collective: Callable[..., Any], *tensors: Any, options: Any) -> None:
        # A collective during an abort would deadlock: it waits for the abort, which waits until our CUDA
        # graphs are freed.
        if self.stopped and self.stopped.is_set():
            raise RuntimeError("another rank has been lost")
        options.asyncOp = False
        work = collective(*tensors, options)
        # NCCL has now put it on the current stream. Its `work` must be left alone: polling it would break a
        # graph's capture, and a wait that times out would mark the group as failed.
        if self.group.name() == "gloo":
            while not work.is_completed():  # Python handles Ctrl-C only between two waits
                with suppress(RuntimeError):  # a timeout, or a failure that the last wait raises again
                    work.wait(timedelta(seconds=0.1))
            work.wait()


class AllReduceOps:
    """A rank has only some attention heads and MLP channels, so what it adds is one term of a sum."""

    def __init__(self, ops: Ops, ranks: Ranks) -> None:
        self._ops, self._ranks, self.is_capturable = ops, ranks, ops.is_capturable
        # These add nothing to the residual stream, so they stay as they are.
        self.normalize, self.flush = ops.normalize, ops.flush
        self.linear, self.norm_linear, self.sigmoid_gate = ops.linear, ops.norm_linear, ops.sigmoid_gate
        self.rope_and_store, self.attention = ops.rope_and_store, ops.attention
        self.gated_delta_rule, self.gelu_gate = ops.gated_delta_rule, ops.gelu_gate
        self.look_up, self.soft_cap = ops.look_up, ops.soft_cap
        self.add_normalized = ops.add_normalized  # its term has been summed already
        self.edit_logits, self.sample, self.logprobs = ops.edit_logits, ops.sample, ops.logprobs

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        self._add(x, self._ops.add_linear, inputs, weight, scale)

    def add_experts(self, x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
        self._add(x, self._ops.add_experts, inputs, experts, scale)

    def project(self, inputs: Tensor, weight: Weight) -> Residual:
        return Residual(self._ranks.all_reduce(self._ops.linear(inputs, weight)))

    def project_experts(self, x: Residual, router_norm: Norm, norm: Norm, experts: Experts) -> Residual:
        self._ops.flush(term := self._ops.project_experts(x, router_norm, norm, experts))
        return Residual(self._ranks.all_reduce(term.hidden))

    def _add(self, x: Residual, op: Callable[..., None], *args: Any) -> None:
        self._ops.flush(x)
        term = Residual(torch.zeros_like(x.hidden))
        op(term, *args)
        self._ops.flush(term)
        x.hidden.add_(self._ranks.all_reduce(term.hidden))


def check_divisible(model: ModelConfig, size: int, fp8: bool) -> None:
    for layer in model.layers if size > 1 else ():
        _check_layer(layer, size, fp8)


def _check_layer(model: ModelConfig, size: int, fp8: bool) -> None:
    option = f"tensor_parallel_size={size}"
    if model.num_heads % size:
        raise ValueError(f"{option} does not divide the model's {model.num_heads} attention heads")
    if model.num_kv_heads % size and size % model.num_kv_heads:
        raise ValueError(f"{option} neither divides nor is a multiple of the {model.num_kv_heads} KV heads")
    widths = {"attention": model.num_heads * model.head_dim}
    if deltanet := model.deltanet:
        if deltanet.key_heads % size:
            raise ValueError(f"{option} does not divide the model's {deltanet.key_heads} DeltaNet key heads")
        widths["DeltaNet"] = deltanet.value_heads * deltanet.value_dim
    if model.moe:
        widths |= {"expert": model.moe.width, "shared expert": model.moe.shared_width}
    else:
        widths["MLP"] = model.mlp_width
    for name, width in widths.items():
        if width % size:
            raise ValueError(f"{option} does not divide the {name} width of {width}")
        if fp8 and width // size % FP8_BLOCK:
            raise ValueError(f"{option} cuts the {name} width of {width} inside an FP8 block of {FP8_BLOCK}")
        if model.is_4_bit and width // size % RUN:
            raise ValueError(f"{option} cuts the {name} width of {width} inside a run of {RUN} 4-bit weights")

"""The runtime as the engine sees it: this process's runner, and the workers that run the same steps."""

import traceback
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.loading.new_weights import WeightUpdate
from nanovllm.models.ranks import Ranks, check_divisible
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.control.control import Control
from nanovllm.runtime.devices import choose_device
from nanovllm.runtime.memory import GIB, DryRun, weight_bytes
from nanovllm.runtime.parallel.workers import Workers, rank_devices
from nanovllm.runtime.sizing import context_length, describe_states
from nanovllm.runtime.transfer import step_stream
from nanovllm.step import Masks, StepPlan, StepResult


class Executor:
    """A step is forward(plan) and then sample(). The previous step's result may be collected in between."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, dry: DryRun | None = None) -> None:
        """A dry run builds only rank 0, and can run no step."""
        context_length(config, checkpoint.model)  # it raises for a bad length, before anything is loaded
        self._size = size = config.tensor_parallel_size
        check_divisible(checkpoint.model, size, checkpoint.model.is_fp8 or config.quantization == "fp8")
        self.config, self.device = config, engine_device(config, dry)
        devices = [] if dry and dry.card_gib else rank_devices(self.device, size)  # it checks their number
        self._stream = None if dry else step_stream(self.device)
        self._control: Control | None = None
        self._workers: Workers | None = None
        self._cpu_plan = StepPlan()  # on a CPU, the plan of the last forward()
        try:
            if size == 1 or dry:
                self._control = Control(config, checkpoint, self.device, Ranks(0, size), dry)
            else:
                self._workers = Workers(config, checkpoint, devices)
                # This also runs at exit. Otherwise Python might free NCCL's communicator before the CUDA
                # graphs that use it, and hang.
                self._close_workers = weakref.finalize(self, self._workers.close)
        except BaseException as error:
            # The traceback's frames refer to the weights, which would live as long as the exception.
            for cause in filter(None, (error, error.__context__)):
                traceback.clear_frames(cause.__traceback__)
            self.close()
            raise
        self.status, decoder = self.control.status, self.control.decoder
        self.limits = self.control.limits
        self.dtype = str(decoder.embedding.dtype).removeprefix("torch.")
        self.weight_bytes = weight_bytes(decoder)

    @property
    def control(self) -> Control:
        """Rank 0's."""
        if self._workers:
            self._workers.check()
            return self._workers.control
        if self._control is None:
            raise RuntimeError("the engine has been closed")
        return self._control

    @property
    def kv_bytes_per_token(self) -> int:
        return self.status.kv_bytes_per_token

    def describe(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        name += f", rank 0 of {self._size}" if self._workers else ""
        tokens = self.limits.num_blocks * self.limits.block_size
        return (
            f"{self.dtype} on {self.device}{name}, a KV cache of {tokens:,} tokens "
            f"({tokens * self.kv_bytes_per_token / GIB:.2f} GiB), max_model_len {self.limits.max_model_len:,}"
            + (f"; recurrent states: {states}" if (states := self.describe_states()) else "")
        )

    def describe_states(self) -> str | None:
        return (
            describe_states(self.control.layout, self.limits) if "state" in self.limits.cache_sizes else None
        )

    def forward(self, plan: StepPlan) -> None:
        """Start the plan's forward pass on every rank."""
        self.status.check_ready()
        if self._workers:
            self._workers.call("forward", plan)
        elif self.device.type == "cpu":
            self._cpu_plan = plan
        else:
            self.control.forward(plan)

    def sample(self, masks: Masks | None) -> Callable[[], StepResult]:
        """Start sampling for the last forward(). Returns a function that waits for the step's result."""
        if self._workers:
            return partial(self._workers.result, self._workers.call("sample", masks))
        if self.device.type == "cpu":
            # A CPU computes in this thread. Running the step now would delay the previous step's result,
            # so the whole step runs when its own result is asked for.
            return partial(_run_step, self.control, self._cpu_plan, masks)
        return self.control.sample(masks).result

    # No step may be in flight during the next three.

    def write(self, update: WeightUpdate) -> None:
        self.status.check_weights_awake()
        self.control.given = update.given  # the workers get these through their group, not their pipe
        try:
            self._on_every_rank("write", update.checkpoint, update.groups)
        finally:
            self.control.given = None

    def sleep(self, level: int) -> None:
        self._on_every_rank("sleep", level)

    def wake_up(self, tags: Collection[str]) -> None:
        self._on_every_rank("wake_up", tags)

    def abort(self) -> None:
        """Kill the workers, which ends a step that is waiting for them. Any thread may call it."""
        if self._workers:
            self._workers.fail("the engine has been closed")

    def close(self) -> None:
        if self._workers:
            self._close_workers()
        if self._stream:  # a step in flight still uses the runner's memory
            self._stream.synchronize()
        self._control = None
        if self._stream:
            torch.cuda.empty_cache()

    def _on_every_rank(self, method: str, *args: Any) -> None:
        if self._workers:
            self._workers.call(method, *args)
        else:
            getattr(self.control, method)(*args)


def engine_device(config: EngineConfig, dry: DryRun | None) -> torch.device:
    return torch.device("cuda", 0) if dry and dry.card_gib else choose_device(config.device)


def _run_step(control: Control, plan: StepPlan, masks: Masks | None) -> StepResult:
    control.forward(plan)
    return control.sample(masks).result()

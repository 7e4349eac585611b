"""The runtime as the engine sees it: this process's runner, and the workers that run the same steps."""

import traceback
import weakref
from collections.abc import Callable

import torch

from nanovllm.config import EngineConfig
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.ranks import Ranks, check_divisible
from nanovllm.runtime.build import build_runner, context_length
from nanovllm.runtime.devices import choose_device
from nanovllm.runtime.memory import GIB, tensor_bytes
from nanovllm.runtime.parallel.workers import Workers, rank_devices
from nanovllm.runtime.runner import Runner
from nanovllm.step import StepPlan, StepResult


class Executor:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        context_length(config, checkpoint.model)  # for its error, before anything is loaded or started
        self._size = size = config.tensor_parallel_size
        check_divisible(checkpoint.model, size, checkpoint.model.is_fp8 or config.quantization == "fp8")
        self.device = choose_device(config.device)
        self._runner: Runner | None = None
        self._workers: Workers | None = None
        try:
            if size == 1:
                self._runner = runner = build_runner(config, checkpoint, self.device, Ranks())
            else:
                self._workers = Workers(config, checkpoint, rank_devices(self.device, size))
                runner = self._workers.runner
                # Also at exit, when Python might free the communicator before its graphs, and hang.
                self._close_workers = weakref.finalize(self, self._workers.close)
        except BaseException as error:
            # Whoever keeps the exception would keep the weights too, in its frames.
            for cause in filter(None, (error, error.__context__)):
                traceback.clear_frames(cause.__traceback__)
            self.close()
            raise
        self.limits = runner.limits
        self.dtype = str(runner.decoder.embedding.dtype).removeprefix("torch.")
        self.kv_bytes_per_token = runner.pool.bytes_per_token
        self.weight_bytes = tensor_bytes(runner.decoder) - runner.decoder.layers[0].rotary.table.nbytes

    def describe(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        name += f", rank 0 of {self._size}" if self._workers else ""
        tokens = self.limits.num_blocks * self.limits.block_size
        return (
            f"{self.dtype} on {self.device}{name}, a KV cache of {tokens:,} tokens "
            f"({tokens * self.kv_bytes_per_token / GIB:.2f} GiB), max_model_len {self.limits.max_model_len:,}"
        )

    def forward(self, plan: StepPlan) -> None:
        self._plan = plan

    def sample(self) -> Callable[[], StepResult]:
        return self.launch(self._plan)

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Start the step. Returns what waits for its result."""
        if self._workers:
            return self._workers.launch(plan)
        if (runner := self._runner) is None:
            raise RuntimeError("the engine has been closed")
        if self.device.type == "cpu":  # it runs in this thread, so the step before must have its turn first
            return lambda: runner.launch(plan).result()
        return runner.launch(plan).result

    def close(self) -> None:
        if self._workers:
            self._close_workers()
        if self.device.type == "cuda":  # a step in flight still uses the runner's memory
            torch.cuda.default_stream(self.device).synchronize()
        self._runner = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

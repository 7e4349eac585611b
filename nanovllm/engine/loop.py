"""The loop: plan a step, launch it, and settle the one before while the device is busy."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict

from nanovllm.config import EngineConfig
from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import Counters, ScheduledStep, Scheduler
from nanovllm.frontend.tokenizer import Tokenizer
from nanovllm.log import logger
from nanovllm.models.loading.checkpoint import open_checkpoint
from nanovllm.runtime.executor import Executor
from nanovllm.step import NOT_FINITE, StepResult


class Loop:
    """For one thread at a time. Requests report through their listeners, from inside step()."""

    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self.executor, self.scheduler = executor, scheduler
        self.limits, self.counters = scheduler.limits, scheduler.counters
        # Kept apart from the scheduler's queues: an exception may strike while a request is between two.
        self._unfinished: dict[Request, None] = {}
        self._in_flight: tuple[ScheduledStep, Callable[[], StepResult]] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def add(self, batch: list[Request]) -> None:
        self._unfinished.update(dict.fromkeys(batch))
        self.scheduler.add(batch)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Safe between any two steps. Listeners are not told."""
        for request in requests:
            if request in self._unfinished:
                self.scheduler.remove(request)
                request.finish_reason = "cancelled"
                del self._unfinished[request]

    def step(self) -> None:
        try:
            if not self.scheduler.has_room():
                self._settle()  # this may finish requests, and a victim must know all its tokens
                self.scheduler.make_room()
            step = self.scheduler.plan()
            launched = (step, self.executor.launch(step.plan)) if step else None
            self._settle()
            self._in_flight = launched
        except BaseException as error:
            self.fail_all(f"the engine failed: {error!r}")
            raise

    def fail_all(self, message: str) -> None:
        """End every request. A step was cut short, so neither the books nor the cache can be trusted."""
        self.scheduler.reset()
        self._in_flight = None
        for request in list(self._unfinished):
            request.error = message
            self._report_end(request, "error")

    def reset_prefix_cache(self) -> None:
        self.scheduler.pool.withdraw_all()

    def stats(self) -> dict[str, int]:
        return {
            "total_blocks": self.limits.num_blocks,
            "free_blocks": self.scheduler.pool.num_free,
            "block_size": self.limits.block_size,
            "max_model_len": self.limits.max_model_len,
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting) + len(self.scheduler.preempted),
            "kv_bytes_per_token": self.executor.kv_bytes_per_token,
            "weight_bytes": self.executor.weight_bytes,
            **asdict(self.counters),
        }

    def close(self) -> None:
        self.fail_all("the engine was closed")
        self.executor.close()

    def _settle(self) -> None:
        """Wait for the step in flight, and hand its results to the requests that still want them."""
        if self._in_flight is None:
            return
        (step, wait), self._in_flight = self._in_flight, None
        result = wait()
        now = time.perf_counter()
        for request, scores in zip(step.scored, result.scores):
            if request.finish_reason is not None:
                continue  # it ended after this step was planned
            request.prompt_logprobs += scores
            if not all(math.isfinite(score.own) for score in scores):
                self._fail_not_finite(request)
        for i, (request, token_id) in enumerate(zip(step.sampled, result.token_ids)):
            if request.finish_reason is not None:
                continue
            if token_id == NOT_FINITE:
                self._fail_not_finite(request)
            elif request.params.max_tokens == 0:
                self._finish(request, "length")
            else:
                self.counters.generated_tokens += 1
                if request.params.logprobs is not None:
                    request.logprobs.append(result.logprobs[i])
                if reason := request.record(token_id, now):
                    self._finish(request, reason)
                elif request.streamed and request.listener:
                    request.listener(request)

    def _fail_not_finite(self, request: Request) -> None:
        request.error = "the model's logits were NaN or infinite; if it runs in float16, try dtype='bfloat16'"
        request.prompt_logprobs.clear()
        self._finish(request, "error")

    def _finish(self, request: Request, reason: str) -> None:
        self.scheduler.remove(request)
        self._report_end(request, reason)

    def _report_end(self, request: Request, reason: str) -> None:
        request.finish_reason, request.finish_time = reason, time.perf_counter()
        if request.detokenizer:
            request.detokenizer.flush()
        del self._unfinished[request]
        if request.listener:
            request.listener(request)


class Engine(Loop):
    """The loop, with its parts built from a config."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.checkpoint = open_checkpoint(config)
        model = self.checkpoint.model
        self.tokenizer = Tokenizer(
            self.checkpoint.folder, has_remote_code=model.has_remote_code, chat_needs_bos=model.chat_needs_bos
        )
        executor = Executor(config, self.checkpoint)
        scheduler = Scheduler(executor.limits, Counters(), config.enable_prefix_caching, config.cache_aware)
        super().__init__(executor, scheduler)
        logger.info("%s: %s", config.model, executor.describe())

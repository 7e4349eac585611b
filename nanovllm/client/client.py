"""The one way to the engine. LLM, the server, run-batch, Ray and the terminal chat all go through it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TypeAlias

from nanovllm.client.requests import RequestFactory, RequestSpec
from nanovllm.client.updates import Reporter, Subscription, Update
from nanovllm.engine.caches.partial_blocks import PartialBlockScheduler
from nanovllm.engine.caches.state import RecurrentScheduler
from nanovllm.engine.driver import Driver
from nanovllm.engine.request import Request, WaitingQueue
from nanovllm.engine.scheduler import Scheduler
from nanovllm.engine.waiting import PrefixOrder
from nanovllm.log import logger
from nanovllm.models.loading.checkpoint import open_checkpoint
from nanovllm.models.loading.updates import check_updatable, plan_update
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.control.sleep import read_tags
from nanovllm.runtime.executor import Executor
from nanovllm.start import start_speculating
from nanovllm.text.constraints.constraint import Guide
from nanovllm.text.tokenizer import Tokenizer

Handle: TypeAlias = Request | None  # a submitted request. Callers may only pass it to cancel()


class EngineClient:
    """Builds an engine from a config, and runs requests on it. Any thread may call any method.

    Nothing runs until some thread calls `run_until` or `step`. That thread then runs everybody's requests.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.checkpoint = checkpoint = open_checkpoint(config)
        model = checkpoint.model
        self.tokenizer = Tokenizer(checkpoint.tokenizer_folder, chat_needs_bos=model.chat_needs_bos)
        queue_type = PrefixOrder if config.enable_prefix_caching and config.cache_aware else WaitingQueue
        self._scheduler: Scheduler
        if config.speculative_config:
            self.executor, self._scheduler = start_speculating(config, checkpoint, queue_type)
        else:
            self.executor = Executor(config, checkpoint)
            scheduler_type = RecurrentScheduler if model.deltanet else PartialBlockScheduler
            self._scheduler = scheduler_type(self.executor.limits, config.enable_prefix_caching, queue_type)
        self.limits = self._scheduler.limits
        self.factory = RequestFactory(checkpoint, self.tokenizer, self.limits.max_model_len, config.seed)
        self.counters = self._scheduler.counters
        self._driver = Driver(self.executor, self._scheduler)
        logger.info("%s: %s", config.model, self.executor.describe())

    def submit(self, specs: Sequence[RequestSpec], to: Subscription, first_number: int = 0) -> list[Handle]:
        """Queue requests, without waiting. Their updates are numbered in order, from `first_number`."""
        return self.submit_all((spec, to, number) for number, spec in enumerate(specs, first_number))

    def submit_all(self, entries: Iterable[tuple[RequestSpec, Subscription, int]]) -> list[Handle]:
        """The same for several subscribers. Requests that arrive together are ordered by prefix together."""
        self.executor.status.check_ready()
        requests = [self._request(*entry) for entry in entries]
        self._driver.add([request for request in requests if request])
        return requests

    def cancel(self, handles: Iterable[Handle]) -> None:
        """Stop those that have not finished, before the next step. They get no last update."""
        self._driver.cancel([each for each in handles if each])

    def run_until(self, done: Callable[[], object]) -> None:
        """Step the engine until `done()`. If a step raises, all requests fail, and so does this call."""
        self._driver.run_until(done)

    def step(self) -> None:
        """One step of `run_until`, for a caller that has work of its own between steps."""
        self._driver.step()

    @property
    def is_idle(self) -> bool:
        return self._driver.is_idle

    def check_open(self) -> None:
        self._driver.check_open()

    def stats(self) -> dict[str, int]:
        """As they are between two steps, after all earlier submissions and cancellations."""
        return self._driver.call(self.peek_stats)

    def peek_stats(self) -> dict[str, int]:
        """As they are now, perhaps in the middle of a step. This never waits."""
        scheduler = self._scheduler
        return {
            "total_blocks": self.limits.num_blocks,
            "free_blocks": scheduler.block_manager.num_free,
            "block_size": self.limits.block_size,
            "max_model_len": self.limits.max_model_len,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(scheduler.preempted),
            "kv_bytes_per_token": self.executor.kv_bytes_per_token,
            "weight_bytes": self.executor.weight_bytes,
            **vars(self.counters),
        }

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._scheduler.block_manager

    def reset_prefix_cache(self) -> None:
        self._driver.call(self._scheduler.clear_prefix_cache)

    def update_weights(self, source: object) -> None:
        """All is checked first, in the calling thread. So an update that is refused changes nothing."""
        self.check_open()
        self.executor.status.check_weights_awake()
        update = plan_update(source, self.executor.control.writer, self.checkpoint)
        self._driver.change(partial(self.executor.write, update))

    def sleep(self, level: int) -> None:
        if checks.integer("level", level, 1, 2) == 2:
            check_updatable(self.checkpoint, "sleep(level=2), which needs update_weights afterwards,")
        self._driver.change(partial(self.executor.sleep, int(level)))

    def wake_up(self, tags: Collection[str] | None) -> None:
        self._driver.change(partial(self.executor.wake_up, read_tags(tags)), drop_cache=False)

    def close(self) -> None:
        self._driver.close(self.executor.close)

    def _request(self, spec: RequestSpec, to: Subscription, number: int) -> Request | None:
        if spec.error:
            to.deliver(Update(number, finish_reason="error", error=spec.error))
            return None
        reporter = Reporter(number, spec, self.tokenizer, to)
        return Request(
            spec.prompt_ids[:],
            spec.params,
            spec.max_length,
            spec.stop_ids,
            spec.noise_key,
            spec.first_scored,
            listener=reporter.report,
            streamed=to.stream,
            finds_stop_string=reporter.push if spec.params.stop else None,
            constraint=Guide(spec.rules, spec.stop_ids, spec.params.min_tokens) if spec.rules else None,
        )

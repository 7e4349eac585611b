"""The one way to the engine. LLM, the server, run-batch, Ray and the terminal chat all go through it."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nanovllm.client.call import Call, Deliver, Dispatcher
from nanovllm.client.requests import RequestFactory, RequestSpec
from nanovllm.client.trace import Trace
from nanovllm.client.updates import Reporter
from nanovllm.engine.driver import Driver
from nanovllm.engine.loop import Watcher
from nanovllm.engine.recorder import Recorder
from nanovllm.engine.request import Request
from nanovllm.log import logger
from nanovllm.models.loading.checkpoint import open_checkpoint
from nanovllm.models.loading.new_weights import check_updatable, plan_update
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.control.sleep import read_tags
from nanovllm.runtime.executor import Executor
from nanovllm.start import start
from nanovllm.text.constraints.constraint import Guide
from nanovllm.text.tokenizer import Tokenizer


class Client:
    """Starts an engine, and runs requests on it. Any thread may call any method."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        checkpoint = open_checkpoint(config)
        model = checkpoint.model
        self.tokenizer = Tokenizer(
            checkpoint.tokenizer_folder,
            chat_needs_bos=model.chat_needs_bos,
            chat_template=config.chat_template,
        )
        self._started = started = start(config, checkpoint=checkpoint)
        self.executor, self.limits = started.executor, started.executor.limits
        self.checkpoint = started.checkpoint
        self.factory = RequestFactory(self.checkpoint, self.tokenizer, self.limits, config.seed)
        self._dispatcher = dispatcher = Dispatcher()
        self._driver = Driver(started.engine, lambda: bool(dispatcher.wanting), dispatcher.after_turn)
        # It also runs when this is dropped, and at exit: Python must not end while a thread is inside torch.
        self.close = weakref.finalize(self, _close, self._driver, self.executor)
        logger.info("%s: %s", config.model, self.executor.describe())

    def submit(
        self,
        specs: Sequence[RequestSpec],
        *,
        stream: bool = False,
        interval: Callable[[], float] = lambda: 0.0,
        is_paced: bool = False,
        caller: Hashable = None,
    ) -> Call:
        """Queue requests, without waiting. Their updates are numbered from 0, in the order of `specs`.

        A request has one update, at its end. With `stream` it has one for each token, or for all the tokens
        of `interval()` seconds. A paced call makes the engine step only while its thread waits for updates.
        Calls with different values of `caller` share the engine fairly.
        """
        self.executor.status.check_ready()

        def make_request(number: int, spec: RequestSpec, deliver: Deliver) -> Request:
            reporter = Reporter(number, spec, self.tokenizer, deliver, interval)
            return Request(
                spec.prompt_ids[:],
                spec.params,
                spec.max_length,
                spec.stop_ids,
                spec.noise_key,
                spec.first_scored,
                keys=_keys(spec),
                images=spec.images,
                is_pooled=spec.is_pooled,
                caller=caller,
                listener=reporter.report,
                streamed=stream,
                finds_stop_string=reporter.push if spec.params.stop else None,
                constraint=Guide(spec.rules, spec.stop_ids, spec.params.min_tokens) if spec.rules else None,
            )

        call = Call(self._driver, self._dispatcher, make_request, is_paced)
        if specs:
            call.add(specs)
        return call

    def check_open(self) -> None:
        self._driver.check_open()

    def stats(self) -> dict[str, int]:
        """As they are between two steps, after all earlier submissions and cancellations."""
        return self._driver.run(self.peek_stats)

    def peek_stats(self) -> dict[str, int]:
        """As they are now, perhaps in the middle of a step. This never waits."""
        return self._started.stats()

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._started.assembly.pool

    @contextmanager
    def trace(self) -> Iterator[Trace]:
        self.check_open()
        engine, assembly = self._started.engine, self._started.assembly
        if isinstance(engine.watcher, Recorder):
            raise RuntimeError("this LLM is being traced already")
        recorder = engine.watcher = Recorder(lambda: assembly.pool.num_free)
        try:
            yield Trace(recorder, self.limits, self.tokenizer)
        finally:
            engine.watcher = Watcher()

    def reset_prefix_cache(self) -> None:
        self._driver.run(lambda: self._started.engine.scheduler.clear_prefix_cache())

    def update_weights(self, source: object) -> None:
        """All is checked first, in the calling thread. So an update that is refused changes nothing."""
        self.check_open()
        self.executor.status.check_weights_awake()
        update = plan_update(source, self.executor.control.writer, self.checkpoint)
        self._driver.run(partial(self.executor.write, update), drop_cache=True)

    def sleep(self, level: int) -> None:
        if checks.integer("level", level, 1, 2) == 2:
            check_updatable(self.checkpoint, "sleep(level=2), which needs update_weights afterwards,")
        self._driver.run(partial(self.executor.sleep, int(level)), drop_cache=True)

    def wake_up(self, tags: Collection[str] | None) -> None:
        self._driver.run(partial(self.executor.wake_up, read_tags(tags)))


def _close(driver: Driver, executor: Executor) -> None:
    try:
        driver.close(executor.close)
    except KeyboardInterrupt:  # the step that it waits for may never end, as when a worker hangs
        executor.abort()
        raise


def _keys(spec: RequestSpec) -> dict[int, bytes]:
    """All images of one size have the same token ids, so an image's key is what tells them apart."""
    keys = {image.start: image.key for image in spec.images} if spec.images else {}
    if salt := spec.params.cache_salt:
        keys[0] = repr((salt, keys.get(0))).encode()
    return keys

"""One rank's weights and runner, and what changes them between two steps: updates, sleep and waking."""

import traceback
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from nanovllm.log import logger
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.loading.names import EMBEDDING, LM_HEAD, is_spare, some_of
from nanovllm.models.loading.new_weights import WeightGroup
from nanovllm.models.loading.outliers import protect_keys
from nanovllm.models.loading.table import TableEntry
from nanovllm.models.loading.tensors import GivenTensors, Tensors
from nanovllm.models.loading.writer import Writer
from nanovllm.models.ranks import Ranks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.build import Runtime, build_runtime, restart_runtime
from nanovllm.runtime.caches.storage import CacheLayout
from nanovllm.runtime.control.sleep import TAGS, Offloaded
from nanovllm.runtime.memory import DryRun, new_budget, tensors_in
from nanovllm.runtime.runner import Launched
from nanovllm.runtime.transfer import on_stream, step_stream
from nanovllm.step import Masks, StepPlan


@dataclass
class Status:
    """What any thread may read of a Control. It refers to no tensor, so it may outlive the engine."""

    kv_bytes_per_token: int
    missing: dict[int, str]  # the writer's
    asleep: set[str] = field(default_factory=set)  # of TAGS

    def check_ready(self) -> None:
        if self.asleep:
            raise RuntimeError(f"the engine is asleep ({', '.join(sorted(self.asleep))}): call wake_up()")
        if self.missing:
            names = some_of(sorted(set(self.missing.copy().values())))
            raise RuntimeError(
                f"the engine lacks the weights {names}, as after sleep(level=2) or a failed update: "
                "call update_weights()"
            )

    def check_weights_awake(self) -> None:
        if "weights" in self.asleep:
            raise RuntimeError("the engine is asleep: call wake_up(tags=['weights']) before an update")


class Control:
    """The executor calls these methods on every rank. Only `forward` and `sample` may overlap a step."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        device: torch.device,
        ranks: Ranks,
        dry: DryRun | None = None,
    ) -> None:
        self._config, self._device, self._ranks = config, device, ranks
        self._stream = None if dry else step_stream(device)
        entries: list[TableEntry] = []
        with torch.cuda.device(device if self._stream else -1):
            self.budget = new_budget(config, device, dry)
            runtime = build_runtime(config, checkpoint, device, ranks, self.budget, entries, dry)
        self.decoder, self.limits = runtime.runner.decoder, runtime.runner.limits
        self.writer = Writer(entries, self.decoder.embedding.dtype, device)
        self.status = Status(self.layout.bytes_per_token, self.writer.missing)
        self.given: Tensors | None = None  # only on rank 0, during `write`
        self._runtime: Runtime | None = runtime
        self._offloaded: Offloaded | None = None
        self._has_stale_keys = False  # the weights have changed since `protect_keys` looked at them

    @property
    def runtime(self) -> Runtime:
        assert self._runtime, "the executor runs no step while the engine sleeps"
        return self._runtime

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout(self.decoder, self._config.kv_cache_quant)

    def forward(self, plan: StepPlan) -> None:
        if self._has_stale_keys:  # not done by the update itself, which may be one call for each tensor
            self._protect_keys_again()
        with self._on_device():
            self.runtime.runner.forward(plan)

    def sample(self, masks: Masks | None) -> Launched:
        with self._on_device():
            return self.runtime.runner.sample(masks)

    def write(self, checkpoint: Checkpoint | None, groups: list[WeightGroup]) -> None:
        """Each rank reads its own parts of a checkpoint. Otherwise rank 0 sends one group at a time."""
        self._has_stale_keys = self._config.kv_cache_quant is not None
        with self._on_device():
            stored = checkpoint.tensors(self._device, for_update=True) if checkpoint else None
            try:
                for group in groups:
                    self.writer.write(group.name, stored or self._from_rank_0(group))
            except BaseException:  # as from too little memory. A mix of old and new weights must not run
                self.writer.forget(group.name for group in groups)
                raise
            if self.decoder.drafter and any(group.name in (EMBEDDING, LM_HEAD) for group in groups):
                self.decoder.drafter.follow_update(self.decoder)
            self._wait()  # the caller may change its tensors as soon as we return

    def sleep(self, level: int) -> None:
        with self._on_device():
            self._wait()
            self.status.asleep, self._runtime = set(TAGS), None
            # A trainer may hold only the language model, so a tower and a draft head are always kept.
            entries = [entry for entry in self.writer.entries if not is_spare(entry.part.name)]
            weights = tensors_in([entry.destination for entry in entries])
            weights = [each for each in weights if each.device.type == self._device.type]  # not a HostTable
            self._offloaded = self._offloaded or Offloaded(weights, tensors_in(self.decoder))
            if level == 2:
                self.writer.forget(entry.part.name for entry in entries)
            self._offloaded.free(keep_weights=level == 1, wait=self._wait)
            torch.cuda.empty_cache()

    def wake_up(self, tags: Collection[str]) -> None:
        if self._runtime:
            return
        with self._on_device():
            # Otherwise a weight could land in a larger block that the caller has freed, and keep all of it.
            torch.cuda.empty_cache()
            try:
                self._wake_up(tags)
            except torch.OutOfMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # they hold what was allocated so far
                raise torch.OutOfMemoryError(
                    f"the engine needs as much GPU memory as before it slept. Free some and call wake_up(), "
                    f"or start with a lower gpu_memory_utilization. {error}"
                ) from None
            self._wait()

    def _wake_up(self, tags: Collection[str]) -> None:
        status = self.status
        if self._offloaded and "weights" in tags:
            self._offloaded.restore()
            self._offloaded = None
        asleep = status.asleep - set(tags)
        if not asleep:  # whichever tag comes last, since the graphs need the addresses of both
            try:
                self._runtime = restart_runtime(self._config, self.decoder, self._ranks, self.limits)
            except BaseException:
                status.asleep = {"kv_cache"}
                raise
            status.kv_bytes_per_token = self.layout.bytes_per_token
        status.asleep = asleep

    def _from_rank_0(self, group: WeightGroup) -> Tensors:
        if self.given and self._ranks.size == 1:
            return self.given
        tensors = {}
        for name, (shape, dtype) in group.tensors.items():
            if self.given:
                tensors[name] = self.given.read(name, shape, (), dtype).contiguous()
            else:
                tensors[name] = torch.empty(shape, dtype=dtype, device=self._device)
            self._ranks.broadcast(tensors[name])
        return GivenTensors(tensors, self._device)

    def _protect_keys_again(self) -> None:
        """How a quantized cache stores keys depends on the weights. No request has keys in it now."""
        with self._on_device():
            decoder = protect_keys(self.decoder, self._ranks)
        self._has_stale_keys = False
        pairs = zip(decoder.layers, self.decoder.layers)
        if any(new.mixer.cache_spec != old.mixer.cache_spec for new, old in pairs):
            logger.info("the new weights change which layers keep 16-bit keys, so the KV cache is rebuilt")
            self.decoder, self._runtime = decoder, None
            self.wake_up([])

    def _on_device(self) -> AbstractContextManager[None]:
        return on_stream(self._stream)

    def _wait(self) -> None:
        if self._stream:
            self._ranks.wait_for(self._stream)

"""Start-up: from an engine's options to an engine."""

from dataclasses import replace
from typing import NamedTuple

from nanovllm.engine.assembly import Assembly
from nanovllm.engine.drafts import costs
from nanovllm.engine.drafts.draft_model import DraftModel
from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.drafts.ngram import NgramDrafter
from nanovllm.engine.drafts.policy import AdaptivePolicy, Policy
from nanovllm.engine.loop import Engine
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.speculative_config import SpeculativeConfig, read_speculative_config
from nanovllm.runtime.draft_checkpoint import open_draft, with_cache_size
from nanovllm.runtime.executor import Executor, engine_device
from nanovllm.runtime.memory import GIB, DryRun, GpuBudget, NotEnoughMemory, new_budget

DRAFT_CACHE_SHARE = 0.1  # of a GPU's budget, for the draft model's KV cache


class Started(NamedTuple):
    checkpoint: Checkpoint
    executor: Executor
    engine: Engine
    assembly: Assembly

    def stats(self) -> dict[str, int]:
        scheduler, limits = self.engine.scheduler, self.executor.limits
        return {
            "total_blocks": limits.num_blocks,
            "free_blocks": self.assembly.pool.num_free,
            "block_size": limits.block_size,
            "max_model_len": limits.max_model_len,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(scheduler.preempted),
            "kv_bytes_per_token": self.executor.kv_bytes_per_token,
            "weight_bytes": self.executor.weight_bytes,
            **vars(self.engine.counters),
        }


def start(config: EngineConfig, dry: DryRun | None = None, checkpoint: Checkpoint | None = None) -> Started:
    """Raises ValueError if the engine cannot start. A dry run raises the same, but reads no weights.

    A caller that has opened the model's `checkpoint` already may pass it.
    """
    checkpoint = checkpoint or open_checkpoint(config, with_weights=not dry)
    settings = read_speculative_config(config.speculative_config) if config.speculative_config else None
    if settings and checkpoint.model.deltanet:
        raise ValueError(
            "speculative_config does not support recurrent models, such as Qwen3.5: "
            "a rejected token cannot be taken out of the state of their DeltaNet layers"
        )
    if settings and settings.method == "draft_model":
        executor = _start_with_draft_model(config, settings, checkpoint, dry)
    else:
        executor = Executor(config, checkpoint, dry)
    drafts = _drafts(settings, executor) if settings else None
    assembly = Assembly(executor.limits, config.enable_prefix_caching, config.cache_aware, drafts)
    return Started(checkpoint, executor, Engine(executor, assembly), assembly)


def _start_with_draft_model(
    config: EngineConfig, settings: SpeculativeConfig, checkpoint: Checkpoint, dry: DryRun | None
) -> Executor:
    """The draft model starts first, and the main model gets what is left of gpu_memory_utilization."""
    device = engine_device(config, dry)
    budget = new_budget(config, device, dry)
    try:
        own, files = open_draft(config, settings, checkpoint, with_weights=not dry)
        memory = DRAFT_CACHE_SHARE * budget.size if isinstance(budget, GpuBudget) else budget.left()
        draft = Executor(with_cache_size(own, files, device, memory, config.max_model_len), files, dry)
    except ValueError as error:
        raise _reworded(error, f"speculative_config's model: {error}") from None
    taken = 0
    try:
        if isinstance(budget, GpuBudget):
            taken = budget.used + draft.control.budget.planned
            if (share := config.gpu_memory_utilization - taken / budget.total) < 1e-4:
                raise budget.exceeded("the main model, for which there is no room")
            config = replace(config, gpu_memory_utilization=int(share * 10_000) / 10_000)
        executor = Executor(config, checkpoint, dry)
    except BaseException as error:
        draft.close()
        if isinstance(error, ValueError) and taken:
            note = f"speculative_config's model has taken {taken / GIB:.2f} GiB"
            raise _reworded(error, f"{error} ({note})") from None
        raise
    executor.draft = draft
    return executor


def _drafts(settings: SpeculativeConfig, executor: Executor) -> tuple[Drafter, Policy]:
    drafter: Drafter = NgramDrafter(settings.prompt_lookup_min, settings.prompt_lookup_max)
    if draft := executor.draft:
        drafter = DraftModel(draft, draft.limits, _step_cost(draft))
    count = settings.num_speculative_tokens
    return drafter, AdaptivePolicy(count, _step_cost(executor)) if settings.adaptive else Policy(count)


def _step_cost(executor: Executor) -> costs.StepCost:
    config, decoder, machine = executor.config, executor.control.decoder, costs.CPU
    if executor.device.type == "cuda":
        machine = costs.GPU if executor.control.runtime.launcher.graphs else costs.EAGER_GPU
    if config.batch_invariant:  # each token reads its context by itself, and one token has no quicker kernels
        machine = machine._replace(tile_rows=1, layer_alone=machine.layer)
    return costs.StepCost.of(
        decoder.config,
        machine,
        executor.weight_bytes,
        executor.kv_bytes_per_token,
        config.tensor_parallel_size,
    )


def _reworded(error: ValueError, message: str) -> ValueError:
    return NotEnoughMemory(message) if isinstance(error, NotEnoughMemory) else ValueError(message)

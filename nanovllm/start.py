"""Start-up: from an engine's options to an engine."""

import math
from dataclasses import replace
from typing import NamedTuple

from nanovllm.engine.assembly import Assembly
from nanovllm.engine.drafts import costs
from nanovllm.engine.drafts.policy import AdaptivePolicy, Policy
from nanovllm.engine.loop import Engine
from nanovllm.log import logger
from nanovllm.models.decoder import Decoder
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.models.vision.tower import TowerError
from nanovllm.ops.types import Weight
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.speculative_config import SpeculativeConfig, read_speculative_config
from nanovllm.runtime.drafts.draft_checkpoint import open_draft
from nanovllm.runtime.executor import Executor
from nanovllm.runtime.memory import DryRun, NotEnoughMemory, tensor_bytes, tensors_in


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
    try:
        return _start(config, dry, checkpoint)
    except (NotEnoughMemory, TowerError) as error:
        if isinstance(checkpoint.vision, str) or config.mm_processor_kwargs:  # with those, images are wanted
            raise
        cause = str(error)
    started = _start(config, dry, replace(checkpoint, vision=cause))
    logger.warning("started without the vision tower, so images are refused. With it: %s", cause)
    return started


def _start(config: EngineConfig, dry: DryRun | None, checkpoint: Checkpoint) -> Started:
    settings = read_speculative_config(config.speculative_config) if config.speculative_config else None
    if settings and settings.method == "draft_model":
        checkpoint = replace(checkpoint, draft=open_draft(config, settings, checkpoint, with_weights=not dry))
    executor = Executor(config, checkpoint, dry)
    drafts = _policy(settings, executor) if settings else None
    assembly = Assembly(executor.limits, config.enable_prefix_caching, config.cache_aware, drafts)
    return Started(checkpoint, executor, Engine(executor, assembly), assembly)


def _policy(settings: SpeculativeConfig, executor: Executor) -> Policy:
    decoder, layout, machine = executor.control.decoder, executor.control.layout, costs.CPU
    if executor.device.type == "cuda":
        machine = costs.GPU if executor.control.runtime.launcher.graphs else costs.EAGER_GPU
    own = layout.head or layout.draft_model
    pass_cost = _cost(decoder.drafter.decoder, machine, own.bytes_per_token) if own else None
    if not settings.adaptive:
        return Policy(settings.num_speculative_tokens, pass_cost)
    # With batch invariance each token reads its context by itself, and one token has no quicker kernels.
    if executor.config.batch_invariant:
        machine = machine._replace(tile_rows=1, layer_alone=machine.layer)
    cost = _cost(decoder, machine, layout.bytes_per_token)
    return AdaptivePolicy(settings.num_speculative_tokens, cost, pass_cost)


def _cost(decoder: Decoder, machine: costs.Machine, kv_bytes_per_token: int) -> costs.StepCost:
    model, matrices = decoder.config, tensors_in([decoder.layers, decoder.lm_head], Weight)
    dense, experts = ([each for each in matrices if len(each.shape) == ndim] for ndim in (2, 3))
    share = model.moe.top_k / model.moe.num_experts if model.moe else 0.0
    used = sum(math.prod(each.shape) * (share if len(each.shape) == 3 else 1) for each in matrices)
    tokens_per_read = max(machine.tile_rows * model.num_kv_heads // model.num_heads, 1)
    sizes = tensor_bytes(dense), tensor_bytes(experts), share, used, kv_bytes_per_token, tokens_per_read
    return costs.StepCost(machine, len(decoder.layers), *sizes)

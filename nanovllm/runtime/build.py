"""Start-up on one rank: load the model, find what a step needs, and give the rest to the caches."""

import gc
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from nanovllm.models.decoder import Decoder, KVSpec
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.loading.table import TableEntry
from nanovllm.models.ranks import Ranks
from nanovllm.ops.tiled import SMALL_SMS
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.caches.cutting import CacheWork
from nanovllm.runtime.caches.invariant_tiles import InvariantTiler
from nanovllm.runtime.caches.rings import Rings
from nanovllm.runtime.caches.storage import CacheLayout, CacheMemory
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.runtime.drafts.draft_model import DraftModelRounds
from nanovllm.runtime.drafts.passes import HeadRounds, Passes
from nanovllm.runtime.drafts.rounds import Rounds
from nanovllm.runtime.graphs import StepGraphs, on_capture_stream
from nanovllm.runtime.inputs import RequestStates
from nanovllm.runtime.launcher import Launcher
from nanovllm.runtime.load import load_models
from nanovllm.runtime.memory import GIB, CpuBudget, DryRun, GpuBudget, allocated_bytes, tensor_bytes
from nanovllm.runtime.outputs.logits import LogitsProcessor
from nanovllm.runtime.outputs.sampling import SamplingStates
from nanovllm.runtime.placing import Placer
from nanovllm.runtime.runner import Runner
from nanovllm.runtime.sizing import USEFUL_CONTEXT, Sizing, context_length, longest_request
from nanovllm.runtime.step_memory import estimate_step_bytes, trial_plans
from nanovllm.runtime.transfer import on_stream, step_stream
from nanovllm.step import MAX_PASS_ROWS, Limits, StepPlan


class Runtime(NamedTuple):
    """A runner, which owns the caches, and its launcher, which owns the CUDA graphs."""

    runner: Runner
    launcher: Launcher


def build_runtime(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    ranks: Ranks,
    budget: CpuBudget | GpuBudget,
    entries: list[TableEntry],
    dry: DryRun | None = None,
) -> Runtime:
    """A dry run makes the same decisions, but it estimates a step's memory instead of measuring it."""
    smallest, needed = partial(ranks.smallest, device=device), "the weights"
    try:
        decoder = load_models(config, checkpoint, device, ranks, budget, entries, dry)
        torch.cuda.empty_cache()
        needed += f" ({tensor_bytes(decoder) / GIB:.2f} GiB)"
        budget.planned += allocated_bytes(decoder) if dry else 0
        if (room := smallest(budget.left())) < 0:
            raise budget.exceeded(needed)

        needed += ", one step's activations and a KV cache"
        sizing = Sizing(config, CacheLayout(decoder, config.kv_cache_quant), smallest)
        length = context_length(config, decoder.config)
        limits = sizing.step_limits(length, room, device.type == "cuda", decoder.tower)
        if isinstance(budget, GpuBudget) and dry:
            budget.planned += estimate_step_bytes(decoder, limits, has_graphs=not config.enforce_eager)
            room = budget.left()
        elif isinstance(budget, GpuBudget):
            room = _room_after_a_step(config, decoder, ranks, limits, budget) + sizing.cache_bytes(limits)
        limits = sizing.with_caches(limits, room)
        # The tower is optional, so it must not take the memory that a useful context needs.
        is_optional = decoder.tower and not (config.num_kvcache_blocks or config.mm_processor_kwargs)
        if longest_request(limits) < (min(USEFUL_CONTEXT, limits.max_model_len) if is_optional else 1):
            raise budget.exceeded(needed)

        needed += f" of {limits.num_blocks} blocks (num_kvcache_blocks)"
        # num_kvcache_blocks may go past gpu_memory_utilization, but not past what is free. Under WSL2 that
        # would raise no error: the excess would go to the host's memory, which is far slower.
        if isinstance(budget, GpuBudget) and sizing.cache_bytes(limits) > room + budget.free - budget.size:
            raise budget.exceeded(needed)
        budget.planned += sizing.cache_bytes(limits) if dry else 0
        torch.cuda.empty_cache()
        runtime = new_runtime(config, decoder, ranks, sizing.with_context_that_fits(limits))
        if _uses_graphs(config, decoder):
            runtime.launcher.capture_graphs(runtime.runner)
            torch.cuda.empty_cache()
            gc.collect()  # a full collection is due by now, and would otherwise stall a request by 0.1 s
        return runtime
    except torch.OutOfMemoryError:
        raise budget.exceeded(needed) from None


def restart_runtime(config: EngineConfig, decoder: Decoder, ranks: Ranks, limits: Limits) -> Runtime:
    """Like the one that `build_runtime` made, with empty caches. Nothing is measured again."""
    runtime = new_runtime(config, decoder, ranks, limits)
    if _uses_graphs(config, decoder):
        with on_capture_stream(decoder.embedding.device):  # cuBLAS sets itself up once for each thread
            square = decoder.embedding.new_zeros(16, 16)
            torch.addmm(square[0], square @ square, square)
        runtime.launcher.capture_graphs(runtime.runner)
    return runtime


def new_runtime(config: EngineConfig, decoder: Decoder, ranks: Ranks, limits: Limits) -> Runtime:
    device, model = decoder.embedding.device, decoder.config
    layout = CacheLayout(decoder, config.kv_cache_quant)
    memory = CacheMemory(layout, limits, device)
    cutter = _cutter(config, layout, ranks, limits, device)
    sampling = SamplingStates(limits.max_num_seqs, model.vocab_size, model.suppressed_ids, _slack(limits))
    placer = decoder.tower and Placer(decoder, limits, config.batch_invariant)
    requests = RequestStates(limits, sampling, cutter, device, placer)
    tables, processed = requests.device_block_tables, config.logprobs_mode == "processed_logprobs"
    sampler = LogitsProcessor(decoder, limits, sampling, tables, memory.token_ids, processed)

    def new_launcher(limits: Limits, cutter: CacheWork) -> Launcher:
        like = partial(requests.prepare, StepPlan(), cutter)
        return Launcher(device, lambda: StepGraphs(limits, model.hidden_size, cutter, like(), device))

    launcher, drafter = new_launcher(limits, cutter), decoder.drafter
    common = (decoder, limits, memory.token_ids, cutter, requests, sampler)
    plain = replace(config, batch_invariant=False, shared_prefix_attention=False)  # drafts need neither
    rounds = Rounds(*common) if drafter and drafter.ngram_lengths else None
    if limits.draft_model:
        own = new_runtime(plain, drafter.decoder, ranks, limits.draft_model)
        rounds = DraftModelRounds(*common, *own)
        launcher.others = [(own.launcher, own.runner.run_forward), *own.launcher.others]
    elif drafter and not rounds:  # this model has a head, or it is a draft model
        kind, layers = (HeadRounds, memory.head_layers) if layout.head else (Passes, memory.layers)
        own_cutter = _cutter(plain, layout.head, ranks, limits, device) if layout.head else cutter
        few = limits._replace(max_num_seqs=min(limits.max_num_seqs, MAX_PASS_ROWS), spare_chunks=0)
        passes = new_launcher(few._replace(max_num_batched_tokens=1), own_cutter)  # no graph has prefill
        rounds = kind(*common, ranks, drafter.decoder or decoder, layers, own_cutter, passes)
        launcher.others = [(passes, rounds.run_pass)]
    return Runtime(Runner(decoder, limits, memory, requests, sampler, launcher, rounds), launcher)


def _cutter(
    config: EngineConfig, layout: CacheLayout, ranks: Ranks, limits: Limits, device: torch.device
) -> CacheWork:
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    # All ranks must pick the same graph, so they cut a step for the least of their cards.
    num_sms = ranks.smallest(card.multi_processor_count if card else 0, device)
    has_large_sms = ranks.smallest(int(not card or 10 * card.major + card.minor not in SMALL_SMS), device)
    shares_prefixes = config.shared_prefix_attention and config.enable_prefix_caching

    def tiler(spec: KVSpec | None) -> Tiler:
        assert spec, "every model has attention"
        return (InvariantTiler if config.batch_invariant else Tiler)(
            spec.num_kv_heads,
            group_size=spec.num_heads // spec.num_kv_heads,
            block_size=config.kvcache_block_size,
            num_sms=num_sms,
            has_small_sms=not has_large_sms,
            share_prefixes=shares_prefixes and not spec.window,
            quantized_cache=config.kv_cache_quant is not None,
            uses_flash=config.attention_backend == "flash_attn",
            verifies_drafts=limits.max_drafts > 0,
            window=spec.window,
            slack=_slack(limits),
        )

    rings = layout.window_spec and Rings(tiler(layout.window_spec), limits, device)
    # Even if all layers have a window, a step has the ordinary tiles, since they decide which graph it gets.
    ordinary = tiler(layout.full_spec or layout.window_spec)
    return CacheWork(ordinary, frozenset(layout.kinds), rings, bool(layout.owners), bool(layout.head))


def _slack(limits: Limits) -> int:
    """How far a planned position may be too late: by the draft in flight, the verified one, and the next."""
    return 3 * limits.max_drafts


def _uses_graphs(config: EngineConfig, decoder: Decoder) -> bool:
    own = (decoder.drafter and decoder.drafter.decoder) or decoder
    is_capturable = decoder.ops.is_capturable and own.ops.is_capturable
    return decoder.embedding.is_cuda and not config.enforce_eager and is_capturable


def _room_after_a_step(
    config: EngineConfig, decoder: Decoder, ranks: Ranks, limits: Limits, budget: GpuBudget
) -> int:
    """The bytes that are left after the largest steps, which run with only the padding block."""
    if _uses_graphs(config, decoder):
        _warm_up(config, decoder, ranks, limits)
    runner, launcher = new_runtime(config, decoder, ranks, limits)
    for plan in trial_plans(decoder, limits):
        with on_stream(step_stream(decoder.embedding.device)):
            runner.forward(plan)
            runner.sample().result()
    room = budget.left()
    if _uses_graphs(config, decoder):  # graphs have their own memory, which eager steps cannot reuse
        torch.cuda.empty_cache()
        before = budget.left()
        launcher.capture_graphs(runner, only_largest=True)
        torch.cuda.empty_cache()
        room -= before - budget.left()
    return room


def _warm_up(config: EngineConfig, decoder: Decoder, ranks: Ranks, limits: Limits) -> None:
    """Set up cuBLAS, which must precede any capture, and compile the kernels in parallel.

    A few layers use nearly every kernel variant: the last of each kind, and one more in front of them,
    because some variants finish the previous layer's addition.
    """
    from nanovllm.ops.kernels.launch import only_compile

    last_of = {(layer.mixer.cache_spec, type(layer.mlp)): i for i, layer in enumerate(decoder.layers)}
    first = max(min(last_of.values()) - 1, 0)
    kept = sorted({first, *last_of.values()})
    runner, launcher = new_runtime(config, decoder, ranks, limits)  # the caches' strides depend on all layers
    runner.decoder = replace(decoder, layers=[decoder.layers[i] for i in kept])
    runner.memory.layers = [runner.memory.layers[i] for i in kept]
    only_compile(partial(launcher.warm_up, runner))
    del runner, launcher
    torch.cuda.empty_cache()

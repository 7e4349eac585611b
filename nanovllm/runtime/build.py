"""Start-up on one rank: load the model, measure what a step needs, and give the rest to the KV cache."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from nanovllm.log import logger
from nanovllm.models.config import ModelConfig
from nanovllm.models.decoder import Decoder
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.loading.formats import Storage
from nanovllm.models.loading.loader import Loader
from nanovllm.models.loading.table import Entry, Table
from nanovllm.models.loading.tensors import META, RandomTensors
from nanovllm.models.ranks import Ranks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime import graphs, memory
from nanovllm.runtime.caches import states
from nanovllm.runtime.caches.invariant_tiles import InvariantTiler
from nanovllm.runtime.caches.storage import CacheMemory
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.runtime.devices import choose_dtype, choose_ops
from nanovllm.runtime.memory import GIB, GpuBudget
from nanovllm.runtime.runner import Runner
from nanovllm.step import Limits

MAX_DEFAULT_BLOCKS = 1 << 20  # for a tiny model, more would only slow the start
# (max_num_seqs, max_num_batched_tokens). Larger steps are more efficient, but take memory from the KV cache.
# So on a GPU the defaults depend on the memory that is left after the weights, which is the key here.
GPU_STEPS = {16 * GIB: (1024, 16_384), 2 * GIB: (256, 2048), 0: (64, 512)}
CPU_STEPS = 64, 1024
LARGEST_STEPS = 4096, 65_536  # options are capped at this: more gains nothing, and takes memory


def context_length(config: EngineConfig, model: ModelConfig) -> int:
    if (config.max_model_len or 0) > model.max_positions:
        raise ValueError(
            f"max_model_len={config.max_model_len} is beyond {model.max_positions}, set by {model.limited_by}"
        )
    return config.max_model_len or model.max_positions


def gpu_steps(room: int) -> tuple[int, int]:
    return GPU_STEPS[max(size for size in GPU_STEPS if size <= max(room, 0))]


def build_runner(
    config: EngineConfig, checkpoint: Checkpoint, device: torch.device, ranks: Ranks, entries: list[Entry]
) -> Runner:
    if device.type == "cpu":
        decoder = load_decoder(config, checkpoint, device, ranks, entries=entries)
        room = memory.cpu_cache_bytes() // ranks.size
        limits, num_blocks = divide_cache(
            config, decoder, step_limits(config, decoder, CPU_STEPS, room), room
        )
        return _runner(config, decoder, with_cache_size(config, limits, num_blocks))

    with torch.cuda.device(device):
        budget = GpuBudget(device, config.gpu_memory_utilization)
        needed = "the weights"
        try:
            decoder = load_decoder(config, checkpoint, device, ranks, entries=entries)
            torch.cuda.empty_cache()
            needed += f" ({memory.tensor_bytes(decoder) / GIB:.2f} GiB)"
            if (room := ranks.smallest(budget.left(), device)) < 0:
                raise budget.exceeded(needed)

            needed += ", one step's activations and a KV cache"
            limits = step_limits(config, decoder, gpu_steps(room), room)
            use_graphs = not config.enforce_eager and decoder.ops.is_capturable
            if use_graphs:
                _warm_up(config, decoder, limits)
            room = _room_after_a_step(config, decoder, limits, use_graphs, budget.left)
            limits, num_blocks = divide_cache(config, decoder, limits, room)
            if num_blocks < 1:
                raise budget.exceeded(needed)
            torch.cuda.empty_cache()

            needed += f" of {num_blocks} blocks (num_kvcache_blocks)"
            runner = _runner(config, decoder, with_cache_size(config, limits, num_blocks))
            if use_graphs:
                runner.capture_graphs()
                torch.cuda.empty_cache()
            gc.collect()  # a full collection is due by now, and would otherwise stall a request by 0.1 s
            return runner
        except torch.OutOfMemoryError:
            raise budget.exceeded(needed) from None


def restart_runner(config: EngineConfig, decoder: Decoder, limits: Limits) -> Runner:
    """A runner like the one that `build_runner` made, with an empty KV cache. Nothing is measured again."""
    runner = _runner(config, decoder, limits)
    if runner.device.type == "cuda" and not config.enforce_eager and decoder.ops.is_capturable:
        with graphs.on_capture_stream(runner.device):  # cuBLAS sets itself up once for each thread
            square = decoder.embedding.new_zeros(16, 16)
            torch.addmm(square[0], square @ square, square)
        runner.capture_graphs()
    return runner


def load_decoder(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    ranks: Ranks,
    meta: bool = False,
    entries: list[Entry] | None = None,
) -> Decoder:
    """With `meta`, the decoder that `device` would get is built from shapes alone, and takes no memory.

    The name table's entries are appended to `entries`.
    """
    model, files = checkpoint.model, checkpoint.weight_files
    table = Table(
        RandomTensors(META) if meta else checkpoint.tensors(device),
        choose_dtype(config.dtype, model, device),
        Storage.choose(config.quantization, model.quantization, is_dummy=not files),
        entries=[] if entries is None else entries,
    )
    loader = Loader(model, table, ranks, quantized_cache=config.kv_cache_quant is not None)
    return loader.decoder(choose_ops(config, model, device), context_length(config, model))


def step_limits(config: EngineConfig, decoder: Decoder, defaults: tuple[int, int], room: int) -> Limits:
    """The limits before the KV cache has a size. `room` is the memory that is left after the weights."""
    length = context_length(config, decoder.config)
    num_seqs = min(config.max_num_seqs or defaults[0], LARGEST_STEPS[0])
    num_tokens = min(config.max_num_batched_tokens or defaults[1], LARGEST_STEPS[1], num_seqs * length)
    limits = Limits(min(num_seqs, num_tokens), num_tokens, length, config.kvcache_block_size, num_blocks=0)
    return states.with_rows(config, decoder, limits, room, kv_bytes_per_token(config, decoder))


def _runner(config: EngineConfig, decoder: Decoder, limits: Limits) -> Runner:
    cache = CacheMemory(
        decoder, config.kv_cache_quant, limits.block_size, limits.num_blocks, limits.num_states
    )
    device, num_kv_heads = decoder.embedding.device, max(decoder.config.num_kv_heads // decoder.ranks.size, 1)
    num_sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0
    tiler = (InvariantTiler if config.batch_invariant else Tiler)(
        num_kv_heads,
        group_size=decoder.config.num_heads // decoder.ranks.size // num_kv_heads,
        block_size=limits.block_size,
        num_sms=decoder.ranks.smallest(num_sms, device),  # all ranks must pick the same graph
        share_prefixes=config.shared_prefix_attention and config.enable_prefix_caching,
        quantized_cache=config.kv_cache_quant is not None,
        uses_flash=config.attention_backend == "flash_attn",
        verifies_drafts=config.speculative_config is not None,
    )
    return Runner(decoder, cache, tiler, limits, config.logprobs_mode == "processed_logprobs")


def _warm_up(config: EngineConfig, decoder: Decoder, limits: Limits) -> None:
    """Set up cuBLAS, which must precede any capture, and compile the kernels in parallel.

    Two layers use nearly every kernel variant, including those that finish the previous layer's addition.
    A hybrid model ends in an attention layer, so it needs one more.
    """
    from nanovllm.ops.kernels.launch import only_compile

    layers = decoder.layers[-3 if decoder.config.deltanet else -2 :]
    only_compile(_runner(config, replace(decoder, layers=layers), limits).warm_up)
    torch.cuda.empty_cache()


def _room_after_a_step(
    config: EngineConfig, decoder: Decoder, limits: Limits, use_graphs: bool, left: Callable[[], int]
) -> int:
    """The bytes left for the caches, measured by running the largest steps with only the padding block."""
    runner = _runner(config, decoder, limits)
    for plan in memory.trial_plans(limits):
        runner.forward(plan)
        runner.sample().result()
    room = left() + limits.num_states * states.state_bytes(decoder)  # the final runner has its own states
    if use_graphs:  # graphs have their own memory, which eager steps cannot reuse
        torch.cuda.empty_cache()
        before = left()
        runner.capture_graphs(only_largest=True)
        torch.cuda.empty_cache()
        room -= before - left()
    return room


def kv_bytes_per_token(config: EngineConfig, decoder: Decoder) -> int:
    return CacheMemory(decoder, config.kv_cache_quant, 1, 0).bytes_per_token


def divide_cache(config: EngineConfig, decoder: Decoder, limits: Limits, room: int) -> tuple[Limits, int]:
    """Recurrent states take their part of `room` bytes, if there are any. The rest is for the KV cache.

    Also returns its number of blocks: num_kvcache_blocks if that is set, or else as many as fit.
    """
    per_token = kv_bytes_per_token(config, decoder) + 4  # a slot also holds its token's id
    limits = states.with_copies(config, decoder, limits, room, per_token)
    room = max(room - limits.num_states * states.state_bytes(decoder), 0)
    num_blocks = min(room // (per_token * config.kvcache_block_size), MAX_DEFAULT_BLOCKS)
    return limits, config.num_kvcache_blocks or decoder.ranks.smallest(num_blocks, decoder.embedding.device)


def with_cache_size(config: EngineConfig, limits: Limits, num_blocks: int) -> Limits:
    """The final limits. A request of max_model_len must fit in the cache, or it could never finish."""
    capacity = num_blocks * limits.block_size
    if not 0 < capacity < 2**31 - limits.block_size:
        raise ValueError(f"the KV cache must hold 1 to 2**31 tokens, not {capacity}: set num_kvcache_blocks")
    if capacity < limits.max_model_len:
        if config.max_model_len:
            raise ValueError(
                f"max_model_len={config.max_model_len} does not fit the KV cache, which holds {capacity} "
                "tokens. Lower it, raise gpu_memory_utilization or num_kvcache_blocks, or set kv_cache_quant."
            )
        logger.info("max_model_len is cut to the %d tokens that the KV cache holds", capacity)
        limits = limits._replace(max_model_len=capacity)
    return limits._replace(num_blocks=num_blocks)

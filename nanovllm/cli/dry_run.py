"""What `serve` would do, worked out from config.json alone.

The real loader builds the model on torch's meta device, and the engine's own functions size it.
Only a step's activations are left out, because start-up measures those by running a step.
"""

from dataclasses import asdict, replace

import torch

from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.models.loading.outliers import worst_case
from nanovllm.models.ranks import Ranks, check_divisible
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime import build
from nanovllm.runtime.caches import states
from nanovllm.runtime.devices import choose_device
from nanovllm.runtime.memory import GIB, GpuBudget, cpu_cache_bytes, tensor_bytes, weight_bytes
from nanovllm.runtime.parallel.workers import rank_devices
from nanovllm.serving.apis.bodies import Json
from nanovllm.start import open_draft


def dry_run(config: EngineConfig, settings: Json) -> None:
    """Print the settings and the estimate. Raises ValueError if the engine could not start."""
    checkpoint = open_checkpoint(config, with_weights=False)
    model, size = checkpoint.model, config.tensor_parallel_size
    length = build.context_length(config, model)
    check_divisible(model, size, model.is_fp8 or config.quantization == "fp8")
    device = rank_devices(choose_device(config.device), size)[0]
    decoder = build.load_decoder(config, checkpoint, device, Ranks(0, size), meta=True)

    weights, per_token = weight_bytes(decoder), build.kv_bytes_per_token(config, decoder)
    draft_bytes = _draft_bytes(config, checkpoint, device) if config.speculative_config else 0
    if device.type == "cuda":
        budget = GpuBudget(device, config.gpu_memory_utilization)
        room = budget.left() - tensor_bytes(decoder) - draft_bytes
        steps = build.gpu_steps(room)
        major, minor = torch.cuda.get_device_capability(device)
        check = (
            f"ok, {torch.cuda.get_device_name(device)} (SM{major}{minor}), {budget.size / GIB:.2f} GiB to use"
        )
    else:
        room, steps, check = cpu_cache_bytes() // size, build.CPU_STEPS, "ok, the CPU"
    limits = build.step_limits(config, decoder, steps, room)
    limits, num_blocks = build.divide_cache(config, decoder, limits, room)
    tokens = num_blocks * config.kvcache_block_size

    cache, each = tokens * per_token, " on each rank" if size > 1 else ""
    rows = {
        **settings,
        **asdict(config),
        "device": device,
        "dtype": str(decoder.embedding.dtype).removeprefix("torch."),
        "max_model_len": config.max_model_len or min(length, tokens),
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "sampling defaults": checkpoint.sampling_defaults,
        "device check": check,
        "weights": f"about {weights / GIB:.2f} GiB ({weights:,} bytes){each}",
        "KV cache": f"up to {tokens:,} tokens of {per_token:,} bytes ({cache / GIB:.2f} GiB){each}",
    }
    if limits.num_states:
        rows["num_state_copies"] = limits.num_states - limits.max_num_seqs
        rows["recurrent states"] = states.describe_states(decoder, limits) + each
        room -= limits.num_states * states.state_bytes(decoder)
    if draft_bytes:
        rows["draft model"] = f"about {draft_bytes / GIB:.2f} GiB ({draft_bytes:,} bytes) with its KV cache"
    worst = replace(decoder, layers=[worst_case(layer) for layer in decoder.layers])
    if (at_worst := build.kv_bytes_per_token(config, worst)) > per_token:
        rows["KV cache, at worst"] = (
            f"{at_worst:,} bytes a token: a layer with a huge key bias keeps its keys "
            "unquantized, and only the weights show which do"
        )
    print("\n".join(f"{name:<25}{value}" for name, value in rows.items()))
    if device.type == "cuda" and max(tokens, 1) * per_token > room:
        raise budget.exceeded("the weights and the KV cache")
    build.with_cache_size(config, limits, num_blocks)  # it raises if max_model_len does not fit


def _draft_bytes(config: EngineConfig, checkpoint: Checkpoint, device: torch.device) -> int:
    """The draft model's weights and KV cache. N-grams need none."""
    if (opened := open_draft(config, checkpoint, with_weights=False)) is None:
        return 0
    own, draft = opened
    decoder = build.load_decoder(own, draft, device, Ranks(), meta=True)
    tokens = (own.num_kvcache_blocks or 0) * own.kvcache_block_size
    return weight_bytes(decoder) + tokens * build.kv_bytes_per_token(own, decoder)

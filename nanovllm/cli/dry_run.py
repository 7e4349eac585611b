"""What `serve` would do, worked out from config.json alone."""

from dataclasses import asdict

import torch

from nanovllm.config import EngineConfig
from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.checkpoint import open_checkpoint
from nanovllm.models.ranks import check_divisible
from nanovllm.runtime import build
from nanovllm.runtime.devices import choose_device, choose_dtype, choose_ops
from nanovllm.runtime.memory import GIB, GpuBudget, cpu_pool_bytes
from nanovllm.runtime.parallel.workers import rank_devices
from nanovllm.serving.openai.bodies import Json


def dry_run(config: EngineConfig, settings: Json) -> None:
    """Print the settings and the estimate. What would stop the start is a ValueError."""
    checkpoint = open_checkpoint(config, with_weights=False)
    model, size = checkpoint.model, config.tensor_parallel_size
    is_fp8 = model.is_fp8 or config.quantization == "fp8"
    length = build.context_length(config, model)
    check_divisible(model, size, is_fp8)
    device = rank_devices(choose_device(config.device), size)[0]
    dtype = choose_dtype(config.dtype, model, device)
    choose_ops(config, model, device)  # for its errors and warnings

    weights = _weight_bytes(model, dtype.itemsize, 1 if is_fp8 else dtype.itemsize) // size
    num_keys = model.num_layers * max(model.num_kv_heads // size, 1)  # of one token, and as many values
    wide = model.head_dim * dtype.itemsize
    stored = model.head_dim + torch.float32.itemsize if config.kv_cache_quant else wide  # codes and a scale
    per_token = num_keys * 2 * stored
    if device.type == "cuda":
        budget = GpuBudget(device, config.gpu_memory_utilization)
        room = budget.left() - weights
        steps = build.gpu_steps(room)
        major, minor = torch.cuda.get_device_capability(device)
        check = (
            f"ok, {torch.cuda.get_device_name(device)} (SM{major}{minor}), {budget.size / GIB:.2f} GiB to use"
        )
    else:
        room, steps, check = cpu_pool_bytes() // size, build.CPU_STEPS, "ok, the CPU"
    blocks = min(max(room, 0) // (per_token * config.kvcache_block_size), build.MAX_DEFAULT_BLOCKS)
    tokens = (config.num_kvcache_blocks or blocks) * config.kvcache_block_size

    limits = build.step_limits(config, model, steps)
    pool, each = tokens * per_token, " on each rank" if size > 1 else ""
    rows = {
        **settings,
        **asdict(config),
        "device": device,
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": config.max_model_len or min(length, tokens),
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "sampling defaults": checkpoint.sampling_defaults,
        "device check": check,
        "weights": f"about {weights / GIB:.2f} GiB ({weights:,} bytes){each}",
        "KV cache": f"up to {tokens:,} tokens of {per_token:,} bytes ({pool / GIB:.2f} GiB){each}",
    }
    if config.kv_cache_quant and model.qkv_bias:  # see models/outliers.py
        rows["KV cache, at worst"] = (
            f"{num_keys * (wide + stored):,} bytes a token: a layer with a huge key bias keeps its keys "
            "unquantised, and only the weights show which do"
        )
    print("\n".join(f"{name:<25}{value}" for name, value in rows.items()))
    if device.type == "cuda" and max(tokens, 1) * per_token > room:
        raise budget.exceeded("the weights and the KV cache")
    if tokens < (config.max_model_len or 1):
        raise ValueError(f"max_model_len={config.max_model_len} does not fit a KV cache of {tokens} tokens")


def _weight_bytes(model: ModelConfig, wide: int, narrow: int) -> int:
    """Of the matrices. Norms, biases, routers and scales add a few percent at most."""
    hidden, moe = model.hidden_size, model.moe
    attention = model.num_layers * 2 * (model.num_heads + model.num_kv_heads) * model.head_dim
    widths = [
        moe.num_experts * moe.width if moe and layer in moe.layers else model.mlp_width
        for layer in range(model.num_layers)
    ]
    vocabulary = model.vocab_size * (1 if model.tied_embeddings else 2)
    return hidden * ((attention + 3 * sum(widths)) * narrow + vocabulary * wide)

"""What `serve` would do, worked out from config.json alone, by the real start-up on torch's meta device."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from nanovllm.models.gemma import PerLayerEmbeddings
from nanovllm.models.loading.outliers import worst_case
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.caches.storage import CacheLayout
from nanovllm.runtime.memory import GIB, DryRun, NotEnoughMemory, tensor_bytes, weight_bytes
from nanovllm.runtime.sizing import USEFUL_CONTEXT, describe_windows
from nanovllm.start import Started, start


def dry_run(config: EngineConfig, card_gib: float | None, settings: dict[str, Any]) -> bool:
    """Print the settings and the plan. Returns whether the model fits, and raises for any other obstacle."""
    dry = DryRun(card_gib)
    try:
        started = start(config, dry)
    except NotEnoughMemory as error:
        _print({**settings, **asdict(config), "memory": error})
        logging.disable(logging.INFO)  # what those starts log is not about the user's options
        remedies = list(_remedies(config, dry))
        logging.disable(logging.NOTSET)
        print("The model does not fit." + (" It would with:" if remedies else ""), *remedies, sep="\n  ")
        return False
    _print({**settings, **asdict(config), **_plan(started, card_gib)})
    print(f"The model fits, with a context of up to {started.executor.limits.max_model_len:,} tokens.")
    return True


def _plan(started: Started, card_gib: float | None) -> dict[str, Any]:
    executor = started.executor
    config, limits, control = executor.config, executor.limits, executor.control
    machine = f"a card of {card_gib:g} GB" if card_gib else "the CPU"
    if executor.device.type == "cuda" and not card_gib:
        major, minor = torch.cuda.get_device_capability(executor.device)
        machine = f"{torch.cuda.get_device_name(executor.device)} (SM{major}{minor})"
    weights, per_token = executor.weight_bytes, executor.kv_bytes_per_token
    tokens, each = limits.num_blocks * limits.block_size, " on each rank" * (config.tensor_parallel_size > 1)
    cache = tokens * per_token
    rows = {
        "device": executor.device,
        "dtype": executor.dtype,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "sampling defaults": started.checkpoint.sampling_defaults,
        "device check": f"ok, {machine}, {control.budget.size / GIB:.2f} GiB to use",
        "weights": f"about {weights / GIB:.2f} GiB ({weights:,} bytes){each}",
        "KV cache": f"up to {tokens:,} tokens of {per_token:,} bytes ({cache / GIB:.2f} GiB){each}",
    }
    if states := executor.describe_states():
        rows["num_state_copies"] = limits.cache_sizes["state"] - limits.max_num_seqs
        rows["recurrent states"] = states + each
    if tower := control.decoder.tower:
        rows["images"] = (
            f"about {limits.max_image_tokens:,} tokens at most; {tensor_bytes(tower):,} bytes of the weights"
        )
    if limits.window_groups:
        rows["sliding windows"] = describe_windows(control.layout, limits)
    if isinstance(embeddings := control.decoder.per_layer, PerLayerEmbeddings):
        rows["per-layer embeddings"] = (
            f"{embeddings.table.values.nbytes / GIB:.2f} GiB of the host's memory{each}"
        )
    drafter = f"{weights - weight_bytes(replace(control.decoder, drafter=None)):,} bytes of the weights"
    if head := control.layout.head:
        rows["draft head"] = f"{drafter}, {head.bytes_per_token:,} of a token's"
    if (layout := control.layout.draft_model) and (own := limits.draft_model):
        own_tokens = own.num_blocks * own.block_size
        rows["draft model"] = f"{drafter}, and {own_tokens:,} tokens of {layout.bytes_per_token:,} bytes"
    worst = replace(control.decoder, layers=[worst_case(layer) for layer in control.decoder.layers])
    if (at_worst := CacheLayout(worst, config.kv_cache_quant).bytes_per_token) > per_token:
        rows["KV cache, at worst"] = (
            f"{at_worst:,} bytes a token: a layer with a huge key bias keeps its keys "
            "unquantized, and only the weights show which do"
        )
    return rows


def _remedies(config: EngineConfig, dry: DryRun) -> Iterator[str]:
    """Flags that would make the model fit. Each is tried by a dry run of its own, the mildest first."""
    sizes = "max_model_len", "num_kvcache_blocks", "max_num_seqs", "num_state_copies"
    single: list[dict[str, Any]] = [
        {name: None for name in sizes if getattr(config, name) is not None},
        {"gpu_memory_utilization": 0.95},
        {"kv_cache_quant": "int8"},
        {"dtype": "bfloat16"},
        {"quantization": "fp8"},
    ]
    found = [text for changes in single if (text := _try(config, dry, changes))]
    together = {name: value for changes in single for name, value in changes.items()}
    yield from found or filter(None, [_try(config, dry, together)])
    ranks = (size for size in (2, 4, 8) if size > config.tensor_parallel_size)
    if split := next(filter(None, (_try(config, dry, {"tensor_parallel_size": n}) for n in ranks)), None):
        yield split


def _try(config: EngineConfig, dry: DryRun, changes: dict[str, Any]) -> str | None:
    try:
        started = start(replace(config, **changes), dry)
    except ValueError:
        return None
    limits = started.executor.limits
    if limits.max_model_len < min(
        USEFUL_CONTEXT, config.max_model_len or started.checkpoint.model.max_positions
    ):
        return None
    names = {name: "--" + name.replace("_", "-") for name in changes}
    flags = [
        f"no {names[name]}" if value is None else f"{names[name]} {value}" for name, value in changes.items()
    ]
    return f"{' '.join(flags)} (a context of up to {limits.max_model_len:,} tokens)"


def _print(rows: dict[str, Any]) -> None:
    print("\n".join(f"{name:<25}{value}" for name, value in rows.items()))

"""Loads one rank's weights: the model's, and those that draft for it."""

from dataclasses import replace

import torch

from nanovllm.models.decoder import Decoder
from nanovllm.models.drafter import Drafter
from nanovllm.models.fields import naming
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.loading.formats import Storage
from nanovllm.models.loading.loader import Loader
from nanovllm.models.loading.outliers import protect_keys
from nanovllm.models.loading.table import Table, TableEntry
from nanovllm.models.loading.tensors import META, RandomTensors
from nanovllm.models.loading.variants import loader_class
from nanovllm.models.ranks import Ranks
from nanovllm.models.vision.tower import load_tower
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.devices import choose_dtype, choose_ops
from nanovllm.runtime.drafts.draft_checkpoint import DRAFT_MODEL, check_head, load_head
from nanovllm.runtime.memory import CpuBudget, DryRun, GpuBudget, tensor_bytes
from nanovllm.runtime.sizing import context_length


def load_models(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    ranks: Ranks,
    budget: CpuBudget | GpuBudget,
    entries: list[TableEntry],
    dry: DryRun | None,
) -> Decoder:
    """In a dry run, the decoder that `device` would get is built from shapes alone, and takes no memory.

    The name table's entries are appended to `entries`. It omits a draft model, which no update writes.
    """
    length, settings = context_length(config, checkpoint.model), config.speculative_config or {}

    def load(
        config: EngineConfig, files: Checkpoint, ranks: Ranks, entries: list[TableEntry]
    ) -> tuple[Loader, Decoder]:
        model = files.model
        table = Table(
            RandomTensors(META) if dry else files.tensors(device),
            choose_dtype(config.dtype, model, device),
            Storage.choose(config.quantization, model.quantization, is_dummy=not files.weight_files),
            entries=entries,
        )
        if settings.get("method") == "mtp":
            check_head(files, table.tensors)
        if dry and dry.card_gib:  # nothing runs, and what that card can do is not known
            ops = choose_ops(replace(config, attention_backend="torch"), model, torch.device("cpu"))
        else:
            ops = choose_ops(config, model, device)
        loader = loader_class(model)(model, table, ranks)
        decoder = loader.decoder(ops, length)
        return loader, protect_keys(decoder, ranks) if config.kv_cache_quant else decoder

    loader, decoder = load(config, checkpoint, ranks, entries)
    if not isinstance(checkpoint.vision, str):
        decoder = replace(decoder, tower=load_tower(checkpoint.vision, loader.table))
    own = head = None
    if settings.get("method") == "mtp":
        is_quick = isinstance(budget, GpuBudget) and (dry or decoder.ops.is_capturable)  # at 4-bit matmuls
        own, head = load_head(loader, decoder, budget.size - tensor_bytes(decoder) if is_quick else 0)
        own = protect_keys(own, ranks) if config.kv_cache_quant else own
    loader.table.tensors.check_all_read(checkpoint.model)
    if checkpoint.draft:  # each rank holds all of it
        with naming(DRAFT_MODEL):
            loader, own = load(checkpoint.draft.options, checkpoint.draft, Ranks(), [])
            loader.table.tensors.check_all_read(own.config)
        own = replace(own, drafter=Drafter(settings["num_speculative_tokens"]))
    if not settings:
        return decoder
    lengths = None if own else (settings["prompt_lookup_min"], settings["prompt_lookup_max"])
    return replace(decoder, drafter=Drafter(settings["num_speculative_tokens"], own, head, lengths))

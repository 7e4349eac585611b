"""Start-up with `speculative_config`: the executor, the draft model's if there is one, and the scheduler."""

import gc
from collections.abc import Collection
from dataclasses import replace

import torch
from tokenizers import Tokenizer

from nanovllm.engine.drafts import costs
from nanovllm.engine.drafts.draft_model import DraftModel
from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.drafts.ngram import NgramDrafter
from nanovllm.engine.drafts.policy import AdaptivePolicy, Policy
from nanovllm.engine.drafts.speculating import SpeculativeScheduler
from nanovllm.engine.request import WaitingQueue
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.speculative_config import SpeculativeConfig, read_speculative_config
from nanovllm.runtime.devices import choose_device, choose_dtype, choose_ops
from nanovllm.runtime.executor import Executor
from nanovllm.runtime.memory import GIB, cpu_cache_bytes

MAX_EXTRA_SAMPLES = 256  # a small max_num_seqs gets room for its drafts, up to this many samples in a step
DRAFT_STEPS = 64, 1024  # the draft model's max_num_seqs and max_num_batched_tokens
DRAFT_CACHE_SHARE = 0.1  # of the engine's memory, for the draft model's KV cache


class PairedExecutor(Executor):
    """The main model's executor, which also owns the draft model's.

    The draft model is never split. With tensor parallelism it runs on the first GPU.
    """

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, draft: tuple[EngineConfig, Checkpoint]):
        device = choose_device(config.device)
        before = _reserved_bytes(device)
        try:
            self.draft = Executor(*draft)
        except ValueError as error:
            raise ValueError(f"speculative_config's model: {error}") from None
        self._draft_bytes = _reserved_bytes(device) - before
        try:
            super().__init__(without_memory(config, self._draft_bytes, device), checkpoint)
        except BaseException as error:
            self.draft.close()
            if isinstance(error, ValueError) and self._draft_bytes:
                note = f"speculative_config's model has taken {self._draft_bytes / GIB:.2f} GiB"
                raise ValueError(f"{error} ({note})") from None
            raise

    def describe(self) -> str:
        return f"{super().describe()}; the draft model: {self.draft.describe()}"

    def sleep(self, level: int) -> None:
        super().sleep(level)
        self.draft.sleep(1)  # no update would give its weights back

    def wake_up(self, tags: Collection[str]) -> None:
        self.draft.wake_up(tags)
        super().wake_up(tags)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.draft.close()


def start_speculating(
    config: EngineConfig, checkpoint: Checkpoint, queue_type: type[WaitingQueue]
) -> tuple[Executor, SpeculativeScheduler]:
    settings = read_speculative_config(config.speculative_config)
    draft = open_draft(config, checkpoint)
    num_seqs = config.max_num_seqs
    if num_seqs:  # the runner counts each drafted token as one more request
        num_samples = min(num_seqs * (1 + settings.num_speculative_tokens), MAX_EXTRA_SAMPLES)
        config = replace(config, max_num_seqs=max(num_seqs, num_samples))

    executor: Executor
    drafter: Drafter
    if draft:
        executor = PairedExecutor(config, checkpoint, draft)
        drafter = DraftModel(executor.draft, _step_cost(*draft, executor.draft))
    else:
        executor = Executor(config, checkpoint)
        drafter = NgramDrafter(settings.prompt_lookup_min, settings.prompt_lookup_max)
    policy = Policy(settings.num_speculative_tokens)
    if settings.adaptive:
        policy = AdaptivePolicy(settings.num_speculative_tokens, _step_cost(config, checkpoint, executor))
    max_samples = executor.limits.max_num_seqs
    limits = executor.limits._replace(max_num_seqs=min(num_seqs or max_samples, max_samples))
    return executor, SpeculativeScheduler(
        limits, config.enable_prefix_caching, queue_type, drafter, policy, max_samples
    )


def open_draft(
    config: EngineConfig, checkpoint: Checkpoint, with_weights: bool = True
) -> tuple[EngineConfig, Checkpoint] | None:
    """The draft model's options and files, or None for n-grams. Raises if it cannot draft for this model."""
    settings = read_speculative_config(config.speculative_config)
    if checkpoint.model.deltanet:
        raise ValueError(
            "speculative_config does not support recurrent models, such as Qwen3.5: "
            "a rejected token cannot be taken out of the state of their DeltaNet layers"
        )
    if settings.method != "draft_model":
        return None
    try:
        draft_config = _draft_config(config, settings)
        draft = open_checkpoint(draft_config, with_weights=False)
        if draft.model.deltanet:
            raise ValueError("a recurrent model, such as Qwen3.5, cannot draft")
        _check_vocabulary(draft, checkpoint)
        return _with_cache(draft_config, draft, config), open_checkpoint(draft_config, with_weights)
    except ValueError as error:
        raise ValueError(f"speculative_config's model: {error}") from None


def without_memory(config: EngineConfig, num_bytes: int, device: torch.device) -> EngineConfig:
    """The main model's options, once the draft model has taken its part of gpu_memory_utilization."""
    if device.type != "cuda":
        return config
    share = config.gpu_memory_utilization - num_bytes / torch.cuda.mem_get_info(device)[1]
    if share < 1e-4:
        raise ValueError(
            f"gpu_memory_utilization={config.gpu_memory_utilization} leaves no room for the model"
        )
    return replace(config, gpu_memory_utilization=int(share * 10_000) / 10_000)


def _draft_config(config: EngineConfig, settings: SpeculativeConfig) -> EngineConfig:
    shared = (
        "device", "dtype", "load_format", "gpu_memory_utilization", "kvcache_block_size", "kv_cache_quant",
        "attention_backend", "enforce_eager",
    )  # fmt: skip
    return EngineConfig(
        settings.model,
        revision=settings.revision,
        quantization=settings.quantization,
        num_kvcache_blocks=settings.num_kvcache_blocks or config.num_kvcache_blocks,
        max_num_seqs=DRAFT_STEPS[0],
        max_num_batched_tokens=DRAFT_STEPS[1],
        shared_prefix_attention=False,
        **{name: getattr(config, name) for name in shared},
    )


def _with_cache(config: EngineConfig, draft: Checkpoint, main: EngineConfig) -> EngineConfig:
    """The draft model's options, with a size for its KV cache. A request that outgrows it gets no drafts."""
    device, size = choose_device(config.device), config.kvcache_block_size
    memory = float(cpu_cache_bytes())
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        memory = DRAFT_CACHE_SHARE * min(config.gpu_memory_utilization * total, free)
    model = draft.model
    element = 1 if config.kv_cache_quant else choose_dtype(config.dtype, model, device).itemsize
    per_token = 2 * model.num_layers * model.num_kv_heads * model.head_dim * element
    length = min(main.max_model_len or model.max_positions, model.max_positions)
    fitting = int(memory) // (per_token * size)
    num_blocks = config.num_kvcache_blocks or max(min(fitting, DRAFT_STEPS[0] * -(-length // size)), 1)
    return replace(config, num_kvcache_blocks=num_blocks, max_model_len=min(length, num_blocks * size))


def _check_vocabulary(draft: Checkpoint, main: Checkpoint) -> None:
    if draft.model.vocab_size != main.model.vocab_size:
        raise ValueError(
            f"its vocabulary has {draft.model.vocab_size:,} tokens, but the main model's has "
            f"{main.model.vocab_size:,}; they must be the same"
        )
    files = [checkpoint.tokenizer_folder / "tokenizer.json" for checkpoint in (draft, main)]
    if all(file.is_file() for file in files):
        try:
            ours, theirs = (Tokenizer.from_file(str(file)).get_vocab(False) for file in files)
        except Exception as error:  # the library raises no more specific type
            raise ValueError(f"cannot compare {files[0]} with {files[1]}: {error}") from None
        if ours != theirs:
            raise ValueError("its tokenizer.json has another vocabulary than the main model's")


def _step_cost(config: EngineConfig, checkpoint: Checkpoint, executor: Executor) -> costs.StepCost:
    model, machine = checkpoint.model, costs.CPU
    if executor.device.type == "cuda":
        has_graphs = not config.enforce_eager and choose_ops(config, model, executor.device).is_capturable
        machine = costs.GPU if has_graphs else costs.EAGER_GPU
    if config.batch_invariant:  # each token reads its context by itself, and one token has no quicker kernels
        machine = machine._replace(tile_rows=1, layer_alone=machine.layer)
    return costs.StepCost.of(
        model, machine, executor.weight_bytes, executor.kv_bytes_per_token, config.tensor_parallel_size
    )


def _reserved_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    gc.collect()  # an engine that nobody refers to any more may still hold GPU memory
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)

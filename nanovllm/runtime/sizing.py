"""Chooses an engine's limits, from its options and from the memory that is left after the weights.

A recurrent state is as large as the keys and values of thousands of tokens, and each running request has
one. So the number of rows follows from the memory too, and what the rows leave goes to copies and blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nanovllm.log import logger
from nanovllm.models.config import ModelConfig
from nanovllm.models.vision.tower import Tower
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.caches.storage import CacheLayout
from nanovllm.runtime.memory import GIB, MIB, NotEnoughMemory, tensor_bytes
from nanovllm.step import MAX_PASS_ROWS, Limits

# (max_num_seqs, max_num_batched_tokens). Larger steps are more efficient, but take memory from the KV cache.
# So on a GPU the defaults depend on the memory that is left after the weights, which is the key here.
GPU_STEPS = {16 * GIB: (1024, 16_384), 2 * GIB: (256, 2048), 0: (64, 512)}
CPU_STEPS = 64, 1024
# Likewise, the default cap on an image's tokens. Qwen's tower needs about 0.2 MiB for each.
GPU_IMAGE_TOKENS = {32 * GIB: 16_384, 16 * GIB: 4096, 4 * GIB: 2048, 2 * GIB: 1024, 0: 512}
CPU_IMAGE_TOKENS = 2048
LARGEST_STEPS = 4096, 65_536  # options are capped at this: more gains nothing, and takes memory
MAX_DRAFTING_CHUNKS = 256  # a small max_num_seqs gets room for its drafts, up to this many chunks in a step
DRAFT_SHARE, MIN_DRAFT_TOKENS = 0.1, 8192  # a draft model's caches get the larger of these
DRAFT_STEP_TOKENS = 1024  # it catches up by this many a step, so that no step becomes long
MAX_DEFAULT_BLOCKS = 1 << 20  # for a tiny model, more would only slow the start
COPY_SHARE = 0.25  # of the memory for copies of states and for blocks
MAX_DEFAULT_COPIES = 1024
USEFUL_CONTEXT = 2048  # tokens. With a KV cache of fewer, a model is of little use
TYPICAL_LENGTH = 2048  # by default there are as many states for rows as requests of this many tokens fit


def context_length(config: EngineConfig, model: ModelConfig) -> int:
    if (config.max_model_len or 0) > model.max_positions:
        raise ValueError(
            f"max_model_len={config.max_model_len} is beyond {model.max_positions}, set by {model.limited_by}"
        )
    return config.max_model_len or model.max_positions


def longest_request(limits: Limits) -> int:
    """The tokens of the longest request that the KV cache has room for."""
    groups = limits.window_groups  # each holds at most its tail, the block that is filling up, and the next
    blocks = max(limits.num_blocks - groups * (limits.window_tail + 2), limits.num_blocks // (1 + groups))
    return blocks * limits.block_size


@dataclass(frozen=True)
class Sizing:
    config: EngineConfig
    layout: CacheLayout
    smallest: Callable[[int], int]  # over the ranks, which must all have the same limits

    def step_limits(self, length: int, room: int, is_gpu: bool, tower: Tower | None) -> Limits:
        """The limits before the KV cache has any blocks. `room` is the memory left after the weights."""
        config = self.config
        for_text = room + tensor_bytes(tower)  # so that a tower does not make the steps of text smaller
        defaults = GPU_STEPS[max(size for size in GPU_STEPS if size <= for_text)] if is_gpu else CPU_STEPS
        rows = min(config.max_num_seqs or defaults[0], LARGEST_STEPS[0])
        tokens = min(config.max_num_batched_tokens or defaults[1], LARGEST_STEPS[1], rows * length)
        rows, sizes = min(rows, tokens), {"paged": 0}
        if self.layout.bytes_per_state:
            rows = sizes["state"] = self._rows_with_states(rows, room)
        drafts = self.layout.max_drafts
        spare_chunks = max(min(rows * (1 + drafts), MAX_DRAFTING_CHUNKS, tokens) - rows, 0)
        limits = Limits(rows, tokens, length, config.kvcache_block_size, sizes, spare_chunks)
        limits = limits._replace(max_drafts=drafts, lookahead=int(bool(self.layout.head)))
        if tower:  # an image may take half of the context, which leaves room for a question and a reply
            key = max(size for size in GPU_IMAGE_TOKENS if size <= room)
            cap = min(GPU_IMAGE_TOKENS[key] if is_gpu else CPU_IMAGE_TOKENS, length // 2)
            limits = limits._replace(max_image_tokens=min(tower.processor.limit(cap), length))
        if self.layout.draft_model:
            limits = limits._replace(draft_model=self._draft_limits(self.layout.draft_model, limits, room))
        if (spec := self.layout.window_spec) and spec.window and self.layout.num_groups:
            tail = -(-(spec.window - 1) // limits.block_size)
            return limits._replace(window_groups=self.layout.num_groups, window_tail=tail)
        return limits

    def with_caches(self, limits: Limits, room: int) -> Limits:
        """Divide `room`, the memory for all caches. There may be no blocks, if it is too little."""
        per_token = self.layout.bytes_per_token + 4  # a slot also holds its token's id
        sizes, room = dict(limits.cache_sizes), room - self._draft_bytes(limits)
        if "state" in sizes:
            room -= sizes["state"] * self.layout.bytes_per_state
            copies = self._count_copies(room, per_token) if self.config.enable_prefix_caching else 0
            room -= copies * self.layout.bytes_per_state
            sizes["state"] += copies
        fitting = min(max(room, 0) // (per_token * limits.block_size), MAX_DEFAULT_BLOCKS)
        sizes["paged"] = self.config.num_kvcache_blocks or self.smallest(fitting)
        return limits._replace(cache_sizes=sizes)

    def cache_bytes(self, limits: Limits) -> int:
        states = limits.cache_sizes.get("state", 0) * self.layout.bytes_per_state
        blocks = limits.num_blocks * limits.block_size * self.layout.bytes_per_token
        return states + blocks + self._draft_bytes(limits)

    def with_context_that_fits(self, limits: Limits) -> Limits:
        """A request of max_model_len must fit in the cache, or it could never finish."""
        if (slots := limits.num_blocks * limits.block_size) >= 2**31 - limits.block_size:
            raise ValueError(f"the KV cache must hold 1 to 2**31 tokens, not {slots}: set num_kvcache_blocks")
        capacity = longest_request(limits)
        if capacity >= limits.max_model_len:
            return limits
        if self.config.max_model_len:
            raise NotEnoughMemory(
                f"max_model_len={limits.max_model_len} does not fit the KV cache, which holds {capacity} "
                "tokens. Lower it, raise gpu_memory_utilization or num_kvcache_blocks, or set kv_cache_quant."
            )
        logger.info("max_model_len is cut to the %d tokens that the KV cache holds", capacity)
        cap = min(limits.max_image_tokens, (capacity + 1) // 2)
        return limits._replace(max_model_len=capacity, max_image_tokens=cap)

    def _draft_limits(self, own: CacheLayout, limits: Limits, room: int) -> Limits:
        """By default, a draft model's cache holds no more tokens than the main model's."""
        rows, share, sizes = min(limits.max_num_seqs, MAX_PASS_ROWS), int(DRAFT_SHARE * room), {}
        if own.bytes_per_state:
            rows = sizes["state"] = self.smallest(min(max(share // 2 // own.bytes_per_state, 1), rows))
        tokens = max((share - rows * own.bytes_per_state) // own.bytes_per_token, MIN_DRAFT_TOKENS)
        most = min(rows * limits.max_model_len, room // (own.bytes_per_token + self.layout.bytes_per_token))
        given = self.config.num_kvcache_blocks
        if blocks := (self.config.speculative_config or {})["num_kvcache_blocks"]:
            if not given and (size := blocks * limits.block_size * own.bytes_per_token) > room:
                raise NotEnoughMemory(
                    f"speculative_config.num_kvcache_blocks={blocks} needs {size / GIB:.2f} GiB, but only "
                    f"{room / GIB:.2f} GiB is left for both models' caches"
                )
            given = blocks
        sizes["paged"] = given or self.smallest(min(tokens, most) // limits.block_size + 1)
        step = min(limits.max_num_batched_tokens, DRAFT_STEP_TOKENS)
        return Limits(rows, step, limits.max_model_len, limits.block_size, sizes, max_drafts=own.max_drafts)

    def _draft_bytes(self, limits: Limits) -> int:
        layout, own = self.layout.draft_model, limits.draft_model
        return replace(self, layout=layout).cache_bytes(own) if layout and own else 0

    def _rows_with_states(self, rows: int, room: int) -> int:
        config, per_state, per_token = self.config, self.layout.bytes_per_state, self.layout.bytes_per_token
        if config.max_num_seqs:
            if rows * per_state > room:
                raise NotEnoughMemory(
                    f"max_num_seqs={rows} needs {rows * per_state / GIB:.2f} GiB, since each running request "
                    f"has a state of {per_state / MIB:.1f} MiB, but only {room / GIB:.2f} GiB is left "
                    "for caches"
                )
            return rows
        fitting = int(room / (per_state + TYPICAL_LENGTH * per_token / (1 - COPY_SHARE)))
        if config.num_kvcache_blocks:  # leave half of the rest for a step's activations and the copies
            rest = room - config.num_kvcache_blocks * config.kvcache_block_size * per_token
            fitting = min(fitting, rest // (2 * per_state), config.num_kvcache_blocks)
        return self.smallest(min(max(fitting, 1), rows))

    def _count_copies(self, room: int, per_token: int) -> int:
        config, per_state = self.config, self.layout.bytes_per_state
        if (count := config.num_state_copies) is None:
            if config.num_kvcache_blocks:
                tokens = config.num_kvcache_blocks * config.kvcache_block_size
                room = min(room, int(tokens * per_token / (1 - COPY_SHARE)))
            return self.smallest(min(max(int(COPY_SHARE * room) // per_state, 0), MAX_DEFAULT_COPIES))
        if count and count * per_state > room:
            raise NotEnoughMemory(
                f"num_state_copies={count} needs {count * per_state / GIB:.2f} GiB, at {per_state / MIB:.1f} "
                f"MiB each, but only {max(room, 0) / GIB:.2f} GiB is left for them and the KV cache"
            )
        return count


def describe_windows(layout: CacheLayout, limits: Limits) -> str:
    blocks = limits.window_groups * (limits.window_tail + 2)
    size = blocks * limits.block_size * layout.bytes_per_token
    return f"a request holds up to {blocks:,} more blocks ({size / MIB:.1f} MiB), and those of its chunk"


def describe_states(layout: CacheLayout, limits: Limits) -> str:
    size, rows, count = layout.bytes_per_state, limits.max_num_seqs, limits.cache_sizes["state"]
    return (
        f"{rows:,} for running requests and {count - rows:,} copies, {size / MIB:.1f} MiB each "
        f"({count * size / GIB:.2f} GiB)"
    )

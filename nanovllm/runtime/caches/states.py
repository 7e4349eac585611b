"""The memory of recurrent layers, and how a hybrid model's cache memory is divided.

Each running request has a state, which is as large as the keys and values of thousands of tokens. So the
number of rows is chosen from the memory too, and what the rows leave is shared by state copies and blocks.
"""

import torch

from nanovllm.models.decoder import Decoder
from nanovllm.models.mixers import DeltaNet
from nanovllm.ops.deltanet import States
from nanovllm.options.engine_config import EngineConfig
from nanovllm.step import Limits

MIB, GIB = 1 << 20, 1 << 30
COPY_SHARE = 0.25  # of the memory for copies and blocks
MAX_DEFAULT_COPIES = 1024
TYPICAL_LENGTH = 2048  # by default there are as many rows as requests of this many tokens fit


def empty_states(layer: DeltaNet, count: int, device: torch.device) -> States:
    channels, taps = layer.rule.conv.shape
    heads, value_dim = len(layer.rule.log_rate), len(layer.rule.norm.weight)
    return States(
        torch.empty(count, heads, layer.key_dim, value_dim, dtype=torch.float32, device=device),
        torch.empty(count, taps, channels, dtype=layer.rule.conv.dtype, device=device),
    )


def state_bytes(decoder: Decoder) -> int:
    """Of one state in all layers, on this rank. 0 if the model has no recurrent layers."""
    layers = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, DeltaNet)]
    return sum(part.nbytes for layer in layers for part in empty_states(layer, 1, torch.device("meta")))


def with_rows(config: EngineConfig, decoder: Decoder, limits: Limits, room: int, per_token: int) -> Limits:
    """Give each row a state. `room` is the memory left after the weights, and `per_token` the KV cache's."""
    if not (per_state := state_bytes(decoder)):
        return limits
    rows = limits.max_num_seqs
    if not config.max_num_seqs:
        fitting = int(room / (per_state + TYPICAL_LENGTH * per_token / (1 - COPY_SHARE)))
        if config.num_kvcache_blocks:  # leave half of the rest for a step's activations and the copies
            rest = room - config.num_kvcache_blocks * limits.block_size * per_token
            fitting = min(fitting, rest // (2 * per_state), config.num_kvcache_blocks)
        rows = decoder.ranks.smallest(min(max(fitting, 1), rows), decoder.embedding.device)
    elif rows * per_state > room:
        raise ValueError(
            f"max_num_seqs={rows} needs {rows * per_state / GIB:.2f} GiB, since each running request has a "
            f"state of {per_state / MIB:.1f} MiB, but only {max(room, 0) / GIB:.2f} GiB is left for caches"
        )
    return limits._replace(max_num_seqs=rows, num_states=rows)


def with_copies(config: EngineConfig, decoder: Decoder, limits: Limits, room: int, per_token: int) -> Limits:
    """Add the copies to `num_states`. `room` is the memory for the states and the KV cache."""
    if not limits.num_states or not config.enable_prefix_caching:
        return limits
    count, per_state = config.num_state_copies, state_bytes(decoder)
    room -= limits.num_states * per_state
    if count is None:
        if config.num_kvcache_blocks:
            room = min(
                room, int(config.num_kvcache_blocks * limits.block_size * per_token / (1 - COPY_SHARE))
            )
        count = min(max(int(COPY_SHARE * room) // per_state, 0), MAX_DEFAULT_COPIES)
        count = decoder.ranks.smallest(count, decoder.embedding.device)
    elif count and count * per_state > room:
        raise ValueError(
            f"num_state_copies={count} needs {count * per_state / GIB:.2f} GiB, at {per_state / MIB:.1f} MiB "
            f"each, but only {max(room, 0) / GIB:.2f} GiB is left for them and the KV cache"
        )
    return limits._replace(num_states=limits.num_states + count)


def describe_states(decoder: Decoder, limits: Limits) -> str:
    size, rows = state_bytes(decoder), limits.max_num_seqs
    return (
        f"{rows:,} for running requests and {limits.num_states - rows:,} copies, {size / MIB:.1f} MiB each "
        f"({limits.num_states * size / GIB:.2f} GiB)"
    )

"""Gated DeltaNet. ops/deltanet.py describes the tensors, and does the same in PyTorch.

A decode token needs one kernel, `_step`, whose time is that of reading and writing the state.
Longer chunks are in prefill.py, and drafts in replay.py. Keys and values have the same size here.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.deltanet import DeltaRule, States
from nanovllm.ops.kernels.deltanet.parts import (
    gated_norm,
    load_gates,
    load_segment,
    load_taps,
    silu,
    store_history,
    unit_length,
)
from nanovllm.ops.kernels.deltanet.prefill import prefill
from nanovllm.ops.kernels.deltanet.replay import replay_and_run
from nanovllm.ops.kernels.launch import await_inputs, launch
from nanovllm.ops.types import Batch


def gated_delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, batch: Batch) -> Tensor:
    """The rows of `qkvz` and of `ba` may have any stride."""
    _, heads, dim, _ = states.matrices.shape
    channels, taps = rule.conv.shape
    out, segments = qkvz.new_empty(len(qkvz), heads * dim), batch.segments
    assert segments
    if segments.prefill.shape[0]:
        prefill(out, qkvz, ba, rule, states, batch.chunks, segments)
    if segments.runs.shape[0]:
        replay_and_run(out, qkvz, ba, rule, states, batch.chunks, segments)
    if segments.decode.shape[0]:
        launch(
            _step, (segments.decode.shape[0] * heads,),
            qkvz, ba, out, rule.conv, rule.log_rate, rule.rate_bias, *rule.norm,
            states.matrices, states.history, segments.decode, batch.chunks, segments.sources,
            qkvz.stride(0), ba.stride(0), (channels // dim - heads) // 2, heads, dim, taps,
        )  # fmt: skip
    return out


@triton.jit
def _step(
    qkvz_ptr, ba_ptr, out_ptr, conv_ptr, log_rate_ptr, rate_bias_ptr, norm_ptr, eps,
    matrices_ptr, history_ptr, segments_ptr, chunks_ptr, sources_ptr,
    STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, TAPS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The convolution, the recurrent form and the gated norm, for one token and one value head."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, dims = tl.program_id(0) % HEADS, tl.arange(0, DIM)
    chunk, _, count, copy = load_segment(segments_ptr, tl.program_id(0) // HEADS)
    if count == 0:
        await_inputs(SM)
        return
    row, token = (
        tl.load(chunks_ptr + 4 * chunk).to(tl.int64),
        tl.load(chunks_ptr + 4 * chunk + 1).to(tl.int64),
    )
    position, source = tl.load(chunks_ptr + 4 * chunk + 3) - 1, tl.load(sources_ptr + chunk).to(tl.int64)
    key_head = head // (HEADS // KEY_HEADS)
    channels = key_head * DIM + dims, (KEY_HEADS + key_head) * DIM + dims, (2 * KEY_HEADS + head) * DIM + dims

    # Only an earlier step has written this state, so it can load while the input matmul still runs.
    matrix, size = head * DIM * DIM + dims[:, None] * DIM + dims[None, :], HEADS * DIM * DIM
    has_state = tl.full((1, DIM), position, tl.int32) > 0
    state = tl.load(matrices_ptr + source * size + matrix, has_state, 0.0)
    histories, weights = (), ()
    for i in tl.static_range(3):  # the query, the key and the value
        histories += (_load_history(history_ptr, source, position, channels[i], CHANNELS, TAPS),)
        weights += (load_taps(conv_ptr, channels[i], TAPS),)
    norm_weight = tl.load(norm_ptr + dims)
    await_inputs(SM)

    beta, g = load_gates(ba_ptr + token * BA_STRIDE, count > 0, log_rate_ptr, rate_bias_ptr, head, HEADS)
    z = tl.load(qkvz_ptr + token * STRIDE + CHANNELS + head * DIM + dims)
    windows, mixed = (), ()
    for i in tl.static_range(3):
        window, total = histories[i] + (tl.load(qkvz_ptr + token * STRIDE + channels[i]),), 0.0
        for tap in tl.static_range(TAPS):
            total += window[tap].to(tl.float32) * weights[i][tap]
        windows += (window,)
        mixed += (silu(total),)
    q, k, v = unit_length(mixed[0]), unit_length(mixed[1]), mixed[2]
    # The value heads of one key head all store the same history for it. They change only the oldest
    # input, which none of them reads.
    _store_windows(windows, history_ptr, row, position, channels, CHANNELS, TAPS)
    if copy:
        tl.store(matrices_ptr + copy * size + matrix, state)
        _store_windows(windows, history_ptr, copy, position, channels, CHANNELS, TAPS)

    state *= tl.exp(g)
    state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
    tl.store(matrices_ptr + row * size + matrix, state)
    result = tl.sum(q[:, None] * state, 0) * DIM**-0.5
    tl.store(out_ptr + (token * HEADS + head) * DIM + dims, gated_norm(result, z, norm_weight, eps))


@triton.jit
def _load_history(history_ptr, source, position, channels, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """The convolution's inputs before `position`, oldest first.

    They are separate vectors. As rows of one block, they would impose that block's layout on the state.
    """
    inputs = ()
    for tap in tl.static_range(1, TAPS):
        ptrs = history_ptr + (source * TAPS + (position + tap) % TAPS) * CHANNELS + channels
        inputs += (tl.load(ptrs, tl.full(channels.shape, position + tap, tl.int32) >= TAPS, 0.0),)
    return inputs


@triton.jit
def _store_windows(
    windows, history_ptr, state, position, channels, CHANNELS: tl.constexpr, TAPS: tl.constexpr
):
    for i in tl.static_range(3):
        for tap in tl.static_range(TAPS):
            store_history(
                windows[i][tap], history_ptr, state, position + tap + 1, channels[i], CHANNELS, TAPS
            )

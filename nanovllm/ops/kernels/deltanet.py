"""Gated DeltaNet. ops/deltanet.py describes the tensors, and does the same in PyTorch.

A decode token needs one kernel, `_step`, whose time is that of reading and writing the state.
The kernels for longer chunks are in deltanet_prefill.py. Keys and values have the same size here.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.deltanet import DeltaRule, States
from nanovllm.ops.interface import Batch
from nanovllm.ops.kernels.deltanet_parts import (
    gated_norm,
    load_gates,
    load_inputs,
    load_segment,
    silu,
    store_history,
    unit_length,
)
from nanovllm.ops.kernels.deltanet_prefill import prefill
from nanovllm.ops.kernels.launch import await_inputs, launch

STEP_OPTIONS = {"num_warps": 8}


def gated_delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, batch: Batch) -> Tensor:
    """The rows of `qkvz` and of `ba` may have any stride."""
    _, heads, dim, _ = states.matrices.shape
    channels, taps = rule.conv.shape
    out, segments = qkvz.new_empty(len(qkvz), heads * dim), batch.segments
    assert segments
    if segments.prefill.shape[0]:
        prefill(out, qkvz, ba, rule, states, batch.chunks, segments)
    if segments.decode.shape[0]:
        launch(
            _step, (segments.decode.shape[0] * heads,),
            qkvz, ba, out, rule.conv, rule.log_rate, rule.rate_bias, *rule.norm, *states,
            segments.decode, batch.chunks, segments.sources,
            qkvz.stride(0), ba.stride(0), (channels // dim - heads) // 2, heads, dim, taps, **STEP_OPTIONS,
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
    # Only an earlier step has written this state, so it can load while the input matmul still runs.
    matrix_ptrs = matrices_ptr + (head * DIM + dims[:, None]) * DIM + dims[None, :]
    state = tl.load(
        matrix_ptrs + source * (HEADS * DIM * DIM), dims[None, :] < tl.where(position > 0, DIM, 0), 0.0
    )
    norm_weight = tl.load(norm_ptr + dims)[None, :]
    await_inputs(SM)

    # The value heads of one key head all store the same history for it. They overwrite only the oldest
    # input, which none of them reads.
    taps, key_head = tl.arange(0, TAPS)[:, None], head // (HEADS // KEY_HEADS)
    at, inputs_ptr = taps - (TAPS - 1), qkvz_ptr + token * STRIDE
    channels = (
        key_head * DIM + dims[None, :],
        (KEY_HEADS + key_head) * DIM + dims[None, :],
        (2 * KEY_HEADS + head) * DIM + dims[None, :],
    )
    windows, mixed = (), ()
    for i in tl.static_range(3):  # the query, the key and the value
        window = load_inputs(
            inputs_ptr, history_ptr, source, position, at, 1, channels[i], STRIDE, CHANNELS, TAPS
        )
        weights = tl.load(conv_ptr + channels[i] * TAPS + taps).to(tl.float32)
        windows += (window,)
        mixed += (silu(tl.sum(window.to(tl.float32) * weights, 0, keep_dims=True)),)
    q, k, v = tl.trans(unit_length(mixed[0])), tl.trans(unit_length(mixed[1])), mixed[2]
    beta, g = load_gates(ba_ptr + token * BA_STRIDE, count > 0, log_rate_ptr, rate_bias_ptr, head, HEADS)
    z = tl.load(inputs_ptr + CHANNELS + head * DIM + dims[None, :])
    for i in tl.static_range(3):
        store_history(windows[i], history_ptr, row, position + at, channels[i], CHANNELS, TAPS)
    if copy:
        tl.store(matrix_ptrs + copy * (HEADS * DIM * DIM), state)
        for i in tl.static_range(3):
            store_history(windows[i], history_ptr, copy, position + at, channels[i], CHANNELS, TAPS)

    state *= tl.exp(g)
    state += k * (beta * (v - tl.sum(k * state, 0, keep_dims=True)))
    tl.store(matrix_ptrs + row * (HEADS * DIM * DIM), state)
    result = tl.sum(q * state, 0, keep_dims=True) * DIM**-0.5
    tl.store(out_ptr + (token * HEADS + head) * DIM + dims[None, :], gated_norm(result, z, norm_weight, eps))

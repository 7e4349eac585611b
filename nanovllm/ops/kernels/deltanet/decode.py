"""Gated DeltaNet. ops/deltanet.py describes the tensors, and does the same in PyTorch.

A decode needs one kernel, `_step`, whose time is that of reading and writing the state. With drafts, the
state stays in registers while it takes the last draft's accepted tokens, the request's own and the new draft.
The kernels for longer chunks are in prefill.py. Keys and values have the same size here.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.deltanet import DeltaRule, States
from nanovllm.ops.kernels.deltanet import parts
from nanovllm.ops.kernels.deltanet.prefill import prefill
from nanovllm.ops.kernels.launch import await_inputs, launch
from nanovllm.ops.types import Batch


def gated_delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, batch: Batch) -> Tensor:
    """The rows of `qkvz` and of `ba` may have any stride."""
    _, heads, dim, _ = states.matrices.shape
    (channels, taps), ring = rule.conv.shape, states.history.shape[1]
    out, segments = qkvz.new_empty(len(qkvz), heads * dim), batch.segments
    assert segments
    if segments.prefill.shape[0]:
        prefill(out, qkvz, ba, rule, states, batch.chunks, segments)
    if segments.decode.shape[0]:
        launch(
            _step, (segments.decode.shape[0] * heads,),
            qkvz, ba, out, rule.conv, rule.log_rate, rule.rate_bias, *rule.norm, *states,
            segments.decode, batch.chunks, segments.sources,
            qkvz.stride(0), ba.stride(0), (channels // dim - heads) // 2, heads, dim, taps, ring,
        )  # fmt: skip
    return out


@triton.jit
def _step(
    qkvz_ptr, ba_ptr, out_ptr, conv_ptr, log_rate_ptr, rate_bias_ptr, norm_ptr, eps,
    matrices_ptr, history_ptr, gates_ptr, lengths_ptr, runs_ptr, chunks_ptr, sources_ptr,
    STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The convolution, the recurrent form and the gated norm, for one run and one value head.

    Token `at` is at position start + at, so a replayed one has at < 0. In an engine without drafts the loop
    has one iteration, which the compiler knows.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, dims = tl.program_id(0) % HEADS, tl.arange(0, DIM)
    run_ptr = runs_ptr + tl.program_id(0) // HEADS * 5
    chunk, copy = tl.load(run_ptr), tl.load(run_ptr + 3).to(tl.int64)
    if tl.load(run_ptr + 1) == 0:
        await_inputs(SM)
        return
    row, first, _, start = parts.load_chunk(chunks_ptr, chunk)
    source, key_head = tl.load(sources_ptr + chunk).to(tl.int64), head // (HEADS // KEY_HEADS)
    channels = key_head * DIM + dims, (KEY_HEADS + key_head) * DIM + dims, (2 * KEY_HEADS + head) * DIM + dims
    qkvz_ptr, ba_ptr = qkvz_ptr + first * STRIDE, ba_ptr + first * BA_STRIDE
    count, kept, copy_at, seen = 1, 1, start, start
    if lengths_ptr is not None:
        count, kept, copy_at = tl.load(run_ptr + 1), tl.load(run_ptr + 2), tl.load(run_ptr + 4)
        seen = tl.where(source == row, tl.load(lengths_ptr + row * HEADS + head), start)
        seen = tl.minimum(tl.maximum(seen, tl.maximum(start - RING, 0)), start)  # a new row has any number
        gates_ptr += (row * RING * HEADS + head) * 2

    # Only an earlier step has written this state, so it can load while the input matmul still runs.
    matrix, size = head * DIM * DIM + dims[:, None] * DIM + dims[None, :], HEADS * DIM * DIM
    state = tl.load(matrices_ptr + source * size + matrix, tl.full((1, DIM), seen, tl.int32) > 0, 0.0)
    history, pasts, weights = (history_ptr, RING, CHANNELS), (), ()
    for i in tl.static_range(3):  # the query, the key and the value
        pasts += (_load_past(history, source, seen, channels[i], TAPS),)
        weights += (parts.load_taps(conv_ptr, channels[i], TAPS),)
    norm_weight = tl.load(norm_ptr + dims)
    await_inputs(SM)
    if source != row:
        _store_pasts(pasts, history, row, start, channels, TAPS)

    # Each iteration loads the next one's token, which hides the wait for it.
    pointers = qkvz_ptr, ba_ptr, log_rate_ptr, rate_bias_ptr
    run = source, start, count, head, channels
    upcoming = _load_token(pointers, gates_ptr, history, run, seen - start, STRIDE, BA_STRIDE, HEADS)
    for done in range(start - seen + count):
        at = seen - start + done
        inputs, z, beta, g = upcoming
        upcoming = _load_token(pointers, gates_ptr, history, run, at + 1, STRIDE, BA_STRIDE, HEADS)
        mixed, next_pasts = (), ()
        for i in tl.static_range(3):
            window, total, shifted = pasts[i] + (inputs[i],), 0.0, ()
            for tap in tl.static_range(TAPS):
                total += window[tap].to(tl.float32) * weights[i][tap]
                if tap > 0:
                    shifted += (window[tap],)
            mixed += (parts.silu(total),)
            next_pasts += (shifted,)
        q, k, v = parts.unit_length(mixed[0]), parts.unit_length(mixed[1]), mixed[2]
        if (copy > 0) & (start + at == copy_at):
            tl.store(matrices_ptr + copy * size + matrix, state)
            _store_pasts(pasts, history, copy, copy_at, channels, TAPS)
        pasts = next_pasts

        state *= tl.exp(g)
        state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
        if at >= 0:
            if at < kept:
                tl.store(matrices_ptr + row * size + matrix, state)
            for i in tl.static_range(3):  # a key head's value heads store the same, where none of them reads
                tl.store(parts.history_at(history, row, start + at, channels[i]), inputs[i])
            if lengths_ptr is not None:
                tl.store(lengths_ptr + row * HEADS + head, start + 1, at < kept)
                tl.store(gates_ptr + (start + at) % RING * (HEADS * 2), beta)
                tl.store(gates_ptr + (start + at) % RING * (HEADS * 2) + 1, g)
            result = parts.gated_norm(tl.sum(q[:, None] * state, 0) * DIM**-0.5, z, norm_weight, eps)
            tl.store(out_ptr + ((first + at) * HEADS + head) * DIM + dims, result)


@triton.jit
def _load_token(
    pointers, gates_ptr, history, run, at, STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, HEADS: tl.constexpr
):
    """The convolution's three inputs, z, beta and g. A replayed token has no z."""
    qkvz_ptr, ba_ptr, log_rate_ptr, rate_bias_ptr = pointers
    source, start, count, head, channels = run
    inputs, ats, is_new = (), tl.full(channels[0].shape, at, tl.int32), (at >= 0) & (at < count)
    for i in tl.static_range(3):
        inputs += (parts.load_inputs(qkvz_ptr, history, source, start, ats, count, channels[i], STRIDE),)
    z_ptrs = qkvz_ptr + at * STRIDE + channels[2] + HEADS * ats.shape[0]  # the gates follow the values
    beta, g = parts.load_gates(ba_ptr + at * BA_STRIDE, is_new, log_rate_ptr, rate_bias_ptr, head, HEADS)
    if gates_ptr is not None:
        old_ptr = gates_ptr + (start + at) % history[1] * (HEADS * 2)
        beta, g = beta + tl.load(old_ptr, at < 0, 0.0), g + tl.load(old_ptr + 1, at < 0, 0.0)
    return inputs, tl.load(z_ptrs, (ats >= 0) & (ats < count), 0.0), beta, g


@triton.jit
def _load_past(history, source, end, channels, TAPS: tl.constexpr):
    """The convolution's inputs before position `end`, oldest first.

    They are separate vectors. As rows of one block, they would impose that block's layout on the state.
    """
    inputs = ()
    for tap in tl.static_range(1, TAPS):
        ptrs = parts.history_at(history, source, end - TAPS + tap, channels)
        inputs += (tl.load(ptrs, tl.full(channels.shape, end + tap, tl.int32) >= TAPS, 0.0),)
    return inputs


@triton.jit
def _store_pasts(pasts, history, state, end, channels, TAPS: tl.constexpr):
    for i in tl.static_range(3):
        for tap in tl.static_range(1, TAPS):
            tl.store(parts.history_at(history, state, end - TAPS + tap, channels[i]), pasts[i][tap - 1])

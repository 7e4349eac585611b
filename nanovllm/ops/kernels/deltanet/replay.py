"""Gated DeltaNet's decodes in an engine that drafts. `Segments.runs` in ops/deltanet.py defines the work.

A head's state stays in registers while it takes the accepted tokens of the last draft, the request's own
token and the new draft. So it is read and written once, as in a plain decode.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.deltanet import DeltaRule, Segments, States
from nanovllm.ops.kernels.deltanet.parts import (
    gated_norm,
    load_chunk,
    load_gates,
    load_inputs,
    load_taps,
    silu,
    store_history,
    unit_length,
)
from nanovllm.ops.kernels.launch import await_inputs, launch


def replay_and_run(
    out: Tensor, qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, chunks: Tensor, segments: Segments
) -> None:
    """Write the rows of `out` that belong to `segments.runs`."""
    (_, heads, dim, _), (channels, taps) = states.matrices.shape, rule.conv.shape
    launch(
        _replay_and_run, (segments.runs.shape[0] * heads,),
        qkvz, ba, out, rule.conv, rule.log_rate, rule.rate_bias, *rule.norm, *states,
        segments.runs, chunks, segments.sources,
        qkvz.stride(0), ba.stride(0), (channels // dim - heads) // 2, heads, dim, taps,
        states.history.shape[1],
    )  # fmt: skip


@triton.jit
def _replay_and_run(
    qkvz_ptr, ba_ptr, out_ptr, conv_ptr, log_rate_ptr, rate_bias_ptr, norm_ptr, eps,
    matrices_ptr, history_ptr, gates_ptr, lengths_ptr, runs_ptr, chunks_ptr, sources_ptr,
    STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One run and one value head. Token `at` is at position start + at, so a replayed one has at < 0."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, dims, run_ptr = (
        tl.program_id(0) % HEADS,
        tl.arange(0, DIM),
        runs_ptr + tl.program_id(0) // HEADS * 5,
    )
    chunk, count, kept = tl.load(run_ptr), tl.load(run_ptr + 1), tl.load(run_ptr + 2)
    if count == 0:
        await_inputs(SM)
        return
    copy, copy_at = tl.load(run_ptr + 3).to(tl.int64), tl.load(run_ptr + 4)
    row, first, _, start = load_chunk(chunks_ptr, chunk)
    source, key_head = tl.load(sources_ptr + chunk).to(tl.int64), head // (HEADS // KEY_HEADS)
    channels = key_head * DIM + dims, (KEY_HEADS + key_head) * DIM + dims, (2 * KEY_HEADS + head) * DIM + dims
    qkvz_ptr, ba_ptr = qkvz_ptr + first * STRIDE, ba_ptr + first * BA_STRIDE
    gates_ptr += (row * RING * HEADS + head) * 2

    # Only an earlier step has written all this, so it can load while the input matmul still runs.
    seen = tl.where(source == row, tl.load(lengths_ptr + row * HEADS + head), start)
    seen = tl.minimum(tl.maximum(seen, tl.maximum(start - RING, 0)), start)  # a new row has any number there
    matrix, size = head * DIM * DIM + dims[:, None] * DIM + dims[None, :], HEADS * DIM * DIM
    state = tl.load(matrices_ptr + source * size + matrix, tl.full((1, DIM), seen, tl.int32) > 0, 0.0)
    pasts, weights = (), ()  # of the query, the key and the value. A past is TAPS - 1 inputs, oldest first
    for i in tl.static_range(3):
        past = ()
        for tap in tl.static_range(1, TAPS):
            back = tl.full((DIM,), seen - start - TAPS + tap, tl.int32)
            past += (
                load_inputs(
                    qkvz_ptr, history_ptr, source, start, back, 0, channels[i], STRIDE, CHANNELS, RING
                ),
            )
        pasts += (past,)
        weights += (load_taps(conv_ptr, channels[i], TAPS),)
    norm_weight = tl.load(norm_ptr + dims)
    await_inputs(SM)
    if source != row:
        _store_pasts(pasts, history_ptr, row, start, channels, CHANNELS, TAPS, RING)

    # Each iteration loads the next one's token, which hides the wait for it.
    pointers = qkvz_ptr, ba_ptr, history_ptr, gates_ptr, log_rate_ptr, rate_bias_ptr
    place = source, start, count, head, channels
    upcoming = _load_token(pointers, place, seen - start, STRIDE, BA_STRIDE, CHANNELS, HEADS, DIM, RING)
    for done in range(start - seen + count):
        at = seen - start + done
        inputs, z, beta, g = upcoming
        upcoming = _load_token(pointers, place, at + 1, STRIDE, BA_STRIDE, CHANNELS, HEADS, DIM, RING)
        if (copy > 0) & (start + at == copy_at):
            tl.store(matrices_ptr + copy * size + matrix, state)
            _store_pasts(pasts, history_ptr, copy, copy_at, channels, CHANNELS, TAPS, RING)
        mixed, next_pasts = (), ()
        for i in tl.static_range(3):
            window, total, shifted = pasts[i] + (inputs[i],), 0.0, ()
            for tap in tl.static_range(TAPS):
                total += window[tap].to(tl.float32) * weights[i][tap]
                if tap > 0:
                    shifted += (window[tap],)
            mixed += (silu(total),)
            next_pasts += (shifted,)
        pasts, k = next_pasts, unit_length(mixed[1])
        state *= tl.exp(g)
        state += k[:, None] * (beta * (mixed[2] - tl.sum(k[:, None] * state, 0)))[None, :]
        if (at == 0) & (kept > 0):
            tl.store(matrices_ptr + row * size + matrix, state)
            tl.store(lengths_ptr + row * HEADS + head, start + 1)
        if at >= 0:
            # The value heads of one key head all store the same inputs, where none of them reads.
            for i in tl.static_range(3):
                store_history(inputs[i], history_ptr, row, start + at, channels[i], CHANNELS, RING)
            tl.store(gates_ptr + (start + at) % RING * (HEADS * 2), beta)
            tl.store(gates_ptr + (start + at) % RING * (HEADS * 2) + 1, g)
            result = tl.sum(unit_length(mixed[0])[:, None] * state, 0) * DIM**-0.5
            out_ptrs = out_ptr + ((first + at) * HEADS + head) * DIM + dims
            tl.store(out_ptrs, gated_norm(result, z, norm_weight, eps))


@triton.jit
def _load_token(
    pointers, place, at, STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """The convolution's three inputs, z, beta and g. A replayed token has no z."""
    qkvz_ptr, ba_ptr, history_ptr, gates_ptr, log_rate_ptr, rate_bias_ptr = pointers
    source, start, count, head, channels = place
    inputs, ats = (), tl.full((DIM,), at, tl.int32)
    for i in tl.static_range(3):
        inputs += (
            load_inputs(
                qkvz_ptr, history_ptr, source, start, ats, count, channels[i], STRIDE, CHANNELS, RING
            ),
        )
    z = tl.load(
        qkvz_ptr + at * STRIDE + CHANNELS + head * DIM + tl.arange(0, DIM), (ats >= 0) & (ats < count), 0.0
    )
    beta, g = load_gates(
        ba_ptr + at * BA_STRIDE, (at >= 0) & (at < count), log_rate_ptr, rate_bias_ptr, head, HEADS
    )
    old_ptr = gates_ptr + (start + at) % RING * (HEADS * 2)
    return inputs, z, beta + tl.load(old_ptr, at < 0, 0.0), g + tl.load(old_ptr + 1, at < 0, 0.0)


@triton.jit
def _store_pasts(
    pasts, history_ptr, state, end, channels, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr
):
    for i in tl.static_range(3):
        for tap in tl.static_range(TAPS - 1):
            store_history(
                pasts[i][tap], history_ptr, state, end - TAPS + 1 + tap, channels[i], CHANNELS, RING
            )

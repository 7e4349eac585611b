"""Gated DeltaNet for chunks of several tokens, in the chunked form of docs/hybrid.md.

Only `_scan` must take a chunk's segments one after another. So all that does not depend on the state is
computed before it, for all segments at once, and the norm comes after it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.deltanet import SEGMENT, DeltaRule, Segments, States
from nanovllm.ops.kernels.deltanet import parts
from nanovllm.ops.kernels.launch import await_inputs, launch

_SEGMENT, _LEVELS = tl.constexpr(SEGMENT), tl.constexpr(SEGMENT.bit_length() - 1)
_CONV_TOKENS = 16  # that the convolution takes at a time


def prefill(
    out: Tensor, qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, chunks: Tensor, segments: Segments
) -> None:
    """Write the rows of `out` that belong to `segments.prefill`."""
    _, heads, dim, _ = states.matrices.shape
    (channels, taps), tokens, stride = rule.conv.shape, len(qkvz), qkvz.stride(0)
    sizes, ring = ((channels // dim - heads) // 2, heads, dim), states.history.shape[1]
    num_segments, num_scans = segments.prefill.shape[0], segments.scans.shape[0]
    tables = segments.prefill, chunks, segments.sources

    qkv = qkvz.new_empty(tokens, channels)
    launch(
        _convolve, (num_segments, channels // dim), qkvz, qkv, rule.conv, states.history, *tables,
        stride, *sizes, taps, ring, _CONV_TOKENS,
    )  # fmt: skip
    solved, scores = qkvz.new_empty(2, tokens, heads, SEGMENT)
    log_decays = qkvz.new_empty(tokens, heads, dtype=torch.float32)
    launch(
        _solve, (num_segments, heads), qkv, ba, rule.log_rate, rule.rate_bias, solved, scores, log_decays,
        segments.prefill, chunks, ba.stride(0), *sizes,
    )  # fmt: skip
    width, warps, stages = min(dim, 64), 4, 2
    if qkvz.itemsize == 4:
        width, warps, stages = 16, 8, 1
    launch(
        _scan, (num_scans * heads * (dim // width),), qkv, solved, scores, log_decays, out, states.matrices,
        segments.scans, *tables, *sizes, width, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    launch(
        _finish, (num_segments, heads), qkvz, out, *rule.norm, states.history, states.lengths, *tables,
        stride, *sizes, taps, ring, num_warps=8,
    )  # fmt: skip


@triton.jit
def _load_segment(segments_ptr, index):
    """(chunk, offset, count, copy)."""
    ptr = segments_ptr + 4 * index
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3).to(tl.int64)


@triton.jit
def _convolve(
    qkvz_ptr, qkv_ptr, conv_ptr, history_ptr, segments_ptr, chunks_ptr, sources_ptr,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, ROWS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One segment, and one query, key or value head. Queries and keys are scaled to length 1."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    chunk, offset, count, copy = _load_segment(segments_ptr, tl.program_id(0))
    await_inputs(SM)
    if count == 0:
        return
    _, first, _, start = parts.load_chunk(chunks_ptr, chunk)
    source, chunk_ptr = tl.load(sources_ptr + chunk).to(tl.int64), qkvz_ptr + first * STRIDE
    history, end = (history_ptr, RING, CHANNELS), offset + count
    channels = tl.program_id(1) * DIM + tl.arange(0, DIM)[None, :]
    weights = parts.load_taps(conv_ptr, channels, TAPS)
    for done in range(offset, end, ROWS):
        at, mixed = done + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, DIM), tl.float32)
        for tap in tl.static_range(TAPS):
            back = at - (TAPS - 1 - tap)
            x = parts.load_inputs(chunk_ptr, history, source, start, back, end, channels, STRIDE)
            mixed += x.to(tl.float32) * weights[tap]
        mixed = parts.silu(mixed)
        if tl.program_id(1) < 2 * KEY_HEADS:
            mixed = parts.unit_length(mixed)
        tl.store(qkv_ptr + (first + at) * CHANNELS + channels, mixed, at < end)
    if copy:
        before = offset - TAPS + tl.arange(0, TAPS)[:, None]
        window = parts.load_inputs(chunk_ptr, history, source, start, before, end, channels, STRIDE)
        tl.store(parts.history_at(history, copy, start + before, channels), window)


@triton.jit
def _dot(a, b, sums=None):
    """a @ b + sums, with `a` rounded to the dtype of `b`."""
    return tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")


@triton.jit
def _invert(overlaps, i, j):
    """The inverse of I + overlaps, for a strictly lower triangular matrix with row and column indices i, j.

    If X inverts the diagonal blocks of one size, and B is what joins them in pairs, then X - X B X inverts
    the blocks of twice that size. Unlike a power series, this has no large terms when keys repeat.
    """
    inverse = (i == j).to(overlaps.dtype) - tl.where((i ^ j) == 1, overlaps, 0.0).to(overlaps.dtype)
    for level in range(1, _LEVELS):
        joins = tl.where((i ^ j) >> level == 1, -overlaps, 0.0).to(overlaps.dtype)
        inverse = _dot(_dot(inverse, joins), inverse, inverse.to(tl.float32)).to(overlaps.dtype)
    return inverse


@triton.jit
def _solve(
    qkv_ptr, ba_ptr, log_rate_ptr, rate_bias_ptr, solved_ptr, scores_ptr, log_decays_ptr,
    segments_ptr, chunks_ptr,
    BA_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """For one segment and value head: c, (I + A)^-1 diag(beta), and Q K^T * D."""
    chunk, offset, count, _ = _load_segment(segments_ptr, tl.program_id(0))
    await_inputs(SM)
    if count == 0:
        return
    head, steps = tl.program_id(1), tl.arange(0, _SEGMENT)
    tokens, real = tl.load(chunks_ptr + 4 * chunk + 1).to(tl.int64) + offset + steps, steps < count
    q_ptrs = qkv_ptr + (tokens[:, None] * (2 * KEY_HEADS + HEADS) + head // (HEADS // KEY_HEADS)) * DIM
    q_ptrs += tl.arange(0, DIM)[None, :]
    q, k = tl.load(q_ptrs, real[:, None], 0.0), tl.load(q_ptrs + KEY_HEADS * DIM, real[:, None], 0.0)
    beta, g = parts.load_gates(ba_ptr + tokens * BA_STRIDE, real, log_rate_ptr, rate_bias_ptr, head, HEADS)
    c = tl.cumsum(g)
    tl.store(log_decays_ptr + tokens * HEADS + head, c, real)

    i, j = steps[:, None], steps[None, :]
    places = (tokens[:, None] * HEADS + head) * _SEGMENT + j
    decay = tl.exp(tl.where(j <= i, c[:, None] - c[None, :], float("-inf")))
    tl.store(scores_ptr + places, _dot(q, tl.trans(k)) * decay, real[:, None])
    overlaps = tl.where(j < i, beta[:, None] * _dot(k, tl.trans(k)) * decay, 0.0)
    if k.dtype != tl.float32:  # no entry is above 1, so fp16 has the range, and it is more precise than bf16
        overlaps = overlaps.to(tl.float16)
    tl.store(solved_ptr + places, _invert(overlaps, i, j) * beta[None, :], real[:, None])


@triton.jit
def _scan(
    qkv_ptr, solved_ptr, scores_ptr, log_decays_ptr, out_ptr, matrices_ptr,
    scans_ptr, segments_ptr, chunks_ptr, sources_ptr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Take WIDTH value channels of one head's state through one chunk.

    Everything is transposed, so that each result is the left operand of the next matmul. Tensor cores can
    read that operand from registers.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    scan, head = tl.program_id(0) // (DIM // WIDTH) // HEADS, tl.program_id(0) // (DIM // WIDTH) % HEADS
    first_segment, num_segments = tl.load(scans_ptr + 2 * scan), tl.load(scans_ptr + 2 * scan + 1)
    await_inputs(SM)
    if num_segments == 0:
        return
    chunk = tl.load(segments_ptr + 4 * first_segment)
    row, first, _, start = parts.load_chunk(chunks_ptr, chunk)
    dims, steps = tl.arange(0, DIM)[None, :], tl.arange(0, _SEGMENT)
    values = tl.program_id(0) % (DIM // WIDTH) * WIDTH + tl.arange(0, WIDTH)
    matrix_ptrs = matrices_ptr + (head * DIM + dims) * DIM + values[:, None]  # [WIDTH, DIM]
    source = tl.load(sources_ptr + chunk).to(tl.int64)
    state = tl.load(matrix_ptrs + source * (HEADS * DIM * DIM), dims < tl.where(start > 0, DIM, 0), 0.0)

    # Each iteration loads the next one's segment, so that Triton's pipeline can prefetch its tokens.
    end, upcoming = first_segment + num_segments, _load_segment(segments_ptr, first_segment)
    for segment in range(first_segment, end):
        _, offset, count, copy = upcoming
        upcoming = _load_segment(segments_ptr, tl.minimum(segment + 1, end - 1))
        tokens, real = first + offset + steps, (steps < count)[:, None]
        qkv_ptrs, key_head = qkv_ptr + tokens[:, None] * CHANNELS, head // (HEADS // KEY_HEADS)
        q = tl.load(qkv_ptrs + key_head * DIM + dims, real, 0.0)
        from_state = _dot(state, tl.trans(q))
        k = tl.load(qkv_ptrs + (KEY_HEADS + key_head) * DIM + dims, real, 0.0)
        v = tl.load(qkv_ptrs + (2 * KEY_HEADS + head) * DIM + values[None, :], real, 0.0)
        places = (tokens[:, None] * HEADS + head) * _SEGMENT + steps[None, :]
        solved, scores = tl.load(solved_ptr + places, real, 0.0), tl.load(scores_ptr + places, real, 0.0)
        c = tl.load(log_decays_ptr + tokens * HEADS + head, steps < count, 0.0)[None, :]
        c_last = tl.load(log_decays_ptr + (first + offset + count - 1) * HEADS + head)
        if copy:
            tl.store(matrix_ptrs + copy * (HEADS * DIM * DIM), state)

        updates = _dot(tl.trans(v) - tl.exp(c) * _dot(state, tl.trans(k)), tl.trans(solved))
        result = _dot(updates, tl.trans(scores), tl.exp(c) * from_state) * DIM**-0.5
        state = _dot(updates * tl.exp(c_last - c), k, state * tl.exp(c_last))
        tl.store(out_ptr + (tokens[:, None] * HEADS + head) * DIM + values[None, :], tl.trans(result), real)
    tl.store(matrix_ptrs + row * (HEADS * DIM * DIM), state)


@triton.jit
def _finish(
    qkvz_ptr, out_ptr, norm_ptr, eps, history_ptr, lengths_ptr, segments_ptr, chunks_ptr, sources_ptr,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The gated norm of one segment and value head, in place. A chunk's last segment also stores the history.

    `_convolve` cannot store it, because its other programs may not have read the old one yet.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    chunk, offset, count, _ = _load_segment(segments_ptr, tl.program_id(0))
    await_inputs(SM)
    if count == 0:
        return
    row, first, end, start = parts.load_chunk(chunks_ptr, chunk)
    head, dims, steps = tl.program_id(1), tl.arange(0, DIM)[None, :], tl.arange(0, _SEGMENT)[:, None]
    tokens, real = first + offset + steps, steps < count
    out_ptrs = out_ptr + (tokens * HEADS + head) * DIM + dims
    z = tl.load(qkvz_ptr + tokens * STRIDE + CHANNELS + head * DIM + dims, real, 0.0)
    result = tl.load(out_ptrs, real, 0.0).to(tl.float32)
    tl.store(out_ptrs, parts.gated_norm(result, z, tl.load(norm_ptr + dims), eps), real)

    if offset + count == end:
        if lengths_ptr is not None:
            tl.store(lengths_ptr + row * HEADS + head, start + end)
        source, chunk_ptr = tl.load(sources_ptr + chunk).to(tl.int64), qkvz_ptr + first * STRIDE
        history, at = (history_ptr, RING, CHANNELS), end - TAPS + tl.arange(0, TAPS)[:, None]
        for part in range(head, 2 * KEY_HEADS + HEADS, HEADS):
            channels = part * DIM + dims
            last = parts.load_inputs(chunk_ptr, history, source, start, at, end, channels, STRIDE)
            tl.store(parts.history_at(history, row, start + at, channels), last)

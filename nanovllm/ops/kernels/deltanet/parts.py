"""What DeltaNet's decode and prefill kernels share. A block's last axis is the channels of one head."""

import triton
import triton.language as tl

from nanovllm.ops.deltanet import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def load_chunk(chunks_ptr, chunk):
    """(row, first token, token count, first position)."""
    ptr = chunks_ptr + 4 * chunk
    count = tl.load(ptr + 2)
    return tl.load(ptr).to(tl.int64), tl.load(ptr + 1).to(tl.int64), count, tl.load(ptr + 3) - count


@triton.jit
def history_at(history, state, positions, channels):
    """Pointers into `history`, which is States.history's pointer, the length of its ring, and its width."""
    ptr, ring, width = history
    return ptr + (state * ring + (positions + ring) % ring) * width + channels


@triton.jit
def load_inputs(chunk_ptr, history, source, start, at, end, channels, STRIDE: tl.constexpr):
    """The convolution's inputs for tokens `at` of a chunk that begins at position `start`.

    A negative `at` is in the history of state `source`. Before position 0, and from `end` on, they are 0.
    """
    new = tl.load(chunk_ptr + at.to(tl.int64) * STRIDE + channels, (at >= 0) & (at < end), 0.0)
    old_ptrs = history_at(history, source, start + at, channels)
    return tl.where(at < 0, tl.load(old_ptrs, (at < 0) & (start + at >= 0), 0.0), new)


@triton.jit
def load_taps(conv_ptr, channels, TAPS: tl.constexpr):
    """The convolution's weights, with the oldest token's first."""
    weights = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv_ptr + channels * TAPS + tap).to(tl.float32),)
    return weights


@triton.jit
def load_gates(ba_ptrs, real, log_rate_ptr, rate_bias_ptr, head, HEADS: tl.constexpr):
    """beta and g of one head. Both are 0 for a token that is not `real`, which leaves the state alone."""
    b = tl.load(ba_ptrs + head, real, 0.0).to(tl.float32)
    a = tl.load(ba_ptrs + HEADS + head, real, 0.0).to(tl.float32) + tl.load(rate_bias_ptr + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    g = -tl.exp(tl.load(log_rate_ptr + head)) * softplus
    return tl.where(real, tl.sigmoid(b), 0.0), tl.where(real, g, 0.0)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def gated_norm(x, z, weight, eps):
    normalized = x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / x.shape[-1] + eps) * weight
    return normalized * silu(z.to(tl.float32))

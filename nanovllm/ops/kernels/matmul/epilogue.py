"""The epilogue of the matmul and matvec kernels: bias, activation, residual add and store.

A kernel stores its result y in `out`. With `add_scale`, it stores out + add_scale * y instead.
With `gated`, the weight is the gate matrix above the up matrix: a program takes matching rows from both,
and the weight's activation joins them, as in silu(gate) * up.
"""

import triton
import triton.language as tl

from nanovllm.ops.kernels.activations import activate


@triton.jit
def weight_rows(tile, HEIGHT: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr):
    """The rows of the weight for one program. Those past the end wrap around, so loads need no mask."""
    rows = tile * ROWS + tl.arange(0, ROWS)
    if HEIGHT % ROWS:
        rows %= HEIGHT
    if GATED:  # gate 0, up 0, gate 1, up 1, ...
        rows = rows // 2 + rows % 2 * (HEIGHT // 2)
    return rows.to(tl.int64)


@triton.jit
def finish(
    y, tile, bias_ptr, out_ptrs, mask, add_scale,
    HEIGHT: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, expert=0,
):  # fmt: skip
    """y is [tokens, rows] fp32. out_ptrs and mask are [tokens, 1]; mask is false for padding tokens."""
    if bias_ptr is not None:
        y += tl.load(bias_ptr + expert * HEIGHT + weight_rows(tile, HEIGHT, GATED, ROWS))[None, :].to(
            tl.float32
        )
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], ROWS // 2, 2)))
        y = activate(gate, up, ACTIVATION)
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    mask &= columns < HEIGHT // (1 + GATED)
    if add_scale is not None:
        y = tl.load(out_ptrs + columns, mask, 0.0).to(tl.float32) + add_scale * y
    tl.store(out_ptrs + columns, y, mask)

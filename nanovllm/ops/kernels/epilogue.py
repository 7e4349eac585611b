"""How both product kernels end.

They write `out`, or with `add_scale` add to it. With `gated`, a program takes matching rows from the two
halves of the weight, and writes silu(gate) * up.
"""

import triton
import triton.language as tl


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
    y, tile, bias_ptr, out_ptrs, real, add_scale,
    HEIGHT: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """y is [tokens, rows] fp32; out_ptrs and real are [tokens, 1]."""
    if bias_ptr is not None:
        y += tl.load(bias_ptr + weight_rows(tile, HEIGHT, GATED, ROWS))[None, :].to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], ROWS // 2, 2)))
        y = gate * tl.sigmoid(gate) * up
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    real &= columns < HEIGHT // (1 + GATED)
    if add_scale is not None:
        y = tl.load(out_ptrs + columns, real, 0.0).to(tl.float32) + add_scale * y
    tl.store(out_ptrs + columns, y, real)

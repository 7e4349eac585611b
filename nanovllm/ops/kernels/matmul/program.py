"""What the matmul kernels share: which tokens and which rows of the weight a program takes, and its end."""

import triton
import triton.language as tl

from nanovllm.ops.kernels.activations import activate
from nanovllm.ops.kernels.launch import indices


@triton.jit
def own_tokens(token_tile, num_tokens, counts_ptr, members_ptr, EXPERTS: tl.constexpr, TOKENS: tl.constexpr):
    """The tile's expert, its rows of the result, and which of them are not padding.

    With experts, token tiles are numbered through all of them in order, and the grid is an upper bound.
    For a tile beyond the last, the expert is EXPERTS or more.
    """
    if counts_ptr is None:
        expert, rows = 0, token_tile * TOKENS + tl.arange(0, TOKENS)
        mask = rows < num_tokens
    else:
        experts = indices(EXPERTS)
        num_tiles = tl.cdiv(tl.load(counts_ptr + experts, experts < EXPERTS, 0), TOKENS)
        is_before = tl.cumsum(num_tiles) <= token_tile
        expert = tl.sum(is_before.to(tl.int64))
        places = (token_tile - tl.sum(tl.where(is_before, num_tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        mask = places < tl.load(counts_ptr + expert, expert < EXPERTS, 0)
        rows = tl.load(members_ptr + expert * num_tokens + places, mask, 0)
    return expert, rows, mask


@triton.jit
def weight_rows(tile, HEIGHT: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr):
    """Those past the end wrap around, so loads need no mask."""
    rows = tile * ROWS + tl.arange(0, ROWS)
    if HEIGHT % ROWS:
        rows %= HEIGHT
    if GATED:  # gate 0, up 0, gate 1, up 1, ...
        rows = rows // 2 + rows % 2 * (HEIGHT // 2)
    return rows.to(tl.int64)


@triton.jit
def finish(
    y, tile, bias_ptr, out_ptr, out_rows, mask, add_scale,
    HEIGHT: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, expert=0,
):  # fmt: skip
    """The epilogue: bias, activation, residual add and store.

    y is [tokens, rows] fp32. out_rows and mask are [tokens, 1]; mask is false for padding tokens.
    """
    out_ptrs = out_ptr + out_rows * (HEIGHT // (1 + GATED))
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert * HEIGHT + weight_rows(tile, HEIGHT, GATED, ROWS))
        y += bias[None, :].to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], ROWS // 2, 2)))
        y = activate(gate, up, ACTIVATION)
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    mask &= columns < HEIGHT // (1 + GATED)
    if add_scale is not None:
        y = tl.load(out_ptrs + columns, mask, 0.0).to(tl.float32) + add_scale * y
    tl.store(out_ptrs + columns, y, mask)

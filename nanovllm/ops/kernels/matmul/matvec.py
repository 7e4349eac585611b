"""The matrix-vector kernel, which takes one token at a time. It is memory-bound, so it fuses the RMSNorm."""

from functools import partial

import triton
import triton.language as tl

from nanovllm.ops.kernels.codes import as_argument, to_fp16
from nanovllm.ops.kernels.launch import FEW_TOKENS, await_inputs, cdiv, launch, power_of_2
from nanovllm.ops.kernels.matmul.operands import Matmul, Tile
from nanovllm.ops.kernels.matmul.program import finish, weight_rows
from nanovllm.ops.quantize import FP8_BLOCK, scale_layout

_BLOCK = tl.constexpr(FP8_BLOCK)
_RUN = tl.constexpr(8)  # contiguous channels that one thread holds, and can sum without other threads
_tile = partial(Tile, 1, kernel="matvec")  # of rows, depth and warps
MOST_ROWS, MOST_READS = 1024, 2**23  # for several tokens. Reads are of weights, by all tokens together


def suits(tokens: int, height: int, width: int) -> bool:
    """Whether several tokens should each read the matrix, which all but the first find in the L2 cache.

    In the tiles of tensor cores, a matrix as short as a router would give work to only a few SMs.
    """
    return tokens <= FEW_TOKENS and height <= MOST_ROWS and tokens * height * width <= MOST_READS


def choose_tile(height: int, width: int, is_fp8: bool) -> Tile:
    """A matrix with few rows has few programs, so each must load more at once to use the full bandwidth."""
    whole, is_tall = min(max(power_of_2(width), FP8_BLOCK), 4096), height > 4096
    if width <= 1024:
        return _tile(8, whole, 2 if is_fp8 or width <= 512 else 4) if is_tall else _tile(4, whole, 4)
    if is_fp8:
        if width > 4096 or (width == 4096 and is_tall):
            return _tile(4, 4096, 4)
        return _tile(16, 1024, 4) if is_tall else _tile(4, 1024, 2)
    if is_tall:
        return _tile(4, 2048 if width <= 2048 else 1024, 4)
    return _tile(8, 1024, 4) if height > 2048 and width <= 4096 else _tile(4, 4096, 8)


def run(matmul: Matmul) -> None:
    out, weight, tile, (x, gains, eps) = matmul.out, matmul.weight, matmul.tile, matmul.before_norm()
    (data, form), (height, width) = as_argument(weight.data), weight.data.shape[-2:]
    launch(
        _matvec, (cdiv(height, tile.rows), len(out)),
        x, data, weight.scales, weight.bias, gains, matmul.chosen, out, eps, matmul.add_scale,
        height, width, len(out) // len(x), form, *scale_layout(weight), matmul.gated, weight.activation,
        tile.rows, tile.depth, num_warps=tile.warps,
        maxnreg=168 if width > 8192 else None,  # or ptxas delays a long row's loads, to save registers
    )  # fmt: skip


@triton.jit
def _fetch(
    weight_ptr, scales_ptr, norm_ptr, rows, start,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SHARING: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Load the weights, scales and norm weights of DEPTH input channels. Safe before `await_inputs`."""
    columns = start + tl.arange(0, DEPTH)[None, :]
    # Without this hint, each thread would hold 16 contiguous FP8 weights but only 8 channels of x,
    # and Triton would convert between the two layouts through shared memory.
    ptrs = tl.max_contiguous(weight_ptr + (rows * WIDTH + columns), [1, _RUN])
    weight = tl.load(ptrs, columns < WIDTH, 0, eviction_policy="evict_first")
    scales, norm_weight = 1.0, 1.0
    if scales_ptr is not None:
        blocks = start // _BLOCK + tl.arange(0, DEPTH // _BLOCK)[None, :]
        scales_ptrs = scales_ptr + rows // SHARING * BLOCKS + blocks * (BLOCKS > 1)
        scales = tl.load(scales_ptrs, blocks * _BLOCK < WIDTH, 0.0)
    if norm_ptr is not None:
        norm_weight = tl.load(norm_ptr + columns, columns < WIDTH, 0.0)
    return weight, scales, norm_weight


@triton.jit
def _matvec(
    x_ptr, weight_ptr, scales_ptr, bias_ptr, norm_ptr, chosen_ptr, out_ptr, eps, add_scale,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, FAN_OUT: tl.constexpr, FORMAT: tl.constexpr,
    SHARING: tl.constexpr, BLOCKS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    tile, out_row = tl.program_id(0), tl.program_id(1)
    rows, columns = weight_rows(tile, HEIGHT, GATED, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    expert = 0
    if chosen_ptr is not None:
        await_inputs(SM)
        expert = tl.load(chosen_ptr + out_row).to(tl.int64)
        rows += expert * HEIGHT
    prefetched = _fetch(weight_ptr, scales_ptr, norm_ptr, rows, 0, WIDTH, DEPTH, SHARING, BLOCKS)
    if chosen_ptr is None:
        await_inputs(SM)
    x_ptrs = x_ptr + out_row // FAN_OUT * WIDTH + columns
    next_x = tl.load(x_ptrs, columns < WIDTH, 0.0)

    sums = tl.zeros((ROWS, DEPTH // _BLOCK, _BLOCK // _RUN), tl.float32)
    squares = tl.zeros((1, DEPTH), tl.float32)
    for next_start in tl.static_range(DEPTH, WIDTH + DEPTH, DEPTH):  # each iteration prefetches for the next
        weight, scales, norm_weight = prefetched
        x = next_x.to(tl.float32)
        prefetched = _fetch(weight_ptr, scales_ptr, norm_ptr, rows, next_start, WIDTH, DEPTH, SHARING, BLOCKS)
        next_x = tl.load(x_ptrs + next_start, next_start + columns < WIDTH, 0.0)
        if FORMAT != "unquantized":
            weight, scales = to_fp16(weight, FORMAT, SM), scales[:, :, None]
        products = weight.to(tl.float32) * (x * norm_weight)
        sums += tl.sum(tl.reshape(products, (ROWS, DEPTH // _BLOCK, _BLOCK // _RUN, _RUN)), 3) * scales
        squares += x * x
    y = tl.sum(tl.reshape(sums, (1, ROWS, DEPTH // _RUN)), 2)
    if norm_ptr is not None:  # RMSNorm divides by a scalar, so the division can follow the matmul
        y *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    mask = tl.full((1, 1), True, tl.int1)
    finish(y, tile, bias_ptr, out_ptr, out_row, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)

"""The matrix-vector kernel for 4-bit weights. It has the structure of matvec.py.

Converting each code to a float would take longer than reading it. But the bits of a small integer n, read
as fp32, are the subnormal number n * 2**-149. So a code needs only a mask, and x is scaled up to match.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.int4 import group_size
from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch
from nanovllm.ops.kernels.matmul.epilogue import finish, weight_rows
from nanovllm.ops.kernels.matmul.int4.int4_codes import split_scales
from nanovllm.ops.kernels.matmul.int4.int4_matmul import matmul
from nanovllm.ops.kernels.matmul.int4.int4_tiles import MOST_MATVEC_ROWS, ONE_TOKEN, choose_strip
from nanovllm.ops.types import Norm, Weight

_X_FACTOR = tl.constexpr(2.0**80)  # x may then reach 2**47
_SUM_FACTOR = tl.constexpr(2.0**69)  # together they undo the 2**-149


def matvec(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    add_scale: float | None = None,
    chosen: Tensor | None = None,
) -> None:
    """With experts, row i of `out` is computed by expert chosen[i]."""
    (height, width), (norm_weight, eps) = weight.shape[-2:], norm or (None, 0.0)
    if chosen is None and height > MOST_MATVEC_ROWS and x.itemsize == 2:
        return matmul(out, x, weight, ONE_TOKEN, norm=norm, gated=gated, add_scale=add_scale)
    strip = choose_strip(width)
    launch(
        _matvec_int4, (cdiv(height, strip.rows), len(out)),
        x, weight.data, weight.scales, weight.bias, norm_weight, chosen, out, eps, add_scale,
        height, width, group_size(weight), len(out) // len(x), gated, strip.rows, strip.depth,
        num_warps=strip.warps,
    )  # fmt: skip


@triton.jit
def _fetch(data_ptr, scales_ptr, rows, start, WIDTH: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr):
    """The codes of DEPTH input channels, and a scale for each run. Safe before `await_inputs`."""
    elements = start // 4 + tl.arange(0, DEPTH // 4)[None, :]
    ptrs = data_ptr + (rows * (WIDTH // 4) + elements)
    packed = tl.load(ptrs, elements < WIDTH // 4, 0, eviction_policy="evict_first")
    # Loaded as [runs, rows], each scale lands in the thread that has the run's codes.
    groups = (start + 32 * tl.arange(0, DEPTH // 32)[:, None]) // GROUP
    scales = tl.load(scales_ptr + (tl.trans(rows) * (WIDTH // GROUP) + groups), groups < WIDTH // GROUP, 0.0)
    return packed, tl.trans(scales)


@triton.jit
def _sum_runs(x):
    """One thread holds the 8 elements of a run."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def _matvec_int4(
    x_ptr, data_ptr, scales_ptr, bias_ptr, norm_ptr, chosen_ptr, out_ptr, eps, add_scale,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, FAN_OUT: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    strip, out_row = tl.program_id(0), tl.program_id(1)
    rows, elements = weight_rows(strip, HEIGHT, GATED, ROWS)[:, None], tl.arange(0, DEPTH // 4)[None, :]
    if chosen_ptr is not None:
        await_inputs(SM)
        rows += tl.load(chosen_ptr + out_row).to(tl.int64) * HEIGHT
    prefetched = _fetch(data_ptr, scales_ptr, rows, 0, WIDTH, GROUP, DEPTH)
    if chosen_ptr is None:
        await_inputs(SM)

    sums, squares = tl.zeros((ROWS, DEPTH // 32), tl.float32), tl.zeros((1, DEPTH // 4), tl.float32)
    for start in tl.static_range(0, WIDTH, DEPTH):
        packed, scales = prefetched
        prefetched = _fetch(data_ptr, scales_ptr, rows, start + DEPTH, WIDTH, GROUP, DEPTH)
        products, total = tl.zeros(packed.shape, tl.float32), tl.zeros(elements.shape, tl.float32)
        for nibble in tl.static_range(4):
            columns = start + elements // 8 * 32 + 8 * nibble + elements % 8
            x = tl.load(x_ptr + out_row // FAN_OUT * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            if norm_ptr is not None:
                squares += x * x
                x *= tl.load(norm_ptr + columns, columns < WIDTH, 0.0)
            codes = (packed.to(tl.int32) & (15 << 4 * nibble)).to(tl.float32, bitcast=True)
            products += codes * (x * (_X_FACTOR / 16**nibble))
            total += x
        zeros, scales = split_scales(scales)
        sums += (_sum_runs(products) * _SUM_FACTOR - zeros * _sum_runs(total)) * scales
    y = tl.sum(sums, 1)[None, :]
    if norm_ptr is not None:  # RMSNorm divides by a scalar, so the division can follow the matmul
        y *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    out_ptrs = out_ptr + out_row * (HEIGHT // (1 + GATED))
    finish(y, strip, bias_ptr, out_ptrs, tl.full((1, 1), True, tl.int1), add_scale, HEIGHT, GATED, ROWS)

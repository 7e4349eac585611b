"""The matmul kernel for 4-bit weights, from one token to a few hundred.

The weights are unpacked in registers, one run of input channels at a time, and are the left operand of a
small matmul with x. With few tokens, it is less work to multiply by the exact integers code - zero, and then
to scale that result, than to scale every weight.

Experts in MXFP4 differ only in how a run is unpacked, and in the order of the runs in memory.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.int4 import group_size, run_length
from nanovllm.ops.kernels.elementwise import rms_norm
from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch, power_of_2, prefetch
from nanovllm.ops.kernels.matmul.epilogue import finish, weight_rows
from nanovllm.ops.kernels.matmul.expert_rows import expert_rows
from nanovllm.ops.kernels.matmul.gemm_tiles import Tile
from nanovllm.ops.kernels.matmul.int4.int4_codes import load_scales, unpack
from nanovllm.ops.kernels.matmul.int4.int4_tiles import one_token_tile
from nanovllm.ops.kernels.matmul.int4.mxfp4_codes import SHORTFALL, unpack_mxfp4
from nanovllm.ops.mxfp4 import is_mxfp4
from nanovllm.ops.types import Norm, Weight


def matvec(out: Tensor, x: Tensor, weight: Weight, **options: Any) -> None:
    """As matvec.matvec. Even for one token, tensor cores take half as many instructions as plain sums."""
    matmul(out, x, weight, one_token_tile(x, len(out) * weight.shape[-2]), **options)


def matmul(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    tile: Tile,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    add_scale: float | None = None,
    counts: Tensor | None = None,
    members: Tensor | None = None,
    chosen: Tensor | None = None,
) -> None:
    """The arguments are those of gemm.py, and `chosen` is that of matvec.py."""
    if norm and tile.tokens > 1:
        x, norm = rms_norm(x, norm), None
    (height, width), (norm_weight, eps) = weight.shape[-2:], norm or (None, 0.0)
    experts, results = 1 if counts is None else len(counts), len(out) // tile.splits
    token_tiles = cdiv(results, tile.tokens) + min(experts, results) - 1 if chosen is None else results
    run = run_length(width)
    unrolled = min(tile.depth // max(run, 64), cdiv(width, run * tile.splits * tile.slices))
    step = tile.slices * unrolled  # in runs
    ahead = 1 << (step * (tile.stages - 1)).bit_length() - 1  # about what the pipeline loads at its start
    launch(
        _matmul_int4, (token_tiles * cdiv(height, tile.rows), tile.splits),
        x, weight.data, weight.scales, weight.bias, norm_weight, counts, members, chosen, out,
        eps, add_scale, results if members is None else members.shape[1],
        height, width, run, group_size(weight), results // len(x), experts, power_of_2(experts), gated,
        weight.activation, is_mxfp4(weight), x.shape[1],
        tile.tokens, tile.rows, tile.slices, step, ahead, tile.splits,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_int4(
    x_ptr, data_ptr, scales_ptr, bias_ptr, norm_ptr, counts_ptr, members_ptr, chosen_ptr, out_ptr,
    eps, add_scale, num_tokens,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr,
    FAN_OUT: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, IS_MXFP4: tl.constexpr, X_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, STEP: tl.constexpr, AHEAD: tl.constexpr,
    SPLITS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """A program takes EACH runs of its rows, STEP in an iteration. It prefetches the first AHEAD."""
    EACH: tl.constexpr = WIDTH // RUN // SPLITS
    SCALE_LATE: tl.constexpr = SLICES > 1 and GROUP == RUN and not IS_MXFP4
    NEXT: tl.constexpr = HEIGHT if IS_MXFP4 else 1  # how many runs further a row's next run lies
    token_tile, tile = tl.program_id(0) // tl.cdiv(HEIGHT, ROWS), tl.program_id(0) % tl.cdiv(HEIGHT, ROWS)
    rows, first = weight_rows(tile, HEIGHT, GATED, ROWS)[:, None], tl.program_id(1) * EACH
    if counts_ptr is None and chosen_ptr is None:
        early = rows * (WIDTH // RUN) + first + tl.minimum(tl.arange(0, AHEAD), EACH - 1)
        prefetch(data_ptr + early * (RUN // 4), SM)
        prefetch(scales_ptr + early * (RUN // GROUP), SM)
    await_inputs(SM)
    out_rows = token_tile * TOKENS + tl.arange(0, TOKENS)
    mask, expert = out_rows < num_tokens, 0
    if chosen_ptr is not None:
        expert = tl.load(chosen_ptr + token_tile).to(tl.int64)
        out_rows, mask = token_tile + tl.arange(0, TOKENS), tl.arange(0, TOKENS) == 0
    elif counts_ptr is not None:
        expert, out_rows, mask = expert_rows(
            token_tile, counts_ptr, members_ptr, num_tokens, EXPERTS, PADDED_EXPERTS, TOKENS
        )
        if expert >= EXPERTS:
            return

    # With slices, each tensor below has a first dimension of SLICES, which Triton divides among the warps.
    if SLICES > 1:
        slices, sums = tl.arange(0, SLICES)[:, None, None], tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    else:
        slices, sums = tl.zeros((1, 1), tl.int32), tl.zeros((ROWS, TOKENS), tl.float32)
    if IS_MXFP4:
        runs = (expert * (WIDTH // RUN) + first + slices) * HEIGHT + rows
    else:
        runs = (expert * HEIGHT + rows) * (WIDTH // RUN) + first + slices
    columns = (first + slices) * RUN + tl.arange(0, RUN)
    data_ptrs = data_ptr + runs * (RUN // 4) + tl.arange(0, RUN // 4)
    scales_ptrs = scales_ptr + runs * (RUN // GROUP)
    x_ptrs = x_ptr + (out_rows // FAN_OUT).to(tl.int64)[:, None] * X_WIDTH + columns
    squares = tl.zeros(x_ptrs.shape, tl.float32)
    for start in range(0, EACH, STEP):
        for offset in tl.static_range(0, STEP, SLICES):
            run = start + offset
            real = run + slices < EACH if EACH % STEP else True
            in_x = real if X_WIDTH == WIDTH else real & (columns + run * RUN < X_WIDTH)
            x = tl.load(x_ptrs + run * RUN, mask[:, None] & in_x, 0.0)
            if norm_ptr is not None:
                squares += x.to(tl.float32) * x.to(tl.float32)
                x = _apply_once((x * tl.load(norm_ptr + columns + run * RUN, in_x, 0.0)).to(x.dtype), SM)
            packed = tl.load(data_ptrs + run * (NEXT * RUN // 4), real, 0)
            groups = scales_ptrs + run * (NEXT * RUN // GROUP)
            if IS_MXFP4:
                weight = unpack_mxfp4(packed, tl.load(groups, real, 0), x.dtype, SM)
            else:
                weight = unpack(packed, groups, real, GROUP, x.dtype, not SCALE_LATE, SM)
            weight = tl.reshape(weight, (SLICES, ROWS, RUN) if SLICES > 1 else (ROWS, RUN))
            x = tl.permute(x, (0, 2, 1) if SLICES > 1 else (1, 0))
            if SCALE_LATE:
                sums += tl.dot(weight, x) * load_scales(groups, real)[1]
            else:
                sums = tl.dot(weight, x, sums, input_precision="ieee")
    y = tl.trans(tl.sum(sums, 0) if SLICES > 1 else sums)
    if IS_MXFP4 and x_ptr.dtype.element_ty.is_bf16():
        y *= SHORTFALL
    if norm_ptr is not None:  # there is one token; RMSNorm divides by a scalar, so that can follow the matmul
        y *= tl.rsqrt(tl.sum(squares) / X_WIDTH + eps)
    out_rows = out_rows.to(tl.int64) * SPLITS + tl.program_id(1)
    out_ptrs = out_ptr + out_rows[:, None] * (HEIGHT // (1 + GATED))
    finish(y, tile, bias_ptr, out_ptrs, mask[:, None], add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)


@triton.jit
def _apply_once(x, SM: tl.constexpr):
    """Returns x. Triton would otherwise compute x again in each of the threads that share it in the `mma`."""
    if SM > 0:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x

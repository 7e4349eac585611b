"""The matmul kernel for 4-bit weights, from one token to a few hundred.

The weights are unpacked in registers, one run of input channels at a time, and are the left operand of a
small matmul with x. With few tokens, it is less work to multiply by the exact integers code - zero, and then
to scale that result, than to scale every weight. Even for one token, tensor cores take half as many
instructions as plain sums.

Experts in MXFP4 differ only in how a run is unpacked, and in the order of the runs in memory.
"""

import triton
import triton.language as tl

from nanovllm.ops.int4 import group_size, run_length
from nanovllm.ops.kernels.launch import await_inputs, cdiv, indices, launch, prefetch
from nanovllm.ops.kernels.matmul.int4.int4_codes import load_scales, unpack
from nanovllm.ops.kernels.matmul.int4.mxfp4_codes import SHORTFALL, unpack_mxfp4
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.kernels.matmul.program import finish, own_tokens, weight_rows
from nanovllm.ops.mxfp4 import is_mxfp4


def run(matmul: Matmul) -> None:
    weight, tile = matmul.weight, matmul.tile
    x, gains, eps = matmul.before_norm() if tile.tokens == 1 else (matmul.normalized(), None, 0.0)
    (height, width), (token_tiles, *sizes) = weight.shape[-2:], matmul.sizes()
    length = run_length(width)
    unrolled = min(tile.depth // max(length, 64), cdiv(width, length * tile.splits * tile.slices))
    step = tile.slices * unrolled  # in runs
    ahead = 1 << (step * (tile.stages - 1)).bit_length() - 1  # about what the pipeline loads at its start
    launch(
        _matmul_int4, (token_tiles * cdiv(height, tile.rows), tile.splits),
        x, weight.data, weight.scales, weight.bias, gains, matmul.counts, matmul.members, matmul.chosen,
        matmul.out, eps, matmul.add_scale, *sizes, height, width, length, group_size(weight),
        matmul.gated, weight.activation, is_mxfp4(weight), x.shape[1],
        tile.tokens, tile.rows, tile.slices, step, ahead, tile.splits,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_int4(
    x_ptr, data_ptr, scales_ptr, bias_ptr, norm_ptr, counts_ptr, members_ptr, chosen_ptr, out_ptr,
    eps, add_scale, num_tokens, FAN_OUT: tl.constexpr, EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, IS_MXFP4: tl.constexpr, X_WIDTH: tl.constexpr,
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
    # With a norm there is one token. RMSNorm divides by a scalar, so that can follow the matmul. But x times
    # the norm's weights may not fit in fp16. So those are divided by the largest, and the result multiplied.
    peak = 1.0
    if norm_ptr is not None and x_ptr.dtype.element_ty.is_fp16():
        channels = indices(X_WIDTH)
        peak = tl.maximum(tl.max(tl.abs(tl.load(norm_ptr + channels, channels < X_WIDTH, 0.0))), 1.0)
    await_inputs(SM)
    expert, out_rows, mask = own_tokens(token_tile, num_tokens, counts_ptr, members_ptr, EXPERTS, TOKENS)
    if expert >= EXPERTS:
        return
    if chosen_ptr is not None:
        expert = tl.load(chosen_ptr + token_tile).to(tl.int64)
        out_rows, mask = token_tile + tl.arange(0, TOKENS), tl.arange(0, TOKENS) == 0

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
                gained = x * tl.load(norm_ptr + columns + run * RUN, in_x, 0.0)
                x = _apply_once((gained * (1 / peak)).to(x.dtype), SM)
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
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares) / X_WIDTH + eps) * peak
    out_rows, mask = (out_rows.to(tl.int64) * SPLITS + tl.program_id(1))[:, None], mask[:, None]
    finish(y, tile, bias_ptr, out_ptr, out_rows, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS, expert)


@triton.jit
def _apply_once(x, SM: tl.constexpr):
    """Returns x. Triton would otherwise compute x again in each of the threads that share it in the `mma`."""
    if SM > 0:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x

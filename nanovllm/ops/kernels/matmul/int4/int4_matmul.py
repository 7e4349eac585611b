"""The matmul kernel for 4-bit weights, from one token to a few hundred.

Each group of input channels is a small matmul of its own, of x and the exact integers code - zero. The
group's scale then multiplies that result in fp32, which is less work than scaling every weight.
"""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.int4 import group_size
from nanovllm.ops.kernels.elementwise import rms_norm
from nanovllm.ops.kernels.launch import await_inputs, capability, cdiv, launch, power_of_2
from nanovllm.ops.kernels.matmul.epilogue import finish, weight_rows
from nanovllm.ops.kernels.matmul.expert_rows import expert_rows
from nanovllm.ops.kernels.matmul.int4.int4_codes import split_scales, unpack
from nanovllm.ops.kernels.matmul.int4.int4_tiles import Tile
from nanovllm.ops.types import Norm, Weight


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
) -> None:
    """The arguments are those of matmul.py."""
    if norm and tile.tokens > 1:
        x, norm = rms_norm(x, norm), None
    (height, width), (norm_weight, eps) = weight.shape[-2:], norm or (None, 0.0)
    experts, results = 1 if counts is None else len(counts), len(out) // tile.splits
    token_tiles = cdiv(results, tile.tokens) + min(experts, results) - 1
    is_wgmma = capability(x.device) == 90 and tile.slices == 1 and tile.warps >= 4 and tile.rows >= 64
    launch(
        _matmul_int4, (token_tiles * cdiv(height, tile.rows), tile.splits),
        x, weight.data, weight.scales, weight.bias, norm_weight, counts, members, out,
        eps, add_scale, results if members is None else members.shape[1],
        height, width, power_of_2(width), group_size(weight), results // len(x),
        experts, power_of_2(experts), gated, tile.tokens, tile.rows, tile.slices, tile.depth, tile.splits,
        is_wgmma, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _for_mma(x):
    """Reorder each 16 channels. Both operands get the same order, so the result is unchanged.

    For a weight that was unpacked, Triton gives each thread of an `mma` four consecutive channels. In this
    order those are c, c + 1, c + 8 and c + 9, which the thread has in one word. SM90's `wgmma` needs none.
    """
    return tl.reshape(tl.permute(tl.reshape(x, (x.numel // 16, 2, 4, 2)), (0, 2, 1, 3)), x.shape)


@triton.jit
def _dot(codes, x, ROWS: tl.constexpr, IS_WGMMA: tl.constexpr):
    """codes @ x.T, for each slice if there are several."""
    if not IS_WGMMA:
        codes, x = _for_mma(codes), _for_mma(x)
    if len(x.shape) == 3:
        codes, x = tl.reshape(codes, (x.shape[0], ROWS, x.shape[2])), tl.permute(x, (0, 2, 1))
    else:
        codes, x = tl.reshape(codes, (ROWS, x.shape[1])), tl.trans(x)
    return tl.dot(codes, x, input_precision="ieee")


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_int4(
    x_ptr, data_ptr, scales_ptr, bias_ptr, norm_ptr, counts_ptr, members_ptr, out_ptr,
    eps, add_scale, num_tokens,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, GROUP: tl.constexpr,
    FAN_OUT: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    IS_WGMMA: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    token_tile, tile = tl.program_id(0) // tl.cdiv(HEIGHT, ROWS), tl.program_id(0) % tl.cdiv(HEIGHT, ROWS)
    await_inputs(SM)
    if counts_ptr is None:
        expert, out_rows = 0, token_tile * TOKENS + tl.arange(0, TOKENS)
        mask = out_rows < num_tokens
    else:
        expert, out_rows, mask = expert_rows(
            token_tile, counts_ptr, members_ptr, num_tokens, EXPERTS, PADDED_EXPERTS, TOKENS
        )
        if expert >= EXPERTS:
            return
    rows = (expert * HEIGHT + weight_rows(tile, HEIGHT, GATED, ROWS))[:, None]
    x_ptrs = x_ptr + (out_rows // FAN_OUT).to(tl.int64)[:, None] * WIDTH

    GROUPS: tl.constexpr = WIDTH // GROUP
    EACH: tl.constexpr = GROUPS // SPLITS  # the groups of this program
    STEP: tl.constexpr = DEPTH // GROUP * SLICES  # and of one turn of the loop
    if SLICES > 1:
        slices, sums = tl.arange(0, SLICES)[:, None, None], tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    else:
        slices, sums = 0, tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, EACH, STEP):
        for offset in tl.static_range(0, STEP, SLICES):
            real = start + offset + slices < EACH if EACH % STEP else True
            groups = tl.program_id(1) * EACH + start + offset + slices
            columns = groups * GROUP + tl.arange(0, GROUP)
            x = tl.load(x_ptrs + columns, mask[:, None] & real, 0.0)
            if norm_ptr is not None:
                x = _apply_once((x * tl.load(norm_ptr + columns, real, 0.0)).to(x.dtype), SM)
            places = rows * GROUPS + groups
            packed = tl.load(data_ptr + places * (GROUP // 4) + tl.arange(0, GROUP // 4), real, 0)
            zeros, scales = split_scales(tl.load(scales_ptr + places, real, 0.0))
            sums += _dot(unpack(packed, zeros, x.dtype, SM), x, ROWS, IS_WGMMA) * scales
    if SLICES > 1:
        sums = tl.sum(sums, 0)
    y = tl.trans(sums)
    if norm_ptr is not None:  # there is one token; RMSNorm divides by a scalar, so that can follow the matmul
        channels = tl.arange(0, PADDED_WIDTH)
        token = tl.load(x_ptr + channels, channels < WIDTH, 0.0).to(tl.float32)
        y *= tl.rsqrt(tl.sum(token * token) / WIDTH + eps)
    out_rows = out_rows.to(tl.int64) * SPLITS + tl.program_id(1)
    out_ptrs = out_ptr + out_rows[:, None] * (HEIGHT // (1 + GATED))
    finish(y, tile, bias_ptr, out_ptrs, mask[:, None], add_scale, HEIGHT, GATED, ROWS)


@triton.jit
def _apply_once(x, SM: tl.constexpr):
    """Returns x. Triton would otherwise compute x again in each of the threads that share it in the `mma`."""
    if SM > 0 and x.dtype != tl.float32:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x

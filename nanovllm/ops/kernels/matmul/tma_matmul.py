"""The matmul kernel for SM90's copy engine (TMA): 16-bit weights with a few tokens, and FP8 with more.

The copy engine moves a whole tile to shared memory at one thread's request, and reads zeros beyond a
tensor's edges. So the threads spend no time on addresses, and their own loads do not wait for the weights.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nanovllm.ops.kernels.codes import as_argument
from nanovllm.ops.kernels.launch import (
    FEW_TOKENS,
    await_in_loop,
    await_inputs,
    capability,
    cdiv,
    count_sms,
    launch,
    power_of_2,
    release_next,
)
from nanovllm.ops.kernels.matmul import gemm_tiles
from nanovllm.ops.kernels.matmul.fp8_codes import load_token_scales, staged_inputs, unpack_fp8
from nanovllm.ops.kernels.matmul.operands import Matmul, Tile
from nanovllm.ops.kernels.matmul.program import finish, weight_rows
from nanovllm.ops.quantize import scale_layout
from nanovllm.ops.types import Weight

MOST_TOKENS = 64  # with 16-bit weights
MOST_SPLITS = 6  # the next norm reads a partial sum for each

_prefetching = partial(Tile, kernel="tma", prefetches=True)
# Each with the number of its programs that fit in an SM's shared memory.
_GATED = [(_prefetching(16, 32, 256, 2, 3), 5), (_prefetching(16, 64, 256, 4, 3), 3)]
_DEEP = _prefetching(16, 64, 256, 4, 6), 1
_SHALLOW = _prefetching(16, 64, 128, 4, 6), 2


def choose_tile(x: Tensor, weight: Weight, gated: bool = False, may_split: bool = False) -> Tile | None:
    """None if another kernel is faster. Measured on an H200."""
    if capability(x.device) not in (0, 90) or x.itemsize != 2:
        return None
    if (x.shape[1] * weight.data.itemsize | x.data_ptr() | weight.data.data_ptr()) % 16:
        return None  # TMA needs each row to start at a multiple of 16 bytes
    return (_fp8_tile if weight.format else _unquantized_tile)(x, weight, gated, may_split)


def _fp8_tile(x: Tensor, weight: Weight, gated: bool, may_split: bool) -> Tile | None:
    """gemm.py's tile, if it is large. That kernel's threads are then too busy unpacking to issue loads."""
    tile = gemm_tiles.choose_tile(x, weight, gated, may_split)
    if not tile or tile.tokens * tile.rows < 64 * 64:
        return None
    programs, sms = cdiv(len(x), tile.tokens) * cdiv(len(weight.data), tile.rows), count_sms(x.device)
    if tile.warps == 8 and sms < programs <= 2 * sms:  # at half the size, they all run at once
        tile = tile._replace(depth=64, warps=4)
    return tile._replace(kernel="tma")


def _unquantized_tile(x: Tensor, weight: Weight, gated: bool, may_split: bool) -> Tile | None:
    """None unless all programs run at once and keep most of the card busy."""
    (tokens, width), height = x.shape, weight.data.shape[0]
    if tokens > MOST_TOKENS:
        return None
    sms, is_few, is_large = count_sms(x.device), tokens <= FEW_TOKENS, height * width > gemm_tiles.LARGE
    if gated:
        fitting = (tile for tile, n in _GATED if 0.9 * n * sms <= cdiv(height, tile.rows) <= n * sms)
        return next(fitting, None) if is_few and is_large else None
    if is_few and may_split:
        deep = _split(*_DEEP, height, width, sms)
        fits_its_stages = deep and deep.span(width) <= deep.depth * deep.stages
        return deep if fits_its_stages else _split(*_SHALLOW, height, width, sms)
    plain = Tile(max(power_of_2(tokens), 16), 64, 256, 4, 4 if tokens <= 32 else 3, kernel="tma")
    tile = _split(plain, 1, height, width, sms) if may_split else plain
    return tile if is_large and tile and 0.7 * sms <= cdiv(height, tile.rows) * tile.splits <= sms else None


def _split(tile: Tile, programs_per_sm: int, height: int, width: int, sms: int) -> Tile | None:
    """With as many splits as can run at once. None if even the unsplit programs cannot."""
    if not (most := min(programs_per_sm * sms // cdiv(height, tile.rows), MOST_SPLITS)):
        return None
    return tile._replace(splits=cdiv(width, tile._replace(splits=most).span(width)))  # so that none is empty


def run(matmul: Matmul) -> None:
    """It takes no experts. A tile that prefetches takes only 16-bit weights, and must hold all tokens."""
    weight, tile, (x, x_scales) = matmul.weight, matmul.tile, staged_inputs(matmul)
    data, (height, width) = as_argument(weight.data)[0], weight.data.shape
    if matmul.gated:  # viewed as [height / 2, 2, width], its rows are in the order that `finish` wants
        shape, strides = [height // 2, 2, width], [width, height // 2 * width, 1]
        weights = TensorDescriptor(data, shape, strides, [tile.rows // 2, 2, tile.depth])
    else:
        weights = TensorDescriptor.from_tensor(data, [tile.rows, tile.depth])
    inputs = x if tile.prefetches else TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth])
    launch(
        _tma_matmul, (cdiv(len(x), tile.tokens), cdiv(height, tile.rows), tile.splits),
        matmul.out, inputs, x_scales, weights, weight.scales, weight.bias, matmul.add_scale, len(x),
        height, width, tile.splits, tile.span(width), *scale_layout(weight), matmul.gated, weight.activation,
        tile.tokens, tile.rows, tile.depth, tile.prefetches, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _load_weights(weights, tile, start, GATED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    if GATED:
        block = tl.reshape(weights.load([tile * (ROWS // 2), 0, start]), (ROWS, DEPTH))
    else:
        block = weights.load([tile * ROWS, start])
    return block


@triton.jit(do_not_specialize=["num_tokens"])
def _tma_matmul(
    out_ptr, inputs, x_scales_ptr, weights, scales_ptr, bias_ptr, add_scale, num_tokens,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
    SHARING: tl.constexpr, BLOCKS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PREFETCH: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    first_token = 0 if PREFETCH else tl.program_id(0) * TOKENS
    tile, split = tl.program_id(1), tl.program_id(2)
    tokens = first_token + tl.arange(0, TOKENS)[:, None]
    first, end = split * SPAN, tl.minimum((split + 1) * SPAN, WIDTH)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    if PREFETCH:
        # Triton issues the first stages of a matmul's operands before the loop, so before the wait. That is
        # right only for the weights. So an iteration loads the next one's x by itself, and the loop has one
        # more iteration at its start, which multiplies zeros.
        release_next(SM)
        columns = tl.arange(0, DEPTH)[None, :]
        x_ptrs, x = inputs + tokens * WIDTH + columns, tl.zeros((TOKENS, DEPTH), inputs.dtype.element_ty)
        for start in range(first - DEPTH, end, DEPTH):
            weight = _load_weights(weights, tile, tl.where(start < first, WIDTH, start), GATED, ROWS, DEPTH)
            mask = (tokens < await_in_loop(num_tokens, start, SM)) & (start + DEPTH + columns < end)
            next_x = tl.load(x_ptrs + (start + DEPTH), mask, 0.0)
            sums, x = tl.dot(weight, tl.trans(x), sums), next_x
        await_inputs(SM)  # it returns at once, but keeps the compiler from moving the epilogue's loads up
    else:
        rows = weight_rows(tile, HEIGHT, GATED, ROWS)[:, None]
        await_inputs(SM)
        for start in range(first, end, DEPTH):
            weight = _load_weights(weights, tile, start, GATED, ROWS, DEPTH)
            if scales_ptr is not None:
                weight = unpack_fp8(weight, scales_ptr, rows, start, SHARING, BLOCKS, tl.float16, SM)
            sums = tl.dot(weight, tl.trans(inputs.load([first_token, start])), sums)
    out_rows, y, mask = tokens * SPLITS + split, tl.trans(sums), tokens < num_tokens
    if scales_ptr is not None:
        y *= load_token_scales(x_scales_ptr + tokens, mask)
    finish(y, tile, bias_ptr, out_ptr, out_rows, mask, add_scale, HEIGHT, GATED, ACTIVATION, ROWS)

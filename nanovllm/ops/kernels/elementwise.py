"""The small kernels that run before and after a matmul."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import to_codes, to_fp16
from nanovllm.ops.kernels.launch import await_inputs, capability, cdiv, launch, power_of_2
from nanovllm.ops.quantize import FP8_BLOCK, MIN_PEAK, TOP_CODE, rows_per_scale, scales_per_row
from nanovllm.ops.tiled import SMALL_SMS
from nanovllm.ops.types import Norm, Residual, Weight

_CHUNK = 1024
_TOP_CODE, _MIN_PEAK = tl.constexpr(TOP_CODE[torch.float8_e4m3fn]), tl.constexpr(MIN_PEAK)


class PendingAdd(NamedTuple):
    """What `Residual.pending` holds: hidden[t] += scale * the sum of token t's terms."""

    terms: Tensor  # [tokens * n, hidden_size]: n in a row for each token, from split-K or from its experts
    scale: float
    shares: Tensor | None = None  # [tokens * n]: a weight for each term


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return normalize(Residual(x), norm)


def normalize(x: Residual, norm: Norm) -> Tensor:
    out = torch.empty_like(x.hidden)
    _launch_add_and_norm(x, norm.weight, norm.eps, out)
    return out


def quantize_tokens(x: Residual, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """norm(x), or x, as FP8 codes and a scale for each token: [tokens, 1]."""
    codes = torch.empty_like(x.hidden, dtype=torch.uint8)
    scales = x.hidden.new_empty(len(codes), 1, dtype=torch.float32)
    gains, eps = norm or (None, 0.0)
    _launch_add_and_norm(x, gains, eps, codes, scales)
    return codes.view(torch.float8_e4m3fn), scales


def flush(x: Residual) -> None:
    if x.pending:
        _launch_add_and_norm(x, None, 0.0, None)


def _launch_add_and_norm(
    x: Residual, gains: Tensor | None, eps: float, out: Tensor | None, out_scales: Tensor | None = None
) -> None:
    """One kernel applies the pending addition, if there is one, and writes norm(x) to `out`, if given."""
    tokens, width = x.hidden.shape
    terms, scale, shares = x.pending or (None, 0.0, None)
    count = 0 if terms is None else len(terms) // tokens
    warps = 8 if count or width > 8192 else 4
    if count > 1 and shares is None and width > 2048:  # split-K leaves few tokens, with much to load for each
        warps = 16 if capability(x.hidden.device) in SMALL_SMS else 32
    launch(
        _add_and_norm, (tokens,), x.hidden, terms, shares, gains, out, out_scales, scale, eps,
        width, power_of_2(width), count, num_warps=warps,
    )  # fmt: skip
    x.pending = None


def silu_product(x: Tensor) -> Tensor:
    """silu(the first half of each row) * its second half."""
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch(_silu_product, (len(x), cdiv(out.shape[1], _CHUNK)), x, out, out.shape[1], _CHUNK)
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """The rows of `gate` may have any stride."""
    out, (tokens, width) = torch.empty_like(x), x.shape
    grid, is_scalar = (tokens, cdiv(width, _CHUNK)), gate.shape[1] == 1
    launch(_sigmoid_gate, grid, x, gate, out, width, gate.stride(0), is_scalar, _CHUNK)
    return out


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if weight.format is None:
        return weight.data
    out = torch.empty_like(weight.data, dtype=dtype)
    grid = cdiv(out.shape[1], FP8_BLOCK), cdiv(len(out), 32)
    codes, sharing = weight.data.view(torch.uint8), (rows_per_scale(weight), scales_per_row(weight))
    launch(_dequantize, grid, codes, weight.scales, out, *out.shape, *sharing, 32, FP8_BLOCK)
    return out


@triton.jit
def _add_and_norm(
    x_ptr, terms_ptr, shares_ptr, gains_ptr, out_ptr, out_scales_ptr, scale, eps,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, COUNT: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    at, real = token * WIDTH + columns, columns < WIDTH
    if gains_ptr is not None:
        gains = tl.load(gains_ptr + columns, real, 0.0)
    await_inputs(SM)
    x = tl.load(x_ptr + at, real, 0.0).to(tl.float32)
    for i in tl.static_range(COUNT):
        term = tl.load(terms_ptr + (token * COUNT + i) * WIDTH + columns, real, 0.0).to(tl.float32)
        if shares_ptr is not None:
            term *= tl.load(shares_ptr + token * COUNT + i)
        x += scale * term
    if COUNT > 0:
        tl.store(x_ptr + at, x, real)
    if gains_ptr is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains
    if out_scales_ptr is not None:
        out_scale = tl.maximum(tl.max(tl.abs(x)), _MIN_PEAK) / _TOP_CODE
        tl.store(out_scales_ptr + token, out_scale)
        x *= 1 / out_scale
        x = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if SM >= 89 else to_codes(x, "e4m3")
    if out_ptr is not None:
        tl.store(out_ptr + at, x, real)


@triton.jit
def _silu_product(x_ptr, out_ptr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    gate = tl.load(x_ptr + 2 * row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x_ptr + (2 * row + 1) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit
def _sigmoid_gate(
    x_ptr, gate_ptr, out_ptr,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, IS_SCALAR: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH, 0.0)
    gate_ptr += row * STRIDE
    gate = tl.load(gate_ptr) if IS_SCALAR else tl.load(gate_ptr + columns, columns < WIDTH, 0.0)
    tl.store(out_ptr + row * WIDTH + columns, x * tl.sigmoid(gate.to(tl.float32)), columns < WIDTH)


@triton.jit
def _dequantize(
    codes_ptr, scales_ptr, out_ptr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS_PER_SCALE: tl.constexpr,
    BLOCKS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    block, rows = tl.program_id(0), (tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = (rows < HEIGHT) & (columns < WIDTH)
    codes = tl.load(codes_ptr + rows * WIDTH + columns, real, 0)
    scales = tl.load(scales_ptr + rows // ROWS_PER_SCALE * BLOCKS + block % BLOCKS, rows < HEIGHT, 0.0)
    await_inputs(SM)
    tl.store(out_ptr + rows * WIDTH + columns, to_fp16(codes, "e4m3", SM).to(tl.float32) * scales, real)

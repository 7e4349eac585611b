"""The small kernels that run before and after a matmul."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.codes import shuffle, to_codes, to_fp16
from nanovllm.ops.kernels.launch import await_inputs, capability, cdiv, indices, launch
from nanovllm.ops.quantize import FP8_BLOCK, MIN_PEAK, TOP_CODE, scale_layout
from nanovllm.ops.tiled import SMALL_SMS
from nanovllm.ops.types import Norm, Residual, Weight

_CHUNK = 1024
_TOP_CODE, _MIN_PEAK = tl.constexpr(TOP_CODE[torch.float8_e4m3fn]), tl.constexpr(MIN_PEAK)
_TOP_STAGED = tl.constexpr(2.0**14)  # near the top of fp16


class PendingAdd(NamedTuple):
    """What `Residual.pending` holds: hidden[t] += scale * the sum of token t's terms."""

    terms: Tensor | None  # [tokens * n, hidden_size]: n in a row for each token, from split-K or its experts
    scale: float = 1.0
    shares: Tensor | None = None  # [tokens * n]: a weight for each term
    replaces: bool = False  # `hidden` has not been written yet, and counts as zero
    norm: Norm | None = None  # of the sum, before it is added
    inner: tuple[Tensor, Norm] | None = None  # before that, the sum becomes inner[0] + inner[1](the sum)
    factor: Tensor | None = None  # one number, which multiplies `hidden` after the addition


def normalize(x: Residual, norm: Norm) -> Tensor:
    out = torch.empty_like(x.hidden)
    _add_then_norm(x, norm, out)
    return out


def quantize_tokens(x: Residual, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """norm(x), or x, as FP8 codes and a scale for each token: [tokens, 1]."""
    codes = torch.empty_like(x.hidden, dtype=torch.uint8)
    scales = x.hidden.new_empty(len(codes), 1, dtype=torch.float32)
    _add_then_norm(x, norm, codes, scales)
    return codes.view(torch.float8_e4m3fn), scales


def stage_tokens(x: Residual, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """The same for a matmul that unpacks FP8 weights, but in fp16. fp32 stays fp32.

    The channels are padded to a multiple of FP8_BLOCK, and shuffled.
    """
    (tokens, width), dtype = x.hidden.shape, torch.float32 if x.hidden.itemsize == 4 else torch.float16
    staged = x.hidden.new_empty(tokens, width + -width % FP8_BLOCK, dtype=dtype)
    scales = x.hidden.new_empty(tokens, 1, dtype=torch.float32)
    _add_then_norm(x, norm, staged, scales)
    return staged, scales


def add_normalized(x: Residual, term: Residual, norm: Norm, scale: Tensor | None = None) -> None:
    """It launches nothing, as a rule. The next norm of x does it, with what is pending in `term` too."""
    flush(x)
    add = term.pending
    if add and add.norm and not add.inner and add.factor is None:
        add = add._replace(inner=(term.hidden, add.norm))
    elif not (add and add.replaces):
        flush(term)
        add = PendingAdd(term.hidden)
    x.pending = add._replace(replaces=False, norm=norm, factor=scale)


def flush(x: Residual) -> None:
    if x.pending:
        _add_then_norm(x, None, None)


def _add_then_norm(x: Residual, norm: Norm | None, out: Tensor | None, scales: Tensor | None = None) -> None:
    """One kernel applies the pending addition, if there is one, and writes norm(x) to `out`, if given."""
    (tokens, width), (gains, eps) = x.hidden.shape, norm or (None, 0.0)
    terms, scale, shares, replaces, sum_norm, inner, factor = x.pending or PendingAdd(None)
    base, inner_norm = inner or (None, None)
    count = 0 if terms is None else len(terms) // tokens
    warps = 8 if count or width > 8192 else 4
    if count > 1 and shares is None and width > 2048:  # split-K leaves few tokens, with much to load for each
        warps = 16 if capability(x.hidden.device) in SMALL_SMS else 32
    launch(
        _add_and_norm, (tokens,), x.hidden, terms, shares, gains, out, scales, scale, eps,
        *(sum_norm or (None, None)), base, *(inner_norm or (None, None)), factor,
        width, width if out is None else out.shape[1], count, replaces, num_warps=warps,
    )  # fmt: skip
    x.pending = None


def look_up(table: Tensor, token_ids: Tensor) -> Tensor:
    """A kernel can read the host's pinned memory, so only these rows cross the bus, and no copy is queued."""
    out = token_ids.new_empty(len(token_ids), width := table.shape[1], dtype=table.dtype)
    launch(_look_up, (len(out), cdiv(width, _CHUNK)), out, table, token_ids, width, _CHUNK)
    return out


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(weight.data, dtype=dtype)
    grid = cdiv(out.shape[1], FP8_BLOCK), cdiv(len(out), 32)
    codes = weight.data.view(torch.uint8)
    launch(_dequantize, grid, codes, weight.scales, out, *out.shape, *scale_layout(weight), 32, FP8_BLOCK)
    return out


@triton.jit
def _rms_norm(x, gains, eps, WIDTH: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains


@triton.jit
def _add_and_norm(
    x_ptr, terms_ptr, shares_ptr, gains_ptr, out_ptr, out_scales_ptr, scale, eps,
    sum_gains_ptr, sum_eps, base_ptr, inner_gains_ptr, inner_eps, factor_ptr, WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr, COUNT: tl.constexpr, REPLACES: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), indices(OUT_WIDTH)
    at, real = token * WIDTH + columns, columns < WIDTH
    if gains_ptr is not None:
        gains = tl.load(gains_ptr + columns, real, 0.0)
    if sum_gains_ptr is not None:
        sum_gains = tl.load(sum_gains_ptr + columns, real, 0.0)
        factor = 1.0 if factor_ptr is None else tl.load(factor_ptr)
    if base_ptr is not None:
        inner_gains = tl.load(inner_gains_ptr + columns, real, 0.0)
    await_inputs(SM)
    zeros = tl.zeros(columns.shape, tl.float32)
    hidden = zeros if REPLACES else tl.load(x_ptr + at, real, 0.0).to(tl.float32)
    if base_ptr is not None:
        base = tl.load(base_ptr + at, real, 0.0)
    x = hidden if sum_gains_ptr is None else zeros
    for i in tl.static_range(COUNT):
        term = tl.load(terms_ptr + (token * COUNT + i) * WIDTH + columns, real, 0.0).to(tl.float32)
        if shares_ptr is not None:
            term *= tl.load(shares_ptr + token * COUNT + i)
        x += scale * term
    if base_ptr is not None:
        x = base + _rms_norm(x, inner_gains, inner_eps, WIDTH)
    if sum_gains_ptr is not None:
        x = (hidden + _rms_norm(x, sum_gains, sum_eps, WIDTH)) * factor
    if COUNT > 0:
        tl.store(x_ptr + at, x, real)
    if gains_ptr is not None:
        x = _rms_norm(x, gains, eps, WIDTH)
    if out_scales_ptr is not None:
        IS_CODES: tl.constexpr = out_ptr.dtype.element_ty.is_uint8()
        out_scale = tl.maximum(tl.max(tl.abs(x)), _MIN_PEAK) / (_TOP_CODE if IS_CODES else _TOP_STAGED)
        tl.store(out_scales_ptr + token, out_scale)
        x *= 1 / out_scale
        if IS_CODES:
            x = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if SM >= 89 else to_codes(x, "e4m3")
        else:
            x = tl.ravel(shuffle(x.to(out_ptr.dtype.element_ty)[None, :]))
    if out_ptr is not None:
        tl.store(out_ptr + token * OUT_WIDTH + columns, x, columns < OUT_WIDTH)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def _look_up(out_ptr, table_ptr, ids_ptr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    values = tl.load(table_ptr + tl.load(ids_ptr + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out_ptr + row * WIDTH + columns, values, columns < WIDTH)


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

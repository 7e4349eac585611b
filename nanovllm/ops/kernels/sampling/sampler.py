"""Gumbel-max sampling with exact top-k, top-p and min-p, and no sort.

The filters become one cutoff for each row: logits below it are dropped. The sample is then the argmax of
logit + temperature * noise, first in each chunk of the vocabulary and then across the chunks.
`ReferenceOps.sample` is the same computation in plain PyTorch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.launch import await_inputs, cdiv, indices, launch, power_of_2
from nanovllm.ops.types import SamplingTensors

_CHUNK = 2048
_LANES = 4096
_INF = tl.constexpr(float("inf"))
# The noise is bounded, so a logit more than _MAX_GAP * temperature below the best is never sampled.
_MAX_GAP = tl.constexpr(40.0)


def sample(logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
    (rows, vocab), cutoffs = logits.shape, find_cutoffs(logits, sampling) if filtered else None
    chunks = cdiv(vocab, _CHUNK)
    scores = logits.new_empty(rows, chunks, dtype=torch.float32)
    best_ids = logits.new_empty(rows, chunks, dtype=torch.int32)
    ids = logits.new_empty(rows, dtype=torch.int32)
    noise = sampling.temperature, sampling.noise_a, sampling.noise_b
    launch(_best_of_chunk, (rows, chunks), logits, *noise, cutoffs, scores, best_ids, vocab, _CHUNK)
    launch(_best_of_row, (rows,), scores, best_ids, ids, chunks, num_warps=1)
    return ids


def find_cutoffs(logits: Tensor, sampling: SamplingTensors) -> Tensor:
    """For each row, the lowest logit that its filters keep."""
    rows, vocab = logits.shape
    cutoffs, lanes = logits.new_empty(rows, dtype=torch.float32), min(_LANES, power_of_2(vocab))
    # A program reads its row many times. With 32 warps an SM runs only one, so the rows fit the L2 cache.
    launch(_find_cutoff, (rows,), logits, *sampling[:4], cutoffs, vocab, lanes, num_warps=32)
    return cutoffs


@triton.jit
def exact_sum(x):
    """For a sum from 0 to 2**23. It adds integers, so the order of the terms cannot change a bit."""
    return tl.sum((x * 2.0**40).to(tl.int64)).to(tl.float32) * 2.0**-40


@triton.jit
def load_logits(row_ptr, ids, VOCAB: tl.constexpr):
    return tl.load(row_ptr + ids, ids < VOCAB, -_INF).to(tl.float32)


@triton.jit
def _count_or_mass(
    row_ptr, pivot, best, temperature, VOCAB: tl.constexpr, LANES: tl.constexpr, BY_MASS: tl.constexpr
):
    """The count or mass of the logits at or above `pivot`, and the nearest logit on each side of it.

    Mass is unnormalized probability: the sum of exp((logit - best) / temperature).
    """
    weight = tl.zeros((LANES,), tl.float32)
    above, below = tl.full((LANES,), _INF, tl.float32), tl.full((LANES,), -_INF, tl.float32)
    rate = 1.4426950408889634 / temperature
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
        x = load_logits(row_ptr, start + tl.arange(0, LANES), VOCAB)
        kept = x >= pivot
        weight += tl.where(kept, tl.exp2((x - best) * rate) if BY_MASS else 1.0, 0.0)
        above = tl.where(kept, tl.minimum(above, x), above)
        below = tl.where(kept, below, tl.maximum(below, x))
    return exact_sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    row_ptr, low, goal, best, temperature, VOCAB: tl.constexpr, LANES: tl.constexpr, BY_MASS: tl.constexpr
):
    """The highest cutoff, from `low` up, that keeps a count or mass of `goal`.

    Each pass moves a bound to a logit that occurs in the row, so a few passes find the exact cutoff.
    """
    high = best
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _count_or_mass(row_ptr, pivot, best, temperature, VOCAB, LANES, BY_MASS)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return tl.minimum(low, best)


@triton.jit
def _find_cutoff(
    logits_ptr, temperature_ptr, top_p_ptr, min_p_ptr, top_k_ptr, cutoffs_ptr,
    VOCAB: tl.constexpr, LANES: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * VOCAB
    await_inputs(SM)
    temperature, top_k = tl.load(temperature_ptr + row), tl.load(top_k_ptr + row)
    top_p, min_p = tl.load(top_p_ptr + row), tl.load(min_p_ptr + row)
    cutoff = tl.full((), -_INF, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        lane_best = tl.full((LANES,), -_INF, tl.float32)
        for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):
            lane_best = tl.maximum(lane_best, load_logits(row_ptr, start + tl.arange(0, LANES), VOCAB))
        best = tl.max(lane_best)
        cutoff = best - _MAX_GAP * temperature
        if top_k > 0:
            # If the maxima of k lanes reach a value, then at least k logits do. That gives a close lower
            # bound for the cutoff without reading the row again.
            high = best
            for _ in range(10):
                pivot = 0.5 * cutoff + 0.5 * high
                enough = tl.sum((lane_best >= pivot).to(tl.int32)) >= top_k
                cutoff, high = tl.where(enough, pivot, cutoff), tl.where(enough, high, pivot)
            cutoff = _bisect(row_ptr, cutoff, top_k, best, temperature, VOCAB, LANES, False)
        if top_p < 1:
            mass, _above, _below = _count_or_mass(row_ptr, cutoff, best, temperature, VOCAB, LANES, True)
            # A lower bound for the cutoff: even VOCAB logits just below it have less mass than top-p drops.
            cutoff = tl.maximum(cutoff, best + temperature * tl.log((1 - top_p) * mass / VOCAB))
            cutoff = _bisect(row_ptr, cutoff, top_p * mass, best, temperature, VOCAB, LANES, True)
        if min_p > 0:
            cutoff = tl.minimum(tl.maximum(cutoff, best + temperature * tl.log(min_p)), best)
    tl.store(cutoffs_ptr + row, cutoff)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _log(x, SM: tl.constexpr):
    """The hardware's logarithm is accurate to 2**-22, and takes one instruction where tl.log takes twenty."""
    if SM == 0:
        log2 = tl.log2(x)
    else:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return 0.6931471805599453 * log2


@triton.jit
def _gumbel_noise(ids, a, b, SM: tl.constexpr):
    bits = _scramble(_scramble((ids + a).to(tl.uint32)) ^ b.to(tl.uint32))
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # For small u, 1 - u loses precision, so -log(1 - u) is computed by its Taylor series.
    return -_log(tl.where(u < 2.0**-6, u * (1 + u * (1 / 2 + u * (1 / 3))), -_log(1 - u, SM)), SM)


@triton.jit
def _best_of_chunk(
    logits_ptr, temperature_ptr, noise_a_ptr, noise_b_ptr, cutoffs_ptr, scores_ptr, best_ids_ptr,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    x, temperature = load_logits(logits_ptr + row * VOCAB, ids, VOCAB), tl.load(temperature_ptr + row)
    x = tl.where(x < _INF, x, _INF)  # NaN becomes infinity, for which _best_of_row returns the id -1
    needs_noise = temperature > 0
    if cutoffs_ptr is not None:
        x = tl.where(x < tl.load(cutoffs_ptr + row), -_INF, x)
        needs_noise &= tl.max(x) > -_INF
    if needs_noise:
        x += temperature * _gumbel_noise(ids, tl.load(noise_a_ptr + row), tl.load(noise_b_ptr + row), SM)
    score = tl.max(x)
    tl.store(scores_ptr + row * tl.num_programs(1) + chunk, score)
    tl.store(best_ids_ptr + row * tl.num_programs(1) + chunk, tl.min(tl.where(x == score, ids, VOCAB - 1)))


@triton.jit
def _best_of_row(scores_ptr, best_ids_ptr, ids_ptr, CHUNKS: tl.constexpr, SM: tl.constexpr):
    row, chunks = tl.program_id(0).to(tl.int64), indices(CHUNKS)
    await_inputs(SM)
    scores = tl.load(scores_ptr + row * CHUNKS + chunks, chunks < CHUNKS, -_INF)
    best_ids = tl.load(best_ids_ptr + row * CHUNKS + chunks, chunks < CHUNKS, 2**31 - 1)
    best = tl.max(scores)
    tl.store(ids_ptr + row, tl.where(best < _INF, tl.min(tl.where(scores == best, best_ids, 2**31 - 1)), -1))

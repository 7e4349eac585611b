"""Edits of logits, and log-probabilities. ops/edits.py says what the two functions compute.

Each sample's work is read from tensors, so one CUDA graph serves any mix of requests.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.edits import GRAPH_ALTERNATIVES, Edits, EditTables, LogprobTensors
from nanovllm.ops.kernels.launch import await_inputs, cdiv, indices, launch
from nanovllm.ops.kernels.sampling.sampler import exact_sum, find_cutoffs, load_logits
from nanovllm.ops.types import SamplingTensors

_CHUNK = 4096  # of the vocabulary
_TILE = 1024  # of a list of token ids
_INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)


def edit_logits(logits: Tensor, edits: Edits, tables: EditTables) -> Tensor:
    (rows, vocab), words = logits.shape, tables.masks.shape[1]
    out = torch.empty_like(logits, dtype=torch.float32)
    seen = logits.new_empty(rows, words, dtype=torch.int32)  # a bit for each token
    launch(_copy_and_mask, (rows, cdiv(vocab, _CHUNK)), logits, edits.mask, tables.masks, out, vocab, _CHUNK)
    launch(
        _bias_and_penalize, (rows,),
        out, seen, *edits[:-1], tables.biases, tables.block_tables, tables.token_ids,
        tables.block_tables.shape[1], tables.token_ids.shape[1], vocab, _TILE, num_warps=8,
    )  # fmt: skip
    return out


def logprobs(
    logits: Tensor, ids: Tensor, counts: Tensor, sampling: SamplingTensors | None, out: LogprobTensors
) -> None:
    (rows, vocab), columns = logits.shape, out.ids.shape[1]
    distribution = (sampling.temperature, find_cutoffs(logits, sampling)) if sampling else (None, None)
    chunks = cdiv(vocab, _CHUNK)
    maxima, sums = (logits.new_empty(rows, chunks, dtype=torch.float32) for _ in range(2))
    above = logits.new_empty(rows, chunks, dtype=torch.int32)
    shared = logits, ids, counts, *distribution, maxima, sums, above
    launch(_reduce_chunk, (rows, chunks), *shared, vocab, _CHUNK)
    if columns - 1 > GRAPH_ALTERNATIVES:  # our kernel finds them one by one, which suits only a few
        out.ids[:, 1:] = logits.topk(columns - 1).indices
    else:
        launch(_find_top, (rows,), logits, counts, maxima, out.ids, columns, vocab, _CHUNK)
    launch(_write_logprobs, (rows, cdiv(columns, 32)), *shared, *out, columns, vocab, chunks, 32, num_warps=1)


@triton.jit
def _copy_and_mask(
    logits_ptr, mask_ptr, masks_ptr, out_ptr, VOCAB: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr
):
    """A barred token's logit becomes -infinity, which no bias or penalty changes. So masks may go first."""
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    row = tl.program_id(0).to(tl.int64)
    words = tl.program_id(1) * (CHUNK // 32) + tl.arange(0, CHUNK // 32)[:, None]
    bits = tl.arange(0, 32)[None, :]
    ids = words * 32 + bits
    await_inputs(SM)
    x, mask = load_logits(logits_ptr + row * VOCAB, ids, VOCAB), tl.load(mask_ptr + row)
    allowed = tl.load(masks_ptr + (mask - 1) * WORDS + words, words < tl.where(mask > 0, WORDS, 0), -1)
    tl.store(out_ptr + row * VOCAB + ids, tl.where(((allowed >> bits) & 1) != 0, x, -_INF), ids < VOCAB)


@triton.jit
def _past_tokens(table_ptr, token_ids_ptr, start, end, BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The ids of a request's tokens from position `start` on, and which of them are before `end`."""
    positions = start + tl.arange(0, TILE)
    valid = positions < end
    blocks = tl.load(table_ptr + positions // BLOCK_SIZE, valid, 0).to(tl.int64)
    return tl.load(token_ids_ptr + blocks * BLOCK_SIZE + positions % BLOCK_SIZE, valid, 0), valid


@triton.jit
def _penalize_once(x_ptr, seen_ptr, ids, valid, repetition, presence):
    """An id may occur many times. Only the thread that sets its bit in `seen` changes its logit."""
    bit = 1 << (ids % 32)
    is_first = valid & ((tl.atomic_or(seen_ptr + ids // 32, bit, valid, sem="relaxed") & bit) == 0)
    x = tl.load(x_ptr + ids, is_first, 0.0)
    tl.store(x_ptr + ids, tl.where(x > 0, x / repetition, x * repetition) - presence, is_first)


@triton.jit(do_not_specialize=["table_width"])
def _bias_and_penalize(
    x_ptr, seen_ptr, first_bias_ptr, num_biases_ptr, row_ptr, length_ptr, prompt_length_ptr,
    repetition_ptr, presence_ptr, frequency_ptr, biases_ptr, tables_ptr, token_ids_ptr,
    table_width, BLOCK_SIZE: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Its cost follows the context's length, not the vocabulary's. A barrier ends each stage's writes."""
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    sample, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    x_ptr += sample * VOCAB
    seen_ptr += sample * WORDS
    await_inputs(SM)
    first_bias, num_biases = tl.load(first_bias_ptr + sample), tl.load(num_biases_ptr + sample)
    for start in range(0, num_biases, TILE):
        entries_ptr, has_bias = biases_ptr + 2 * (first_bias + start + lanes), start + lanes < num_biases
        biased_ptr = x_ptr + tl.load(entries_ptr, has_bias, 0)
        bias = tl.load(entries_ptr + 1, has_bias, 0).to(tl.float32, bitcast=True)
        tl.store(biased_ptr, tl.load(biased_ptr, has_bias, 0.0) + bias, has_bias)

    length = tl.load(length_ptr + sample)
    if length > 0:
        prompt_length, repetition = tl.load(prompt_length_ptr + sample), tl.load(repetition_ptr + sample)
        presence, frequency = tl.load(presence_ptr + sample), tl.load(frequency_ptr + sample)
        table_ptr = tables_ptr + tl.load(row_ptr + sample).to(tl.int64) * table_width
        for start in range(0, WORDS, TILE):
            tl.store(seen_ptr + start + lanes, 0, start + lanes < WORDS)
        tl.debug_barrier()
        # Generated tokens go first, because they get the presence penalty too.
        for start in range(prompt_length, length, TILE):
            ids, valid = _past_tokens(table_ptr, token_ids_ptr, start, length, BLOCK_SIZE, TILE)
            _penalize_once(x_ptr, seen_ptr, ids, valid, repetition, presence)
        tl.debug_barrier()
        for start in range(0, tl.where(repetition != 1, prompt_length, 0), TILE):
            ids, valid = _past_tokens(table_ptr, token_ids_ptr, start, prompt_length, BLOCK_SIZE, TILE)
            _penalize_once(x_ptr, seen_ptr, ids, valid, repetition, 0.0)
        # All additions to a logit are of the same number, so their order cannot change the result.
        for start in range(prompt_length, tl.where(frequency != 0, length, 0), TILE):
            ids, valid = _past_tokens(table_ptr, token_ids_ptr, start, length, BLOCK_SIZE, TILE)
            tl.atomic_add(x_ptr + ids, -frequency, valid, sem="relaxed")


@triton.jit
def _distribution(temperature_ptr, cutoffs_ptr, row):
    """1 / the temperature, and the lowest logit that is kept."""
    scale, cutoff = 1.0, -_INF
    if temperature_ptr is not None:
        temperature = tl.load(temperature_ptr + row)
        scale, cutoff = 1 / tl.where(temperature > 0, temperature, 1.0), tl.load(cutoffs_ptr + row)
    return scale, cutoff


@triton.jit
def _reduce_chunk(
    logits_ptr, ids_ptr, counts_ptr, temperature_ptr, cutoffs_ptr, maxima_ptr, sums_ptr, above_ptr,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The chunk's largest logit, the sum of exp(logit - largest), and how many beat the token's own."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row_ptr, at = logits_ptr + row * VOCAB, row * tl.num_programs(1) + chunk
    await_inputs(SM)
    if tl.load(counts_ptr + row) > 0:
        x = load_logits(row_ptr, chunk * CHUNK + tl.arange(0, CHUNK), VOCAB)
        own = tl.load(row_ptr + tl.maximum(tl.load(ids_ptr + row), 0)).to(tl.float32)
        scale, cutoff = _distribution(temperature_ptr, cutoffs_ptr, row)
        x = tl.where(x < _INF, x, _INF)  # NaN becomes infinity, so that none of the row's results is finite
        if cutoffs_ptr is not None:
            x = tl.where(x < cutoff, -_INF, x)
        largest = tl.max(x)
        tl.store(maxima_ptr + at, largest)
        shift = tl.where(largest > -_INF, largest, 0.0)
        tl.store(sums_ptr + at, exact_sum(tl.exp2((x - shift) * (scale * _LOG2_E))))
        tl.store(above_ptr + at, tl.sum((x > own).to(tl.int32)))


@triton.jit(do_not_specialize=["columns"])
def _find_top(
    logits_ptr, counts_ptr, maxima_ptr, out_ids_ptr, columns,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The next best token is in the chunk with the largest maximum, so only that chunk is read again.

    Among equal logits the lowest id goes first, as in greedy decoding. When no token is left, the id is -1.
    """
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, chunks = tl.program_id(0).to(tl.int64), indices(CHUNKS)
    await_inputs(SM)
    maxima = tl.load(maxima_ptr + row * CHUNKS + chunks, chunks < CHUNKS, -_INF)
    last, last_id = tl.full((), _INF, tl.float32), tl.full((), -1, tl.int32)
    for column in range(1, tl.load(counts_ptr + row)):
        best = tl.max(maxima)
        chunk = tl.min(tl.where(maxima == best, chunks, CHUNKS - 1))
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        x = load_logits(logits_ptr + row * VOCAB, ids, VOCAB)
        last_id = tl.min(tl.where((x == best) & (ids > tl.where(best < last, -1, last_id)), ids, VOCAB - 1))
        last = best
        tl.store(out_ids_ptr + row * columns + column, tl.where(best > -_INF, last_id, -1))
        rest = tl.max(tl.where((x < best) | ((x == best) & (ids > last_id)), x, -_INF))
        maxima = tl.where(chunks == chunk, rest, maxima)


@triton.jit(do_not_specialize=["columns"])
def _write_logprobs(
    logits_ptr, ids_ptr, counts_ptr, temperature_ptr, cutoffs_ptr, maxima_ptr, sums_ptr, above_ptr,
    out_values_ptr, out_ids_ptr, columns,
    VOCAB: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row, chunks = tl.program_id(0).to(tl.int64), indices(CHUNKS)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(SM)
    count = tl.load(counts_ptr + row)
    if count > 0:
        at, is_chunk = row * CHUNKS + chunks, chunks < CHUNKS
        scale, cutoff = _distribution(temperature_ptr, cutoffs_ptr, row)
        maxima = tl.load(maxima_ptr + at, is_chunk, -_INF)
        best = tl.max(maxima)
        sums = tl.load(sums_ptr + at, is_chunk, 0.0)
        total = exact_sum(sums * tl.exp2((maxima - best) * (scale * _LOG2_E)))

        ids = tl.load(out_ids_ptr + row * columns + column, (column > 0) & (column < count), -1)
        ids = tl.where(column == 0, tl.load(ids_ptr + row), ids)
        x = tl.load(logits_ptr + row * VOCAB + ids, ids >= 0, -_INF).to(tl.float32)
        values = tl.where(x < cutoff, -_INF, (x - best) * scale - tl.log(total))
        tl.store(out_values_ptr + row * columns + column, values, column < count)
        rank = 1 + tl.sum(tl.load(above_ptr + at, is_chunk, 0))
        tl.store(out_ids_ptr + row * columns + column, rank, column == 0)

"""Cuts a step's chunks into segments for the recurrent layers. `Segments` in ops/deltanet.py defines them."""

import numpy as np

from nanovllm.ops.deltanet import SEGMENT, Segments
from nanovllm.step import StepPlan


def cut_segments(plan: StepPlan, chunks: np.ndarray) -> Segments:
    """`chunks` is as in `Batch`, with no padding."""
    rows, counts = chunks[:, 0], chunks[:, 2]
    sources, chunk_of = rows.copy(), {}  # each row's first chunk
    if plan.restored_states or plan.saved_states:
        chunk_of = dict(zip(reversed(plan.rows), reversed(range(len(chunks)))))
    for row, copy in plan.restored_states:
        sources[chunk_of[row]] = copy
    runs = np.zeros((len(chunks), 5), np.int32)  # each chunk as a run of its own
    runs[:, 0], runs[:, 1:3] = np.arange(len(chunks)), 1
    # For each longer chunk, the offsets at which a segment must start, and their copies.
    cuts = {chunk: {0: 0} for chunk in np.flatnonzero(counts > 1).tolist()}
    for row, position, copy in plan.saved_states:
        if (chunk := chunk_of[row]) in cuts:
            cuts[chunk][position - plan.starts[chunk]] = copy
        else:
            runs[chunk, 3:] = copy, position
    is_decode = counts == 1
    if np.count_nonzero(is_drafted := rows[1:] == rows[:-1]):  # those join their row's first chunk
        is_decode[1:] &= ~is_drafted
        firsts = np.flatnonzero(np.append(True, ~is_drafted))
        runs[firsts, 1] = np.diff(firsts, append=len(rows))

    prefill: list[tuple[int, int, int, int]] = []
    scans = []
    for chunk, copies in cuts.items():
        first, starts = len(prefill), sorted(copies)
        for start, end in zip(starts, [*starts[1:], plan.counts[chunk]]):
            offsets = range(start, end, SEGMENT)
            prefill += [(chunk, at, min(SEGMENT, end - at), copies.get(at, 0)) for at in offsets]
        scans.append((first, len(prefill) - first))
    return Segments(
        sources,
        decode=runs[is_decode],
        prefill=np.array(prefill, np.int32).reshape(-1, 4),
        scans=np.array(scans, np.int32).reshape(-1, 2),
    )


def segment_capacity(num_tokens: int, max_num_chunks: int, mixed: bool) -> Segments:
    """The length of each array in a CUDA graph. A rare step that needs more runs eagerly."""
    chunks = min(num_tokens, max_num_chunks)
    scans = min(chunks, 8 + num_tokens // 32) if mixed else 0
    # A chunk's last segment is short, and each copy cuts one more. A lone prompt has up to a dozen copies.
    prefill = min(num_tokens // SEGMENT + 2 * scans + 12, num_tokens) if mixed else 0
    return Segments(sources=chunks, decode=chunks, prefill=prefill, scans=scans)

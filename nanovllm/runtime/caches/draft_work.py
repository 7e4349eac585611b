"""Fills a step's `DraftWork`, which ops/drafts.py defines."""

import numpy as np

from nanovllm.step import StepPlan


def describe_chunks(plan: StepPlan, chunks: np.ndarray) -> np.ndarray:
    """`DraftWork.chunks`. `chunks` is as in `Batch`, with no padding."""
    rows, firsts, _, lengths = chunks.T
    indices, work = np.arange(len(rows)), np.zeros((len(rows), 4), np.int32)
    depths = indices - np.maximum.accumulate(indices * _starts_a_row(rows))
    work[:, 0] = (1 + depths) * (np.frombuffer(plan.token_ids, np.int32)[firsts] < 0)
    work[plan.sampled, 1] = 1 + indices[: len(plan.sampled)]
    work[:, 2] = lengths - 1
    if plan.drafting:
        drafting = {row for row, _ in plan.drafting}
        work[:, 3] = [row in drafting for row in plan.rows]
    return work


def link_tokens(plan: StepPlan, chunks: np.ndarray) -> np.ndarray:
    """`DraftWork.links`, [tokens, 3]. Each entry is 1 + the token's row, or 0 if the statement is false.

    0. The head stores keys and values at the position before this token. It does not for a request's first
       token in its row: either there is no such position, or it is in the prefix cache.
    1. The main model's output at that position is from an earlier step, and not the one before in this step.
    2. This token's output is kept for a later step. `accept` overwrites it if the token samples.
    """
    rows, firsts, counts, _ = chunks.T
    links, own = np.zeros((len(plan.token_ids), 3), np.int32), _starts_a_row(rows)
    links[:, 0] = (1 + rows).repeat(counts)
    links[firsts[own], 1] = links[(firsts + counts - 1)[own], 2] = 1 + rows[own]
    if plan.admitted:
        links[firsts[np.isin(rows, [admission.row for admission in plan.admitted])], 0] = 0
    return links


def _starts_a_row(rows: np.ndarray) -> np.ndarray:
    starts = np.ones(len(rows), bool)
    starts[1:] = rows[1:] != rows[:-1]
    return starts

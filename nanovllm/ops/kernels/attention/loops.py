"""Chooses how the attention kernel loops over its context, for each kind of tile and each card."""

from typing import NamedTuple

from nanovllm.ops.tiled import PREFILL_ROWS, SHARED_ROWS


class LoopConfig(NamedTuple):
    """How a program loops over its context."""

    step: int  # positions in each iteration
    warps: int
    stages: int  # of Triton's pipeline, which loads keys and values stages - 1 steps ahead
    registers: int | None = None  # the most that a thread may use
    rows: int | None = None  # if a tile's rows are divided among several programs: those of each


def choose_loop(
    rows: int, head_dim: int, few_tokens: bool, fixed: bool, q_itemsize: int, kv_itemsize: int, sm: int
) -> LoopConfig:
    """SM90 has 227 KB of shared memory for a program; all other cards are held to SM86's 99 KB.

    `fixed` is for prefill tiles whose dtype has room for a fixed highest score, even if a window needs none.
    """
    if q_itemsize == 4:
        return LoopConfig(16, max(rows // 16, 4), 1)
    if fixed and sm == 90:  # longer steps would spill registers, and each matmul would wait for the last
        return LoopConfig(64 if head_dim <= 64 else 32, 8, 4, 128 if head_dim <= 128 else None)
    if head_dim > 256:  # the sums of 128 such rows would take all of an SM's registers
        if sm not in (0, 90):
            return LoopConfig(16, 8 if rows > 16 else 4, 2, rows=min(rows, 32))
        if rows >= SHARED_ROWS and kv_itemsize == 2:
            return LoopConfig(32, 8, 2, rows=64)
        return LoopConfig(32, 8, 3, rows=min(rows, 32))
    if head_dim > 128:  # twice the registers and shared memory of those below
        if rows >= SHARED_ROWS:
            return LoopConfig(64 if sm == 90 else 16, rows // 16, 2)
        if few_tokens and kv_itemsize == 2 and sm == 90:
            return LoopConfig(32, 4, 3)
        return LoopConfig(64 if few_tokens else 32, 4, 2)
    if rows == PREFILL_ROWS and kv_itemsize == 2 and sm == 90:
        return LoopConfig(64, 8, 2, 128)  # two programs fit on an SM, and fill each other's waits
    if rows >= SHARED_ROWS:
        return LoopConfig(64, rows // 16, 3 if sm == 90 else 2)
    if kv_itemsize == 1:
        return LoopConfig(64, 2, 3) if few_tokens else LoopConfig(32, 1, 3)
    if rows == 16 and not few_tokens and sm == 90:
        return LoopConfig(32, 2, 3)
    # With 128 registers, four programs fit on an SM. Few tokens have short ranges, which suit shorter steps.
    registers = 128 if rows == 16 else None
    return LoopConfig(32, 4, 3, registers) if few_tokens else LoopConfig(64, 4, 2, registers)

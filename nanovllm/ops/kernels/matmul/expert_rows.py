"""Tells a program of a grouped matmul which expert and which tokens are its own."""

import triton
import triton.language as tl


@triton.jit
def expert_rows(
    token_tile, counts_ptr, members_ptr, num_tokens,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Token tiles are numbered through all experts in order. Returns this one's expert, rows and their mask.

    The grid is an upper bound. For a tile beyond the last, the expert is EXPERTS or more.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    counts = tl.load(counts_ptr + experts, experts < EXPERTS, 0)
    num_tiles = tl.cdiv(counts, TOKENS)
    is_before = tl.cumsum(num_tiles) <= token_tile
    expert = tl.sum(is_before.to(tl.int64))
    indices = (token_tile - tl.sum(tl.where(is_before, num_tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    mask = indices < tl.load(counts_ptr + expert, expert < EXPERTS, 0)
    return expert, tl.load(members_ptr + expert * num_tokens + indices, mask, 0), mask

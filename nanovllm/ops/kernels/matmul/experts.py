"""A mixture of experts that fits in a CUDA graph: its shapes are fixed, and the host reads nothing back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.launch import await_inputs, indices, launch
from nanovllm.ops.kernels.matmul import dispatch
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.types import Experts, Norm, Residual, Weight


def run_experts(
    x: Tensor, norm: Norm | None, router_logits: Tensor, experts: Experts, grouped: bool
) -> tuple[Tensor, Tensor]:
    """The result of each token's each expert, and its share. Token t's choice j is row t * top_k + j.

    If `grouped`, the router lists the rows that chose each expert, so that one matmul serves all experts.
    Otherwise each row is a matrix-vector product of its own.
    """
    (num_tokens, hidden), top_k, num_experts = x.shape, experts.top_k, len(experts.down.data)
    shares = x.new_empty(num_tokens * top_k, dtype=torch.float32)
    inner, outer = x.new_empty(len(shares), experts.gate_up.shape[1] // 2), x.new_empty(len(shares), hidden)
    chosen = counts = members = None
    if grouped:
        counts = x.new_empty(num_experts, dtype=torch.int32)
        launch(_clear, (1,), counts, num_experts, num_warps=1)
        members = x.new_empty(num_experts, num_tokens, dtype=torch.int32)
    else:
        chosen = x.new_empty(len(shares), dtype=torch.int32)
    launch(
        _route, (num_tokens,), router_logits, experts.choice_bias, experts.expert_scales,
        shares, chosen, counts, members, num_experts, top_k, experts.renormalize, num_warps=1,
    )  # fmt: skip

    def multiply(out: Tensor, inputs: Tensor, weight: Weight, norm: Norm | None, gated: bool) -> None:
        if grouped:
            tile = dispatch.expert_tile(x, experts, weight)
        else:
            tile = dispatch.one_token_tile(inputs, weight, top_k * weight.shape[1])
        dispatch.run(Matmul(out, Residual(inputs), weight, tile, norm, gated, None, chosen, counts, members))

    multiply(inner, x, experts.gate_up, norm, gated=True)
    multiply(outer, inner, experts.down, None, gated=False)
    return outer, shares


@triton.jit
def _clear(counts_ptr, EXPERTS: tl.constexpr, SM: tl.constexpr):
    """torch.zeros would be a memset, which overlaps with no kernel. That leaves the GPU idle for 6 µs."""
    await_inputs(SM)
    tl.store(counts_ptr + indices(EXPERTS), 0, indices(EXPERTS) < EXPERTS)


@triton.jit
def _route(
    logits_ptr, bias_ptr, scales_ptr, shares_ptr, chosen_ptr, counts_ptr, members_ptr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    token, experts, picks = tl.program_id(0), indices(EXPERTS), indices(TOP_K)
    await_inputs(SM)
    logits = tl.load(logits_ptr + token.to(tl.int64) * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    logits = logits.to(tl.float32)
    highest = tl.max(logits)
    total = tl.sum(tl.exp(logits - highest))
    if bias_ptr is not None:
        scores = tl.sigmoid(logits)
        logits = scores + tl.load(bias_ptr + experts, experts < EXPERTS, 0.0)
    # Even if its logits are NaN, a token must choose TOP_K different experts that exist.
    left = tl.where(experts < EXPERTS, tl.where(logits > -1e38, logits, -1e38), float("-inf"))
    shares, chosen = tl.zeros(picks.shape, tl.float32), tl.zeros(picks.shape, tl.int32)
    for pick in tl.static_range(TOP_K):
        best, expert = tl.max(left, 0, return_indices=True)
        if bias_ptr is None:
            share = tl.exp(best - highest) / total
        else:
            share = tl.sum(tl.where(experts == expert, scores, 0.0))
        shares = tl.where(picks == pick, share, shares)
        chosen = tl.where(picks == pick, expert, chosen)
        left = tl.where(experts == expert, float("-inf"), left)
    if RENORMALIZE:
        shares /= tl.sum(shares)
    choices, real = token * TOP_K + picks, picks < TOP_K
    if scales_ptr is not None:
        shares *= tl.load(scales_ptr + chosen)
    tl.store(shares_ptr + choices, shares, real)
    if chosen_ptr is not None:
        tl.store(chosen_ptr + choices, chosen, real)
    else:  # the order within an expert's list varies from run to run, but no result depends on it
        places = tl.atomic_add(counts_ptr + chosen, 1, real, sem="relaxed")
        tl.store(members_ptr + chosen.to(tl.int64) * tl.num_programs(0) + places, choices, real)

"""A mixture of experts that fits in a CUDA graph: its shapes are fixed, and the host reads nothing back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.elementwise import PendingAdd, flush, normalize
from nanovllm.ops.kernels.launch import await_inputs, launch, power_of_2
from nanovllm.ops.kernels.matmul import w8a8
from nanovllm.ops.kernels.matmul.dispatch import family_of
from nanovllm.ops.kernels.matmul.linear import linear, norm_linear
from nanovllm.ops.quantize import rounds_inputs
from nanovllm.ops.types import Experts, Norm, Residual


def add_experts(x: Residual, inputs: Tensor, experts: Experts, scale: float) -> None:
    logits = linear(inputs.to(experts.router.data.dtype), experts.router)
    flush(x)
    # No two choices of one token share an expert, so a single token has nothing to group.
    x.pending = run_experts(inputs, logits, experts, scale, grouped=len(inputs) > 1)


def project_experts(x: Residual, router_norm: Norm, norm: Norm, experts: Experts) -> Residual:
    logits = norm_linear(x, router_norm, experts.router)  # nothing is pending in x after this
    if len(x.hidden) > 1:
        terms = run_experts(normalize(x, norm), logits, experts, 1.0, grouped=True)
    else:
        terms = run_experts(x.hidden, logits, experts, 1.0, grouped=False, norm=norm)
    return Residual(torch.empty_like(x.hidden), terms._replace(replaces=True))


def run_experts(
    inputs: Tensor,
    router_logits: Tensor,
    experts: Experts,
    scale: float,
    grouped: bool,
    norm: Norm | None = None,
) -> PendingAdd:
    """Token t's choice j is row t * top_k + j of `shares`, `inner` and `outer`.

    members[e, :counts[e]] lists the rows that chose expert e, so one grouped matmul serves all experts.
    Only the kernel for a token that is not `grouped` applies a `norm` to the inputs.
    """
    (num_tokens, hidden), top_k = inputs.shape, experts.top_k
    num_experts, width = len(experts.down.data), experts.gate_up.shape[1] // 2
    shares = inputs.new_empty(num_tokens * top_k, dtype=torch.float32)
    inner, outer = inputs.new_empty(len(shares), width), inputs.new_empty(len(shares), hidden)
    chosen = counts = members = None
    if not grouped:
        chosen = inputs.new_empty(top_k, dtype=torch.int32)
    else:
        counts = inputs.new_zeros(num_experts, dtype=torch.int32)
        members = inputs.new_empty(num_experts, num_tokens, dtype=torch.int32)
    launch(
        _route, (num_tokens,), router_logits, experts.choice_bias, experts.expert_scales,
        shares, chosen, counts, members,
        num_experts, power_of_2(num_experts), top_k, power_of_2(top_k), experts.renormalize, num_warps=1,
    )  # fmt: skip
    for out, source, weight, gated in (
        (inner, inputs, experts.gate_up, True),
        (outer, inner, experts.down, False),
    ):
        family = family_of(weight)
        if counts is None or members is None:
            family.matvec(out, source, weight, norm=norm if gated else None, gated=gated, chosen=chosen)
        elif rounds_inputs(weight, len(shares) // num_experts):
            w8a8.expert_matmul(out, source, weight, counts, members, gated)
        else:
            tile = family.expert_tile(inputs, experts)
            family.matmul(out, source, weight, tile, gated=gated, counts=counts, members=members)
    return PendingAdd(outer, scale, shares)


@triton.jit
def _route(
    logits_ptr, bias_ptr, scales_ptr, shares_ptr, chosen_ptr, counts_ptr, members_ptr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    token, experts, picks = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_K)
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
    shares, chosen = tl.zeros((PADDED_K,), tl.float32), tl.zeros((PADDED_K,), tl.int32)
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

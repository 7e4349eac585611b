"""Random inputs for the Gated DeltaNet op, and the delta rule token by token as its oracle."""

import numpy as np
import torch
from torch.nn import functional as F

from nanovllm.ops.deltanet import DeltaRule, States
from nanovllm.ops.types import Batch
from nanovllm.runtime.caches.segments import cut_segments
from nanovllm.step import StepPlan
from tests.ops.kernel_cases import DEVICE, norm, randn


def rule(key_heads, heads, dim, dtype):
    """Heads forget at very different rates. The slowest keeps its state for thousands of tokens."""
    conv = (randn((2 * key_heads + heads) * dim, 4) / 2).to(dtype)
    return DeltaRule(conv, torch.linspace(-8, 2, heads, device=DEVICE), randn(heads), norm(dim))


def inputs(tokens, rule, dtype):
    """qkvz and ba, as columns of one matrix."""
    heads = len(rule.log_rate)
    widths = [len(rule.conv) + heads * len(rule.norm.weight), 2 * heads]
    return randn(tokens, sum(widths), dtype=dtype).split(widths, 1)


def empty_states(count, rule, dtype, drafts=0):
    heads, dim, ring = len(rule.log_rate), len(rule.norm.weight), 4 + 2 * drafts
    states = States(
        torch.full((count, heads, dim, dim), torch.nan, device=DEVICE),
        torch.full((count, ring, len(rule.conv)), torch.nan, device=DEVICE, dtype=dtype),
        torch.full((count, ring, heads, 2), torch.nan, device=DEVICE),
        torch.full((count, heads), -77, device=DEVICE, dtype=torch.int32),
    )
    return states if drafts else States(*states[:2])


def batch(chunks, restored=(), saved=(), padding=2):
    """`chunks` lists (row, start, count). The next two are as in a StepPlan."""
    rows, starts, counts = np.array(chunks, np.int32).T
    array = np.array([rows, counts.cumsum() - counts, counts, starts + counts]).T
    plan = StepPlan(*map(list, zip(*chunks)), restored_states=restored, saved_states=saved)
    segments = cut_segments(plan, array)

    def padded(array):
        widths = [(0, padding)] + [(0, 0)] * (array.ndim - 1)
        return torch.tensor(np.ascontiguousarray(np.pad(array, widths), np.int32), device=DEVICE)

    return Batch(None, None, padded(array), None, None, segments._make(map(padded, segments)))


def token_by_token(qkvz, ba, rule):
    """The output for one whole sequence, in fp64. It knows nothing of chunks or stored states."""
    heads, dim, channels = len(rule.log_rate), len(rule.norm.weight), len(rule.conv)
    u, z = qkvz.double().tensor_split([channels], 1)
    mixed = F.silu(F.conv1d(F.pad(u.T, (3, 0)), rule.conv.double()[:, None], groups=channels)).T
    qk, v = mixed.unflatten(1, (-1, dim)).tensor_split([-heads], 1)
    qk = qk / (qk.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    q, k = qk.repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)
    b, a = ba.double().chunk(2, 1)
    kept = (-rule.log_rate.exp() * F.softplus(a + rule.rate_bias)).exp()
    state, outputs = v.new_zeros(heads, dim, dim), []
    for t in range(len(v)):
        state = state * kept[t, :, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", b[t].sigmoid(), k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / dim**0.5)
    normed = F.rms_norm(torch.stack(outputs), (dim,), rule.norm.weight.double(), rule.norm.eps)
    return normed.flatten(1) * F.silu(z)

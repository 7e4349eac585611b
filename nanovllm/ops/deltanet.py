"""The op of a Gated DeltaNet layer: its tensors, and its reference in PyTorch. docs/hybrid.md has the maths.

Such a layer keeps no keys and values. For each request it keeps a *state* of a fixed size, which every
token updates. State r belongs to the request in row r. The states after the rows' are *copies*: each is the
state after some prefix, kept so that another request can start from it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.types import Array, Batch, Norm

SEGMENT = 64  # the most tokens that the chunked form computes at once
L2_EPS = 1e-6


class DeltaRule(NamedTuple):
    """The weights between the layer's input and output matmuls."""

    conv: Tensor  # [channels, taps]; the channels are those of all queries, then all keys, then all values
    log_rate: Tensor  # [value_heads] fp32: the log of how fast a head forgets (A_log)
    rate_bias: Tensor  # [value_heads] fp32 (dt_bias)
    norm: Norm  # of each head's output


class States(NamedTuple):
    """One layer's states. They are not initialized: a request's first chunk reads none."""

    matrices: Tensor  # [states, value_heads, key_dim, value_dim] fp32
    history: Tensor  # [states, taps, channels]: the convolution's last inputs, position p at index p % taps


class Segments(NamedTuple):
    """A step's chunks, cut up for the recurrent layers. Everything is int32, and padding is all zeros.

    A segment is (chunk, offset, count, copy): `count` tokens of `Batch.chunks[chunk]`, from its token
    `offset` on. Unless `copy` is 0, the state from before those tokens is also stored as state `copy`.
    No state is both a source and a copy in one step.
    """

    sources: Array  # [chunks]: the state that each chunk starts from, which is its row's or a copy
    decode: Array  # [n, 4]: the chunks of one token
    prefill: Array  # [n, 4]: the longer chunks, each as consecutive segments
    scans: Array  # [n, 2]: for each longer chunk, the index of its first segment, and how many it has


def gated_delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, batch: Batch) -> Tensor:
    _, heads, key_dim, value_dim = states.matrices.shape
    channels, taps = rule.conv.shape
    key_width = (channels - heads * value_dim) // 2
    b, a = ba.float().chunk(2, 1)
    beta, g = b.sigmoid(), -rule.log_rate.exp() * F.softplus(a + rule.rate_bias)  # each [tokens, heads]
    out = beta.new_zeros(len(qkvz), heads, value_dim)

    assert batch.segments
    chunks, sources = batch.chunks.tolist(), batch.segments.sources.tolist()
    for chunk, offset, count, copy in batch.segments.decode.tolist() + batch.segments.prefill.tolist():
        if count == 0:  # padding
            continue
        row, first, chunk_count, length = chunks[chunk]
        tokens, position = slice(first + offset, first + offset + count), length - chunk_count + offset
        state, history = (part[row if offset else sources[chunk]] for part in states)
        if position == 0:
            state, history = torch.zeros_like(state), torch.zeros_like(history)
        if copy:
            states.matrices[copy], states.history[copy] = state, history

        inputs = torch.cat([history.roll(-position, 0), qkvz[tokens, :channels]])  # oldest first
        states.history[row] = inputs[-taps:].roll(position + count, 0)
        windows = inputs[1:].float().unfold(0, taps, 1)  # [count, channels, taps]
        mixed = F.silu((windows * rule.conv).sum(-1))
        q, k, v = mixed.split([key_width, key_width, heads * value_dim], 1)
        q, k = (_unit_heads(x.unflatten(1, (-1, key_dim)), heads) for x in (q, k))
        form = _recurrent_form if count == 1 else _chunked_form
        by_head = (x.transpose(0, 1) for x in (q, k, v.unflatten(1, (heads, -1)), beta[tokens], g[tokens]))
        result, states.matrices[row] = form(state, *by_head)
        out[tokens] = result.transpose(0, 1) * key_dim**-0.5

    normed = F.rms_norm(out, (value_dim,), rule.norm.weight, rule.norm.eps).flatten(1)
    return (normed * F.silu(qkvz[:, channels:].float())).to(qkvz.dtype)


def _unit_heads(x: Tensor, value_heads: int) -> Tensor:
    """Scale each head of [tokens, key_heads, key_dim] to length 1, and repeat it for its value heads."""
    x = x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    return x.repeat_interleave(value_heads // x.shape[1], 1)


def _recurrent_form(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the output and the next state. q, k and v are [heads, 1, dim]; beta and g are [heads, 1]."""
    state = state * g[..., None].exp()  # forget a little
    update = beta[..., None] * (v - k @ state)  # move what the state returns for k towards v
    state = state + k.mT @ update
    return q @ state, state


def _chunked_form(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for many tokens. Each update depends linearly on the earlier ones, so we solve for all."""
    c, beta = g.cumsum(1)[..., None], beta[..., None]  # exp(c[i]) of the first state is left at token i
    decay = (c - c.mT).tril().exp().tril()  # [i, j]: how much of token j's update is left at token i
    overlaps = (beta * (k @ k.mT) * decay).tril(-1)
    alone = beta * (v - c.exp() * (k @ state))  # each update, if there were no earlier ones
    updates = torch.linalg.solve_triangular(overlaps, alone, upper=False, unitriangular=True)
    out = c.exp() * (q @ state) + (q @ k.mT * decay) @ updates
    return out, c[:, -1:].exp() * state + (k * (c[:, -1:] - c).exp()).mT @ updates

"""The op of a Gated DeltaNet layer: its tensors, and its reference in PyTorch. docs/hybrid.md has the maths.

Such a layer keeps no keys and values. For each request it keeps a *state* of a fixed size, which every
token updates. State r belongs to the request in row r. The states after the rows' are *copies*: each is the
state after some prefix, kept so that another request can start from it.

A wrong drafted token could not be taken out of a state again. So drafts leave the matrices alone, and only
their small inputs are kept. The row's next chunk *replays* those that lie before its start.
"""

from itertools import pairwise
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
    # [states, ring, channels]: the convolution's last inputs, position p at index p % ring. The ring has room
    # for the taps and for two drafts: the one that is replayed, and the one that is verified.
    history: Tensor
    # Only in an engine that drafts.
    gates: Tensor | None = None  # [states, ring, value_heads, 2] fp32: beta and g of those positions
    lengths: Tensor | None = None  # [states, value_heads] int32: the tokens that a row's matrix has seen


class Segments(NamedTuple):
    """A step's chunks, cut up for the recurrent layers. Everything is int32, and padding is all zeros.

    A segment is (chunk, offset, count, copy): `count` tokens of `Batch.chunks[chunk]`, from its token
    `offset` on. Unless `copy` is 0, the state from before those tokens is also stored as state `copy`.
    No state is both a source and a copy in one step.
    """

    sources: Array  # [chunks]: the state that each chunk starts from, which is its row's or a copy
    # [n, 5]: (chunk, count, kept, copy, position). Each is a *run*: a row's `count` one-token chunks, from
    # `chunk` on, which are one unless it has a draft. Only the first `kept`, 0 or 1, change its matrices.
    # If the run or its replay has a token at `position`, the state before that token is stored as `copy`.
    decode: Array
    prefill: Array  # [n, 4]: the longer chunks, each as consecutive segments
    scans: Array  # [n, 2]: for each longer chunk, the index of its first segment, and how many it has


def gated_delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: States, batch: Batch) -> Tensor:
    _, heads, _, value_dim = states.matrices.shape
    channels, taps = rule.conv.shape
    b, a = ba.float().chunk(2, 1)
    gates = torch.stack([b.sigmoid(), -rule.log_rate.exp() * F.softplus(a + rule.rate_bias)], -1)
    out = gates.new_zeros(len(qkvz), heads, value_dim)

    assert batch.segments
    chunks, sources = batch.chunks.tolist(), batch.segments.sources.tolist()
    for chunk, offset, count, copy in batch.segments.prefill.tolist():
        if count == 0:  # padding
            continue
        row, first, chunk_count, length = chunks[chunk]
        tokens, start = slice(first + offset, first + offset + count), length - chunk_count + offset
        state, past = _load(states, row if offset else sources[chunk], start, start, taps)
        if copy:
            _store(states, copy, start, state, past)
        inputs = torch.cat([past, qkvz[tokens, :channels]])
        out[tokens], state = _advance(state, inputs, gates[tokens], rule)
        _store(states, row, start + count, state, inputs[-taps:])
    for chunk, count, *saves in batch.segments.decode.tolist():
        if count:
            row, first, _, length = chunks[chunk]
            tokens = slice(first, first + count)
            new = qkvz[tokens, :channels], gates[tokens]
            out[tokens] = _replay_and_run(*new, rule, states, sources[chunk], row, length - 1, *saves)

    normed = F.rms_norm(out, (value_dim,), rule.norm.weight, rule.norm.eps).flatten(1)
    return (normed * F.silu(qkvz[:, channels:].float())).to(qkvz.dtype)


def _replay_and_run(
    inputs: Tensor, gates: Tensor, rule: DeltaRule, states: States,
    source: int, row: int, start: int, kept: int, copy: int, copy_at: int,
) -> Tensor:  # fmt: skip
    """The outputs of a run that begins at position `start`."""
    taps, ring, seen, end = rule.conv.shape[1], states.history.shape[1], start, start + len(inputs)
    if states.lengths is not None and source == row:  # a new row has any number there
        seen = min(max(int(states.lengths[row, 0]), start - ring, 0), start)
    state, past = _load(states, source, seen, start, taps)
    if states.gates is not None:
        places = torch.arange(seen, end, device=inputs.device) % ring
        states.history[row, places[start - seen :]], states.gates[row, places[start - seen :]] = inputs, gates
        gates = states.gates[row, places]
    inputs, outputs = torch.cat([past, inputs]), []  # it begins taps - 1 tokens before the replayed ones
    edges = {seen, start + kept, end, copy_at if copy and seen < copy_at < end else end}
    for left, right in pairwise(sorted(edges)):
        window = inputs[left - seen : right - seen + taps - 1]
        if copy and left == copy_at:
            _store(states, copy, left, state, window[: taps - 1])
        output, state = _advance(state, window, gates[left - seen : right - seen], rule)
        outputs.append(output)
        if kept and right == start + kept:
            _store(states, row, right, state, window[-taps:])
    return torch.cat(outputs)[start - seen :]


def _load(states: States, index: int, seen: int, end: int, taps: int) -> tuple[Tensor, Tensor]:
    """A state that has seen `seen` tokens, and the inputs that the tokens from there to `end` convolve."""
    positions = torch.arange(seen - taps + 1, end, device=states.history.device)
    inputs = states.history[index, positions % states.history.shape[1]]
    state = states.matrices[index] if seen else torch.zeros_like(states.matrices[index])
    return state, inputs.masked_fill(positions[:, None] < 0, 0)


def _store(states: States, index: int, seen: int, state: Tensor, last_inputs: Tensor) -> None:
    positions = torch.arange(seen - len(last_inputs), seen, device=state.device)
    states.matrices[index], states.history[index, positions % states.history.shape[1]] = state, last_inputs
    if states.lengths is not None:
        states.lengths[index] = seen


def _advance(state: Tensor, inputs: Tensor, gates: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """The tokens' outputs, and the state after them. `inputs` begins taps - 1 tokens before `gates`."""
    heads, key_dim, value_dim = state.shape
    channels, taps = rule.conv.shape
    key_width = (channels - heads * value_dim) // 2
    windows = inputs.float().unfold(0, taps, 1)  # [tokens, channels, taps]
    q, k, v = F.silu((windows * rule.conv).sum(-1)).split([key_width, key_width, heads * value_dim], 1)
    q, k = (_unit_heads(x.unflatten(1, (-1, key_dim)), heads) for x in (q, k))
    form = _recurrent_form if len(gates) == 1 else _chunked_form
    by_head = (x.transpose(0, 1) for x in (q, k, v.unflatten(1, (heads, -1)), *gates.unbind(-1)))
    result, state = form(state, *by_head)
    return result.transpose(0, 1) * key_dim**-0.5, state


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

"""Each op in plain PyTorch. This is what a CPU runs, and what the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.interface import (
    WHOLE,
    Batch,
    Experts,
    KVCache,
    Norm,
    Normed,
    Rotary,
    SamplingTensors,
    Weight,
)
from nanovllm.ops.quantize import dequantize, quantize_heads

_SLICE_ELEMENTS = 1 << 22  # temporaries that grow with the batch are made in slices of about this size


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)


def linear(x: Tensor, weight: Weight, norm: Norm | None = None, gated: bool = False) -> Tensor:
    y = F.linear(rms_norm(x, norm) if norm else x, dequantize(weight, x.dtype), weight.bias)
    if gated:
        gate, up = y.chunk(2, -1)
        return F.silu(gate) * up
    return y


def add_linear(residual: Tensor, x: Tensor, weight: Weight, scale: float, norm: Norm) -> Normed:
    return Normed(residual.add_(linear(x, weight), alpha=scale), norm)


def add_experts(residual: Tensor, x: Tensor, experts: Experts, scale: float, norm: Norm) -> Normed:
    shares, chosen = linear(x, experts.router).float().softmax(-1).topk(experts.top_k)
    if experts.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        gate_up, down = (
            Weight(w.data[expert], None if w.scales is None else w.scales[expert])
            for w in (experts.gate_up, experts.down)
        )
        tokens, picks = torch.where(chosen == expert)
        total[tokens] += shares[tokens, picks, None] * linear(linear(x[tokens], gate_up, gated=True), down)
    return Normed(residual.add_(total, alpha=scale), norm)


def rope_and_store(qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
    _, kv_heads, block_size, head_dim = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_dim)).float()
    q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    cos, sin = rotary.table[batch.positions, None].chunk(2, -1)

    def turn(x: Tensor, norm: Norm | None) -> Tensor:
        a, b = (rms_norm(x, norm) if norm else x).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    q, k = turn(q, rotary.q_norm), turn(k, rotary.k_norm)
    if rotary.balance is not None:
        balance = rotary.balance.repeat(1, 2)
        q, k = q * balance.repeat_interleave(q.shape[1] // kv_heads, 0), k / balance
    blocks, places = batch.slots // block_size, batch.slots % block_size
    for x, pool, scales in (k, cache.keys, cache.key_scales), (v, cache.values, cache.value_scales):
        if scales is None:
            pool[blocks, :, places] = x.to(pool.dtype)
        else:
            codes, scales[blocks, :, places] = quantize_heads(x, pool.dtype)
            pool.view(torch.uint8)[blocks, :, places] = codes.view(torch.uint8)
    return q.to(qkv.dtype)


def attention(q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
    out = torch.zeros_like(q)
    for tiles in _slices(batch.prefill_tiles, q):
        tokens, real, keys, values, kv_positions = _gather(tiles, cache, batch.block_tables)
        q_positions = tokens + (tiles[:, 2] - tiles[:, 3] - tiles[:, 4])[:, None]
        visible = kv_positions[:, None, None, :] <= q_positions[:, None, :, None]
        result = F.scaled_dot_product_attention(
            q[tokens].transpose(1, 2).float(), keys, values, visible, enable_gqa=True
        )
        out[tokens[real]] = result.transpose(1, 2)[real].to(q.dtype)

    # Each part attends as if its piece were the whole context. Its log-sum-exp is its weight in the merge.
    partial = q.new_zeros(len(batch.parts), *q.shape[1:], dtype=torch.float32)
    lse = partial.new_zeros(partial.shape[:2])
    for tiles in _slices(batch.own_tiles, q) + _slices(batch.shared_tiles, q):
        parts, real, keys, values, kv_positions = _gather(tiles, cache, batch.block_tables)
        tokens, places = batch.parts[parts].unbind(-1)
        queries = q[tokens].float().unflatten(2, (keys.shape[1], -1))  # tile, query, KV head, group, dim
        scores = torch.einsum("tqhgd,thkd->tqhgk", queries, keys) * q.shape[-1] ** -0.5
        scores.masked_fill_((kv_positions >= tiles[:, 2:3])[:, None, None, None], -torch.inf)
        result = torch.einsum("tqhgk,thkd->tqhgd", scores.softmax(-1), values).flatten(2, 3)
        whole, part = real & (places == WHOLE), real & (places != WHOLE)
        out[tokens[whole]] = result[whole].to(q.dtype)
        partial[places[part]], lse[places[part]] = result[part], scores.logsumexp(-1).flatten(2)[part]
    if len(merges := batch.merges[batch.merges[:, 2] > 0]):
        places, real = _ranges(merges[:, 1], merges[:, 2])
        weights = lse[places].masked_fill(~real[..., None], -torch.inf).softmax(1)
        out[merges[:, 0]] = (weights[..., None] * partial[places]).sum(1).to(q.dtype)
    return out.flatten(1)


def _slices(tiles: Tensor, q: Tensor) -> list[Tensor]:
    """Batches of tiles. They go by length, so little goes to padding each batch to its longest."""
    if not len(tiles):
        return []
    tiles = tiles[tiles[:, 4] > 0]
    by_length = (tiles[:, 2] - tiles[:, 1]).sort(descending=True, stable=True)
    tiles, lengths = tiles[by_length.indices], by_length.values.tolist()
    slices, start = [], 0
    while start < len(tiles):
        count = max(1, _SLICE_ELEMENTS // (lengths[start] * q[0].numel()))
        slices.append(tiles[start : start + count])
        start += count
    return slices


def _ranges(first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of first, first + 1, ..., each padded with its last value; and which entries are not padding."""
    steps = torch.arange(int(count.max()), device=first.device)
    return first[:, None] + torch.minimum(steps, count[:, None] - 1), steps < count[:, None]


def _gather(tiles: Tensor, cache: KVCache, block_tables: Tensor) -> tuple[Tensor, ...]:
    """The tiles' query indices, and their keys and values as [tile, KV head, position, dim] in fp32."""
    rows, kv_start, kv_end, first, count = tiles.unbind(1)
    positions, written = _ranges(kv_start, kv_end - kv_start)  # never a slot beyond: it might hold NaN
    block_size = cache.keys.shape[2]
    blocks, places = block_tables[rows[:, None], positions // block_size], positions % block_size

    def read(pool: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return pool[blocks, :, places].float().transpose(1, 2)
        codes = pool.view(torch.uint8)[blocks, :, places].view(pool.dtype)
        return (codes.float() * scales[blocks, :, places][..., None]).transpose(1, 2)

    keys, values = read(cache.keys, cache.key_scales), read(cache.values, cache.value_scales)
    return *_ranges(first, count), keys, values, positions + ~written


def sample(logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
    """Gumbel-max: the best of logits / T + noise is a draw from softmax(logits / T).

    We compare T times that, so that a small T overflows nothing and T = 0 is a true argmax.
    """
    ids = []
    num_rows = max(1, _SLICE_ELEMENTS // logits.shape[1])
    for x, *values in zip(logits.split(num_rows), *(column[:, None].split(num_rows) for column in sampling)):
        rows, x = SamplingTensors(*values), x.float()
        broken = ~(x.amax(-1) < torch.inf)
        if rows.temperature.any():
            if filtered:
                x = x.masked_fill(x < _cutoff(x, rows), -torch.inf)
            x = x + rows.temperature * _gumbel_noise(rows, x.shape[1])
        ids.append(x.argmax(-1).masked_fill(broken, -1))
    return torch.cat(ids).int()


def _cutoff(x: Tensor, rows: SamplingTensors) -> Tensor:
    """The lowest logit that top-k, then top-p, then min-p keep. Ties with it are kept too."""
    ranked = x.sort(descending=True).values
    best = ranked[:, :1]
    kth = ranked.gather(1, (rows.top_k.long() - 1) % x.shape[1])
    mass = ((ranked - best) / rows.temperature).exp().masked_fill(ranked < kth, 0).cumsum(-1)
    nucleus = ranked.gather(1, (mass < rows.top_p * mass[:, -1:]).sum(-1, keepdim=True))
    return torch.where(rows.top_p < 1, nucleus, kth).fmax(best + rows.temperature * rows.min_p.log())


def _gumbel_noise(rows: SamplingTensors, vocab_size: int) -> Tensor:
    """A hash of the row's noise words and the token id: no generator state, so no batch can change it."""
    ids = torch.arange(vocab_size, dtype=torch.int32, device=rows.noise_a.device)
    bits = _scramble(_scramble(ids + rows.noise_a) ^ rows.noise_b)
    # The winner has a small u, so that is the end where we keep all 31 bits.
    u = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-torch.log1p(-u)).log()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on int32 that wraps around. The masks make the shifts unsigned."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)

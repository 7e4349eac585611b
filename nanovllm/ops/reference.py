"""The ops of a transformer in plain PyTorch. Every other implementation is tested against these."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Residual, Rotary, SamplingTensors, Weight

SLICE_ELEMENTS = 1 << 22  # to bound memory, large temporaries are computed in slices of about this size
# What a gated MLP makes of the results of its gate matrix and its up matrix.
ACTIVATIONS = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped": lambda gate, up: F.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),  # gpt-oss
}


class ReferenceOps:
    """`Ops` says what each method computes. TorchOps adds those that only some models or requests use."""

    is_capturable = False

    def normalize(self, x: Residual, norm: Norm) -> Tensor:
        return rms_norm(x.hidden, norm)

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        return F.linear(x, weight.values(x.dtype), weight.bias)

    def linear(self, x: Tensor, weight: Weight, *, gated: bool = False) -> Tensor:
        y = self.matmul(x, weight)
        return ACTIVATIONS[weight.activation](*y.chunk(2, -1)) if gated else y

    def norm_linear(self, x: Residual, norm: Norm, weight: Weight, gated: bool = False) -> Tensor:
        return self.linear(self.normalize(x, norm), weight, gated=gated)

    def add_linear(self, x: Residual, inputs: Tensor, weight: Weight, scale: float) -> None:
        x.hidden.add_(self.linear(inputs, weight), alpha=scale)

    def add_experts(
        self, x: Residual, inputs: Tensor, experts: Experts, scale: float, logits: Tensor | None = None
    ) -> None:
        if logits is None:
            logits = self.linear(inputs.to(experts.router.data.dtype), experts.router)
        logits, bias = logits.float(), experts.choice_bias
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        chosen = (scores if bias is None else scores + bias).topk(experts.top_k).indices  # [tokens, top_k]
        shares = scores.gather(1, chosen)
        if experts.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        if experts.expert_scales is not None:
            shares *= experts.expert_scales[chosen]
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, picks = torch.where(chosen == expert)
            inner = self.linear(inputs[tokens], experts.gate_up.of_expert(expert), gated=True)
            total[tokens] += shares[tokens, picks, None] * self.linear(inner, experts.down.of_expert(expert))
        x.hidden.add_(total, alpha=scale)

    def flush(self, x: Residual) -> None:
        """These ops add at once, so nothing is ever pending."""

    def rope_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, batch: Batch) -> Tensor:
        _, kv_heads, block_size, head_dim = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim)).float()  # [tokens, query + key + value heads, head_dim]
        q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], 1)
        cos, sin = rotary.table[batch.positions, None].chunk(2, -1)
        if rotary.only_queries:
            return _rotate(heads, rotary.q_norm, cos, sin).to(qkv.dtype)
        q, k = _rotate(q, rotary.q_norm, cos, sin), _rotate(k, rotary.k_norm, cos, sin)
        if rotary.k_norm and rotary.normalizes_values:
            v = F.rms_norm(v, [head_dim], eps=rotary.k_norm.eps)
        if rotary.balance is not None:
            q, k = q * rotary.balance.repeat_interleave(q.shape[1] // kv_heads, 0), k / rotary.balance
        blocks, offsets = batch.slots // block_size, batch.slots % block_size
        self.write_cache(cache.keys, cache.key_scales, blocks, offsets, k)
        self.write_cache(cache.values, cache.value_scales, blocks, offsets, v)
        return q.to(qkv.dtype)

    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Paged attention, one request at a time. The step's own keys and values are in the cache already."""
        block_size, table_width = cache.keys.shape[2], batch.block_tables.shape[1]
        out = torch.zeros_like(q)
        for row, first, count, length in batch.chunks.tolist():
            if count == 0:  # padding
                continue
            reach = window or length
            positions = torch.arange(max(length - count - reach + 1, 0), length, device=q.device)
            # A window's block table is only as long as a window and a chunk need, so its index wraps around.
            blocks = batch.block_tables[row, positions // block_size % table_width]
            keys = self.read_cache(cache.keys, cache.key_scales, blocks, positions % block_size)
            values = self.read_cache(cache.values, cache.value_scales, blocks, positions % block_size)
            # The chunk is the last `count` positions. Each of them sees itself and the positions before it.
            own = positions[-count:, None]
            visible = (positions <= own) & (positions > own - reach)
            queries = q[first : first + count].float()
            queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
            attended = softmax_attention(queries, keys, values, visible, sinks)
            out[first : first + count] = attended[0].transpose(0, 1)
        return out.flatten(1)

    def write_cache(
        self, stored: Tensor, scales: Tensor | None, blocks: Tensor, offsets: Tensor, x: Tensor
    ) -> None:
        """Store token i's keys, or its values, at offsets[i] of blocks[i]. Only a subclass uses `scales`."""
        stored[blocks, :, offsets] = x.to(stored.dtype)

    def read_cache(self, stored: Tensor, scales: Tensor | None, blocks: Tensor, offsets: Tensor) -> Tensor:
        """The reverse of write_cache: [tokens, kv_heads, head_dim] in fp32."""
        return stored[blocks, :, offsets].float()

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def sample(self, logits: Tensor, sampling: SamplingTensors, filtered: bool) -> Tensor:
        """The Gumbel-max trick: argmax(logits / T + Gumbel noise) is a draw from softmax(logits / T).

        We take argmax(logits + T * noise), which is the same token. Then a small temperature T cannot
        overflow, and T = 0 is greedy decoding.
        """
        ids = []
        size = max(1, SLICE_ELEMENTS // logits.shape[1])
        for start in range(0, len(logits), size):
            x = logits[start : start + size].float()
            params = SamplingTensors(*(field[start : start + size, None] for field in sampling))
            not_finite = ~(x.amax(-1) < torch.inf)
            if params.temperature.any():
                if filtered:
                    x = x.masked_fill(x < filter_cutoff(x, params), -torch.inf)
                x = x + params.temperature * _gumbel_noise(params, x.shape[1])
            ids.append(x.argmax(-1).masked_fill(not_finite, -1))
        return torch.cat(ids).int()


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)


def _rotate(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: rotate each pair of channels (i, i + half) by an angle that the position sets."""
    half = cos.shape[-1]  # usually head_dim / 2, so that `rest` is empty
    a, b, rest = (rms_norm(x, norm) if norm else x).tensor_split([half, 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def softmax_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """softmax(q @ k.T / sqrt(head_dim)) @ v for each head, over the keys that are `visible`.

    q, k and v are [requests, heads, tokens, head_dim]. Several query heads may share a KV head (GQA).
    """
    head_dim = q.shape[-1]
    if sinks is not None:  # one more key, whose score comes from one more channel that is 0 in the others
        q, k, v = F.pad(q, (0, 1)), F.pad(k, (0, 1, 0, 1)), F.pad(v, (0, 1, 0, 1))
        q[..., -1], k[..., -1, -1] = sinks.view(q.shape[1], -1), head_dim**0.5
        visible = F.pad(visible, (0, 1), value=True)
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=head_dim**-0.5, enable_gqa=True)
    return out[..., :head_dim]


def filter_cutoff(logits: Tensor, params: SamplingTensors) -> Tensor:
    """The lowest logit that passes top-k, then top-p, then min-p. Logits equal to it pass too.

    top_k is below the vocabulary's size. A temperature of 0 gives NaN below, and the best token still passes.
    """
    ranked = logits.sort(descending=True).values
    best = ranked[:, :1]
    # Top-k keeps the k best tokens. If k is 0, the index wraps around to the worst, which keeps all.
    top_k = ranked.gather(1, (params.top_k.long() - 1) % logits.shape[1])
    # Top-p keeps the fewest best tokens that have a share p of the remaining probability.
    mass = ((ranked - best) / params.temperature).exp().masked_fill(ranked < top_k, 0).cumsum(-1)
    top_p = ranked.gather(1, (mass < params.top_p * mass[:, -1:]).sum(-1, keepdim=True))
    # Min-p keeps the tokens that are at least p times as likely as the best.
    min_p = best + params.temperature * params.min_p.log()
    return torch.where(params.top_p < 1, top_p, top_k).fmax(min_p)


def _gumbel_noise(params: SamplingTensors, vocab_size: int) -> Tensor:
    """The noise is a hash of the sample's seed and the token id, so other requests cannot change it."""
    ids = torch.arange(vocab_size, dtype=torch.int32, device=params.noise_a.device)
    bits = _scramble(_scramble(ids + params.noise_a) ^ params.noise_b)
    # u is uniform in (0, 1). With log(1 - u), the largest noise comes from a u near 0, where fp32 is precise.
    u = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-torch.log1p(-u)).log()


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit hash (MurmurHash3's last stage). Overflow is intended; the masks make the shifts unsigned."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)

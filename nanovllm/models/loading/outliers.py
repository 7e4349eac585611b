"""Protects keys in an 8-bit cache. A vector has one scale, so one large channel coarsens all the others."""

from dataclasses import replace

import torch

from nanovllm.models.decoder import Layer
from nanovllm.models.ranks import Ranks
from nanovllm.ops.quantize import dequantize

HUGE_BIAS = 16  # times the typical channel of its head


def protect_keys(layer: Layer, num_kv_heads: int, ranks: Ranks) -> Layer:
    """Both remedies are decided from the weights, taking the norm's output to be white noise.

    A channel that is large because of its weights is balanced: dividing it in the keys and multiplying it
    in the queries changes no score, and the rounding error is least when both end up the same size.

    A huge bias (Qwen2.5 has some above 300) cannot be balanced, since the part that depends on the token
    would shrink with it; nor subtracted, since RoPE turns it. Such a layer keeps 16-bit keys.
    """
    rotary = layer.rotary
    head_dim = rotary.table.shape[1]
    matrix = dequantize(layer.qkv, torch.float32) * layer.attention_norm.weight
    sizes = matrix.norm(dim=1).view(-1, head_dim)  # [q, k and v heads, head_dim]: each channel's RMS
    bias = torch.zeros_like(sizes) if layer.qkv.bias is None else layer.qkv.bias.float().view_as(sizes)
    queries, keys = slice(-2 * num_kv_heads), slice(-2 * num_kv_heads, -num_kv_heads)

    is_huge = bias[keys].abs() > HUGE_BIAS * sizes[keys].median(1, keepdim=True).values
    if ranks.all_reduce(is_huge.sum()[None]).item():
        return replace(layer, keeps_unquantized_keys=True)

    power = sizes.square() + bias.square()
    q_power, k_power = power[queries], power[keys]
    if rotary.q_norm and rotary.k_norm:
        q_power = q_power / (q_power.mean(1, keepdim=True) + 1e-20) * rotary.q_norm.weight.square()
        k_power = k_power / (k_power.mean(1, keepdim=True) + 1e-20) * rotary.k_norm.weight.square()
    # RoPE mixes channels i and i + d/2, so they share a factor; so do the query heads of one KV head.
    q_power, k_power = (x.view(num_kv_heads, -1, head_dim // 2).mean(1) + 1e-20 for x in (q_power, k_power))
    balance = k_power**0.25 / q_power**0.25
    balance = (balance / balance.median(1, keepdim=True).values).clamp(1 / 256, 256)
    return replace(layer, rotary=rotary._replace(balance=balance))

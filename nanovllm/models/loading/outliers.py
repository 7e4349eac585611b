"""Handles outlier channels in the keys of a quantized KV cache.

A key vector has one scale, so one large channel makes all its other channels lose precision.
"""

from dataclasses import replace

import torch

from nanovllm.models.decoder import Layer
from nanovllm.models.ranks import Ranks
from nanovllm.ops.quantize import dequantize

HUGE_BIAS = 16  # times the typical channel of its head


def worst_case(layer: Layer) -> Layer:
    """The result of `protect_keys` that needs the most KV cache, whatever the layer's values are."""
    return replace(layer, keeps_unquantized_keys=layer.qkv.bias is not None)


def protect_keys(layer: Layer, num_kv_heads: int, ranks: Ranks) -> Layer:
    """There are two remedies. Both are chosen from the weights, assuming that the input is white noise.

    A channel that is large because of its weights is balanced: it is divided in the keys and multiplied
    in the queries. That changes no score, and the rounding error is least when both have the same size.

    A huge bias (Qwen2.5 has some above 300) cannot be balanced, because the part of the key that depends
    on the token would shrink too. It cannot be subtracted either, because RoPE rotates it. So such a layer
    keeps its keys unquantized.
    """
    if layer.qkv.data.is_meta:  # there are no values to look at: see `worst_case`
        return layer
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

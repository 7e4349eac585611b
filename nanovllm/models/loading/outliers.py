"""Handles outlier channels in the keys of a quantized KV cache.

A key vector has one scale, so one large channel makes all its other channels lose precision.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanovllm.models.decoder import Attention, Decoder, Layer
from nanovllm.models.ranks import Ranks

HUGE_BIAS = 16  # times the typical channel of its head


def worst_case(layer: Layer) -> Layer:
    """The result of `protect_keys` that needs the most KV cache, whatever the layer's values are."""
    has_bias = isinstance(layer.mixer, Attention) and layer.mixer.qkv.bias is not None
    return _with_balance(layer, None) if has_bias else layer


def protect_keys(decoder: Decoder, ranks: Ranks) -> Decoder:
    """Call it again when the weights have changed. The cache may then need another layout."""
    return replace(decoder, layers=[_protected(layer, ranks) for layer in decoder.layers])


def _protected(layer: Layer, ranks: Ranks) -> Layer:
    """There are two remedies. Both are chosen from the weights, assuming that the input is white noise.

    A channel that is large because of its weights is balanced: it is divided in the keys and multiplied
    in the queries. That changes no score, and the rounding error is least when both have the same size.

    A huge bias (Qwen2.5 has some above 300) cannot be balanced, because the part of the key that depends
    on the token would shrink too. It cannot be subtracted either, because RoPE rotates it. So such a layer
    keeps its keys unquantized.
    """
    attention = layer.mixer
    if not isinstance(attention, Attention) or attention.qkv.data.is_meta:  # for meta, see `worst_case`
        return layer
    if attention.cache_spec.owner is not None:  # the queries of other layers meet its keys too
        return layer
    qkv, rotary, spec = attention.qkv, attention.rotary, attention.cache_spec
    num_heads, num_kv_heads, head_dim = spec.num_heads, spec.num_kv_heads, spec.head_dim
    matrix = qkv.values(torch.float32) * layer.mixer_norm.weight
    sizes = matrix.norm(dim=1).view(-1, head_dim)  # [q, k and v heads, head_dim]: each channel's RMS
    bias = torch.zeros_like(sizes) if qkv.bias is None else qkv.bias.float().view_as(sizes)
    queries, keys = slice(num_heads), slice(num_heads, num_heads + num_kv_heads)

    is_huge = bias[keys].abs() > HUGE_BIAS * sizes[keys].median(1, keepdim=True).values
    if ranks.all_reduce(is_huge.sum()[None]).item():
        return _with_balance(layer, None)

    power = sizes.square() + bias.square()
    q_power, k_power = power[queries], power[keys]
    if rotary.q_norm and rotary.k_norm:
        q_power = q_power / (q_power.mean(1, keepdim=True) + 1e-20) * rotary.q_norm.weight.square()
        k_power = k_power / (k_power.mean(1, keepdim=True) + 1e-20) * rotary.k_norm.weight.square()
    # The two channels of a pair that RoPE rotates share a factor. So do the query heads of one KV head.
    partners, width = torch.arange(head_dim, device=power.device), rotary.table.shape[1]
    partners[:width] = partners[:width].roll(width // 2)
    q_power, k_power = (
        (x + x[:, partners]).view(num_kv_heads, -1, head_dim).mean(1) + 1e-20 for x in (q_power, k_power)
    )
    balance = k_power**0.25 / q_power**0.25
    balance = (balance / balance.median(1, keepdim=True).values).clamp(1 / 256, 256)
    # After an update it must stay where it is, since CUDA graphs hold its address.
    return _with_balance(layer, balance if rotary.balance is None else rotary.balance.copy_(balance))


def _with_balance(layer: Layer, balance: Tensor | None) -> Layer:
    """Without a balance, the layer keeps its keys unquantized."""
    old = layer.mixer
    assert isinstance(old, Attention)
    spec = old.cache_spec._replace(keeps_unquantized_keys=balance is None)
    return replace(layer, mixer=replace(old, rotary=old.rotary._replace(balance=balance), cache_spec=spec))

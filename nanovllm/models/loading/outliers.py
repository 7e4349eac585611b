"""Handles outlier channels in the keys of a quantized KV cache.

A key vector has one scale, so one large channel makes all its other channels lose precision.
"""

from dataclasses import replace

import torch

from nanovllm.models.decoder import Attention, Decoder, Layer
from nanovllm.models.ranks import Ranks

HUGE_BIAS = 16  # times the typical channel of its head


def worst_case(layer: Layer) -> Layer:
    """The result of `protect_keys` that needs the most KV cache, whatever the layer's values are."""
    if not isinstance(attention := layer.mixer, Attention):
        return layer
    return replace(layer, mixer=_with_keys(attention, attention.qkv.bias is not None))


def protect_keys_again(decoder: Decoder, ranks: Ranks) -> Decoder:
    """After the weights have changed. It returns another decoder only if the cache needs another layout."""
    layers, has_changed = [], False
    for layer in decoder.layers:
        if isinstance(old := layer.mixer, Attention):
            plain = replace(old, rotary=old.rotary._replace(balance=None))
            layer = protect_keys(replace(layer, mixer=plain), ranks)
            new = layer.mixer
            assert isinstance(new, Attention)
            has_changed |= new.cache_spec != old.cache_spec
            if old.rotary.balance is not None and new.rotary.balance is not None:
                old.rotary.balance.copy_(new.rotary.balance)  # CUDA graphs hold its address
        layers.append(layer)
    return replace(decoder, layers=layers) if has_changed else decoder


def protect_keys(layer: Layer, ranks: Ranks) -> Layer:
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
        return replace(layer, mixer=_with_keys(attention, unquantized=True))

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
    rotary = rotary._replace(balance=balance)
    return replace(layer, mixer=_with_keys(replace(attention, rotary=rotary), unquantized=False))


def _with_keys(attention: Attention, unquantized: bool) -> Attention:
    return replace(attention, cache_spec=attention.cache_spec._replace(keeps_unquantized_keys=unquantized))

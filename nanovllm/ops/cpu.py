"""The ops that a CPU runs: the PyTorch ops, with three changes for speed.

Attention takes many decodes at once. One decode is so little work that calling torch for it costs more than
its arithmetic, and it cannot be spread over the cores.

fp32 matmuls go to oneDNN ("mkldnn" in torch). For a few tokens, torch's default library may use one core.

16-bit matmuls of several tokens run in fp32, unless the processor has instructions for them. torch would
otherwise take as long for each token as for a single one.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nanovllm.ops.reference import softmax_attention
from nanovllm.ops.torch_ops import TorchOps
from nanovllm.ops.types import Batch, KVCache, Weight

GROUP_ELEMENTS = 1 << 20  # the keys of a group of decodes should fit the processor's cache
WIDENED_ELEMENTS = 1 << 20  # so should a slice of a 16-bit matrix, once it is in fp32
WIDEN_FROM = 4  # tokens


class CpuOps(TorchOps):
    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        if not torch.backends.mkldnn.is_available():
            return super().matmul(x, weight)
        if weight.data.dtype == torch.float32:
            return F.linear(x.to_mkldnn(), weight.data, weight.bias).to_dense()
        if weight.format or len(x) < WIDEN_FROM or _has_instructions(x.dtype):
            return super().matmul(x, weight)
        wide, slices = x.float(), weight.data.split(max(WIDENED_ELEMENTS // x.shape[1], 1))
        y = torch.cat([F.linear(wide, rows.float()) for rows in slices], 1)
        return (y if weight.bias is None else y + weight.bias).to(x.dtype)

    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        if cache.value_scales is not None:
            return super().attention(q, cache, batch, window, sinks)
        is_decode = batch.chunks[:, 2] == 1
        out = super().attention(q, cache, batch._replace(chunks=batch.chunks[~is_decode]), window, sinks)
        # A group is padded to its longest context, so contexts of similar length go together.
        decodes = batch.chunks[is_decode].long()
        decodes = decodes[decodes[:, 3].argsort(descending=True)]
        _, kv_heads, _, head_dim = cache.keys.shape
        while len(decodes):
            span = min(int(decodes[0, 3]), window or int(decodes[0, 3]))
            size = max(1, GROUP_ELEMENTS // (span * kv_heads * head_dim))
            rows, tokens, _, lengths = decodes[:size].unbind(1)
            attended = _attend_together(q[tokens], cache, batch.block_tables[rows], lengths, span, sinks)
            out[tokens], decodes = attended.to(q.dtype), decodes[size:]
        return out


def _has_instructions(dtype: torch.dtype) -> bool:
    mkldnn = torch.ops.mkldnn
    return (
        mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported()
    )


def _attend_together(
    q: Tensor, cache: KVCache, block_tables: Tensor, lengths: Tensor, span: int, sinks: Tensor | None
) -> Tensor:
    """`q`, `block_tables` and `lengths` have an entry for each decode. It sees its last `span` positions."""
    _, kv_heads, block_size, _ = cache.keys.shape
    steps = torch.arange(span, device=q.device) + (lengths[:, None] - span).clamp(min=0)
    # Padding repeats a context's last position, since a slot that was never written might hold NaN.
    positions = steps.minimum(lengths[:, None] - 1)
    blocks = block_tables.gather(1, positions // block_size % block_tables.shape[1]).long()
    # [decodes, kv_heads, positions]: where each vector is inside its block.
    offsets = torch.arange(kv_heads, device=q.device)[:, None] * block_size + positions[:, None] % block_size
    keys, values = (_read_vectors(x, blocks[:, None], offsets) for x in (cache.keys, cache.values))
    # The query heads that share a KV head take the place of a chunk's tokens, so its keys are read once.
    q = q.float().unflatten(1, (kv_heads, -1))
    visible = (steps < lengths[:, None])[:, None, None]
    return softmax_attention(q, keys, values, visible, sinks).flatten(1)


def _read_vectors(stored: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    if stored.is_contiguous():  # then it is a list of vectors, which torch reads faster
        vectors = blocks * stored.shape[1] * stored.shape[2] + offsets
        return F.embedding(vectors, stored.flatten(0, 2)).float()
    return stored.flatten(1, 2)[blocks, offsets].float()

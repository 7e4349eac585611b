"""Where a block of the KV cache starts.

Usually a layer's blocks follow each other. With sliding windows, several layers share a pool of *pages*, and
each has its keys, values and scales of one block somewhere in each page.
"""

import triton
import triton.language as tl

from nanovllm.ops.types import KVCache


def page_bytes(cache: KVCache) -> int:
    """0 if the blocks follow each other."""
    stride, head_stride = cache.keys.stride()[:2]
    return 0 if stride == cache.keys.shape[1] * head_stride else stride * cache.keys.itemsize


@triton.jit
def block_starts(ptr, blocks, VECTORS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr):
    """In elements from `ptr`. `blocks` is int64, and a block has VECTORS rows of WIDTH elements."""
    return (
        blocks * (PAGE * 8 // ptr.dtype.element_ty.primitive_bitwidth) if PAGE else blocks * VECTORS * WIDTH
    )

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
    """In elements from `ptr`, as int64. A block has VECTORS rows of WIDTH elements."""
    if PAGE:
        starts = blocks.to(tl.int64) * (PAGE * 8 // ptr.dtype.element_ty.primitive_bitwidth)
    else:  # a layer has far fewer than 2**31 vectors. Widening first would spill registers on Triton 3.9
        starts = (blocks * VECTORS).to(tl.int64) * WIDTH
    return starts

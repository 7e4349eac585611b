"""Quantization to 8 bits, in PyTorch. A value is stored as an 8-bit *code*: value = code * scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nanovllm.ops.types import Weight

FP8_BLOCK = 128  # in an FP8 weight, this many input channels share a scale
KV_DTYPES = {"int8": torch.int8, "fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# The code that a vector's largest element gets. e5m2 could go much higher, but it does not need the range,
# and the kernels apply the scale in fp16, so the scale should be close to the size of the values.
TOP_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 1.75}
KV_LIMIT = 60_000.0  # the kernels dequantize the KV cache to fp16, so larger values are clamped to this
MIN_PEAK = 1e-12  # keeps the scale of an all-zero vector above 0
W8A8_FROM = 17  # tokens. A matmul with fewer only waits for its weights, so rounding would gain nothing.


class Fp8Format:
    """`data` is float8_e4m3fn. `scales` is fp32: [..., out or out / FP8_BLOCK, 1 or in / FP8_BLOCK]."""

    codes_per_element = 1

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        assert weight.scales is not None
        (height, width), scales = weight.data.shape, weight.scales[:, None]
        if scales.shape[2] > 1:
            scales = scales.repeat_interleave(FP8_BLOCK, 2)[..., :width]
        return weight.data.float().view(len(scales), -1, width).mul_(scales).view(height, width).to(dtype)


FP8 = Fp8Format()
W8A8 = Fp8Format()  # stored in the same way, but a large matmul rounds its inputs to FP8 too


def rows_per_scale(weight: Weight) -> int:
    return 1 if weight.scales is None else weight.data.shape[-2] // weight.scales.shape[-2]


def scales_per_row(weight: Weight) -> int:
    return 1 if weight.scales is None else weight.scales.shape[-1]


def scale_layout(weight: Weight) -> tuple[int, int]:
    return rows_per_scale(weight), scales_per_row(weight)


def quantize_heads(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize [..., head_dim]. Returns the codes, and one scale for each vector of head_dim values."""
    x = x.float().clamp(-KV_LIMIT, KV_LIMIT)
    scales = x.abs().amax(-1).clamp(min=MIN_PEAK) / TOP_CODE[dtype]
    codes = (x / scales[..., None]).clamp(-TOP_CODE[dtype], TOP_CODE[dtype])
    return (codes.round() if dtype == torch.int8 else codes).to(dtype), scales


def quantize_matrix(matrix: Tensor) -> Weight:
    """Quantize to FP8 (e4m3) with one scale for each square block. The scale is repeated for each row."""
    rows, columns = matrix.shape
    top = TOP_CODE[torch.float8_e4m3fn]
    blocks = pad(matrix, (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK)).to(torch.float32, copy=True)
    blocks = blocks.unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
    scales = torch.linalg.vector_norm(blocks, torch.inf, dim=(1, 3)).clamp(min=MIN_PEAK) / top
    codes = blocks.div_(scales[:, None, :, None]).clamp_(-top, top).to(torch.float8_e4m3fn)
    data = codes.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()
    return Weight(data, FP8, scales.repeat_interleave(FP8_BLOCK, 0)[:rows])


def quantize_rows(matrix: Tensor) -> Weight:
    """Quantize to FP8 (e4m3) with one scale for each row."""
    top, values = TOP_CODE[torch.float8_e4m3fn], matrix.to(torch.float32, copy=True)
    scales = torch.linalg.vector_norm(values, torch.inf, dim=1, keepdim=True).clamp(min=MIN_PEAK) / top
    return Weight(values.div_(scales).clamp_(-top, top).to(torch.float8_e4m3fn), FP8, scales)


def rounds_inputs(weight: Weight, tokens: int) -> bool:
    return weight.format is W8A8 and tokens >= W8A8_FROM


def compact_scales(weight: Weight) -> Weight:
    """Keep one scale for each block of rows, if all rows of each block have the same.

    The loader uses a scale for each row, which it can slice and join anywhere. But that is 3% more to read.
    """
    if weight.scales is None or weight.format not in (FP8, W8A8) or weight.scales.shape[-2] % FP8_BLOCK:
        return weight
    blocks = weight.scales.unflatten(-2, (-1, FP8_BLOCK))
    # A meta tensor has no values to compare. Assume block scales, which is what quantize_matrix makes.
    if not blocks.is_meta and not (blocks == blocks[..., :1, :]).all():
        return weight
    return weight._replace(scales=blocks[..., 0, :].clone(memory_format=torch.contiguous_format))

"""MXFP4, the format of gpt-oss's experts: 4-bit floats, with a power of two as the scale of every 32.

A code's highest bit is its sign, and the rest is an index into MAGNITUDES. A group's values are multiplied
by 2 ** (scale - 127), where the scale is a byte.

A row is cut into runs of 128 input channels, and its last run is filled up with zeros. `Weight.data` is int16
[..., out, runs * 32], with a run's nibbles as in int4.py. `Weight.scales` is int32 [..., out, runs], with a
run's four bytes. Their shapes do not show the order in memory: a matrix begins with the first run of every
row, then has every row's second run, and so on. So the rows of a kernel's tile lie side by side.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nanovllm.ops.types import Weight

GROUP, RUN = 32, 128
MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


@dataclass(frozen=True)
class Mxfp4Format:
    width: int  # the input channels, without the zeros
    codes_per_element = 4

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        assert weight.scales is not None
        low, high = weight.data.view(torch.uint8).view(-1, GROUP, 2).unbind(-1)
        codes = torch.stack([low & 15, low >> 4, high & 15, high >> 4], 1).view(-1, GROUP)
        values = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=codes.device)
        values = values[codes.int()].mul_((weight.scales.view(torch.uint8).view(-1, 1) - 127.0).exp2())
        *experts, height, runs = weight.scales.shape
        by_row = values.to(dtype).view(*experts, runs, height, RUN).transpose(-3, -2)
        return by_row.flatten(-2)[..., : self.width]


def is_mxfp4(weight: Weight) -> bool:
    return isinstance(weight.format, Mxfp4Format)


def pack(blocks: Tensor, scales: Tensor) -> Weight:
    """`blocks` is uint8 [..., out, in / 32, 16], with the even input channel in each byte's low nibble."""
    *rows, groups = scales.shape
    missing = -groups % 4
    # A byte of the result has one channel from each of two neighbouring groups of a run: 0 and 1, or 2 and 3.
    first, second = pad(blocks, (0, 0, 0, missing)).unflatten(-2, (-1, 2, 2)).unbind(-2)
    pairs = torch.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], -1).flatten(-2)
    data = pairs.transpose(-4, -3).transpose(-2, -1).contiguous().view(*rows, -1)
    by_run = pad(scales, (0, missing)).unflatten(-1, (-1, 4)).transpose(-3, -2).contiguous().view(*rows, -1)
    return Weight(data.view(torch.int16), Mxfp4Format(groups * GROUP), by_run.view(torch.int32))

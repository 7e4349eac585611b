"""MXFP4, the format of gpt-oss's experts: 4-bit floats, with a power of two as the scale of every 32.

`Weight.data` is uint8 [..., out, in / 2], and the low nibble of a byte is the even input channel. A code's
highest bit is its sign, and the rest is an index into MAGNITUDES.
`Weight.scales` is uint8 [..., out, in / 32]. A group's values are multiplied by 2 ** (scale - 127).
"""

import torch
from torch import Tensor

from nanovllm.ops.types import Weight

GROUP = 32
MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class Mxfp4Format:
    codes_per_element = 2

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        assert weight.scales is not None
        values = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=weight.data.device)
        codes = torch.stack([weight.data & 15, weight.data >> 4], -1).view(*weight.scales.shape, GROUP)
        return values[codes.int()].mul_((weight.scales[..., None] - 127.0).exp2()).flatten(-2).to(dtype)

    def round_inputs(self, x: Tensor) -> Tensor:
        return x


MXFP4 = Mxfp4Format()


def pack(blocks: Tensor, scales: Tensor) -> Weight:
    """From a checkpoint's layout: `blocks` is uint8 [..., out, in / 32, 16], with nibbles as above."""
    return Weight(blocks.flatten(-2), MXFP4, scales)

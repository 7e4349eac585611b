"""How a 4-bit weight lies in memory, whichever checkpoint format it came from.

A weight is (code - zero) * scale, where the code and the zero are 0 to 15. In each row, a *group* of 32, 64
or 128 consecutive input channels shares one zero and one scale.

`Weight.data` is int16 [..., out, in / 4]. A row is cut into *runs* of 128 input channels, or of 64 or 32 if
128 does not divide it. Nibble j of a run's element e holds channel e of the run's quarter j. So a shift and a
mask give a quarter's channels in order, and a thread that reads elements as if they were a 16-bit matrix has
the channels that a tensor core wants from it.

`Weight.scales` is fp32 [..., out, groups]. The lowest four bits of a scale hold the group's zero, so that a
kernel gets both with one load. A scale that was stored in 16 bits does not use those bits.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from nanovllm.ops.types import Weight

RUN = 32  # the shortest
LARGEST_GROUP = 128


class Int4Format:
    codes_per_element = 4

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        assert weight.scales is not None
        quarter = run_length(weight.shape[1]) // 4
        low, high = weight.data.view(torch.uint8).unflatten(1, (-1, quarter, 2)).unbind(-1)
        codes = torch.stack([low & 15, low >> 4, high & 15, high >> 4], 2)
        bits = weight.scales.view(torch.int32)[..., None]
        groups = codes.view(*weight.scales.shape, -1).float()
        return groups.sub_(bits & 15).mul_((bits & ~15).view(torch.float32)).flatten(1).to(dtype)


INT4 = Int4Format()


def run_length(width: int) -> int:
    return math.gcd(width, LARGEST_GROUP)


def group_size(weight: Weight) -> int:
    assert weight.scales is not None
    return weight.shape[-1] // weight.scales.shape[-1]


def pack(codes: Tensor, zeros: Tensor, scales: Tensor) -> Weight:
    """`codes` is uint8 [out, in]. `zeros` and `scales` are [out, groups]."""
    runs = codes.unflatten(1, (-1, 4, run_length(codes.shape[1]) // 4))
    low, high = runs[:, :, 0] | runs[:, :, 1] << 4, runs[:, :, 2] | runs[:, :, 3] << 4
    data = torch.stack([low, high], -1).flatten(1).view(torch.int16)
    bits = scales.float().view(torch.int32) & ~15 | zeros
    return Weight(data, INT4, bits.contiguous().view(torch.float32))


def pad_rows(weight: Weight, count: int) -> Weight:
    """Add rows of zeros."""
    assert weight.scales is not None
    return Weight(pad(weight.data, (0, 0, 0, count)), INT4, pad(weight.scales, (0, 0, 0, count)))

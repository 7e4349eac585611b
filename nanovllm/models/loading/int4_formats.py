"""Reads 4-bit matrices. Three formats pack the same codes, zeros and scales in different ways.

Each packs eight 4-bit values into an int32 word, and counts its nibbles from the lowest.
"""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from nanovllm.models.config import Quantization
from nanovllm.models.loading.tensors import ALL, Part, RandomTensors, Tensors, read_scales
from nanovllm.ops import int4
from nanovllm.ops.types import Weight

_SYMMETRIC_ZERO = 8
_DUMMY_SCALE = 0.007  # the codes then cover nearly three standard deviations of the dummy values


class _Layout(NamedTuple):
    """How a format stores a matrix. The first four fields are the suffixes of its tensors."""

    codes: str
    zeros: str  # eight outputs share a word
    scales: str
    groups: str  # optional: each input's group
    is_transposed: bool  # its tensors are [inputs or groups, outputs]
    packs_outputs: bool  # a word of codes holds eight outputs, and not eight inputs
    nibbles: list[int] | slice = ALL  # the nibble that holds each of a word's eight values


_LAYOUTS = {
    "awq": _Layout("qweight", "qzeros", "scales", "g_idx", True, True, [0, 4, 1, 5, 2, 6, 3, 7]),
    "gptq": _Layout("qweight", "qzeros", "scales", "g_idx", True, False),
    "compressed-tensors": _Layout(
        "weight_packed", "weight_zero_point", "weight_scale", "weight_g_idx", False, False
    ),
}
# The codes [rows, columns], the zeros and the scales [rows, all groups], and the group size.
Unpacked = tuple[Tensor, Tensor, Tensor, int]


def is_stored(tensors: Tensors, part: Part) -> bool:
    module = part.name.removesuffix(".weight")
    return f"{module}.qweight" in tensors or f"{module}.weight_packed" in tensors


def is_expected(tensors: Tensors, part: Part, quantization: Quantization | None) -> bool:
    """Whether config.json says that the matrix is 4-bit, and no 16-bit one is stored."""
    if quantization is None or not quantization.is_4_bit or part.name in tensors:
        return False
    module = part.name.removesuffix(".weight")
    names = module, module.replace("model.", "model.language_model.", 1)  # as beside a vision tower
    is_target, is_skipped = (
        any(re.match(pattern, name) for pattern in patterns for name in names)
        for patterns in (quantization.targets, quantization.skipped)
    )
    return is_target and not is_skipped


def read_matrix(tensors: Tensors, part: Part, quantization: Quantization | None) -> Weight:
    if quantization is None or quantization.method not in _LAYOUTS or not quantization.is_4_bit:
        raise ValueError(f"{part.name} is packed, but config.json has no 'quantization_config' for 4 bits")
    height, width = part.shape
    if width % int4.RUN:
        raise ValueError(f"{part.name} has {width} inputs, but 4-bit weights need a multiple of {int4.RUN}")
    part = part._replace(rows=slice(*part.rows.indices(height)), columns=slice(*part.columns.indices(width)))
    reader = _dummy if isinstance(tensors, RandomTensors) else _unpack
    codes, zeros, scales, stored_size = reader(tensors, part, quantization)

    # The kernels need whole groups of at most 128. So a stored group that is larger, or that a rank's edge
    # or the row's end cuts, becomes several smaller groups with the same zero and scale.
    size = math.gcd(stored_size, codes.shape[1], int4.LARGEST_GROUP)
    groups = torch.arange(part.columns.start, part.columns.stop, size, device=codes.device) // stored_size
    return int4.pack(codes, zeros[:, groups], scales[:, groups])


def _unpack(tensors: Tensors, part: Part, quantization: Quantization) -> Unpacked:
    layout, module = _LAYOUTS[quantization.method], part.name.removesuffix(".weight")
    (height, width), order = part.shape, -1 if layout.is_transposed else 1

    def nibbles(suffix: str, length: int, columns: slice, packs_outputs: bool, added: int = 0) -> Tensor:
        """uint8: these `columns` of our rows, from a tensor that stands for [height, length] values."""
        shape, index, axis = [height, length], [part.rows, columns], 0 if packs_outputs else 1
        start, stop = index[axis].start, index[axis].stop
        shape[axis], index[axis] = math.ceil(shape[axis] / 8), slice(start // 8, math.ceil(stop / 8))
        words = tensors.read(f"{module}.{suffix}", (*shape[::order],), (*index[::order],), torch.int32)
        words = (words + added).T if layout.is_transposed != packs_outputs else words + added
        pairs = words.reshape(-1).view(torch.uint8)  # the packed axis is now the last
        values = torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape, 8)[:, :, layout.nibbles]
        values = values.flatten(1).narrow(1, start % 8, stop - start)
        return values.T if packs_outputs else values

    codes = nibbles(layout.codes, width, part.columns, layout.packs_outputs)
    # If config.json allows several group sizes, the shape of the scales tells which one this matrix has.
    sizes = {(height, math.ceil(width / size))[::order]: size for size in quantization.group_sizes}
    scales = read_scales(tensors, f"{module}.{layout.scales}", list(sizes))
    if not scales.isfinite().all():
        raise ValueError(f"the tensor {module}.{layout.scales} holds NaN or infinity")
    group_size, scales = sizes[scales.shape], (scales.T if layout.is_transposed else scales)[part.rows]

    if (name := f"{module}.{layout.groups}") in tensors:
        groups = tensors.read(name, (width,), (), torch.int64)
        if not torch.equal(groups, torch.arange(width, device=groups.device) // group_size):
            raise ValueError(
                f"the tensor {name} reorders the inputs ('desc_act' or 'actorder'), "
                "which is not supported: a group must be consecutive inputs"
            )
    if (name := f"{module}.weight_shape") in tensors:
        found = tensors.read(name, (2,), (), torch.int64).tolist()
        if found != [height, width]:
            raise ValueError(f"the tensor {name} is {found}, not {[height, width]}")

    if not quantization.has_zeros and f"{module}.{layout.zeros}" not in tensors:
        return codes, torch.full_like(scales, _SYMMETRIC_ZERO, dtype=torch.uint8), scales, group_size
    # 1 is added to all nibbles of a word at once, because a zero of 0 borrowed from the next nibble.
    added = 0x11111111 if quantization.zeros_less_one else 0
    return codes, nibbles(layout.zeros, scales.shape[1], ALL, True, added), scales, group_size


def _dummy(tensors: Tensors, part: Part, quantization: Quantization) -> Unpacked:
    values, group_size = part.read(tensors, torch.float16), quantization.group_sizes[0]
    codes = values.div_(_DUMMY_SCALE).round_().clamp_(-7, 7).add_(_SYMMETRIC_ZERO).to(torch.uint8)
    zeros = codes.new_full((len(codes), math.ceil(part.shape[1] / group_size)), _SYMMETRIC_ZERO)
    return codes, zeros, torch.full_like(zeros, _DUMMY_SCALE, dtype=torch.float16), group_size

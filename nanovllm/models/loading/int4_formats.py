"""Reads 4-bit matrices. Three formats pack the same codes, zeros and scales in different ways.

Each packs eight 4-bit values into an int32 word, and counts its nibbles from the lowest.
"""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from nanovllm.models.config import Quantization
from nanovllm.models.loading.tensors import ALL, Part, RandomTensors, Tensors, read_scales
from nanovllm.ops import int4
from nanovllm.ops.types import Weight

_SYMMETRIC_ZERO = 8
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs
_DUMMY_SCALE = 0.007  # the codes then cover nearly three standard deviations of the dummy values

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
    if quantization is None or not quantization.is_4_bit:
        raise ValueError(f"{part.name} is packed, but config.json has no 'quantization_config' for 4 bits")
    height, width = part.shape
    rows, columns = slice(*part.rows.indices(height)), slice(*part.columns.indices(width))
    module = part.name.removesuffix(".weight")
    if width % int4.RUN:
        raise ValueError(f"{module} has {width} inputs, but 4-bit weights need a multiple of {int4.RUN}")
    stored = _PackedMatrix(tensors, module, quantization, height, width, rows, columns)
    reader = _dummy if isinstance(tensors, RandomTensors) else _READERS[quantization.method]
    codes, zeros, scales, stored_size = reader(stored)

    # The kernels need whole groups of at most 128. So a stored group that is larger, or that a rank's edge
    # or the row's end cuts, becomes several smaller groups with the same zero and scale.
    size = math.gcd(stored_size, codes.shape[1], int4.LARGEST_GROUP)
    groups = torch.arange(columns.start, columns.stop, size, device=codes.device) // stored_size
    return int4.pack(codes, zeros[:, groups], scales[:, groups])


@dataclass(frozen=True)
class _PackedMatrix:
    """One module's tensors, and the rows (outputs) and columns (inputs) that this rank needs."""

    tensors: Tensors
    module: str
    quantization: Quantization
    height: int
    width: int
    rows: slice
    columns: slice

    def has(self, suffix: str) -> bool:
        return f"{self.module}.{suffix}" in self.tensors

    def read(self, suffix: str, shape: tuple[int, ...], *index: slice, dtype: torch.dtype) -> Tensor:
        return self.tensors.read(f"{self.module}.{suffix}", shape, index, dtype)

    def scales(self, suffix: str, transposed: bool) -> tuple[Tensor, int]:
        """[rows, groups], and the group size, which the shape tells if config.json allows several."""
        name, order = f"{self.module}.{suffix}", -1 if transposed else 1
        sizes = self.quantization.group_sizes
        shapes = {size: (self.height, math.ceil(self.width / size))[::order] for size in sizes}
        scales = read_scales(self.tensors, name, list(shapes.values()))
        if not scales.isfinite().all():
            raise ValueError(f"the tensor {name} holds NaN or infinity")
        size = next(size for size in sizes if shapes[size] == scales.shape)
        return (scales.T if transposed else scales)[self.rows], size

    def words_of_rows(self) -> tuple[int, slice, slice]:
        """If eight rows share a word: the number of words, those that we need, and our rows within those."""
        first, last = self.rows.start // 8, math.ceil(self.rows.stop / 8)
        kept = slice(self.rows.start - 8 * first, self.rows.stop - 8 * first)
        return math.ceil(self.height / 8), slice(first, last), kept

    def words_of_columns(self) -> slice:
        return slice(self.columns.start // 8, self.columns.stop // 8)

    def check_order(self, suffix: str, group_size: int) -> None:
        """The tensor, if there is one, gives each input's group."""
        if self.has(suffix):
            groups = self.read(suffix, (self.width,), dtype=torch.int64)
            if not torch.equal(groups, torch.arange(self.width, device=groups.device) // group_size):
                raise ValueError(
                    f"the tensor {self.module}.{suffix} reorders the inputs ('desc_act' or 'actorder'), "
                    "which is not supported: a group must be consecutive inputs"
                )


def _awq(stored: _PackedMatrix) -> Unpacked:
    """Everything is [inputs or groups, outputs], and the outputs are packed."""
    count, words, kept = stored.words_of_rows()

    def unpack(suffix: str, length: int, index: slice) -> Tensor:
        nibbles = _nibbles(stored.read(suffix, (length, count), index, words, dtype=torch.int32))
        return nibbles.unflatten(1, (-1, 8))[:, :, _AWQ_NIBBLES].flatten(1).T[kept]

    codes = unpack("qweight", stored.width, stored.columns)
    scales, group_size = stored.scales("scales", transposed=True)
    return codes, unpack("qzeros", scales.shape[1], ALL), scales, group_size


def _gptq(stored: _PackedMatrix) -> Unpacked:
    """Everything is [inputs or groups, outputs]. The codes pack the inputs, and the zeros the outputs."""
    shape = stored.width // 8, stored.height
    codes = stored.read("qweight", shape, stored.words_of_columns(), stored.rows, dtype=torch.int32)
    scales, group_size = stored.scales("scales", transposed=True)
    stored.check_order("g_idx", group_size)
    count, words, kept = stored.words_of_rows()
    zeros = stored.read("qzeros", (scales.shape[1], count), ALL, words, dtype=torch.int32)
    if stored.quantization.zeros_less_one:
        zeros += 0x11111111  # to the whole word, because a zero of 0 borrowed from the next nibble
    return _nibbles(codes.T), _nibbles(zeros).T[kept], scales, group_size


def _compressed_tensors(stored: _PackedMatrix) -> Unpacked:
    """Everything is [outputs, inputs or groups]. The codes pack the inputs, and the zeros the outputs."""
    shape = stored.height, stored.width // 8
    codes = stored.read("weight_packed", shape, stored.rows, stored.words_of_columns(), dtype=torch.int32)
    if stored.has("weight_shape"):
        found, expected = stored.read("weight_shape", (2,), dtype=torch.int64), [stored.height, stored.width]
        if found.tolist() != expected:
            raise ValueError(f"the tensor {stored.module}.weight_shape is {found.tolist()}, not {expected}")
    scales, group_size = stored.scales("weight_scale", transposed=False)
    stored.check_order("weight_g_idx", group_size)
    if not stored.quantization.has_zeros and not stored.has("weight_zero_point"):
        zeros = torch.full_like(scales, _SYMMETRIC_ZERO, dtype=torch.uint8)
        return _nibbles(codes), zeros, scales, group_size
    count, words, kept = stored.words_of_rows()
    zeros = stored.read("weight_zero_point", (count, scales.shape[1]), words, dtype=torch.int32)
    return _nibbles(codes), _nibbles(zeros.T).T[kept], scales, group_size


_READERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}


def _dummy(stored: _PackedMatrix) -> Unpacked:
    shape = stored.height, stored.width
    values = stored.read("weight", shape, stored.rows, stored.columns, dtype=torch.float16)
    codes = values.div_(_DUMMY_SCALE).round_().clamp_(-7, 7).add_(_SYMMETRIC_ZERO).to(torch.uint8)
    group_size = stored.quantization.group_sizes[0]
    zeros = codes.new_full((len(codes), math.ceil(stored.width / group_size)), _SYMMETRIC_ZERO)
    return codes, zeros, torch.full_like(zeros, _DUMMY_SCALE, dtype=torch.float16), group_size


def _nibbles(words: Tensor) -> Tensor:
    """int32 [m, n] to uint8 [m, 8 * n]."""
    pairs = words.reshape(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1)

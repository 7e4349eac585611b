"""Reads the matrices of linear layers in whichever format they are stored, and fuses them."""

import math
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nanovllm.models.config import Quantization
from nanovllm.models.loading import int4_formats
from nanovllm.models.loading.tensors import Part, Tensors, read_scales
from nanovllm.ops import quantize
from nanovllm.ops.quantize import FP8, FP8_BLOCK, W8A8, scales_per_row
from nanovllm.ops.types import Weight


class Storage(NamedTuple):
    """What decides the formats of a model's matrices."""

    stored: Quantization | None = None  # what config.json says
    to_fp8: Literal["blocks", "rows"] | None = None  # the scales, if 16-bit matrices are to be quantized
    is_w8a8: bool = False

    @classmethod
    def choose(cls, option: str | None, stored: Quantization | None, is_dummy: bool) -> "Storage":
        """`option` is the engine's `quantization`."""
        if option == "fp8_w8a8":  # torch's FP8 matmul takes a scale for each row
            return cls(stored, "blocks" if stored and stored.has_blocks else "rows", is_w8a8=True)
        imitates_fp8 = is_dummy and stored and not stored.is_4_bit
        return cls(stored, "blocks" if option == "fp8" or imitates_fp8 else None)


def read_matrix(tensors: Tensors, part: Part, dtype: torch.dtype, storage: Storage) -> Weight:
    """The tensors that are present decide the format. A matrix is FP8 if the checkpoint has scales for it.

    Every row of the result has scales of its own, so that it can be joined to other matrices.
    """
    if int4_formats.is_stored(tensors, part) or int4_formats.is_expected(tensors, part, storage.stored):
        return int4_formats.read_matrix(tensors, part, storage.stored)
    if (scales := _fp8_scales(tensors, part)) is not None:
        return Weight(part.read(tensors, torch.float8_e4m3fn), FP8, scales)
    if storage.to_fp8 == "rows":
        return quantize.quantize_rows(part.read(tensors, dtype))
    if storage.to_fp8 == "blocks":
        # Quantize whole blocks, even if this rank keeps only some of their rows. Then the scales do not
        # depend on the number of ranks.
        top, bottom, step = part.rows.indices(part.shape[-2])
        whole = slice(top - top % FP8_BLOCK, math.ceil(bottom / FP8_BLOCK) * FP8_BLOCK)
        weight = quantize.quantize_matrix(part._replace(rows=whole).read(tensors, dtype))
        assert weight.scales is not None
        kept = slice(top - whole.start, bottom - whole.start, step)
        return Weight(weight.data[kept], FP8, weight.scales[kept])
    return Weight(part.read(tensors, dtype))


def scales_name(tensors: Tensors, name: str) -> str | None:
    """The name of an FP8 matrix's scales, if it has any. Under either name, value = code * scale."""
    return next(filter(tensors.__contains__, (f"{name}_scale_inv", f"{name}_scale")), None)


def _fp8_scales(tensors: Tensors, part: Part) -> Tensor | None:
    """[rows, blocks of columns] from a scale for each block. [rows, 1] from one for each row, or just one."""
    if not (name := scales_name(tensors, part.name)):
        return None
    *experts, height, width = part.shape
    by_block = *experts, math.ceil(height / FP8_BLOCK), math.ceil(width / FP8_BLOCK)
    shapes = [by_block, (*experts, height, 1), (*experts, 1, 1), (*experts, 1), tuple(experts)]
    scales = read_scales(tensors, name, shapes)[part.selection[:-2]]
    if scales.numel() == 1:
        return scales.repeat(part.height, 1)
    if scales.shape != (height, 1):
        left, right, _ = part.columns.indices(width)
        scales = scales[:, left // FP8_BLOCK : math.ceil(right / FP8_BLOCK)].repeat_interleave(FP8_BLOCK, 0)
    return scales[:height][part.rows].clone()


def finish(weight: Weight, parts: tuple[Part, ...], storage: Storage) -> Weight:
    """Convert a matrix that is fused from `parts`, and perhaps stacked, to the layout that the ops take."""
    if weight.format is not FP8:
        return weight
    weight = weight._replace(format=W8A8 if storage.is_w8a8 else FP8)
    if storage.to_fp8 == "rows" and scales_per_row(weight) == 1:
        return weight
    # A scale for each block of columns, so that an update can write either kind.
    weight = weight._replace(scales=_spread(weight, math.ceil(weight.shape[-1] / FP8_BLOCK)))
    # Two parts in one block of rows may have equal scales by chance, but not after an update.
    return weight if any(part.height % FP8_BLOCK for part in parts) else quantize.compact_scales(weight)


def fuse(weights: list[Weight], dtype: torch.dtype, join: Callable[..., Tensor] = torch.cat) -> Weight:
    """One matrix with the rows of all. Or with `torch.stack`, one with an expert for each."""
    if len(weights) == 1 and join is torch.cat:
        return weights[0]
    if len({weight.format for weight in weights}) > 1:
        warnings.warn(
            "a layer's q, k and v, its gate and up, or its experts differ in format. They are multiplied as "
            "one matrix, so they are all dequantized, which takes more memory",
            stacklevel=1,
        )
        return Weight(join([weight.values(dtype) for weight in weights]))
    data, most = join([weight.data for weight in weights]), max(scales_per_row(weight) for weight in weights)
    if weights[0].format is None:
        return Weight(data)
    return Weight(data, weights[0].format, join([_spread(weight, most) for weight in weights]))


def _spread(weight: Weight, count: int) -> Tensor:
    """The scales, repeated so that each row has `count`."""
    assert weight.scales is not None
    repeats = count // scales_per_row(weight)
    return weight.scales if repeats == 1 else weight.scales.repeat_interleave(repeats, -1)

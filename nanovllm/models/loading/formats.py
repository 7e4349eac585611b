"""Reads the matrices of linear layers in whichever format they are stored, and fuses them."""

import math

import torch

from nanovllm.models.loading.tensors import ALL, Part, Tensors
from nanovllm.ops.interface import FP8_BLOCK, Weight
from nanovllm.ops.quantize import compact_scales, quantize_matrix


def read_matrix(tensors: Tensors, part: Part, dtype: torch.dtype, quantize: bool) -> Weight:
    """With `quantize`, a matrix that is not stored in FP8 is quantized to FP8.

    A matrix is FP8 if the checkpoint has scales for it: one for each block, or one for each row.
    The result always has a scale for each row and block of columns, so that it can be joined to others.
    """
    name, expert = part.name, part.selection[:-2]
    *experts, height, width = part.shape
    (top, bottom, _), (left, right, _) = part.rows.indices(height), part.columns.indices(width)
    blocks = slice(left // FP8_BLOCK, math.ceil(right / FP8_BLOCK))
    if f"{name}_scale_inv" in tensors:  # despite the name, value = code * scale_inv
        grid = (*experts, math.ceil(height / FP8_BLOCK), math.ceil(width / FP8_BLOCK))
        scales = tensors.read(f"{name}_scale_inv", grid, (*expert, ALL, blocks), torch.float32)
        scales = scales.repeat_interleave(FP8_BLOCK, 0)[top:bottom].clone()
    elif f"{name}_scale" in tensors:
        scales = tensors.read(f"{name}_scale", (*experts, height, 1), (*expert, part.rows), torch.float32)
        scales = scales.repeat(1, blocks.stop - blocks.start)
    elif quantize:
        # Quantize whole blocks, even if this rank keeps only some of their rows. Then the scales do not
        # depend on the number of ranks.
        whole = slice(top - top % FP8_BLOCK, math.ceil(bottom / FP8_BLOCK) * FP8_BLOCK)
        weight = quantize_matrix(part._replace(rows=whole).read(tensors, dtype))
        kept = slice(top - whole.start, bottom - whole.start)
        return Weight._make(None if tensor is None else tensor[kept] for tensor in weight)
    else:
        return Weight(part.read(tensors, dtype))
    return Weight(part.read(tensors, torch.float8_e4m3fn), scales)


def fuse(weights: list[Weight]) -> Weight:
    """One matrix with the rows of all."""
    return weights[0] if len(weights) == 1 else _join(weights, stack=False)


def stack(experts: list[Weight]) -> Weight:
    return _join(experts, stack=True)


def finish(weight: Weight) -> Weight:
    """Convert a fused or stacked matrix to the layout that the ops take."""
    return compact_scales(weight)


def _join(weights: list[Weight], stack: bool) -> Weight:
    join = torch.stack if stack else torch.cat
    joined = []
    for parts in zip(*weights):  # their data, then their scales, then their biases
        if len({part is None for part in parts}) > 1:
            raise ValueError(
                "a layer's q, k and v, its gate and up, and its experts must all be FP8 or all not"
            )
        joined.append(None if parts[0] is None else join(parts))
    return Weight._make(joined)

"""The name table: for each tensor of a checkpoint, where its values go and how they change on the way.

The loader gets every weight from here. So the table ends up knowing all of them, and can write them again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from nanovllm.models.loading import formats
from nanovllm.models.loading.tensors import META, Part, RandomTensors, Tensors
from nanovllm.ops.quantize import Fp8Format, rows_per_scale
from nanovllm.ops.types import Weight

HOST_SLICE = 1 << 26  # elements
Transform = Callable[[Tensor], Tensor]  # applied to each part by itself; it keeps the rows and the dtype


class TableEntry(NamedTuple):
    part: Part
    destination: Weight  # a view of the rows that `part` fills
    transform: Transform = lambda values: values


@dataclass
class Table:
    """Each method reads parts of tensors, joins their rows into one weight, and records where each went."""

    tensors: Tensors
    dtype: torch.dtype
    storage: formats.Storage
    entries: list[TableEntry] = field(default_factory=list)

    def tensor(
        self,
        *parts: Part,
        dtype: torch.dtype | None = None,
        transform: Transform = lambda values: values,
        padding: int = 0,
    ) -> Tensor:
        """A weight that is never quantized, in the model's dtype by default. `padding` adds rows of zeros."""
        pieces = [transform(p.as_in(self.tensors).read(self.tensors, dtype or self.dtype)) for p in parts]
        if padding:
            pieces.append(pieces[0].new_zeros(padding, *pieces[0].shape[1:]))
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        rows = whole.split([len(piece) for piece in pieces]) if whole.ndim else pieces
        self.entries += [TableEntry(part, Weight(own), transform) for part, own in zip(parts, rows)]
        return whole

    def on_host(self, part: Part) -> Tensor:
        """A whole matrix, for the host's memory. It passes through the device, so it is read in slices."""
        device = META if self.tensors.device == META else "cpu"
        whole = torch.empty(part.shape, dtype=self.dtype, device=device)
        height = max(HOST_SLICE // part.shape[1], 1)
        for top, rows in zip(range(0, len(whole), height), whole.split(height)):
            piece = part._replace(rows=slice(top, top + height))
            self.entries.append(TableEntry(piece, Weight(rows)))
            if isinstance(self.tensors, RandomTensors):  # it would make the whole tensor for each slice
                piece = Part(f"{part.name}.{top}", tuple(rows.shape))
            rows.copy_(piece.read(self.tensors, self.dtype))
        return whole

    def matrix(self, *parts: Part) -> Weight:
        """The matrix of a linear layer, in the format that the checkpoint and the options decide."""
        weight = formats.finish(self._fused(parts), parts, self.storage)
        self._record(parts, weight)
        self._free_pieces()
        return weight

    def experts(self, experts: list[tuple[Part, ...]]) -> Weight:
        """A `matrix` for each expert, stacked."""
        if self.tensors.device == META:  # all have the same shapes, and meta ops are slow
            stacked = formats.fuse([self._fused(experts[0])] * len(experts), self.dtype, torch.stack)
            return formats.finish(stacked, experts[0], self.storage)
        stacked = formats.fuse([self._fused(parts) for parts in experts], self.dtype, torch.stack)
        weight = formats.finish(stacked, experts[0], self.storage)
        for expert, parts in enumerate(experts):
            self._record(parts, weight.of_expert(expert))
        self._free_pieces()
        return weight

    def _fused(self, parts: tuple[Part, ...]) -> Weight:
        stored = [part.as_in(self.tensors) for part in parts]
        matrices = [formats.read_matrix(self.tensors, part, self.dtype, self.storage) for part in stored]
        return formats.fuse(matrices, self.dtype)

    def _free_pieces(self) -> None:
        """Otherwise torch puts later weights into the freed pieces' memory, and the rest of each is lost.

        That came to 0.5 GiB for a model of 36 layers.
        """
        if self.tensors.device.type == "cuda":
            torch.cuda.empty_cache()

    def _record(self, parts: tuple[Part, ...], weight: Weight) -> None:
        if weight.format and not isinstance(weight.format, Fp8Format):  # 4-bit weights take no update
            return
        top, step = 0, rows_per_scale(weight)
        for part in parts:
            bottom = top + part.height
            scales = None if weight.scales is None else weight.scales[top // step : bottom // step]
            self.entries.append(TableEntry(part, Weight(weight.data[top:bottom], weight.format, scales)))
            top = bottom

"""Writes new values into a loaded model's weights, through the name table. Each tensor keeps its address."""

from collections.abc import Iterable

import torch

from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.formats import Storage, read_matrix, scales_name
from nanovllm.models.loading.table import TableEntry
from nanovllm.models.loading.tensors import ALL, Part, Tensors
from nanovllm.ops.quantize import FP8_BLOCK, W8A8, rows_per_scale, scales_per_row
from nanovllm.ops.types import Weight


class Writer:
    """`missing` holds the name of each entry, by its index, whose destination has no valid values."""

    def __init__(self, entries: list[TableEntry], dtype: torch.dtype, device: torch.device) -> None:
        self.entries, self._dtype, self.device = entries, dtype, device
        self.missing: dict[int, str] = {}
        self._places: dict[str, list[tuple[int, Part]]] = {}  # what each name fills, under either spelling
        for index, entry in enumerate(entries):
            for part in filter(None, (entry.part, entry.part.alias)):
                self._places.setdefault(part.name, []).append((index, part))

    def check(self, tensors: Tensors, shapes: Tensors, model: ModelConfig) -> list[str]:
        """Raise unless all of `tensors` can be written. Returns the names to give to `write`.

        `shapes` are the same tensors, read to the meta device.
        """
        known = [name for name in self._places if name in tensors]
        given: dict[int, Part] = {}
        for name in known:
            for index, part in self._places[name]:
                self._check_fits(self.entries[index].destination, part, shapes)
                if (other := given.setdefault(index, part)) is not part:
                    self._check_equal(other, part, tensors)
        shapes.check_all_read(model)
        return known

    def write(self, name: str, tensors: Tensors) -> None:
        for index, part in self._places[name]:
            _, old, transform = self.entries[index]
            if old.scales is None:
                dtype = old.data.dtype
                old.data.copy_(transform(read_matrix(tensors, part, dtype, Storage()).values(dtype)))
            else:  # it may be given in 16 bits, even if the checkpoint was in FP8
                by_rows = old.format is W8A8 and old.scales.shape == (part.height, 1)
                new = read_matrix(tensors, part, self._dtype, Storage(to_fp8="rows" if by_rows else "blocks"))
                assert new.scales is not None
                old.data.copy_(new.data)
                old.scales.copy_(new.scales[:: rows_per_scale(old)])
            self.missing.pop(index, None)

    def forget(self, names: Iterable[str]) -> None:
        """Mark these weights as missing."""
        for name in dict.fromkeys(names):
            self.missing.update((index, self.entries[index].part.name) for index, _ in self._places[name])

    def _check_fits(self, old: Weight, part: Part, shapes: Tensors) -> None:
        new = read_matrix(shapes, part, self._dtype, Storage())
        if old.scales is None or not (scales := scales_name(shapes, part.name)):
            return
        if scales_per_row(new) > scales_per_row(old):
            raise ValueError(f"{part.name} has a scale for each block, but the engine keeps one for each row")
        if rows_per_scale(old) == FP8_BLOCK and shapes.shape_of(scales) == (*part.shape[:-1], 1):
            raise ValueError(f"{part.name} has a scale for each row, but the engine keeps one for each block")

    def _check_equal(self, first: Part, second: Part, tensors: Tensors) -> None:
        """Both fill the same weight, as tied embeddings do. Whole tensors are compared, so ranks agree."""
        if first.shape != second.shape:
            raise ValueError(f"{first.name} and {second.name} hold the same weight: give only one")
        wholes = [part._replace(rows=ALL) for part in (first, second)]
        if not torch.equal(*(p.read(tensors, self._dtype) for p in wholes)):
            raise ValueError(
                f"{first.name} and {second.name} are tied in this engine, but they differ. Keep them tied, "
                "as PEFT's ensure_weight_tying does, or start the engine from a model in which they differ"
            )

"""Writes new values into a loaded model's weights, through the name table. Each tensor keeps its address."""

from collections.abc import Iterable

import torch

from nanovllm.models.loading import formats
from nanovllm.models.loading.formats import Storage
from nanovllm.models.loading.table import Entry, MatrixEntry, TensorEntry
from nanovllm.models.loading.tensors import Part, Tensors
from nanovllm.ops.quantize import FP8_BLOCK, rows_per_scale, scales_per_row


class Writer:
    """`missing` holds the name of each entry, by its index, whose destination has no valid values."""

    def __init__(
        self, entries: list[Entry], dtype: torch.dtype, device: torch.device, storage: Storage
    ) -> None:
        self.entries, self._dtype, self.device = entries, dtype, device
        # A matrix that the engine keeps in FP8 may be given in 16 bits, even if the checkpoint's was not.
        self._to_fp8 = Storage(to_fp8=storage.to_fp8 or "blocks")
        self.missing: dict[int, str] = {}
        self._places: dict[str, list[tuple[int, Part]]] = {}  # what each name fills, under either spelling
        for index, entry in enumerate(entries):
            for part in filter(None, (entry.part, entry.part.alias)):
                self._places.setdefault(part.name, []).append((index, part))

    def check(self, tensors: Tensors, shapes: Tensors) -> list[str]:
        """Raise unless all of `tensors` can be written. Returns the names to give to `write`.

        `shapes` are the same tensors, read to the meta device.
        """
        known = [name for name in self._places if name in tensors]
        given: dict[int, Part] = {}
        for name in known:
            for index, part in self._places[name]:
                self._check_entry(self.entries[index], part, shapes)
                if (other := given.setdefault(index, part)) is not part:
                    self._check_equal(other, part, tensors)
        shapes.check_all_read()
        return known

    def write(self, name: str, tensors: Tensors) -> None:
        for index, part in self._places[name]:
            if isinstance(entry := self.entries[index], TensorEntry):
                entry.destination.copy_(entry.transform(part.read(tensors, entry.destination.dtype)))
            else:
                self._write_matrix(entry, part, tensors)
            self.missing.pop(index, None)

    def forget(self, names: Iterable[str]) -> None:
        """Mark these weights as missing."""
        for name in dict.fromkeys(names):
            self.missing.update((index, self.entries[index].part.name) for index, _ in self._places[name])

    def _write_matrix(self, entry: MatrixEntry, part: Part, tensors: Tensors) -> None:
        whole, rows = entry.destination, entry.rows
        storage = Storage() if whole.scales is None else self._to_fp8
        new = formats.read_matrix(tensors, part, self._dtype, storage)
        if whole.scales is None:
            whole.data[entry.expert][rows].copy_(new.values(self._dtype))
            return
        assert new.scales is not None
        whole.data[entry.expert][rows].copy_(new.data)
        step = rows_per_scale(whole)
        whole.scales[entry.expert][rows.start // step : rows.stop // step].copy_(new.scales[::step])

    def _check_entry(self, entry: Entry, part: Part, shapes: Tensors) -> None:
        if isinstance(entry, TensorEntry):
            part.read(shapes, self._dtype)
            return
        whole, new = entry.destination, formats.read_matrix(shapes, part, self._dtype, Storage())
        if whole.scales is None or new.scales is None:
            return
        if scales_per_row(new) > scales_per_row(whole):
            raise ValueError(f"{part.name} has a scale for each block, but the engine keeps one for each row")
        has_row_scales = shapes.shape_of(formats.scales_name(shapes, part.name) or "") == (
            *part.shape[:-1],
            1,
        )
        if rows_per_scale(whole) == FP8_BLOCK and has_row_scales:
            raise ValueError(f"{part.name} has a scale for each row, but the engine keeps one for each block")

    def _check_equal(self, first: Part, second: Part, tensors: Tensors) -> None:
        """Both fill the same weight, as tied embeddings do. Whole tensors are compared, so ranks agree."""
        if first.shape != second.shape:
            raise ValueError(f"{first.name} and {second.name} hold the same weight: give only one")
        wholes = [part._replace(rows=slice(None)) for part in (first, second)]
        if not torch.equal(*(p.read(tensors, self._dtype) for p in wholes)):
            raise ValueError(
                f"{first.name} and {second.name} are tied in this engine, but they differ. Keep them tied, "
                "as PEFT's ensure_weight_tying does, or start the engine from a model in which they differ"
            )

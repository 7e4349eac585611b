"""What a `Batch` has for layers with a sliding window, and for layers that read another layer's KV cache.

The ops never see these. Each layer is given a plain `Batch` with its own slots, block tables and tiles.
"""

from typing import NamedTuple

from nanovllm.ops.tiled import Tiles
from nanovllm.ops.types import Array, Batch, Residual


class Windows(NamedTuple):
    """A block has room for only a few window layers, so each group of them has block tables of its own.

    A row of these tables is a ring, since only the newest blocks are needed: position p is in the entry
    p // block_size % the ring's length.
    """

    tables: Array  # [groups, 1 + rows, the ring's length]. The first row is all zeros, for padding tokens
    rows: Array  # [tokens]: 1 + each token's row
    tiles: Tiles  # they leave out the blocks that lie behind the window
    slots: Array = None  # [groups, tokens]

    def locate(self, batch: Batch, block_size: int) -> Batch:
        """`batch` with the slots. They are computed on the device, so the host needs no copy of the rings."""
        entries = batch.positions // block_size % self.tables.shape[2]
        slots = self.tables[:, self.rows, entries] * block_size + batch.positions % block_size
        return batch._replace(windows=self._replace(slots=slots.contiguous()))

    def select(self, batch: Batch, group: int | None) -> Batch:
        """The batch as the layers of one group see it. Layers that are in none use the ordinary blocks."""
        if group is None:
            return batch._replace(tiles=self.tiles)
        slots = None if self.slots is None else self.slots[group]
        return batch._replace(slots=slots, block_tables=self.tables[group, 1:], tiles=self.tiles)


class Wanted(NamedTuple):
    """The last token of each chunk, and the tokens from the first of a readout on.

    Layers with shared KV store nothing, so only these tokens go through them. A step that only decodes
    wants all its tokens, and leaves this empty.
    """

    tokens: Array  # [wanted]: their indices in the step
    places: Array  # [tokens]: each token's index among the wanted ones; any index if it is not wanted
    batch: Batch  # of the wanted tokens alone, without slots

    def take(self, x: Residual, batch: Batch) -> tuple[Residual, Batch]:
        """A copy of the wanted tokens' stream, which must have nothing pending, and their batch."""
        per_layer = None if x.per_layer is None else x.per_layer.index_select(0, self.tokens)
        few = Residual(x.hidden.index_select(0, self.tokens), per_layer=per_layer)
        return few, self.batch._replace(block_tables=batch.block_tables)

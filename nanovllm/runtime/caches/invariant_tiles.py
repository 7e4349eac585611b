"""The attention tiles for `batch_invariant=True`."""

import numpy as np

from nanovllm.ops.tiled import INVARIANT_ROWS, Tiles
from nanovllm.runtime.caches.tiles import Tiler


class InvariantTiler(Tiler):
    """No context is split or shared, because where that happens would depend on the other requests.

    A decode is a prefill tile of one token. It is still listed under `decode`, where graphs have room for it.
    """

    prefill_rows = INVARIANT_ROWS

    def tiles(self, chunks: np.ndarray, tables: np.ndarray) -> Tiles:
        is_prefill = chunks[:, 2] > 1
        rows, firsts, counts, ends = chunks[~is_prefill].T
        prefill = self._prefill(*chunks[is_prefill].T)
        decode = self._prefill(rows, firsts, counts, ends, self.slack)
        return super().tiles(chunks[:0], tables)._replace(prefill=prefill, decode=decode)

    def capacity(self, num_tokens: int, max_num_seqs: int, mixed: bool) -> Tiles:
        usual = super().capacity(num_tokens, max_num_seqs, mixed)
        return usual._replace(decode=min(num_tokens, max_num_seqs), shared=0, parts=0, merges=0)

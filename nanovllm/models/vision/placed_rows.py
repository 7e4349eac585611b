"""What a `Batch` has of its images, and what the decoder does with that."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanovllm.ops.torch_ops import TorchOps
from nanovllm.ops.types import Array, Batch, KVCache, Ops, Residual, Rotary

_TORCH = TorchOps()


class PlacedRows(NamedTuple):
    tokens: Array  # [placeholders]: their indices in the step
    # [placeholders, sets, hidden_size]. Set 0 replaces the embedding, and set j + 1 is added after layer j.
    rows: Tensor
    pad_id: int  # Gemma's per-layer embeddings are looked up under this id
    # Only for Qwen's M-RoPE, where a token has three positions: in time, in y and in x.
    offsets: Array = None  # [tokens, 3]: what each adds to the token's entry of `Batch.rope_rows`
    axes: Tensor | None = None  # for each column of the RoPE table, which of the three it follows
    # Only if an image's tokens see each other both ways. For each: (row, first token, its position, count).
    runs: list[tuple[int, int, int, int]] | None = None

    def embed(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """Returns the ids for any further embeddings."""
        hidden[self.tokens] = self.rows[:, 0]
        return token_ids.index_fill(0, self.tokens.long(), self.pad_id)

    def add_after(self, layer: int, ops: Ops, x: Residual) -> None:
        if layer + 1 < self.rows.shape[1]:
            ops.flush(x)
            x.hidden[self.tokens] += self.rows[:, layer + 1]

    def attend_both_ways(self, q: Tensor, out: Tensor, cache: KVCache, batch: Batch, window: int) -> None:
        """Overwrite causal attention's results for the images' tokens. The window still bounds the past."""
        block_size, table_width = cache.keys.shape[2], batch.block_tables.shape[1]
        for row, first, start, count in self.runs or ():
            positions = torch.arange(max(start - window + 1, 0), start + count, device=q.device)
            places = batch.block_tables[row, positions // block_size % table_width], positions % block_size
            keys = _TORCH.read_cache(cache.keys, cache.key_scales, *places)
            values = _TORCH.read_cache(cache.values, cache.value_scales, *places)
            visible = positions > positions[-count:, None] - window
            queries = q[first : first + count].float()
            queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            out[first : first + count] = attended[0].transpose(0, 1).flatten(1)

    def rotations(self, rotary: Rotary, batch: Batch) -> tuple[Rotary, Batch]:
        """A RoPE table with a row for each token of the step, so that the ops need only one position.

        Call it before the QKV matmul: the RoPE kernel reads its table while the kernel before it still runs.
        """
        positions = batch.positions[:, None] + self.offsets[:, self.axes]
        table = rotary.table.gather(0, positions.long())
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return rotary._replace(table=table), batch._replace(positions=rows)

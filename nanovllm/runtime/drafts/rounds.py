"""What a step does besides, in an engine that drafts. Such a step is called a *round*.

    forward   place the tokens -> the model's layers -> a head's keys and values
    sample    the sampler -> accept -> look up n-grams
    draft     one pass of a head or a draft model for each token of the next draft

Each line is a CUDA graph, and the last is replayed several times. Nothing in a round waits for the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops import drafts
from nanovllm.ops.drafts import DraftTable
from nanovllm.ops.types import Batch
from nanovllm.runtime.caches.cutting import CacheWork
from nanovllm.runtime.inputs import RequestStates, StepInputs
from nanovllm.runtime.outputs.logits import LogitsProcessor
from nanovllm.step import Limits, StepPlan


@dataclass(eq=False)
class Rounds:
    """It drafts by n-gram lookup, if the engine has no model that drafts."""

    main: Decoder
    limits: Limits
    slot_ids: Tensor  # the token in each slot
    cutter: CacheWork
    requests: RequestStates
    sampler: LogitsProcessor

    def __post_init__(self) -> None:
        limits, slot_ids = self.limits, self.slot_ids
        self._ops: Any = drafts
        if self.main.ops.is_capturable:
            from nanovllm.ops.kernels import drafting

            self._ops = drafting
        rows = 1 + limits.max_num_seqs
        self.table = DraftTable(
            ids=slot_ids.new_zeros(rows, 1 + limits.max_drafts),
            positions=slot_ids.new_zeros(rows),
            samples=slot_ids.new_zeros(4, limits.max_num_chunks),
            slot_ids=slot_ids.view(-1, limits.block_size),
        )
        self._rows = slot_ids.new_zeros(limits.max_num_chunks)  # the output of the op `accept`
        self.sampler.true_lengths = self.table.samples[2]

    def place(self, inputs: StepInputs) -> Batch:
        if (planned := inputs.batch).rope_rows is None:
            return self._place(inputs, self.cutter, lag=0)
        shifts = planned.rope_rows - planned.positions  # they stay, while the positions are corrected
        batch = self._place(inputs, self.cutter, lag=0)
        return batch._replace(rope_rows=batch.positions + shifts)

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Only a head has a cache that must follow every step."""

    def accept(self, sampled: Tensor, hidden: Tensor) -> None:
        self._ops.accept(self.table, sampled, rows := self._rows[: len(hidden)])
        if lengths := self.main.drafter.ngram_lengths:
            self._ops.look_up_ngrams(self.table, rows, self.requests.device_block_tables, *lengths)

    def draft(self, plan: StepPlan) -> Callable[[], list[list[int]]]:
        if not plan.drafting:
            return list
        rows = [1 + row for row, _ in plan.drafting]
        ids = self.table.ids[: max(rows) + 1].to("cpu", non_blocking=True, copy=True)
        return lambda: ids.numpy()[rows, 1:].tolist()

    def _place(self, inputs: StepInputs, cutter: CacheWork, lag: int) -> Batch:
        self.table.samples.zero_()
        self._ops.place(self.table, inputs.token_ids, inputs.batch, inputs.sampling, lag)
        return self._trim(inputs.batch, cutter)

    def _trim(self, batch: Batch, cutter: CacheWork) -> Batch:
        """The batch, with all that depends on its positions brought in line with them."""

        def trim(tiles: Any, window: int | None) -> Any:
            own = tiles, batch.positions, window, self.limits.block_size
            return tiles._replace(decode=self._ops.trim_tiles(*own)) if len(tiles.decode) else tiles

        windows, wanted = batch.windows, batch.wanted
        if cutter.rings:
            windows = windows._replace(tiles=trim(windows.tiles, cutter.rings.window))
        if wanted and len(wanted.tokens):
            few = wanted.batch._replace(positions=batch.positions.index_select(0, wanted.tokens))
            few.chunks[:, 3] = batch.chunks[:, 3]
            wanted = wanted._replace(batch=self._trim(few, cutter))
        return batch._replace(tiles=trim(batch.tiles, None), windows=windows, wanted=wanted)

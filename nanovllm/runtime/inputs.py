"""Turns a StepPlan's lists into the arrays that the model takes.

A plan says only what is new. What stays the same from step to step, such as a request's block table and
its sampling parameters, is kept here under the request's row.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from nanovllm.ops.types import Array, Batch, SamplingTensors
from nanovllm.step import Admission, Limits, NewBlocks, StepPlan


class SamplingTable(Protocol):
    """The sampling parameters of each row, such as its temperature."""

    def admit(self, admission: Admission) -> None: ...

    def select(self, rows: np.ndarray, lengths: np.ndarray) -> SamplingTensors:
        """These rows sample in this step, and have this many tokens. The length is part of the seed."""


class WorkCutter(Protocol):
    def cut(self, plan: StepPlan, chunks: np.ndarray, block_tables: np.ndarray) -> tuple[Any, ...]:
        """A `Batch`'s fields from `tiles` on: its chunks, in pieces that a GPU computes in parallel."""


class StepInputs(NamedTuple):
    """What the device needs for one step, but for the block tables. It is uploaded with a single copy."""

    # For Runner.sample. These must come first: all CUDA graphs expect them at the start of the upload.
    sample_from: Array  # [samples]: the index of each token whose logits are sampled from
    sampling: SamplingTensors
    # For Runner.forward.
    token_ids: Array  # [tokens]: IN_FLIGHT stands for a token that the previous step is still sampling
    in_flight_from: Array  # [tokens]: where it is among the previous step's samples; unused for others
    batch: Batch


class ImageInputs(Protocol):
    def prepare(self, plan: StepPlan, inputs: StepInputs) -> StepInputs:
        """Run the vision tower on the plan's new images, and add what the model needs of images."""


class RequestStates:
    """What the runner remembers about each running request, indexed by its row."""

    def __init__(
        self,
        limits: Limits,
        sampling: SamplingTable,
        cutter: WorkCutter,
        device: torch.device,
        images: ImageInputs | None = None,
    ) -> None:
        self.block_size, self._sampling, self._cutter = limits.block_size, sampling, cutter
        self._images = images
        # For each row, the index of its latest token among the samples of the step that sampled it.
        self._sample_index = np.zeros(limits.max_num_seqs, np.int32)
        # The host computes slots from its copy of the block tables, and attention reads the device's copy.
        max_blocks = (limits.max_model_len + limits.block_size - 1) // limits.block_size
        self._block_tables = np.zeros((limits.max_num_seqs, max_blocks), np.int32)
        self.device_block_tables = torch.zeros(self._block_tables.shape, dtype=torch.int32, device=device)

    def prepare(self, plan: StepPlan, cutter: WorkCutter | None = None) -> StepInputs:
        """Record the plan's new requests and blocks, and return its inputs as NumPy arrays.

        A drafter gives its own `cutter`, since its layers have other shapes.
        """
        for admission in plan.admitted:
            self._sampling.admit(admission)
        if plan.new_blocks:
            self._extend_block_tables(plan.new_blocks)

        # An entry for each chunk. For example, with starts [7, 0] and counts [1, 3]:
        rows, starts, counts = np.fromiter(plan.rows + plan.starts + plan.counts, np.int64).reshape(3, -1)
        lengths = starts + counts  # [8, 3]: the context lengths
        ends = counts.cumsum()  # [1, 4]: where each chunk ends among the step's tokens
        firsts = ends - counts  # [0, 1]: and where it begins
        chunks = np.array([rows, firsts, counts, lengths]).T

        # An entry for each token. If every chunk is one token, the chunks' entries are the same.
        token_rows, positions = rows, starts
        if len(plan.token_ids) > len(rows):
            token_rows = rows.repeat(counts)
            positions = np.arange(len(plan.token_ids)) + (starts - firsts).repeat(counts)  # [7, 0, 1, 2]
        table_index, offsets = np.divmod(positions, self.block_size)
        slots = self._block_tables[token_rows, table_index] * self.block_size + offsets

        # A chunk that reaches the end of its request samples the next token, from its last token's logits.
        sampled = slice(None) if len(plan.sampled) == len(rows) else np.array(plan.sampled, np.intp)
        sampled_rows = rows[sampled]
        work = (cutter or self._cutter).cut(plan, chunks, self._block_tables)
        inputs = StepInputs(
            sample_from=ends[sampled] - 1,
            sampling=self._sampling.select(sampled_rows, lengths[sampled]),
            token_ids=np.frombuffer(plan.token_ids, np.int32),
            in_flight_from=self._sample_index[token_rows],
            batch=Batch(positions, slots, chunks, self.device_block_tables, *work),
        )
        self._sample_index[sampled_rows] = np.arange(len(plan.sampled))  # for the next step
        is_main = cutter is None or cutter is self._cutter  # a drafter sees no images
        return self._images.prepare(plan, inputs) if self._images and is_main else inputs

    def _extend_block_tables(self, new_blocks: list[NewBlocks]) -> None:
        """Write the new entries to both copies of the tables. Only those entries are uploaded."""
        width, device = self._block_tables.shape[1], self.device_block_tables.device
        indices: list[int] = []  # into the flattened tables
        blocks: list[int] = []
        for row, first, new in new_blocks:
            indices += range(row * width + first, row * width + first + len(new))
            blocks += new
        # A GPU copies from pinned memory by itself, so the host need not wait for the copy.
        host = torch.empty(
            2 * len(indices), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
        )
        changes = host.numpy().reshape(2, -1)
        changes[:] = indices, blocks
        changes[1] += 1  # block 0 of the cache is for padding, so the scheduler's block b is block b + 1 here
        self._block_tables.put(*changes)
        device_indices, device_blocks = host.to(device, non_blocking=True).chunk(2)
        self.device_block_tables.view(-1).scatter_(0, device_indices, device_blocks.int())

"""Runs the vision tower, keeps its rows in a table, and gives each step those of its placeholders.

engine/caches/image_rows.py decides what the table holds. A step with an image runs without a CUDA graph: the
tower has none either, and takes longer than the step's launches. All other steps keep their graphs.
"""

import math

import numpy as np
import torch
from PIL import Image

from nanovllm.models.decoder import Decoder
from nanovllm.models.vision.placed_rows import PlacedRows
from nanovllm.runtime.inputs import StepInputs
from nanovllm.runtime.transfer import to_device
from nanovllm.step import ImageChunk, Limits, NewImage, StepPlan


class Placer:
    def __init__(self, decoder: Decoder, limits: Limits, batch_invariant: bool) -> None:
        self._tower, self._device, model = decoder.tower, decoder.embedding.device, decoder.config
        self._table = decoder.embedding.new_empty(limits.image_rows, self._tower.num_sets, model.hidden_size)
        # torch's matmuls round differently at each size, so for the same bits an image goes alone.
        self._batch_rows = 0 if batch_invariant else _batch_rows(limits)
        self._pad_id = self._tower.model.config.text_config.pad_token_id or 0
        self._axes = torch.tensor(model.rope_axes * 2, device=self._device) if model.rope_axes else None
        # For each row, the RoPE position of a token behind all its images, less the token's index.
        self._shifts = np.zeros(limits.max_num_seqs, np.int64)

    def prepare(self, plan: StepPlan, inputs: StepInputs) -> StepInputs:
        batch, chunks, offsets = inputs.batch, plan.image_chunks, None
        if self._axes is not None:
            rope_rows, offsets = self._rope_positions(plan, batch.chunks, batch.positions)
            batch = batch._replace(rope_rows=rope_rows)
        if rows := [row for chunk in chunks for row in chunk.rows]:
            self._encode([image for chunk in chunks for image in chunk.new])
            tokens = np.array([token for chunk in chunks for token in chunk.tokens])
            values = self._table[to_device(np.array(rows), self._device)]
            runs = _runs(chunks, batch.positions) if self._tower.processor.attends_both_ways else None
            batch = batch._replace(images=PlacedRows(tokens, values, self._pad_id, offsets, self._axes, runs))
        return inputs._replace(batch=batch)

    def _encode(self, images: list[NewImage]) -> None:
        """In batches whose activations the memory plan has allowed for."""
        padded = self._tower.processor.padded_tokens
        while images:
            totals = np.cumsum([max(len(image.rows), padded) for image in images])
            count = max(int((totals <= self._batch_rows).sum()), 1)
            batch, images = images[:count], images[count:]
            pixels = [{k: to_device(v, self._device) for k, v in image.pixels.items()} for image in batch]
            rows = to_device(np.concatenate([image.rows for image in batch]), self._device)
            self._table[rows] = self._tower.encode(pixels).to(self._table.dtype)

    def _rope_positions(
        self, plan: StepPlan, chunks: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        for admission in plan.admitted:
            self._shifts[admission.row] = 0
        for chunk in plan.image_chunks:
            self._shifts[chunk.row] = chunk.shift
        rope_rows = positions + self._shifts[chunks[:, 0]].repeat(chunks[:, 2])
        offsets = np.zeros((len(positions), 3), np.int32) if plan.image_chunks else None
        for chunk in plan.image_chunks:
            if offsets is not None and chunk.positions is not None:
                tokens = slice(chunk.first, chunk.first + len(chunk.positions))
                rope_rows[tokens] = chunk.positions[:, 0]
                offsets[tokens] = chunk.positions - chunk.positions[:, :1]
        return rope_rows, offsets


def _runs(chunks: list[ImageChunk], positions: np.ndarray) -> list[tuple[int, int, int, int]]:
    return [
        (chunk.row, int(run[0]), int(positions[run[0]]), len(run))
        for chunk in chunks
        if chunk.tokens
        for run in np.split(chunk.tokens, np.flatnonzero(np.diff(chunk.tokens) > 1) + 1)
    ]


def largest_chunk(decoder: Decoder, limits: Limits, num_tokens: int) -> ImageChunk:
    """For a trial step whose first chunk has `num_tokens`: the tower's largest batch, and one image."""
    processor, side = decoder.tower.processor, 32 * math.isqrt(limits.max_image_tokens)
    count, pixels = sum(processor.shape(side, side).runs), processor.pixels(Image.new("RGB", (side, side)))
    new = [NewImage(pixels, [0] * count)] * math.ceil(_batch_rows(limits) / count)
    placed = min(count, num_tokens) if processor.attends_both_ways else num_tokens
    return ImageChunk(0, 0, list(range(placed)), [0] * placed, new)


def estimate_image_bytes(decoder: Decoder, limits: Limits) -> int:
    """What that trial would measure, from the shapes alone: the tower's activations, and the table."""
    table = limits.image_rows * decoder.tower.num_sets * decoder.config.hidden_size
    return decoder.embedding.dtype.itemsize * (_batch_rows(limits) * decoder.tower.width + table)


def _batch_rows(limits: Limits) -> int:
    """About a quarter of a step. It is a whole number of the largest images, so that the trial fills it."""
    return limits.max_image_tokens * max(limits.max_num_batched_tokens // 4 // limits.max_image_tokens, 1)

"""Rounds in which a model drafts: a smaller one, or the checkpoint's own head.

Its cache has the same blocks, rows and copies as the main model's, and follows every step. So prefix reuse
and preemption need nothing more. It samples with the request's own settings and noise. Where the two
models' logits are close, the same noise picks the same token, so drafts are accepted at any temperature.
"""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanovllm.models.decoder import Attention, Decoder
from nanovllm.models.ranks import Ranks
from nanovllm.ops.types import Batch, Residual, SamplingTensors
from nanovllm.runtime.caches.cutting import CacheWork
from nanovllm.runtime.drafts.rounds import Rounds
from nanovllm.runtime.inputs import RequestStates, StepInputs
from nanovllm.runtime.launcher import Launcher
from nanovllm.runtime.outputs.logits import LogitsProcessor
from nanovllm.runtime.outputs.sampling import Needs
from nanovllm.step import IN_FLIGHT, StepPlan

# Passes have one kind of graph. Filters and edits that a request does not use cost it little.
_NEEDS = Needs.FILTERS | Needs.EDITS


class PassParts(NamedTuple):
    main: Decoder
    ranks: Ranks
    caches: list[Any]  # of the drafter's layers
    cutter: CacheWork  # for those layers
    requests: RequestStates
    sampler: LogitsProcessor
    launcher: Launcher  # of the passes


class ModelRounds(Rounds):
    """A *pass* computes one token of each drafting request, and samples the next."""

    lag = 0  # how many positions before a token the drafter stores what it computes for it

    def __init__(self, *common: Any, parts: PassParts) -> None:
        super().__init__(*common)
        (
            self._main,
            self._ranks,
            self._caches,
            self._own_cutter,
            self._requests,
            self._sampler,
            self._launcher,
        ) = parts
        self.decoder: Decoder = self._main.drafter.decoder

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        own = batch.drafts.batch
        batch = batch._replace(tiles=own.tiles, segments=own.segments, windows=own.windows, wanted=None)
        self._run(token_ids, self._trim(batch._replace(rope_rows=None, images=None), self._own_cutter))

    def draft(self, plan: StepPlan) -> Callable[[], list[list[int]]]:
        if plan.drafting:
            # All passes have the same inputs. They are planned at the last position that has a slot.
            rows, ends = map(list, zip(*plan.drafting))
            count, starts = len(rows), [end - 1 for end in ends]
            passes = StepPlan(
                rows, starts, [1] * count, array("i", [IN_FLIGHT] * count), sampled=[*range(count)]
            )
            inputs = self._requests.prepare(passes, self._own_cutter)
            inputs.batch.positions[:] -= self.lag
            if inputs.batch.segments:
                inputs.batch.segments.runs[:, 2] = 0  # no token of a draft changes a state
            self._sampler.prepare(None, _NEEDS)
            self._launcher.forward(inputs, self.run_pass, times=plan.num_passes)
            self._launcher.end_step()
        return super().draft(plan)

    def run_pass(self, inputs: StepInputs) -> None:
        batch = self._place(inputs, self._own_cutter, self.lag)
        logits = self.decoder.logits(self._run(inputs.token_ids, batch))
        sampled = torch.empty_like(inputs.token_ids)
        sampling = SamplingTensors(*(field[: len(sampled)] for field in inputs.sampling))
        self._sampler.sample(logits, sampling, _NEEDS, out=sampled)
        self._ranks.broadcast(sampled)  # each rank has a whole draft model, and they must not differ
        rows, columns = self.table.samples[:2, : len(sampled)]
        self.table.ids[rows, columns] = sampled
        batch.drafts.chunks[:, 0] += batch.chunks[
            :, 2
        ]  # the next pass takes the next column; padding stays 0

    def _run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        hidden = self._embed(token_ids)
        if batch.windows:
            batch = batch.windows.locate(batch, self._block_size)
        self.decoder.forward(hidden, token_ids, batch, self._caches)
        return hidden

    def _embed(self, token_ids: Tensor) -> Tensor:
        hidden = self.decoder.embedding.new_empty(len(token_ids), self.decoder.config.hidden_size)
        self.decoder.embed(token_ids, hidden)
        return hidden


class HeadRounds(ModelRounds):
    """The head's keys and values at position t depend on the token at t + 1. They are stored with that token.

    `DraftWork.links` says for each token where the main model's output before it is: see `link_tokens`.
    """

    lag = 1

    def __init__(self, *common: Any, parts: PassParts) -> None:
        super().__init__(*common, parts=parts)
        # By 1 + row: the main model's output at the last valid position, and what the next pass reads.
        shape = 2, len(self.table.ids), self.decoder.config.hidden_size
        self._outputs, self._next_inputs = self.decoder.embedding.new_zeros(shape)

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        """With one layer, keys and values need no attention and no MLP. So this costs little."""
        ops, (layer,), (rows, reads, writes) = self.decoder.ops, self.decoder.layers, batch.drafts.links.T
        outputs = ops.normalize(Residual(hidden), self._main.final_norm)
        before = torch.where(reads[:, None] > 0, self._outputs[reads], outputs.roll(1, 0))
        self._outputs[writes] = outputs
        positions = (batch.positions - 1).clamp_(min=0)
        blocks = batch.block_tables[rows - 1, positions // self._block_size]
        slots = (blocks * self._block_size + positions % self._block_size) * (rows > 0)
        x = Residual(self._main.drafter.head.embed(self.decoder, token_ids, before))
        attention = layer.mixer
        assert isinstance(attention, Attention)
        qkv = ops.norm_linear(x, layer.mixer_norm, attention.qkv)[
            :, : -attention.out.shape[1]
        ]  # not the gate
        ops.rope_and_store(
            qkv, attention.rotary, self._caches[0], batch._replace(positions=positions, slots=slots)
        )

    def accept(self, sampled: Tensor, hidden: Tensor) -> None:
        super().accept(sampled, hidden)
        outputs = self.decoder.ops.normalize(Residual(hidden), self._main.final_norm)
        self._outputs[self._rows[: len(hidden)]] = self._next_inputs[self._rows[: len(hidden)]] = outputs

    def _run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        hidden = super()._run(token_ids, batch)
        outputs = self.decoder.ops.normalize(Residual(hidden), self.decoder.final_norm)
        self._next_inputs[self.table.samples[0, : len(hidden)]] = outputs
        return hidden

    def _embed(self, token_ids: Tensor) -> Tensor:
        before = self._next_inputs[self.table.samples[0, : len(token_ids)]]
        return self._main.drafter.head.embed(self.decoder, token_ids, before)

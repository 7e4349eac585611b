"""Rounds in which a model drafts: a smaller one, or the checkpoint's own head.

Its cache has the same blocks, rows and copies as the main model's, and follows every step. So prefix reuse
and preemption need nothing more. It samples with the request's own settings and noise. Where the two
models' logits are close, the same noise picks the same token, so drafts are accepted at any temperature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanovllm.models.decoder import Attention, Decoder
from nanovllm.models.ranks import Ranks
from nanovllm.ops.types import Batch, Residual, SamplingTensors
from nanovllm.runtime.caches.cutting import CacheWork
from nanovllm.runtime.drafts.rounds import Rounds
from nanovllm.runtime.inputs import StepInputs
from nanovllm.runtime.launcher import Launcher
from nanovllm.runtime.outputs.sampling import Needs
from nanovllm.step import IN_FLIGHT, StepPlan

# Passes have one kind of graph. Filters and edits that a request does not use cost it little.
_NEEDS = Needs.FILTERS | Needs.EDITS


@dataclass(eq=False)
class ModelRounds(Rounds):
    """A *pass* computes one token of each drafting request, and samples the next."""

    ranks: Ranks
    caches: list[Any]  # of the drafter's layers
    own_cutter: CacheWork  # for those layers
    launcher: Launcher  # of the passes
    lag = 0  # how many positions before a token the drafter stores what it computes for it

    def __post_init__(self) -> None:
        super().__post_init__()
        self.decoder: Decoder = self.main.drafter.decoder

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        own = batch.drafts.batch
        batch = batch._replace(tiles=own.tiles, segments=own.segments, windows=own.windows, wanted=None)
        self._run(token_ids, self._trim(batch._replace(rope_rows=None, images=None), self.own_cutter))

    def draft(self, plan: StepPlan) -> Callable[[], list[list[int]]]:
        if plan.drafting:
            # All passes have the same inputs. They are planned at the last position that has a slot.
            passes = StepPlan()
            for row, end in plan.drafting:
                passes.add_chunk(row, end - 1, [IN_FLIGHT], samples=True)
            inputs = self.requests.prepare(passes, self.own_cutter)
            inputs.batch.positions[:] -= self.lag
            if inputs.batch.segments:
                inputs.batch.segments.decode[:, 2] = 0  # no token of a draft changes a state
            self.sampler.prepare(None, _NEEDS)
            self.launcher.forward(inputs, self.run_pass, times=plan.num_passes)
            self.launcher.end_step()
        return super().draft(plan)

    def run_pass(self, inputs: StepInputs) -> None:
        batch = self._place(inputs, self.own_cutter, self.lag)
        logits = self.decoder.logits(self._run(inputs.token_ids, batch))
        sampled = torch.empty_like(inputs.token_ids)
        sampling = SamplingTensors(*(field[: len(sampled)] for field in inputs.sampling))
        self.sampler.sample(logits, sampling, _NEEDS, out=sampled)
        self.ranks.broadcast(sampled)  # each rank has a whole draft model, and they must not differ
        rows, columns = self.table.samples[:2, : len(sampled)]
        self.table.ids[rows, columns] = sampled
        # The next pass takes the next column. A padding chunk's count is 0, so it stays as it is.
        batch.drafts.chunks[:, 0] += batch.chunks[:, 2]

    def _run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        hidden = self._embed(token_ids)
        if batch.windows:
            batch = batch.windows.locate(batch, self._block_size)
        self.decoder.forward(hidden, token_ids, batch, self.caches)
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

    def __post_init__(self) -> None:
        super().__post_init__()
        # By 1 + row: the main model's output at the last valid position, and what the next pass reads.
        shape = 2, len(self.table.ids), self.decoder.config.hidden_size
        self._outputs, self._next_inputs = self.decoder.embedding.new_zeros(shape)

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        """With one layer, keys and values need no attention and no MLP. So this costs little."""
        ops, (layer,), (rows, reads, writes) = self.decoder.ops, self.decoder.layers, batch.drafts.links.T
        outputs = ops.normalize(Residual(hidden), self.main.final_norm)
        before = torch.where(reads[:, None] > 0, self._outputs[reads], outputs.roll(1, 0))
        self._outputs[writes] = outputs
        positions = (batch.positions - 1).clamp_(min=0)
        blocks = batch.block_tables[rows - 1, positions // self._block_size]
        slots = (blocks * self._block_size + positions % self._block_size) * (rows > 0)
        x = Residual(self.main.drafter.head.embed(self.decoder, token_ids, before))
        attention, before_each = layer.mixer, batch._replace(positions=positions, slots=slots)
        assert isinstance(attention, Attention)
        qkv = ops.norm_linear(x, layer.mixer_norm, attention.qkv)  # its last columns are the gate's
        ops.rope_and_store(qkv[:, : -attention.out.shape[1]], attention.rotary, self.caches[0], before_each)

    def accept(self, sampled: Tensor, hidden: Tensor) -> None:
        super().accept(sampled, hidden)
        outputs = self.decoder.ops.normalize(Residual(hidden), self.main.final_norm)
        self._outputs[self._rows[: len(hidden)]] = self._next_inputs[self._rows[: len(hidden)]] = outputs

    def _run(self, token_ids: Tensor, batch: Batch) -> Tensor:
        hidden = super()._run(token_ids, batch)
        outputs = self.decoder.ops.normalize(Residual(hidden), self.decoder.final_norm)
        self._next_inputs[self.table.samples[0, : len(hidden)]] = outputs
        return hidden

    def _embed(self, token_ids: Tensor) -> Tensor:
        before = self._next_inputs[self.table.samples[0, : len(token_ids)]]
        return self.main.drafter.head.embed(self.decoder, token_ids, before)

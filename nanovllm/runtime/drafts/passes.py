"""How a model drafts. A *pass* computes one token of each drafting request, and samples the next.

It samples with the request's own settings and noise. Where the two models' logits are close, the same noise
picks the same token, so drafts are accepted at any temperature.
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
class Passes(Rounds):
    """The `drafts` of a draft model's own runner."""

    ranks: Ranks
    decoder: Decoder  # that drafts
    caches: list[Any]  # of its layers
    own_cutter: CacheWork  # for those layers
    launcher: Launcher  # of the passes
    lag = 0  # how many positions before a token the drafter stores what it computes for it

    def launch(self, drafting: list[tuple[int, int]], count: int) -> None:
        """Queue `count` passes. All have the same inputs, planned at each row's last position with a slot."""
        plan = StepPlan()
        for row, end in drafting:
            plan.add_chunk(row, end - 1, [IN_FLIGHT], samples=True)
        inputs = self.requests.prepare(plan, self.own_cutter)
        inputs.batch.positions[:] -= self.lag
        if inputs.batch.segments:
            inputs.batch.segments.decode[:, 2] = 0  # no token of a draft changes a state
        self.sampler.prepare(None, _NEEDS)
        self.launcher.forward(inputs, self.run_pass, times=count)
        self.launcher.end_step()

    def run_pass(self, inputs: StepInputs) -> None:
        batch, count = self._place(inputs, self.own_cutter, self.lag), len(inputs.token_ids)
        rows, columns = self.table.samples[:2, :count]
        logits = self.decoder.logits(self._forward(inputs.token_ids, rows, batch))
        sampled = torch.empty_like(inputs.token_ids)
        sampling = SamplingTensors(*(field[:count] for field in inputs.sampling))
        self.sampler.sample(logits, sampling, _NEEDS, out=sampled)
        self.ranks.broadcast(sampled)  # each rank has a whole draft model, and they must not differ
        self.table.ids[rows, columns] = sampled
        # The next pass takes the next column. A padding chunk's count is 0, so it stays as it is.
        batch.drafts.chunks[:, 0] += batch.chunks[:, 2]

    def _forward(self, token_ids: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        if batch.windows:
            batch = batch.windows.locate(batch, self.limits.block_size)
        hidden = self.decoder.embedding.new_empty(len(token_ids), self.decoder.config.hidden_size)
        self.decoder.embed(token_ids, hidden)
        self.decoder.forward(hidden, token_ids, batch, self.caches)
        return hidden


class HeadRounds(Passes):
    """The head has a share of each of the main model's blocks, so prefix reuse and preemption need no more.

    Its keys and values at position t depend on the token at t + 1, and are stored when that token is
    computed. `DraftWork.links` says where the main model's output before each token is: see `link_tokens`.
    """

    lag = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        # By 1 + row: the main model's output at the last valid position, and what the next pass reads.
        shape = 2, len(self.table.ids), self.decoder.config.hidden_size
        self._outputs, self._next_inputs = self.decoder.embedding.new_zeros(shape)

    def follow(self, token_ids: Tensor, hidden: Tensor, batch: Batch) -> None:
        """With one layer, keys and values need no attention and no MLP. So every step can afford this."""
        ops, (layer,), (rows, reads, writes) = self.decoder.ops, self.decoder.layers, batch.drafts.links.T
        outputs = ops.normalize(Residual(hidden), self.main.final_norm)
        before = torch.where(reads[:, None] > 0, self._outputs[reads], outputs.roll(1, 0))
        self._outputs[writes] = outputs
        positions, size = (batch.positions - 1).clamp_(min=0), self.limits.block_size
        slots = (batch.block_tables[rows - 1, positions // size] * size + positions % size) * (rows > 0)
        x = Residual(self.main.drafter.head.embed(self.decoder, token_ids, before))
        attention, before_each = layer.mixer, batch._replace(positions=positions, slots=slots)
        assert isinstance(attention, Attention)
        qkv = ops.norm_linear(x, layer.mixer_norm, attention.qkv)  # its last columns are the gate's
        ops.rope_and_store(qkv[:, : -attention.out.shape[1]], attention.rotary, self.caches[0], before_each)

    def accept(self, sampled: Tensor, hidden: Tensor) -> None:
        super().accept(sampled, hidden)
        outputs = self.decoder.ops.normalize(Residual(hidden), self.main.final_norm)
        self._outputs[self._rows[: len(hidden)]] = self._next_inputs[self._rows[: len(hidden)]] = outputs

    def draft(self, plan: StepPlan) -> Callable[[], list[list[int]]]:
        if plan.drafting:
            self.launch(plan.drafting, plan.num_passes)
        return super().draft(plan)

    def _forward(self, token_ids: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        hidden = self.main.drafter.head.embed(self.decoder, token_ids, self._next_inputs[rows])
        self.decoder.forward(hidden, token_ids, batch, self.caches)
        self._next_inputs[rows] = self.decoder.ops.normalize(Residual(hidden), self.decoder.final_norm)
        return hidden

"""Rounds in which a smaller model drafts. It has a runner of its own, which runs only for drafts.

So a step that drafts nothing costs what it would without a draft model. engine/drafts/draft_cache.py plans
that runner's steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nanovllm.runtime.drafts.passes import Passes
from nanovllm.runtime.drafts.rounds import Rounds
from nanovllm.runtime.launcher import Launcher
from nanovllm.runtime.runner import Runner
from nanovllm.runtime.transfer import to_device
from nanovllm.step import IN_FLIGHT, StepPlan


@dataclass(eq=False)
class DraftModelRounds(Rounds):
    runner: Runner  # the draft model's, with its own rows, caches and `DraftTable`
    launcher: Launcher  # likewise

    def draft(self, plan: StepPlan) -> Callable[[], list[list[int]]]:
        if own := plan.draft_model:
            if own.rows:
                self._forward(own)  # it catches up
            if own.drafting:
                self._draft(plan, own)
        return super().draft(plan)

    def _draft(self, plan: StepPlan, own: StepPlan) -> None:
        passes, size = self.runner.drafts, self.limits.block_size
        assert isinstance(passes, Passes)
        main, table = self.table, passes.table
        both = np.array([plan.drafting, own.drafting])[:, :, 0]
        rows, own_rows = to_device(1 + both, main.ids.device)

        # First comes the token before the newest. If a whole draft was accepted, it was no pass's input.
        before = main.positions[rows] - 1
        blocks = self.requests.device_block_tables[rows - 1, before // size]
        table.positions[own_rows], table.ids[own_rows, 0] = before, main.slot_ids[blocks, before % size]
        step = StepPlan(admitted=own.admitted, new_blocks=own.new_blocks)
        for row, end in own.drafting:
            step.add_chunk(row, end - 2, [IN_FLIGHT], samples=True)  # as ever, this is an upper bound
        self._forward(step)

        table.positions[own_rows], table.ids[own_rows] = before + 1, main.ids[rows]
        passes.launch(own.drafting, plan.num_passes)
        main.ids[rows] = table.ids[own_rows]

    def _forward(self, plan: StepPlan) -> None:
        self.runner.forward(plan)
        self.launcher.end_step()

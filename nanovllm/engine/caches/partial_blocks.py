"""Reuses the end of a shared prefix, which fills only part of a block.

The prefix cache shares whole blocks. So behind an instruction of 300 tokens, in blocks of 16, each prompt
would compute the last 12 again. That matters if the prompts add only a few dozen tokens of their own. Here
such a prompt starts from a copy of another prompt's block, and overwrites it from where the two differ.
"""

from array import array
from typing import NamedTuple

from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import ScheduledStep, Scheduler
from nanovllm.step import StepPlan

# A step's copies take a few kernels for each layer, however many they are. So they are made only during a
# flood of short prompts: when the step before the last admitted this many.
MIN_ADMITTED = 32


class _Source(NamedTuple):
    """The last prompt of a step. In cache-aware order, it shares the most with the prompts that follow."""

    token_ids: "array[int]"
    block_hashes: list[bytes]


class PartialBlockScheduler(Scheduler):
    """Copies run before the rest of their step. So a block may be copied even if that step evicts it."""

    def reset(self) -> None:
        super().reset()
        self._source: _Source | None = None
        # A NaN in a prompt's own tokens spreads to the shared ones in the same block. So a source is used
        # only after its result has come: if it failed, its blocks have left the prefix cache by then.
        self._source_in_flight: _Source | None = None

    def plan(self) -> ScheduledStep | None:
        # Looked up now, because the blocks that this step publishes are written only after its copies.
        self._source_blocks = self.block_manager.lookup(self._source.block_hashes) if self._source else []
        step = super().plan()
        self._source, self._source_in_flight = self._source_in_flight, None
        if step and step.sampled and len(step.plan.admitted) >= MIN_ADMITTED:
            self._source_in_flight = _Source(step.sampled[-1].token_ids, step.sampled[-1].block_hashes)
        return step

    def _admit_next(self, plan: StepPlan) -> Request | None:
        is_new, size = not self.preempted, self.limits.block_size
        request = super()._admit_next(plan)
        # The runner holds a layer's copies in the memory that is reserved for a step's activations.
        has_memory = (len(plan.copied_blocks) + 1) * size <= self.limits.max_num_batched_tokens
        if request and is_new and has_memory:
            count = self._count_reusable(request)
            if 4 * count >= size:  # fewer tokens are quicker to compute than a block is to copy
                depth = request.num_planned // size
                plan.copied_blocks.append((self._source_blocks[depth], request.blocks[depth]))
                request.num_planned += count
                request.num_cached_tokens += count
                self.counters.cached_prompt_tokens += count
        return request

    def _count_reusable(self, request: Request) -> int:
        """How many tokens of the request's first block of its own are the same in the source."""
        start, size = request.num_planned, self.limits.block_size
        depth, source = start // size, self._source
        if source is None or depth >= len(self._source_blocks):
            return 0
        if depth and request.block_hashes[depth - 1] != source.block_hashes[depth - 1]:
            return 0
        position, end = start, min(start + size, request.first_needed)
        while position < end and request.token_ids[position] == source.token_ids[position]:
            position += 1
        return position - start

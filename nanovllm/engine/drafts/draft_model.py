"""Drafts with a smaller model of the same vocabulary.

It samples with the request's own settings and noise. Where the two models' logits are close, the same noise
picks the same token, so its drafts are accepted at any temperature.

It has its own executor, rows and KV cache. These are small, since drafting pays only in small batches.
It does not follow the main model's steps: it computes the tokens that it lacks when it is asked for a draft.
"""

from array import array
from dataclasses import dataclass, field, replace

from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.drafts.costs import StepCost
from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.loop import StepRunner
from nanovllm.engine.request import Request
from nanovllm.step import IN_FLIGHT, Admission, Limits, NewBlocks, StepPlan

MAX_DECODES = 8  # a request that lacks more tokens than this catches up by prefill


@dataclass
class _Sequence:
    """What the draft model holds of one request."""

    row: int
    blocks: list[int]
    num_computed: int  # the request's leading tokens that are in the KV cache
    num_published: int  # leading blocks that are in the prefix cache
    num_sent: int = 0  # leading blocks that the runner has been told of
    draft: list[int] = field(default_factory=list)  # the last one, which follows the computed tokens
    streak: int = 0

    def follow(self, token_ids: "array[int]") -> None:
        """Keep what was computed for the accepted part of the last draft."""
        if not self.draft or len(token_ids) == self.num_computed:
            return
        actual, num_right = token_ids[self.num_computed :], 0
        while num_right < min(len(actual), len(self.draft)) and actual[num_right] == self.draft[num_right]:
            num_right += 1
        self.streak = self.streak + num_right if num_right == len(self.draft) else 0
        self.num_computed += min(num_right, len(self.draft) - 1)  # the draft's last token was never an input
        self.draft = []


class DraftModel(Drafter):
    def __init__(self, executor: StepRunner, limits: Limits, cost: StepCost) -> None:
        self._executor, self._limits, self._cost = executor, limits, cost
        self.reset()

    def reset(self) -> None:
        self._sequences: dict[Request, _Sequence] = {}
        self._pool = BlockPool(self._limits.num_blocks)
        self._free_rows = list(range(self._limits.max_num_seqs))

    def forget(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self._pool.release(sequence.blocks)
            self._free_rows.append(sequence.row)

    def streak(self, request: Request) -> int | None:
        if len(request.token_ids) >= self._limits.max_model_len:
            self.forget(request)
            return None
        if sequence := self._sequences.get(request):
            sequence.follow(request.token_ids)
            return sequence.streak
        return 0 if self._has_room(request) else None

    def seconds(self, requests: list[Request], depth: int) -> float:
        cost = self._cost
        seconds = cost.step(len(requests), sum(len(request.token_ids) for request in requests))
        if depth == 0:
            seconds += cost.wait(len(requests), len(requests))
            for request in requests:  # catching up is paid once, and serves all its remaining tokens
                length, sequence = len(request.token_ids), self._sequences.get(request)
                missing = length - (sequence.num_computed if sequence else 0)
                seconds += cost.arithmetic() * missing / (request.max_length - length)
        return seconds

    def propose(self, requests: list[Request], counts: list[int]) -> list[list[int]]:
        """One step for each drafted token. They pass their samples on the device, so the host waits once."""
        plans, last = [StepPlan()], StepPlan()  # prefills, and the step that samples each first token
        max_decodes = max(min(MAX_DECODES, self._limits.max_num_seqs // len(requests)), 1)
        held = []
        for request, most in zip(requests, counts):
            if count := self._reserve(request, most, plans[0]):
                self._catch_up(request, max_decodes, plans, last)
                held.append((self._sequences[request], count))
        if not plans[0].rows:
            tables = plans.pop()
            last.admitted, last.new_blocks = tables.admitted, tables.new_blocks
        plans.append(last)
        for depth in range(1, max((count for _, count in held), default=0)):
            plans.append(StepPlan())
            for sequence, count in held:
                if depth < count:
                    plans[-1].add_chunk(sequence.row, sequence.num_computed + depth - 1, [IN_FLIGHT], True)

        waits = []
        for plan in plans if held else ():
            self._executor.forward(plan)
            waits.append(self._executor.sample(None))
        by_row = {sequence.row: sequence for sequence, _ in held}
        for plan, wait in zip(plans, waits):
            for chunk, token_id in zip(plan.sampled, wait().token_ids):
                by_row[plan.rows[chunk]].draft.append(token_id)
        return [self._sequences[r].draft.copy() if r in self._sequences else [] for r in requests]

    def _has_room(self, request: Request) -> bool:
        """Whether a request that is not held yet would get a row, and blocks for all its tokens."""
        capacity = self._pool.num_free * self._limits.block_size
        return bool(self._free_rows) and len(request.token_ids) <= capacity

    def _reserve(self, request: Request, count: int, plan: StepPlan) -> int:
        """Give the request a row, and blocks for a draft of `count` tokens. Returns how many of those fit."""
        pool, size, length = self._pool, self._limits.block_size, len(request.token_ids)
        if request not in self._sequences:
            if not self._has_room(request):
                return 0
            cached = pool.lookup(request.block_hashes[: request.first_needed // size])
            pool.share(cached)
            row, params = self._free_rows.pop(), replace(request.params, logprobs=None)
            self._sequences[request] = _Sequence(row, cached, len(cached) * size, len(cached))
            plan.admitted.append(
                Admission(row, params, request.noise_key, request.prompt_length, request.stop_ids)
            )
        sequence = self._sequences[request]
        capacity = min((len(sequence.blocks) + pool.num_free) * size, self._limits.max_model_len - 1)
        if (count := min(count, capacity - length + 1)) < 1:
            self.forget(request)  # the others can go on with its blocks
            return 0
        sequence.blocks += pool.allocate(-(-(length + count - 1) // size) - len(sequence.blocks))
        if new_blocks := sequence.blocks[sequence.num_sent :]:
            plan.new_blocks.append(NewBlocks(sequence.row, sequence.num_sent, new_blocks))
            sequence.num_sent = len(sequence.blocks)
        return count

    def _catch_up(self, request: Request, max_decodes: int, prefills: list[StepPlan], last: StepPlan) -> None:
        """Plan the tokens that the draft model lacks. Usually they are one or two, and go into `last`."""
        sequence, ids = self._sequences[request], request.token_ids
        sequence.follow(ids)
        budget = self._limits.max_num_batched_tokens
        start = min(sequence.num_computed, len(ids) - 1)  # the newest token must be an input, to give logits
        while len(ids) - start > max_decodes:
            if len(prefills[-1].token_ids) == budget:
                prefills.append(StepPlan())
            end = min(len(ids) - 1, start + budget - len(prefills[-1].token_ids))
            prefills[-1].add_chunk(sequence.row, start, ids[start:end], False)
            start = end
        for position in range(start, len(ids)):
            last.add_chunk(sequence.row, position, [ids[position]], position == len(ids) - 1)
        sequence.num_computed, sequence.draft = len(ids), []

        # Not the blocks that `last` fills: the prefill of a request that shared them would run too early.
        first, end = sequence.num_published, min(start // self._limits.block_size, len(request.block_hashes))
        if first < end:
            self._pool.publish(request.block_hashes[first:end], sequence.blocks[first:end])
            sequence.num_published = end

"""A draft model's own rows and blocks. They are few, since drafting pays only in small batches.

The draft model computes nothing for a request until the policy wants a draft for it. Then it *catches up*:
it computes the tokens that it lacks, like a prompt. A request that drafts in every step needs no more of it.
"""

from dataclasses import dataclass

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.request import Request
from nanovllm.step import Admission, Limits, NewBlocks, StepPlan


@dataclass
class Held:
    """What the draft model has of one request."""

    row: int
    blocks: list[int]
    num_computed: int  # leading tokens. Those that only a draft's passes have computed do not count


class DraftCache(Cache):
    """The scheduler only tells it when a request stops running. It never refuses a request a step."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.pool = limits, BlockPool(limits.num_blocks)
        self._free_rows = list(range(limits.max_num_seqs))
        self.held: dict[Request, Held] = {}

    def can_hold(self, request: Request) -> bool:
        needed = min(request.num_tokens + self._limits.max_drafts, request.max_length)
        has_room = bool(self._free_rows) and needed <= self.pool.num_free * self._limits.block_size
        return has_room or request in self.held

    def count_lacking(self, request: Request) -> int:
        return request.num_planned - (self.held[request].num_computed if request in self.held else 0)

    def prepare(self, request: Request, size: int, has_draft: bool, plan: StepPlan) -> bool:
        """Add to the draft model's `plan` what a draft of `size` tokens needs. False if it gets none yet.

        Call this after the main model's step is planned. `has_draft` says whether the step before drafted.
        """
        block_size, budget = self._limits.block_size, self._limits.max_num_batched_tokens
        # The device gives the draft model the step's last token. Catching up takes the earlier ones from the
        # host, which does not know them while a verification is in flight.
        goal, budget = request.num_planned - 1, budget - len(plan.token_ids)
        if not (has_draft or (goal <= len(request.token_ids) and budget and self.can_hold(request))):
            return False
        num_sent = len(self.held[request].blocks) if request in self.held else 0
        held = self.held.get(request) or self._admit(request, goal, plan)

        # Each request gets as many passes as the longest draft takes. Its excess ones write one more slot.
        end = min(request.num_planned + size + 1, request.max_length)
        missing = -(-end // block_size) - len(held.blocks)
        if missing > self.pool.num_free:
            self.release(request, is_reusable=True)  # it goes on without drafts, and others take its blocks
            return False
        held.blocks += self.pool.allocate(missing)
        if new_blocks := held.blocks[num_sent:]:
            plan.new_blocks.append(NewBlocks(held.row, num_sent, new_blocks))

        if not has_draft and (start := held.num_computed) < goal:
            held.num_computed = min(goal, start + budget)
            plan.add_chunk(held.row, start, request.token_ids[start : held.num_computed], samples=False)
            self._publish(request, held)
            if held.num_computed < goal:
                return False
        plan.drafting.append((held.row, end))
        return True

    def release(self, request: Request, is_reusable: bool) -> None:
        if held := self.held.pop(request, None):
            self._publish(request, held)
            self.pool.release(held.blocks)
            self._free_rows.append(held.row)

    def clear(self) -> None:
        self.pool.withdraw_all()

    def _admit(self, request: Request, limit: int, plan: StepPlan) -> Held:
        size, row = self._limits.block_size, self._free_rows.pop()
        self.pool.share(blocks := self.pool.lookup(request.block_hashes[: limit // size]))
        self.held[request] = Held(row, blocks, len(blocks) * size)
        plan.admitted.append(
            Admission(row, request.params, request.noise_key, request.prompt_length, request.stop_ids)
        )
        return self.held[request]

    def _publish(self, request: Request, held: Held) -> None:
        if "state" not in self._limits.cache_sizes:  # a recurrent draft model saves no copies of its states
            count = held.num_computed // self._limits.block_size
            self.pool.publish(request.block_hashes[:count], held.blocks)

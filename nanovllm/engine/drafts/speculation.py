"""The host's part of speculative decoding: it asks for drafts, and keeps what plain decoding would sample.

Drafts are made and accepted on the device, so the host need not wait for a step. It plans the next one as if
every drafted token were accepted, and takes the rejected ones out of the request's lengths a step later:

    host     plan 2, collect 1 | plan 3, collect 2 | ...
    device   verify 1, draft   | verify 2, draft   | ...

Only tokens that the host has seen enter the prefix cache. A later step overwrites a rejected token's slots.
"""

from functools import partial
from itertools import groupby, islice

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.drafts.policy import FADE_STEPS, Policy
from nanovllm.engine.drafts.verification import Check, Draft, Verification
from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import ScheduledStep, Scheduler
from nanovllm.step import MAX_PASS_ROWS, NOT_FINITE

# While drafting does not pay, the policy is asked about this many requests a step, on average.
LOOKS_PER_STEP = 4
_NO_DRAFT = Draft(0)


class Speculation(Cache):
    """It is also one of the scheduler's caches, so that it learns when a request stops running."""

    def __init__(self, policy: Policy, pool: BlockPool) -> None:
        self.policy, self._pool = policy, pool
        self._num_steps = 0
        self._next_look = 0  # the step before which the policy is not asked again
        self._drafts: dict[Request, Draft] = {}  # for each request's next step
        self._streaks: dict[Request, int] = {}  # how many of its latest tokens the drafter guessed right
        self._undrafted: set[Request] = set()
        self._asked: dict[Request, tuple[int, int]] = {}  # of the latest plan
        self._latest: Verification | None = None  # the latest plan, unless it has nothing to do with drafts

    def release(self, request: Request, is_reusable: bool) -> None:
        self._drafts.pop(request, None)
        self._streaks.pop(request, None)

    def must_wait(self, scheduler: Scheduler) -> bool:
        """The host bars stop tokens until `min_tokens`. So close to that, it must know the true lengths."""
        if not self._latest or self.policy.waits:
            return bool(self._latest)
        for request, _, count, _, _ in self._latest.checks:
            shortest = request.prompt_length + request.params.min_tokens
            if count and len(request.token_ids) < shortest <= request.num_tokens + self.policy.max_count:
                return True
        return False

    def draft(self, scheduler: Scheduler) -> dict[Request, tuple[int, int]]:
        """A step that continues a prompt gets none: it is bound by arithmetic, so they would not be cheap."""
        self._asked = {}
        if self._num_steps < self._next_look:
            return self._asked
        requests = [each for each in scheduler.running if each.num_tokens < each.max_length]
        are_decodes = (each.prompt_length <= each.num_planned == each.num_tokens - 1 for each in requests)
        if not requests or not all(are_decodes):
            return self._asked
        limits, is_free = scheduler.limits, self.policy.pass_cost is None
        # Drafts leave a chunk for each request that could be admitted.
        num_rows = len(scheduler.running) + len(scheduler.preempted) + len(scheduler.waiting)
        room = min(limits.max_num_chunks, limits.max_num_batched_tokens) - min(num_rows, limits.max_num_seqs)
        counts = self._choose(scheduler, requests, room)
        for request, count in zip(requests, counts):
            if room > 0 and request not in self._undrafted:
                draft = self._drafts.get(request, _NO_DRAFT)
                ready = len(draft.token_ids) if draft.is_known else draft.size
                # A free draft is always made whole, and the policy says how much of it is verified. A model
                # drafts only as much as the policy says, and all of that is verified.
                most = min(ready, room, request.max_length - request.num_tokens - 1)
                verified = min(count, most) if is_free else most
                self._asked[request] = verified, 1 if is_free else count
                room -= verified
        if not any(counts):
            self._next_look = self._num_steps + len(requests) // LOOKS_PER_STEP
        return self._asked

    def verify(self, scheduler: Scheduler, step: ScheduledStep) -> ScheduledStep:
        plan, policy = step.plan, self.policy
        self._num_steps += 1
        if self._num_steps % FADE_STEPS == 0:
            policy.acceptance.fade()
        follows_drafts = self._latest and any(check.num_verified for check in self._latest.checks)
        if not (self._drafts or plan.drafting or follows_drafts):
            self._latest = None
            return step
        checks, first = [], 0
        for request, samples in groupby(step.sampled):
            count = len(list(samples)) - 1  # the caches may have had room for only a part of its draft
            draft = self._drafts.pop(request, _NO_DRAFT)
            checks.append(Check(request, first, count, draft, self._streaks.get(request, 0)))
            first += count + 1
        by_row, next_drafts = {request.row: request for request in self._asked}, []
        for row, _ in plan.drafting:
            request = by_row[row]
            size = self._asked[request][1] if policy.pass_cost else policy.max_count
            self._drafts[request], plan.num_passes = Draft(size), max(plan.num_passes, size)
            next_drafts.append((request, self._drafts[request]))
        count_valid = partial(self._count_valid, scheduler)
        self._latest = Verification(
            plan, step.sampled, step.scored, checks=checks, next_drafts=next_drafts, count_valid=count_valid
        )
        return self._latest

    def _choose(self, scheduler: Scheduler, requests: list[Request], room: int) -> list[int]:
        """How many drafted tokens would pay for each request."""
        if room <= 0:
            return [0] * len(requests)
        streaks = ((i, self._streaks.get(r, 0)) for i, r in enumerate(requests) if r not in self._undrafted)
        most = MAX_PASS_ROWS if self.policy.pass_cost else None
        # A prefix that requests share is stored once, and attention reads it about once.
        stored = (scheduler.limits.num_blocks - self._pool.num_free) * scheduler.limits.block_size
        context = min(sum(len(request.token_ids) for request in requests), stored)
        return self.policy.counts(requests, dict(islice(streaks, most)), room, context)

    def _count_valid(self, scheduler: Scheduler, check: Check, samples: list[int]) -> int:
        """Take the rejected tokens out of the request's lengths. Returns how many of `samples` are valid."""
        request, _, count, draft, streak = check
        # The last valid sample is compared too. So a free drafter is judged even while nothing is verified.
        num_right, most = 0, min(len(draft.token_ids), len(samples))
        while num_right < most and draft.token_ids[num_right] == samples[num_right]:
            num_right += 1
        num_accepted = min(num_right, count)
        scheduler.counters.drafted_tokens += min(count, len(draft.token_ids))
        if count and samples[num_accepted] == NOT_FINITE:
            self._start_again(scheduler, request)
            return 0
        scheduler.counters.accepted_tokens += num_accepted
        request.num_planned -= count - num_accepted
        request.num_tokens -= count - num_accepted
        if num_compared := min(draft.size, len(samples)):
            self.policy.acceptance.observe(streak, num_compared, num_right)
            longer = self._streaks.get(request, 0) + num_right
            self._streaks[request] = longer if num_right == num_compared else 0
        return num_accepted + 1

    def _start_again(self, scheduler: Scheduler, request: Request) -> None:
        """Drop the request's steps and all that it has cached, and draft for it no more.

        The NaN may come from a wrong token. Earlier tokens of its tile give it a weight of 0, but 0 * NaN
        is NaN. If plain decoding meets the NaN too, the request fails as it would have.
        """
        assert self._latest, "the step after a verification is one too"
        self._latest.dropped.add(request)
        request.num_tokens = len(request.token_ids)
        scheduler.preempt(request, is_reusable=False)
        self._undrafted = {request, *(each for each in self._undrafted if not each.finish_reason)}

"""The host's part of speculative decoding: it asks for drafts, and keeps what plain decoding would sample.

Drafts are made and accepted on the device, so the host need not wait for a step. It plans the next one as if
every drafted token were accepted, and takes the rejected ones out of the request's lengths a step later:

    host     plan 2, collect 1 | plan 3, collect 2 | ...
    device   verify 1, draft   | verify 2, draft   | ...

Only tokens that the host has seen enter the prefix cache. A later step overwrites a rejected token's slots.
"""

import math
from functools import partial
from itertools import groupby, islice

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.drafts.draft_cache import DraftCache
from nanovllm.engine.drafts.policy import FADE_STEPS, Policy
from nanovllm.engine.drafts.verification import Check, Draft, Verification
from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import ScheduledStep, Scheduler
from nanovllm.step import MAX_PASS_ROWS, NOT_FINITE, StepPlan

# While drafting does not pay, the policy is asked about this many requests a step, on average.
LOOKS_PER_STEP = 4
_NO_DRAFT = Draft(0)


class Speculation(Cache):
    """It is also one of the scheduler's caches, so that it learns when a request stops running."""

    def __init__(self, policy: Policy, pool: BlockPool, draft_cache: DraftCache | None) -> None:
        self.policy, self._pool, self._draft_cache = policy, pool, draft_cache
        self._num_steps = 0
        self._refused_at = -math.inf  # the step in which the policy last wanted no drafts
        self._drafts: dict[Request, Draft] = {}  # for each request's next step
        self._streaks: dict[Request, int] = {}  # how many of its latest tokens the drafter guessed right
        self._undrafted: set[Request] = set()
        self._asked: dict[Request, tuple[int, int]] = {}  # of the latest plan
        self._latest: Verification | None = None  # the latest plan, unless it has nothing to do with drafts

    def release(self, request: Request, is_reusable: bool) -> None:
        self._drafts.pop(request, None)
        self._streaks.pop(request, None)

    def must_wait(self) -> bool:
        return self.policy.waits and self._latest is not None

    def draft(self, scheduler: Scheduler) -> dict[Request, tuple[int, int]]:
        """A step that continues a prompt gets none: it is bound by arithmetic, so they would not be cheap."""
        self._asked = {}
        if (self._num_steps - self._refused_at) * LOOKS_PER_STEP < len(scheduler.running):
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
        self._refused_at = -math.inf if any(counts) else self._num_steps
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
        plan.draft_model = StepPlan() if self._draft_cache else None
        checks, first, ends, plan.drafting = [], 0, dict(plan.drafting), []
        for request, samples in groupby(step.sampled):
            count = len(list(samples)) - 1  # the caches may have had room for only a part of its draft
            draft = self._drafts.pop(request, _NO_DRAFT)
            if request.row in ends:
                self._plan_draft(request, ends[request.row], draft.size > 0, plan)
            streak = self._streaks.get(request, 0)
            checks.append(Check(request, first, count, draft, streak, self._drafts.get(request)))
            first += count + 1
        count_valid = partial(self._count_valid, scheduler)
        self._latest = Verification(plan, step.sampled, step.scored, checks=checks, count_valid=count_valid)
        return self._latest

    def _plan_draft(self, request: Request, end: int, has_draft: bool, plan: StepPlan) -> None:
        """The scheduler has found slots for the request's next draft, up to `end`."""
        size = self._asked[request][1] if self.policy.pass_cost else self.policy.max_count
        cache, own = self._draft_cache, plan.draft_model
        if not (cache and own) or cache.prepare(request, size, has_draft, own):
            plan.drafting.append((request.row, end))
            self._drafts[request], plan.num_passes = Draft(size), max(plan.num_passes, size)

    def _choose(self, scheduler: Scheduler, requests: list[Request], room: int) -> list[int]:
        """How many drafted tokens would pay for each request."""
        cache, pass_cost = self._draft_cache, self.policy.pass_cost
        able = (
            (i, request)
            for i, request in enumerate(requests)
            if request not in self._undrafted and (not cache or cache.can_hold(request))
        )
        if room <= 0 or not (chosen := dict(islice(able, MAX_PASS_ROWS if pass_cost else None))):
            return [0] * len(requests)
        # A prefix that requests share is stored once, and attention reads it about once.
        stored = (scheduler.limits.num_blocks - self._pool.num_free) * scheduler.limits.block_size
        context, setup = min(sum(len(request.token_ids) for request in requests), stored), 0.0
        if cache and pass_cost:
            # A draft model takes one step before its passes. Catching up is paid once for the whole reply.
            lacking = sum(cache.count_lacking(r) / (r.max_length - r.num_tokens) for r in chosen.values())
            setup = pass_cost.step(len(chosen), context * len(chosen) / len(requests))
            setup += lacking * pass_cost.arithmetic()
        streaks = {i: self._streaks.get(request, 0) for i, request in chosen.items()}
        return self.policy.counts(requests, streaks, room, context, setup)

    def _count_valid(self, scheduler: Scheduler, check: Check, samples: list[int]) -> int:
        """Take the rejected tokens out of the request's lengths. Returns how many of `samples` are valid."""
        request, _, count, draft, streak, next_draft = check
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
        if next_draft and self._draft_cache and (held := self._draft_cache.held.get(request)):
            held.num_computed = len(request.token_ids) + num_accepted  # all but the newest token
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

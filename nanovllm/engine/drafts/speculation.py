"""Gives the scheduler drafts, and keeps the tokens that plain decoding would have sampled.

Drafts do not count in a request's lengths until they are accepted. So there is nothing to roll back: the
keys and values of a rejected token never enter the prefix cache, and a later step overwrites them.
"""

from functools import partial
from itertools import groupby

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.drafts.policy import FADE_STEPS, Policy
from nanovllm.engine.drafts.verification import Draft, Verification
from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import ScheduledStep, Scheduler
from nanovllm.step import NOT_FINITE

# While drafting does not pay, the drafter is asked about this many requests a step, on average.
LOOKS_PER_STEP = 4


class Speculation(Cache):
    """Steps overlap as usual, except while drafting: a draft must follow a request's newest token.

    It is also one of the scheduler's caches, because a drafter keeps something of each request.
    """

    def __init__(self, drafter: Drafter, policy: Policy, pool: BlockPool) -> None:
        self.drafter, self.policy, self._pool = drafter, policy, pool
        self._num_steps = 0
        self._next_look = 0  # the step before which the drafter is not asked again
        self._undrafted: set[Request] = set()
        # Of the latest plan.
        self._drafts: dict[Request, list[int]] = {}
        self._streaks: dict[Request, int | None] = {}
        self._verified = self._only_decoded = False
        drafter.reset()

    def release(self, request: Request, is_reusable: bool) -> None:
        self.drafter.forget(request)

    def clear(self) -> None:
        self.drafter.reset()

    def must_wait(self, scheduler: Scheduler) -> bool:
        """True after a verification, whose results set the next positions, and when drafting would pay."""
        if self._verified:
            return True
        if self._num_steps < self._next_look or not self._only_decoded:
            return False
        # Each request's newest token is still in flight, so this is judged by the tokens before it.
        requests = list(scheduler.running)
        counts, streaks = self._choose(scheduler, requests)
        self.policy.watch(self.drafter, requests, streaks)
        return any(counts)

    def draft(self, scheduler: Scheduler) -> dict[Request, list[int]]:
        """A step that continues a prompt gets none: it is bound by arithmetic, so they would not be cheap."""
        self._drafts = {}
        if all(
            each.prompt_length <= each.num_planned == len(each.token_ids) - 1 for each in scheduler.running
        ):
            requests = list(scheduler.running)
            counts, streaks = self._choose(scheduler, requests)
            if wanted := {request: count for request, count in zip(requests, counts) if count}:
                proposed = self.drafter.propose(list(wanted), list(wanted.values()))
                self._drafts = {each: _before_stop(ids, each) for each, ids in zip(wanted, proposed)}
                self._streaks = dict(zip(requests, streaks))
        return self._drafts

    def verify(self, scheduler: Scheduler, step: ScheduledStep) -> ScheduledStep:
        plan, drafts, first = step.plan, [], 0
        self._only_decoded = 0 < len(plan.token_ids) == len(plan.sampled) and not plan.admitted
        self._num_steps += 1
        if self._num_steps % FADE_STEPS == 0:
            self.policy.acceptance.fade()
        for request, samples in groupby(step.sampled if self._drafts else ()):
            count = len(list(samples))  # the caches may have had room for only a part of its draft
            token_ids = self._drafts.get(request, [])[: count - 1]
            drafts.append(Draft(request, token_ids, self._streaks.get(request) or 0, first))
            first += count
        self._verified = any(draft.token_ids for draft in drafts)
        if not self._verified:
            return step
        count_valid = partial(self._count_valid, scheduler)
        return Verification(plan, step.sampled, step.scored, drafts=drafts, count_valid=count_valid)

    def _choose(self, scheduler: Scheduler, requests: list[Request]) -> tuple[list[int], list[int | None]]:
        """How many tokens to draft for each request, and the requests' streaks."""
        limits = scheduler.limits
        # Drafts leave a chunk for each request that could be admitted.
        num_chunks = min(
            len(requests) + len(scheduler.preempted) + len(scheduler.waiting), limits.max_num_seqs
        )
        room = min(limits.max_num_chunks, limits.max_num_batched_tokens) - num_chunks
        counts: list[int] = []
        streaks: list[int | None] = []
        if room > 0:
            streaks = [None if each in self._undrafted else self.drafter.streak(each) for each in requests]
        if streaks.count(None) < len(streaks):
            # A prefix that requests share is stored once, and attention reads it about once.
            stored = (limits.num_blocks - self._pool.num_free) * limits.block_size
            context = min(sum(len(request.token_ids) for request in requests), stored)
            counts = self.policy.counts(self.drafter, requests, streaks, room, context)
        if not any(counts):
            self._next_look = self._num_steps + len(requests) // LOOKS_PER_STEP
        return counts, streaks

    def _count_valid(self, scheduler: Scheduler, draft: Draft, samples: list[int]) -> int:
        """Count the accepted tokens in the request's lengths. Returns how many of its samples are valid."""
        request, num_accepted = draft.request, draft.count_accepted(samples)
        scheduler.counters.drafted_tokens += len(draft.token_ids)
        if samples[draft.first + num_accepted] == NOT_FINITE and self._drafts.get(request):
            self._start_again(scheduler, request)
            return 0
        scheduler.counters.accepted_tokens += num_accepted
        self.policy.acceptance.observe(draft.streak, len(draft.token_ids), num_accepted)
        request.num_planned += num_accepted
        request.num_tokens += num_accepted
        return num_accepted + 1

    def _start_again(self, scheduler: Scheduler, request: Request) -> None:
        """Drop the request's step and all that it has cached, and draft for it no more.

        The NaN may come from a wrong token. Earlier tokens of its tile give it a weight of 0, but 0 * NaN
        is NaN. If plain decoding meets the NaN too, the request fails as it would have.
        """
        request.num_tokens -= 1
        scheduler.preempt(request, is_reusable=False)
        self._undrafted = {request, *(each for each in self._undrafted if not each.finish_reason)}


def _before_stop(token_ids: list[int], request: Request) -> list[int]:
    """Nothing follows a stop token, so it need not be an input. A negative id is a drafter's failure."""
    for i, token_id in enumerate(token_ids):
        if token_id < 0 or token_id in request.stop_ids:
            return token_ids[:i]
    return token_ids

"""Adds drafts to the scheduler's plans, and keeps the tokens that plain decoding would have sampled.

Drafts do not count in a request's lengths until they are accepted. So there is nothing to roll back: the
keys and values of a rejected token never enter the prefix cache, and a later step overwrites them.
"""

from nanovllm.engine.caches.partial_blocks import PartialBlockScheduler
from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.drafts.policy import FADE_STEPS, Policy
from nanovllm.engine.drafts.verification import Draft, Verification
from nanovllm.engine.request import Request, State, WaitingQueue
from nanovllm.engine.scheduler import ScheduledStep
from nanovllm.step import IN_FLIGHT, NOT_FINITE, Limits, NewBlocks, StepPlan, StepResult

# While drafting does not pay, the drafter is asked about this many requests a step, on average.
LOOKS_PER_STEP = 4


class SpeculativeScheduler(PartialBlockScheduler):
    """Steps overlap as usual, except while drafting: a draft must follow a request's newest token."""

    def __init__(
        self,
        limits: Limits,
        prefix_caching: bool,
        queue_type: type[WaitingQueue],
        drafter: Drafter,
        policy: Policy,
        max_samples: int,
    ) -> None:
        """`max_samples` is the runner's max_num_seqs, which may be above the one in `limits`."""
        self.drafter, self.policy = drafter, policy
        self._max_tokens = min(max_samples, limits.max_num_batched_tokens)
        self._num_steps = 0
        super().__init__(limits, prefix_caching, queue_type)

    def reset(self) -> None:
        super().reset()
        self.drafter.reset()
        self._last: ScheduledStep | None = None
        self._next_look = 0  # the step before which the drafter is not asked again
        self._undrafted: set[Request] = set()

    def clear_prefix_cache(self) -> None:
        super().clear_prefix_cache()
        self.drafter.reset()

    def needs_results(self) -> bool:
        """True after a verification, whose results set the next positions, and when drafting would pay."""
        if isinstance(self._last, Verification):
            return True
        if self._num_steps < self._next_look or not (self._last and _only_decodes(self._last.plan)):
            return False
        # Each request's newest token is still in flight, so this is judged by the tokens before it.
        requests = list(self.running)
        counts, streaks = self._choose(requests)
        self.policy.watch(self.drafter, requests, streaks)
        return any(counts)

    def plan(self) -> ScheduledStep | None:
        step = super().plan()
        if step and IN_FLIGHT not in step.plan.token_ids and _only_decodes(step.plan):
            step = self._with_drafts(step)
        self._last = step
        self._num_steps += 1
        if self._num_steps % FADE_STEPS == 0:
            self.policy.acceptance.fade()
        return step

    def accept(self, step: ScheduledStep, result: StepResult) -> StepResult:
        """Drop from `step` and `result` the samples that follow a rejected token."""
        if not isinstance(step, Verification):
            return result
        kept: list[int] = []
        for draft in step.drafts:
            if draft.request.state is State.RUNNING:
                kept += range(draft.first, draft.first + self._verify(draft, result.token_ids))
        step.sampled = [step.sampled[i] for i in kept]
        logprobs = {new: result.logprobs[old] for new, old in enumerate(kept) if old in result.logprobs}
        return result._replace(token_ids=[result.token_ids[i] for i in kept], logprobs=logprobs)

    def _choose(self, requests: list[Request]) -> tuple[list[int], list[int | None]]:
        """How many tokens to draft for each request, and the requests' streaks."""
        counts: list[int] = []
        streaks: list[int | None] = []
        if 0 < len(requests) < self._max_tokens:
            streaks = [None if each in self._undrafted else self.drafter.streak(each) for each in requests]
        if streaks.count(None) < len(streaks):
            # A prefix that requests share is stored once, and attention reads it about once.
            stored = (self.limits.num_blocks - self.block_manager.num_free) * self.limits.block_size
            context = min(sum(len(request.token_ids) for request in requests), stored)
            room = self._max_tokens - len(requests)
            counts = self.policy.counts(self.drafter, requests, streaks, room, context)
        if not any(counts):
            self._next_look = self._num_steps + len(requests) // LOOKS_PER_STEP
        return counts, streaks

    def _with_drafts(self, step: ScheduledStep) -> ScheduledStep:
        """`step` with the drafts that are worth verifying, each right after its request's own chunk."""
        counts, streaks = self._choose(step.sampled)
        wanted = {
            r: n for r, most in zip(step.sampled, counts) if most and (n := self._fit(r, most, step.plan))
        }
        if not wanted:
            return step
        proposed = dict(zip(wanted, self.drafter.propose(list(wanted), list(wanted.values()))))
        verification = Verification(StepPlan(new_blocks=step.plan.new_blocks))
        for request, streak in zip(step.sampled, streaks):
            verification.add(request, _before_stop(proposed.get(request, []), request), streak or 0)
        self.counters.computed_tokens += len(verification.sampled) - len(step.sampled)
        return verification

    def _fit(self, request: Request, count: int, plan: StepPlan) -> int:
        """Allocate blocks for a draft of `count` tokens. Returns how many fit without causing preemption."""
        size = self.limits.block_size
        missing = -(-(request.num_planned + count) // size) - len(request.blocks)
        if missing > 0 and (num_new := min(missing, self.block_manager.num_free - len(self._growing))) > 0:
            new_blocks = self.block_manager.allocate(num_new)
            plan.new_blocks.append(NewBlocks(request.row, len(request.blocks), new_blocks))
            request.blocks += new_blocks
        return min(count, len(request.blocks) * size - request.num_planned)

    def _verify(self, draft: Draft, samples: list[int]) -> int:
        """Count the accepted tokens in the request's lengths. Returns how many of its samples are valid."""
        request, num_drafted, num_accepted = (
            draft.request,
            len(draft.token_ids),
            draft.count_accepted(samples),
        )
        self.counters.drafted_tokens += num_drafted
        if samples[draft.first + num_accepted] == NOT_FINITE and request not in self._undrafted:
            self._decode_again(request)
            return 0
        self.counters.accepted_tokens += num_accepted
        self.policy.acceptance.observe(draft.streak, num_drafted, num_accepted)
        request.num_planned += num_accepted
        request.num_tokens += num_accepted
        return num_accepted + 1

    def _decode_again(self, request: Request) -> None:
        """Take back the request's step, and draft for it no more.

        The NaN may come from a wrong token. Earlier tokens of its tile give it a weight of 0, but 0 * NaN
        is NaN. If plain decoding meets the NaN too, the request fails as it would have.
        """
        request.num_planned -= 1
        request.num_tokens -= 1
        first = request.num_planned // self.limits.block_size
        self.block_manager.withdraw(request.block_hashes[first : request.num_published])
        request.num_published = min(request.num_published, first)
        self._undrafted.add(request)

    def _release(self, request: Request) -> None:
        super()._release(request)
        self.drafter.forget(request)
        self._undrafted.discard(request)


def _only_decodes(plan: StepPlan) -> bool:
    """A step with prefill gets no drafts: it is bound by arithmetic, so they would not be nearly free."""
    return len(plan.token_ids) == len(plan.sampled) and not (plan.admitted or plan.scored)


def _before_stop(token_ids: list[int], request: Request) -> list[int]:
    """Nothing follows a stop token, so it need not be an input. A negative id is a drafter's failure."""
    for i, token_id in enumerate(token_ids):
        if token_id < 0 or token_id in request.stop_ids:
            return token_ids[:i]
    return token_ids

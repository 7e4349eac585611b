"""A step that verifies drafts.

A drafted token becomes a chunk of its own, which samples like any decode. With the draft [b, c, x] after
the token a, the model's samples might be:

    input    a  b  c  x
    sample   b  c  d  ?

The noise depends only on the seed and the position. So b is what plain decoding would have sampled after a.
The second input was therefore right, and so is its sample, c, and in turn d. But x is not d, so the last
sample is dropped. The step yields b, c and d.

The device makes this comparison to go on at once. The host makes it again a step later, in `accept`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nanovllm.engine.request import Request, fill_masks
from nanovllm.engine.scheduler import ScheduledStep
from nanovllm.step import Masks, StepResult


@dataclass
class Draft:
    """The device makes it at the end of a step, for the same request's next step."""

    size: int
    is_known: bool = False  # the result of that step has come
    token_ids: list[int] = field(default_factory=list)  # fewer than `size` if the drafter had no more


class Check(NamedTuple):
    """One request's part of a verification."""

    request: Request
    first: int  # the index of its first sample in the step
    num_verified: int  # the drafted tokens that are inputs. They may be fewer than the draft has
    draft: Draft
    streak: int  # as the policy knew it
    next_draft: Draft | None  # if this step makes one


@dataclass(kw_only=True)
class Verification(ScheduledStep):
    """A request has a sample for its newest token, and then one for each drafted token."""

    checks: list[Check]  # one for each request that samples
    count_valid: Callable[[Check, list[int]], int]  # how many of a request's samples are kept
    dropped: set[Request] = field(default_factory=set)  # they were preempted while this step was in flight

    def accept(self, result: StepResult) -> StepResult:
        """Drop from this step and from `result` the samples that follow a rejected token."""
        kept: list[int] = []
        drafts = iter(result.drafts)  # in the order of the samples
        for check in self.checks:
            if draft := check.next_draft:
                draft.is_known = True
                draft.token_ids = _before_stop(next(drafts)[: draft.size], check.request)
            if not (check.request.finish_reason or check.request in self.dropped):
                samples = result.token_ids[check.first : check.first + check.num_verified + 1]
                kept += range(check.first, check.first + self.count_valid(check, samples))
        self.sampled = [self.sampled[i] for i in kept]
        logprobs = {new: result.logprobs[old] for new, old in enumerate(kept) if old in result.logprobs}
        return result._replace(token_ids=[result.token_ids[i] for i in kept], logprobs=logprobs)

    def masks(self) -> tuple[Masks | None, list[tuple[Request, str]]]:
        """Each sample's mask is the one that plain decoding would use, if the draft before it were right."""
        bits: dict[int, np.ndarray] = {}  # by the index of the sample
        checks = [check for check in self.checks if check.request.constraint]
        failures = _fill(checks, 0, bits)
        failed, depth = dict(failures), 0
        with ExitStack() as stack:
            while checks := [c for c in checks if c.request not in failed and _continues(c, depth, bits)]:
                for check in checks:
                    assert check.request.constraint
                    check.request.constraint.advance(check.draft.token_ids[depth])
                    stack.callback(check.request.constraint.rollback, 1)
                failed = dict(_fill(checks, depth + 1, bits))
                for check in checks:
                    # The failure counts only if this token is really sampled. The next step will find it.
                    if check.request in failed:
                        del check.draft.token_ids[depth:]
                depth += 1
        samples = sorted(bits)
        return Masks(samples, np.stack([bits[sample] for sample in samples])) if bits else None, failures


def _fill(checks: list[Check], depth: int, bits: dict[int, np.ndarray]) -> list[tuple[Request, str]]:
    masks, failures = fill_masks([check.request for check in checks])
    if masks:
        bits.update((checks[i].first + depth, mask) for i, mask in zip(masks.samples, masks.bits))
    return failures


def _continues(check: Check, depth: int, bits: dict[int, np.ndarray]) -> bool:
    """Whether the draft has an allowed token here. A barred one is never accepted, so no masks follow it."""
    if depth >= min(check.num_verified, len(check.draft.token_ids)):
        return False
    word, bit = divmod(check.draft.token_ids[depth], 32)
    mask = bits.get(check.first + depth)
    return mask is None or bool(mask[word] >> bit & 1)


def _before_stop(token_ids: list[int], request: Request) -> list[int]:
    """If a stop token is right, the request ends there. A negative id says that the drafter has no more."""
    for i, token_id in enumerate(token_ids):
        if token_id < 0 or token_id in request.stop_ids:
            return token_ids[:i]
    return token_ids

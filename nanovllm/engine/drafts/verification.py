"""A step that verifies drafts.

A drafted token becomes a chunk of its own, which samples like any decode. With the draft [b, c, x] after
the token a, the model's samples might be:

    input    a  b  c  x
    sample   b  c  d  ?

The noise depends only on the seed and the position. So b is what plain decoding would have sampled after a.
The second input was therefore right, and so is its sample, c, and in turn d. But x is not d, so the last
sample is dropped. The step yields b, c and d.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nanovllm.engine.request import Request, fill_masks
from nanovllm.engine.scheduler import ScheduledStep
from nanovllm.step import Masks, StepResult


class Draft(NamedTuple):
    request: Request
    token_ids: list[int]  # empty if the request has no draft
    streak: int  # as the drafter gave it
    first: int  # the index of the request's first sample in the step

    def count_accepted(self, samples: list[int]) -> int:
        """`samples` are those of the whole step."""
        for depth, token_id in enumerate(self.token_ids):
            if token_id != samples[self.first + depth]:
                return depth
        return len(self.token_ids)


@dataclass(kw_only=True)
class Verification(ScheduledStep):
    """A request with a draft has a sample for its newest token, and then one for each drafted token."""

    drafts: list[Draft]  # one for each request that samples
    count_valid: Callable[[Draft, list[int]], int]  # how many of a request's samples are kept

    def accept(self, result: StepResult) -> StepResult:
        """Drop from this step and from `result` the samples that follow a rejected token."""
        kept: list[int] = []
        for draft in self.drafts:
            if not draft.request.finish_reason:
                kept += range(draft.first, draft.first + self.count_valid(draft, result.token_ids))
        self.sampled = [self.sampled[i] for i in kept]
        logprobs = {new: result.logprobs[old] for new, old in enumerate(kept) if old in result.logprobs}
        return result._replace(token_ids=[result.token_ids[i] for i in kept], logprobs=logprobs)

    def masks(self) -> tuple[Masks | None, list[tuple[Request, str]]]:
        """Each sample's mask is the one that plain decoding would use, if the draft before it were right."""
        bits: dict[int, np.ndarray] = {}  # by the index of the sample
        drafts = [draft for draft in self.drafts if draft.request.constraint]
        failures = _fill(drafts, 0, bits)
        failed, depth = dict(failures), 0
        with ExitStack() as stack:
            while drafts := [d for d in drafts if d.request not in failed and _continues(d, depth, bits)]:
                for draft in drafts:
                    assert draft.request.constraint
                    draft.request.constraint.advance(draft.token_ids[depth])
                    stack.callback(draft.request.constraint.rollback, 1)
                failed = dict(_fill(drafts, depth + 1, bits))
                for draft in drafts:
                    # The failure counts only if this token is really sampled. The next step will find it.
                    if draft.request in failed:
                        del draft.token_ids[depth:]
                depth += 1
        samples = sorted(bits)
        return Masks(samples, np.stack([bits[sample] for sample in samples])) if bits else None, failures


def _fill(drafts: list[Draft], depth: int, bits: dict[int, np.ndarray]) -> list[tuple[Request, str]]:
    masks, failures = fill_masks([draft.request for draft in drafts])
    if masks:
        bits.update((drafts[i].first + depth, mask) for i, mask in zip(masks.samples, masks.bits))
    return failures


def _continues(draft: Draft, depth: int, bits: dict[int, np.ndarray]) -> bool:
    """Whether the draft has an allowed token here. A barred one is never accepted, so no masks follow it."""
    if depth == len(draft.token_ids):
        return False
    word, bit = divmod(draft.token_ids[depth], 32)
    mask = bits.get(draft.first + depth)
    return mask is None or bool(mask[word] >> bit & 1)

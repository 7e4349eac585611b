"""What the scheduler asks of each kind of cache. A cache here is only accounting, and holds no tensors."""

from nanovllm.engine.request import Request
from nanovllm.step import StepPlan


class Cache:
    """A model has one of these for each kind of cache that its layers declare.

    The scheduler calls them for each chunk, except for its most common kind: a decode whose token is still in
    flight and starts no new block. The defaults here allow everything and store nothing.
    """

    def match(self, request: Request, limit: int) -> int:
        """The longest prefix, of at most `limit` tokens, that this cache could give a request that starts."""
        return limit

    def should_wait(self, request: Request) -> bool:
        """Whether a waiting request should let others pass, as when its prefix will be ready next step."""
        return False

    def fits(self, request: Request, start: int, end: int) -> int:
        """How far a chunk for positions [start, end) can go: `end` if all of it fits, and `start` if none.

        If the request is not running yet, `start` is the length of its match.
        """
        return end

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        """The plan gets this chunk, which fits. Take memory for it, and for the rest of its last block.

        Positions from `request.num_tokens` on are for drafts, which may turn out to be wrong. If a draft is
        in flight, the chunk may really start earlier, but not before `len(request.token_ids)`.
        """

    def commit(self, request: Request) -> None:
        """Offer the request's first `num_committed` tokens to others. It is called after each extend()."""

    def release(self, request: Request, is_reusable: bool) -> None:
        """The request stops running. After any error, we assume that what it stored holds NaN."""

    def begin_step(self) -> None:
        """The scheduler starts a new plan."""

    def take_failed(self) -> list[Request]:
        """The requests that `fits` has given an `error`, as for a broken image. They must be ended."""
        return []

    def clear(self) -> None:
        """Forget all prefixes. Running requests keep what they hold."""

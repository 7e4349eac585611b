"""What the scheduler asks of each kind of cache. A cache here is only accounting, and holds no tensors."""

from nanovllm.engine.request import Request
from nanovllm.step import StepPlan


class Cache:
    """A model has one of these for each kind of cache that its layers declare.

    The scheduler calls them for a request's prompt, for drafts, and for a decode that starts a block. The
    other decodes are most of its work, and they call nothing. The defaults here allow all and store nothing.
    """

    def match(self, request: Request, limit: int) -> int:
        """The longest prefix, of at most `limit` tokens, that this cache could give a request that starts."""
        return limit

    def should_wait(self, request: Request) -> bool:
        """Whether a waiting request should let others pass it for now."""
        return False

    def fits(self, request: Request, start: int, end: int) -> int:
        """How far a chunk for positions [start, end) can go: `end` if all of it fits, and `start` if none.

        If the request is not running yet, `start` is the length of its match.
        """
        return end

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        """The plan gets this chunk, which fits. Take memory for it, and for the rest of its last block.

        Positions from `request.num_tokens` on are a draft, which may turn out to be wrong.
        """

    def commit(self, request: Request) -> None:
        """Offer the request's first `num_committed` tokens to others. It is called after each extend()."""

    def release(self, request: Request, is_reusable: bool) -> None:
        """The request stops running. If it failed, what it stored may hold NaN and is not reusable."""

    def begin_step(self) -> None:
        """The scheduler starts a new plan."""

    def clear(self) -> None:
        """Forget all prefixes. Running requests keep what they hold."""

"""What speculation asks of a drafter.

A *draft* is a guess at a request's next few tokens. A wrong draft costs time, and never changes the output.
"""

from abc import ABC, abstractmethod

from nanovllm.engine.request import Request


class Drafter(ABC):
    """It reads running requests, and never writes them."""

    # Whether propose() is about as quick as streak(). The policy can then check its guesses against the
    # tokens of plain decoding, and learn without verifying anything.
    is_free = False

    @abstractmethod
    def streak(self, request: Request) -> int | None:
        """How many of the request's latest tokens it would have guessed right. None if it has no draft.

        The policy learns how often a draft is accepted after a streak of each length. This must be quick.
        """

    @abstractmethod
    def propose(self, requests: list[Request], counts: list[int]) -> list[list[int]]:
        """A draft for each request, of at most its count. Unless `is_free`, no step is in flight."""

    def seconds(self, requests: list[Request], depth: int) -> float:
        """The estimated time to extend these requests' drafts from `depth` tokens by one more."""
        return 0.0

    @abstractmethod
    def forget(self, request: Request) -> None:
        """The request has stopped running."""

    @abstractmethod
    def reset(self) -> None:
        """Forget all requests, and whatever is cached. It may be called while requests run."""

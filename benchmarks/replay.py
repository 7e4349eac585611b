"""A drafter that replays a recorded output, with a set share of errors.

Random weights say nothing about acceptance. With this, they can still show what each step costs.
"""

from random import Random
from typing import Any

from nanovllm import LLM
from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.drafts.policy import LONGEST_STREAK, Acceptance, Policy
from nanovllm.engine.drafts.speculating import SpeculativeScheduler
from nanovllm.engine.request import Request

# At this temperature the noise alone picks each token. So rounding cannot lead a run away from its recording.
TEMPERATURE = 1000.0


class Replay(Drafter):
    """The real drafter still runs, so its time is paid for. Its tokens and streaks are replaced.

    It always has a draft, even where n-gram lookup finds none.
    """

    def __init__(self, real: Drafter, policy: Policy) -> None:
        self._policy = policy
        self._real, self.is_free = real, real.is_free
        self._recorded: dict[int | None, list[int]] = {}

    @classmethod
    def install(cls, llm: LLM) -> "Replay":
        scheduler = llm._client._scheduler
        assert isinstance(scheduler, SpeculativeScheduler)
        scheduler.drafter = replay = cls(scheduler.drafter, scheduler.policy)
        return replay

    def load(self, outputs: list[Any], error_rate: float) -> None:
        """`outputs[i]` is that of the request with seed i. What the policy learned of other drafts goes."""
        self._policy.acceptance = Acceptance()
        rng = Random(0)
        for seed, output in enumerate(outputs):
            generated = [abs(id_ - 1) if rng.random() < error_rate else id_ for id_ in output["token_ids"]]
            self._recorded[seed] = output["prompt_token_ids"] + generated

    def streak(self, request: Request) -> int | None:
        self._real.streak(request)
        known, recorded = request.token_ids, self._recorded[request.params.seed]
        latest = range(len(known) - 1, max(len(known) - LONGEST_STREAK, request.prompt_length) - 1, -1)
        return next((n for n, at in enumerate(latest) if known[at] != recorded[at]), len(latest))

    def propose(self, requests: list[Request], counts: list[int]) -> list[list[int]]:
        self._real.propose(requests, counts)
        return [
            self._recorded[request.params.seed][len(request.token_ids) : len(request.token_ids) + count]
            for request, count in zip(requests, counts)
        ]

    def seconds(self, requests: list[Request], depth: int) -> float:
        return self._real.seconds(requests, depth)

    def forget(self, request: Request) -> None:
        self._real.forget(request)

    def reset(self) -> None:
        self._real.reset()

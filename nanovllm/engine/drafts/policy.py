"""Chooses how many tokens to draft for each request: the counts that promise the most tokens a second."""

from nanovllm.engine.drafts.costs import StepCost
from nanovllm.engine.request import Request

MIN_SPEEDUP = 1.05  # the estimates are rough, so a smaller promise is not worth the risk
LONGEST_STREAK = 8  # longer streaks are counted with this one
# With no evidence, drafts are taken to be good, so that they get tried. The prior of each longer streak is
# the rate of the one before. A prior counts as four verified tokens: with fewer, a good drafter's first few
# errors could stop it, and then no evidence would come to correct that.
PRIOR_RATE, PRIOR_WEIGHT = 0.9, 4
MEMORY = 64  # a rate follows about this many of the latest verified tokens
# Evidence also fades with time. So a drafter that has failed is tried again, about once in 200 steps.
FADE_STEPS, FADE = 64, 0.96


class Acceptance:
    """For each length of streak, the chance that the next drafted token is accepted."""

    def __init__(self) -> None:
        self._verified = [0.0] * (LONGEST_STREAK + 1)
        self._accepted = [0.0] * (LONGEST_STREAK + 1)
        self._rates: list[float] = []  # empty until they are needed

    def rate(self, streak: int) -> float:
        if not self._rates:
            rate = PRIOR_RATE
            for accepted, verified in zip(self._accepted, self._verified):
                rate = (accepted + rate * PRIOR_WEIGHT) / (verified + PRIOR_WEIGHT)
                self._rates.append(rate)
        return self._rates[min(streak, LONGEST_STREAK)]

    def observe(self, streak: int, num_drafted: int, num_accepted: int) -> None:
        """Tokens after the first rejected one say nothing, since they followed a wrong token."""
        for depth in range(min(num_accepted + 1, num_drafted)):
            at = min(streak + depth, LONGEST_STREAK)
            self._verified[at] += 1 - self._verified[at] / MEMORY
            self._accepted[at] += (depth < num_accepted) - self._accepted[at] / MEMORY
        self._rates = []

    def fade(self) -> None:
        self._verified = [FADE * count for count in self._verified]
        self._accepted = [FADE * count for count in self._accepted]
        self._rates = []


class Policy:
    """Always drafts as much as it may. `AdaptivePolicy` is the default."""

    waits = False  # whether the host should see each draft before it plans the step that verifies it

    def __init__(self, max_count: int, pass_cost: StepCost | None = None) -> None:
        """A model takes a pass for each drafted token. Without `pass_cost` drafts are free, like n-grams."""
        self.max_count, self.pass_cost = max_count, pass_cost
        self.acceptance = Acceptance()

    def counts(
        self, requests: list[Request], streaks: dict[int, int], room: int, context: float, setup: float
    ) -> list[int]:
        """For a step that decodes `requests`, reads `context` tokens, and has room for `room` more inputs.

        `streaks` has the streak of each request that may get a draft, by its index. If any gets one,
        the step takes `setup` seconds more.
        """
        counts = [0] * len(requests)
        for i in streaks:
            counts[i] = min(self.max_count, most_useful(requests[i]), room)
            room -= counts[i]
        return counts


class AdaptivePolicy(Policy):
    def __init__(self, max_count: int, cost: StepCost, pass_cost: StepCost | None = None) -> None:
        super().__init__(max_count, pass_cost)
        self._cost, self.waits = cost, not cost.machine.overlaps

    def counts(
        self, requests: list[Request], streaks: dict[int, int], room: int, context: float, setup: float
    ) -> list[int]:
        """Lengthen the promising drafts one token at a time, and keep the best lengths seen on the way."""
        cost, size = self._cost, len(requests)
        one_context = context / size
        plain_rate = size / cost.step(size, context)  # tokens a second
        # One more token makes the step longer. Plain decoding would yield this many tokens in that time.
        price = plain_rate * (cost.step(3 * size, 0) - cost.step(2 * size, 0)) / size

        counts, chances = [0] * size, [1.0] * size  # a token is accepted only if all before it are
        best, best_rate = counts.copy(), MIN_SPEEDUP * plain_rate
        num_tokens, expected, drafting = size, float(size), setup
        growing = list(streaks.items())
        for depth in range(self.max_count):
            for i, streak in growing:
                chances[i] *= self.acceptance.rate(streak + depth)
            growing = [(i, s) for i, s in growing if chances[i] > price and depth < most_useful(requests[i])]
            if not (growing := growing[: size + room - num_tokens]):
                break
            for i, _ in growing:
                counts[i] += 1
                expected += chances[i]
                if counts[i] % cost.tokens_per_read == 0:
                    context += one_context
            num_tokens += len(growing)
            if self.pass_cost:
                drafting += self.pass_cost.step(len(growing), len(growing) * one_context)
            rate = expected / (drafting + cost.step(num_tokens, context))
            if rate > best_rate:
                best, best_rate = counts.copy(), rate
        return best


def most_useful(request: Request) -> int:
    """A step yields one token more than it accepts, so the request's last token is never drafted."""
    return request.max_length - len(request.token_ids) - 1

"""The progress bar of a batch."""

import time
from collections.abc import Callable

from tqdm.auto import tqdm

REFRESH_SECONDS = 0.25


class Progress:
    """Counts finished requests, and shows the engine's latest prefill and decode rates."""

    def __init__(self, total: int, stats: Callable[[], dict[str, int]]) -> None:
        self._bar = tqdm(total=total, desc="Generating", unit="req", dynamic_ncols=True)
        self._stats = stats
        self._rates = {"prefill": "0 tok/s", "decode": "0 tok/s"}
        self._last_time, self._last_counts = time.perf_counter(), self._counts()

    def update(self, num_finished: int) -> None:
        now = time.perf_counter()
        if now - self._last_time > REFRESH_SECONDS or self._bar.n + num_finished == self._bar.total:
            counts = self._counts()
            for name, new, old in zip(self._rates, counts, self._last_counts):
                if new > old:
                    self._rates[name] = f"{(new - old) / (now - self._last_time):,.0f} tok/s"
            self._last_time, self._last_counts = now, counts
            self._bar.set_postfix(self._rates)
        self._bar.update(num_finished)

    def close(self) -> None:
        self._bar.close()

    def _counts(self) -> tuple[int, int]:
        stats = self._stats()
        return stats["prefilled_tokens"], stats["generated_tokens"]

"""The progress bar of a batch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

REFRESH_SECONDS = 0.25
_COUNTERS = {"prefill": "prefilled_tokens", "decode": "generated_tokens"}


@contextmanager
def progress_bar(total: int, stats: Callable[[], dict[str, int]]) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts finished requests, and shows the engine's latest rates."""
    rates, last_time, before = dict.fromkeys(_COUNTERS, "0 tok/s"), time.perf_counter(), stats()

    def advance(num_finished: int) -> None:
        nonlocal last_time, before
        if (seconds := time.perf_counter() - last_time) > REFRESH_SECONDS or bar.n + num_finished == total:
            after = stats()
            for name, key in _COUNTERS.items():
                if after[key] > before[key]:
                    rates[name] = f"{(after[key] - before[key]) / seconds:,.0f} tok/s"
            last_time, before = last_time + seconds, after
            bar.set_postfix(rates)
        bar.update(num_finished)

    with tqdm(total=total, desc="Generating", unit="req", dynamic_ncols=True) as bar:
        yield advance

"""Pauses Python's garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()
_pauses: list[bool] = []  # for each pause under way, whether the collector was on at its start


@contextmanager
def paused_collector() -> Iterator[None]:
    """Pauses may overlap, in any threads. The last to end puts the collector back as the first found it."""
    with _LOCK:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _LOCK:
            if _pauses.pop():
                gc.enable()

"""Keeps Python's garbage collector from stalling the device."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Put off full collections until the block's end. Young objects are still collected.

    A full collection walks all of torch and transformers, which takes as long as dozens of steps. Only the
    block that began first counts, so threads whose blocks overlap cannot put it off for ever.
    """
    young, middle, full = gc.get_threshold()
    if full == _NEVER:
        yield
        return
    try:
        gc.set_threshold(young, middle, _NEVER)
        yield
    finally:
        gc.set_threshold(young, middle, full)

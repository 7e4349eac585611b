"""CUDA graphs. Launching a step's 300 kernels from Python takes longer than a small step runs."""

import functools
import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping

import torch

_SIZES = [1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1024, 64), *range(1024, 4096, 256)]
_SIZES += range(4096, 8192, 512)
_CAPTURING = threading.Lock()


def graph_sizes(limit: int, hidden_size: int) -> list[int]:
    """A graph has fixed shapes, so a step is padded to the next of these.

    They end where a step keeps the GPU busy for longer than its launches take: early for a wide model.
    """
    limit = min(limit, 8192, max(8192 * 1024**2 // hidden_size**2, 1024))
    return [*(size for size in _SIZES if size < limit), limit]


def round_up(count: int, sizes: list[int]) -> int:
    """The smallest size that holds `count`, or else the largest."""
    return sizes[bisect_left(sizes, count, hi=len(sizes) - 1)]


def capture(
    work: Mapping[Hashable, Callable[[], None]], device: torch.device
) -> dict[Hashable, Callable[[], None]]:
    """Record each function, and return what replays it. They share memory, so give the largest first."""
    stream, pool, replays = _capture_stream(device), torch.cuda.graph_pool_handle(), {}
    stream.wait_stream(torch.cuda.current_stream(device))
    was_collecting = gc.isenabled()
    gc.disable()  # the collector might free another engine's graphs, which would spoil a capture
    try:
        with _CAPTURING, torch.cuda.stream(stream):
            for key, run in work.items():
                run()  # compiles and loads kernels, which cannot be done while recording
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
                replays[key] = graph.replay
            stream.synchronize()
    finally:
        if was_collecting:
            gc.enable()
    return replays


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for each stream that it has ever seen."""
    return torch.cuda.Stream(device)

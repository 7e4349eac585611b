"""CUDA graphs. Launching a step's 300 kernels from Python takes longer than a small step runs.

A step is two graphs: a body, which is the model's layers, and a head, which is the logits and the sampler.
So each count of tokens does not need a graph for each count of samples.
"""

import functools
import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from nanovllm.runtime.inputs import HEAD_INPUTS, TOKEN_INPUTS
from nanovllm.runtime.tiles import Tiler
from nanovllm.runtime.transfer import Arrays, Layout, Upload, host_buffer
from nanovllm.step import Limits

Inputs = dict[str, Tensor]
# ("body", tokens, whether it has prefill and shared-prefix tiles) or ("head", rows, whether it filters)
Shape = tuple[str, int, bool]

_SIZES = [1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 256, 16), *range(256, 1024, 64)]
_SIZES += [*range(1024, 4096, 256), *range(4096, 8192, 512)]
_CAPTURING = threading.Lock()


def graph_sizes(limit: int, hidden_size: int) -> list[int]:
    """A graph has fixed shapes, so a step is padded to the next of these.

    They end where a step keeps the GPU busy for longer than its launches take: early for a wide model.
    """
    limit = min(limit, 8192, max(8192 * 1024**2 // hidden_size**2, 1024))
    return [*(size for size in _SIZES if size < limit), limit]


class StepGraphs:
    """All graphs read one device buffer. Two host buffers take turns to feed it, for two steps in flight."""

    def __init__(
        self, limits: Limits, hidden_size: int, tiler: Tiler, like: Arrays, device: torch.device
    ) -> None:
        self._token_sizes = graph_sizes(limits.max_num_batched_tokens, hidden_size)
        self._row_sizes = graph_sizes(limits.max_num_seqs, hidden_size)
        bodies = [("body", size, True) for size in self._token_sizes if size > 1]
        bodies += [("body", size, False) for size in self._row_sizes]
        layouts = {}
        for _, size, mixed in sorted(bodies, reverse=True):
            # The head's inputs come first and have one length, so any head can follow any body.
            lengths = dict.fromkeys(HEAD_INPUTS, self._row_sizes[-1]) | dict.fromkeys(TOKEN_INPUTS, size)
            lengths |= tiler.capacity(size, limits.max_num_seqs, mixed)
            layouts["body", size, mixed] = Layout(like, lengths)
        size = max(layout.size for layout in layouts.values())
        buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._uploads, self._other_uploads = (
            {shape: Upload(layout, host, buffer) for shape, layout in layouts.items()}
            for host in (host_buffer(size, device), host_buffer(size, device))
        )
        self.replays: dict[Shape, Callable[[], None]] = {}

    def work(
        self, body: Callable[[Inputs], None], head: Callable[[Inputs, int, bool], None], only_largest: bool
    ) -> dict[Shape, partial[None]]:
        """What each graph records, largest first. Its inputs are all padding, which touches no live block."""
        inputs = next(iter(self._uploads.values())).tensors
        heads = [(rows, filtered) for rows in reversed(self._row_sizes) for filtered in (True, False)]
        keep = slice(1 if only_largest else None)
        work = {("head", *shape): partial(head, inputs, *shape) for shape in heads[keep]}
        bodies = list(self._uploads.items())[keep]
        return work | {shape: partial(body, upload.tensors) for shape, upload in bodies}

    def run_body(self, arrays: Arrays) -> Inputs | None:
        """Returns the padded inputs, or None, having run nothing, if the step fits no graph."""
        mixed = len(arrays["prefill_tiles"]) + len(arrays["shared_tiles"]) > 0
        sizes = self._token_sizes if mixed else self._row_sizes
        shape = "body", _round_up(len(arrays["token_ids"]), sizes), mixed
        self._uploads, self._other_uploads = self._other_uploads, self._uploads
        if not self._uploads[shape].send(arrays):
            return None
        self.replays[shape]()
        return self._uploads[shape].tensors

    def run_head(self, num_rows: int, filtered: bool) -> None:
        self.replays["head", _round_up(num_rows, self._row_sizes), filtered]()


def _round_up(count: int, sizes: list[int]) -> int:
    """The smallest size that holds `count`, or else the largest."""
    return sizes[bisect_left(sizes, count, hi=len(sizes) - 1)]


def capture(work: dict[Shape, partial[None]], device: torch.device) -> dict[Shape, Callable[[], None]]:
    """Record each function, and return what replays it. They share memory, so give the largest first.

    No function is run first, which would double the time. So a rehearsal must have set up cuBLAS, and
    Triton loads its kernels while recording: that is what the relaxed mode allows.
    """
    pool = torch.cuda.graph_pool_handle()
    replays: dict[Shape, Callable[[], None]] = {}
    was_collecting = gc.isenabled()
    gc.disable()  # the collector might free another engine's graphs, which would spoil a capture
    try:
        with on_capture_stream(device):
            for shape, run in work.items():
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="relaxed")
                try:
                    run()
                finally:
                    graph.capture_end()
                replays[shape] = graph.replay
    finally:
        if was_collecting:
            gc.enable()
    return replays


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    stream = _capture_stream(device)
    with _CAPTURING:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for each stream that it has ever seen."""
    return torch.cuda.Stream(device)

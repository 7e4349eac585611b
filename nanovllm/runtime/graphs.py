"""CUDA graphs. Launching a step's 300 kernels from Python takes longer than a small step takes to run.

A step is two graphs: `forward` (the model's layers) and `sample` (the logits and the sampler). With one
graph for both, we would need one for each pair of a token count and a sample count.
"""

import functools
import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from nanovllm.ops.types import SamplingTensors
from nanovllm.runtime.caches.cutting import CacheWork
from nanovllm.runtime.inputs import StepInputs
from nanovllm.runtime.outputs.sampling import Needs
from nanovllm.runtime.transfer import Layout, Upload, host_buffer
from nanovllm.step import Limits

# Identifies a graph: ("forward", tokens, mixed) or ("sample", samples, needs).
# A mixed graph has room for prefill and shared-prefix tiles. The others only decode.
Shape = tuple[str, int, int]
Work = dict[Shape, partial[None]]  # what each graph records
# Each kind of sample graph can do all that the one before does. So 4 kinds serve all 8 combinations.
_SAMPLE_KINDS = [Needs.NOTHING, Needs.FILTERS, Needs.FILTERS | Needs.LOGPROBS]
_SAMPLE_KINDS += [Needs.FILTERS | Needs.LOGPROBS | Needs.EDITS]

_SIZES = [1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 256, 16), *range(256, 1024, 64)]
_SIZES += [*range(1024, 4096, 256), *range(4096, 8192, 512)]
_CAPTURING = threading.Lock()


def graph_sizes(limit: int, hidden_size: int) -> list[int]:
    """A graph has fixed shapes, so a step is padded to the next of these.

    Graphs gain nothing once a step runs for longer than its launches take. So the sizes stop there, which
    is sooner for a model with a larger hidden size.
    """
    limit = min(limit, 8192, max(8192 * 1024**2 // hidden_size**2, 1024))
    return [*(size for size in _SIZES if size < limit), limit]


class StepGraphs:
    """All graphs read their inputs from one device buffer.

    It is filled from two host buffers in turn, because the previous step's upload may not have run yet.
    """

    def __init__(
        self, limits: Limits, hidden_size: int, cutter: CacheWork, like: StepInputs, device: torch.device
    ) -> None:
        """`like` is any step's inputs. It gives the dtypes, and every dimension but the first."""
        self._token_sizes = graph_sizes(limits.max_num_batched_tokens, hidden_size)
        self._row_sizes = graph_sizes(limits.max_num_chunks, hidden_size)
        shapes = [("forward", size, True) for size in self._token_sizes if size > 1]
        shapes += [("forward", size, False) for size in self._row_sizes]
        layouts = {
            shape: Layout(like, self._lengths(*shape[1:], limits, cutter))
            for shape in sorted(shapes, reverse=True)
        }
        size = max(layout.size for layout in layouts.values())
        buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._uploads, self._other_uploads = (
            {shape: Upload(layout, host, buffer) for shape, layout in layouts.items()}
            for host in (host_buffer(size, device), host_buffer(size, device))
        )
        self.replays: dict[Shape, Callable[[], None]] = {}

    def work(
        self,
        forward: Callable[[StepInputs], None],
        sample: Callable[[StepInputs, int, Needs], None] | None,
        only_largest: bool,
    ) -> Work:
        """What each graph records, largest first. The inputs are all padding, so only block 0 is written."""
        inputs = next(iter(self._uploads.values())).tensors
        samples = [(rows, kind) for rows in reversed(self._row_sizes) for kind in reversed(_SAMPLE_KINDS)]
        keep = slice(1 if only_largest else None)
        work: Work = {
            ("sample", *shape): partial(sample, inputs, *shape) for shape in samples[keep] if sample
        }
        forwards = list(self._uploads.items())[keep]
        return work | {shape: partial(forward, upload.tensors) for shape, upload in forwards}

    def forward(self, inputs: StepInputs, times: int = 1) -> StepInputs | None:
        """Upload the inputs and replay a graph. Returns them on the device, or None if no graph fits."""
        if inputs.batch.images:
            return None
        mixed = inputs.batch.tiles.is_mixed
        sizes = self._token_sizes if mixed else self._row_sizes
        shape = "forward", _round_up(len(inputs.token_ids), sizes), mixed
        self._uploads, self._other_uploads = self._other_uploads, self._uploads
        upload = self._uploads[shape]
        if not upload.send(inputs):
            return None
        for _ in range(times):
            self.replays[shape]()
        return upload.tensors

    def sample(self, count: int, needs: Needs) -> None:
        """Call this only after a forward() that found a graph."""
        self.replays["sample", _round_up(count, self._row_sizes), _SAMPLE_KINDS[needs.bit_length()]]()

    def _lengths(self, tokens: int, mixed: bool, limits: Limits, cutter: CacheWork) -> StepInputs:
        """The length of each input in a forward graph of this size.

        The sampler's inputs come first and always have the same length. So they are always at the same
        addresses, and any sample graph can follow any forward graph.
        """
        samples = self._row_sizes[-1]
        return StepInputs(
            sample_from=samples,
            sampling=SamplingTensors._make(samples for _ in SamplingTensors._fields),
            token_ids=tokens,
            in_flight_from=tokens,
            batch=cutter.capacity(tokens, limits.max_num_chunks, mixed)._replace(rope_rows=tokens),
        )


def _round_up(count: int, sizes: list[int]) -> int:
    """The smallest size that holds `count`, or else the largest."""
    return sizes[bisect_left(sizes, count, hi=len(sizes) - 1)]


def capture(work: Work, device: torch.device) -> dict[Shape, Callable[[], None]]:
    """Record each function, and return what replays it. They share memory, so give the largest first.

    The functions are not run before they are recorded, which would double the time. So Launcher.warm_up must
    have set up cuBLAS. Triton loads its kernels during the recording, which the relaxed mode allows.
    """
    pool = torch.cuda.graph_pool_handle()
    replays: dict[Shape, Callable[[], None]] = {}
    was_collecting = gc.isenabled()
    gc.disable()  # the collector might free another engine's graphs, which makes a capture fail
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

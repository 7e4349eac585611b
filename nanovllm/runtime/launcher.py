"""Puts a step's work on the device: by replaying CUDA graphs if it fits them, and otherwise eagerly."""

from collections import deque
from collections.abc import Callable, Iterator

import torch

from nanovllm.runtime.graphs import StepGraphs, Work, capture, on_capture_stream
from nanovllm.runtime.inputs import StepInputs
from nanovllm.runtime.outputs.sampling import Needs
from nanovllm.runtime.runner import Runner
from nanovllm.runtime.transfer import on_stream, step_stream, upload_once


class Launcher:
    """For each step, call `forward`, then `sample` if anything samples, and then `end_step`."""

    def __init__(self, device: torch.device, new_graphs: Callable[[], StepGraphs]) -> None:
        self.graphs: StepGraphs | None = None
        self._device, self._stream, self._new_graphs = device, step_stream(device), new_graphs
        self._events: deque[torch.cuda.Event] = deque()  # they mark the ends of the last two steps
        self._inputs: StepInputs | None = None  # on the device, from forward() until the step's end
        self._was_replayed = False
        # A drafter's launchers, each with what it runs. Their graphs are recorded together with these.
        self.others: list[tuple[Launcher, Callable[[StepInputs], None]]] = []

    def forward(self, inputs: StepInputs, run: Callable[[StepInputs], None], times: int = 1) -> None:
        self._wait_for_upload_buffer()
        self._inputs = self.graphs.forward(inputs, times) if self.graphs else None  # it uploads, and replays
        self._was_replayed = self._inputs is not None
        if self._inputs is None:
            self._inputs = upload_once(inputs, self._device)
            for _ in range(times):
                run(self._inputs)

    def sample(self, count: int, needs: Needs, run: Callable[[StepInputs, int, Needs], None]) -> None:
        assert self._inputs, "sample() must follow forward()"
        if self.graphs and self._was_replayed and needs < Needs.MANY_LOGPROBS:  # no graph has room for those
            self.graphs.sample(count, needs)
        else:
            run(self._inputs, count, needs)

    def end_step(self) -> torch.cuda.Event | None:
        self._inputs = None
        if not self._stream:
            return None
        self._events.append(self._stream.record_event())
        return self._events[-1]

    def capture_graphs(self, runner: Runner, only_largest: bool = False) -> None:
        with on_stream(self._stream):
            for launcher, graphs, work in self._work(runner, only_largest):
                graphs.replays = capture(work, self._device)
                launcher.graphs = graphs

    def warm_up(self, runner: Runner) -> None:
        """Run each graph's work without recording it. cuBLAS cannot set itself up during a recording."""
        with on_stream(self._stream), on_capture_stream(self._device):
            for _, _, work in self._work(runner, only_largest=False):
                for run in work.values():
                    run()

    def _work(self, runner: Runner, only_largest: bool) -> Iterator[tuple["Launcher", StepGraphs, Work]]:
        graphs = self._new_graphs()
        yield self, graphs, graphs.work(runner.run_forward, runner.run_sample, only_largest)
        for launcher, run in self.others:
            graphs = launcher._new_graphs()
            yield launcher, graphs, graphs.work(run, None, only_largest)

    def _wait_for_upload_buffer(self) -> None:
        """Inputs are uploaded through two host buffers in turn, so one is filled while the other is read.

        The step before the last must be done with its buffer.
        """
        if len(self._events) == 2:
            self._events.popleft().synchronize()  # normally it finished long ago
        if self._inputs and self._stream:  # an error came between forward() and end_step()
            self._stream.synchronize()

"""Samples this machine's host and visible GPUs in the background."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import pynvml

from nanovllm.serving.apis.bodies import Json

SAMPLE_SECONDS = 0.5


@contextmanager
def sampling() -> Iterator[list[Json]]:
    """Yields a list that gets a sample every half second, and one at the end."""
    samples: list[Json] = []
    gpus: list[Any] = []
    stop, start = threading.Event(), time.perf_counter()

    def run() -> None:
        psutil.cpu_percent()  # start measuring: a reading covers the time since this thread's previous call
        stopped = False
        while not stopped:
            stopped = stop.wait(SAMPLE_SECONDS)
            samples.append(
                {
                    "time_s": time.perf_counter() - start,
                    "cpu_percent": psutil.cpu_percent(),
                    "memory_bytes": psutil.virtual_memory().used,
                    "gpus": [_gpu_sample(handle) for handle in gpus],
                }
            )

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):  # there is no driver
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            gpus += _visible_gpus()
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        yield samples


def _visible_gpus() -> list[Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES. That lists indices or starts of UUIDs, up to its first bad entry."""
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    visible = []
    for name in map(str.strip, listed.split(",")):
        if name.startswith("GPU-"):
            matches = [card for card in cards if pynvml.nvmlDeviceGetUUID(card).startswith(name)]
        else:
            matches = [card for index, card in enumerate(cards) if name == str(index)]
        if len(matches) != 1:
            break
        visible += matches
    return visible


def _gpu_sample(handle: Any) -> Json:
    readings: dict[str, Callable[[], Any]] = {
        "name": lambda: pynvml.nvmlDeviceGetName(handle),
        "utilization_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        "memory_bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
        "temperature_c": lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
    }
    sample: Json = dict.fromkeys(readings)
    for name, read in readings.items():
        with suppress(pynvml.NVMLError):  # not every card has every reading
            sample[name] = read()
    return sample

"""How every kernel is launched.

From SM90 on, a kernel may start while the one before it is still running (programmatic dependent launch).
That hides the gap between them, and lets a product fetch its weights early. The price is a rule: until it
calls `await_inputs`, a kernel writes nothing, and reads only weights and the step's `Batch`.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

FEW_TOKENS = 16  # a step of up to so many waits on latency, not on bandwidth
_ONLY_COMPILING = ContextVar("only_compiling", default=False)


@functools.cache
def capability(device: torch.device) -> int:
    """90 for SM90, and 0 for the interpreter."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


@functools.cache
def count_sms(device: torch.device) -> int:
    """The interpreter poses as an H200."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    sm = capability(first.device)
    kernel.run(first, *args, SM=sm, launch_pdl=sm >= 90, grid=grid, warmup=_ONLY_COMPILING.get(), **options)


@contextmanager
def only_compiling() -> Iterator[None]:
    """Inside, a launch runs nothing, so an op's result holds anything. The kernels compile side by side."""
    token = _ONLY_COMPILING.set(True)
    try:
        with ThreadPoolExecutor(8) as threads, triton.AsyncCompileMode(threads):
            yield
    finally:
        _ONLY_COMPILING.reset(token)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def await_inputs(SM: tl.constexpr):
    """Let the next kernel start, then wait until the one before has finished."""
    if SM >= 90:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()

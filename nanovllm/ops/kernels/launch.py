"""How every kernel is launched.

From SM90 on, a kernel may start while the one before it is still running (programmatic dependent launch).
That hides the launch latency, and lets a kernel prefetch its weights. So every kernel must follow a rule:
until it has waited, with `await_inputs` or `await_in_loop`, it writes nothing, and reads only weights, the
step's `Batch`, and what an earlier step wrote.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

FEW_TOKENS = 16  # a step with at most this many tokens is latency-bound, not bandwidth-bound
_COMPILING = ContextVar("compiling", default=False)  # set by only_compile


@functools.cache
def capability(device: torch.device) -> int:
    """90 for SM90, and 0 for the interpreter."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


@functools.cache
def count_sms(device: torch.device) -> int:
    """The number of streaming multiprocessors (SMs). The interpreter uses an H200's number."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    sm = capability(first.device)
    options.setdefault("enable_fp_fusion", True)  # fused multiply-add, which newer Tritons leave off
    kernel.run(first, *args, SM=sm, launch_pdl=sm >= 90, grid=grid, warmup=_COMPILING.get(), **options)


def only_compile(work: Callable[[], object]) -> None:
    """Call `work`, and compile the kernels that it launches, in parallel. None of them runs."""

    # Use a copy of the context. Otherwise Triton's AsyncCompileMode would stay set after a Ctrl-C,
    # and the next engine could not enter it.
    def in_own_context() -> None:
        _COMPILING.set(True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads, triton.AsyncCompileMode(threads):
            work()

    copy_context().run(in_own_context)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def indices(COUNT: tl.constexpr):
    """0, 1, ... up to a power of 2, as Triton needs. Those from COUNT on must be masked."""
    return tl.arange(0, triton.next_power_of_2(COUNT))


@triton.jit
def release_next(SM: tl.constexpr):
    """Let the next kernel start."""
    if SM >= 90:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_inputs(SM: tl.constexpr):
    """Let the next kernel start, then wait until the one before has finished."""
    release_next(SM)
    if SM >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(ptrs, SM: tl.constexpr):
    """Start to copy these addresses to the L2 cache. For weights, before `await_inputs`."""
    if SM >= 90:
        asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(asm, "=r,l", [ptrs], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_in_loop(value, counter, SM: tl.constexpr):
    """The wait alone, for the inside of a loop. Returns `value`: only the loads that use it will wait.

    Newer Tritons do not pipeline a loop that calls gdc_wait, but they take this for arithmetic. It is given
    the loop's counter so that they do not move it out of the loop.
    """
    if SM >= 90:
        wait: tl.constexpr = "griddepcontrol.wait; mov.b32 $0, $1;"
        value = tl.inline_asm_elementwise(wait, "=r,r,r", [value, counter], tl.int32, is_pure=True, pack=1)
    return value

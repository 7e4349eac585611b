"""The kernels build for cards that CI does not have, and fit their shared memory.

A new Triton can make a kernel several times slower and leave it right. So for the kernels of decoding we also
check what has caused that before: operands that go from registers to shared memory in each iteration, loads
that are no longer issued ahead, registers that spill, and too much shared memory for two programs on an SM.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import is_older

ROOT = Path(__file__).parents[2]
SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # for one program
# Instructions in a kernel's loops. A few are for x or for attention's scores; a weight's tile takes dozens.
MOST_STORES = {"_attend": 24, "_tma_matmul": 8, "_matmul_int4": 4}
MOST_SPILLED_BYTES = {"_attend": 128, "_matmul_int4": 16}
if is_older("triton", "3.8"):
    MOST_STORES |= {"_attend": 36}
    MOST_SPILLED_BYTES |= {"_add_and_norm": 8, "_matvec": 8}


@pytest.mark.parametrize("sm", SHARED_MEMORY_KB)
def test_kernels_compile_within_their_budgets(sm):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only takes time
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(sm)]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    compiled = [json.loads(line) for line in finished.stdout.splitlines()]

    source = "".join(path.read_text() for path in (ROOT / "nanovllm/ops/kernels").rglob("*.py"))
    assert {kernel["name"] for kernel in compiled} == set(re.findall(r"launch\(\s*(_\w+),", source))
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_MEMORY_KB[sm] * 1024] == []

    hot = [kernel for kernel in compiled if "spilled_bytes" in kernel]
    assert {"_attend", "_matvec", "_matmul", "_matmul_int4"} <= {kernel["name"] for kernel in hot}
    for kernel in hot:
        name = kernel["name"]
        assert kernel["stores_in_loops"] <= MOST_STORES.get(name, 0), kernel
        assert kernel["spilled_bytes"] <= MOST_SPILLED_BYTES.get(name, 0), kernel
        assert kernel["is_pipelined"] or name == "_merge", kernel
        if "matmul" in name and SHARED_MEMORY_KB[sm] < 100:  # the card keeps 1 KB for each program
            assert kernel["shared"] <= 49 * 1024, kernel

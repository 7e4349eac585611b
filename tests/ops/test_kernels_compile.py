"""The kernels build for cards that CI does not have, and fit their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # for one program


@pytest.mark.parametrize("sm", SHARED_MEMORY_KB)
def test_kernels_compile_within_shared_memory(sm):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(sm)]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    compiled = [json.loads(line) for line in finished.stdout.splitlines()]

    source = "".join(path.read_text() for path in (ROOT / "nanovllm/ops/kernels").rglob("*.py"))
    assert {name for name, _ in compiled} == set(re.findall(r"launch\(\s*(_\w+),", source))
    assert [(name, size) for name, size in compiled if size > SHARED_MEMORY_KB[sm] * 1024] == []

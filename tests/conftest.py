import os
import signal

import pytest
import torch

from tests import support

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it is set before any import
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A shell's background job starts with SIGINT ignored. A test may also set a handler of its own."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return support.tiny_model(tmp_path_factory.mktemp("qwen3"), "Qwen3")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return support.tiny_model(tmp_path_factory.mktemp("llama"), "Llama")


@pytest.fixture(scope="session")
def smolvlm():
    """The folder of a real vision model, or the one that NANOVLLM_SMOLVLM names."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return os.environ.get("NANOVLLM_SMOLVLM") or snapshot_download(
        support.SMOLVLM, revision=support.SMOLVLM_REVISION, allow_patterns=patterns, ignore_patterns=["*/*"]
    )


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real Llama: downloaded, or named by NANOVLLM_SMOLLM on a machine with no network."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return os.environ.get("NANOVLLM_SMOLLM") or snapshot_download(
        support.SMOLLM, revision=support.SMOLLM_REVISION, allow_patterns=patterns, ignore_patterns=["*/*"]
    )

"""Machines that cannot run the kernels get the cause, and a fallback where there is one."""

import sysconfig
from unittest.mock import Mock

import pytest
import torch

from nanovllm.models.loading.checkpoint import open_checkpoint
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.devices import choose_device, choose_ops


def test_an_amd_card_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    answers = {"is_available": True, "current_device": 0, "device_count": 1}
    for name, value in (answers | {"get_device_capability": (9, 4), "get_device_name": "MI300X"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(ValueError, match="MI300X runs on ROCm"):
        choose_device("cuda")
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("error", "is_refused"),
    [
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please"), True),
        (RuntimeError("Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility"), True),
        (RuntimeError("Found no NVIDIA driver on your system."), False),
        (RuntimeError("No CUDA GPUs are available"), False),
        (AssertionError("Torch not compiled with CUDA enabled"), False),
    ],
)
def test_an_old_driver_is_an_error_and_no_gpu_is_not(monkeypatch, error, is_refused):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=error))
    assert choose_device("cpu").type == "cpu"
    with pytest.raises(ValueError, match="Update the driver" if is_refused else "finds no CUDA GPU"):
        choose_device("cuda")
    if is_refused:
        with pytest.raises(ValueError, match=r"driver is too old.*device='cpu'"):
            choose_device("auto")
    else:
        assert choose_device("auto").type == "cpu"


def test_without_python_h_the_pytorch_ops_run(qwen3, monkeypatch, tmp_path):
    config, gpu = EngineConfig(qwen3.folder), torch.device("cuda", 0)
    model = open_checkpoint(config).model
    for name in "TRITON_INTERPRET", "CPATH", "C_INCLUDE_PATH":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.warns(UserWarning, match=r"Python\.h.*python3-dev"):
        assert not choose_ops(config, model, gpu).is_capturable
    with pytest.raises(ValueError, match=r"Python\.h"):
        choose_ops(EngineConfig(qwen3.folder, attention_backend="triton"), model, gpu)

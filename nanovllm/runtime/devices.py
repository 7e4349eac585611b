"""Which device, dtype and ops an engine gets."""

import importlib.util
import os
import re
import shutil
import sysconfig
import warnings

import torch

from nanovllm.log import logger
from nanovllm.models.config import ModelConfig
from nanovllm.ops import flash
from nanovllm.ops.cpu import CpuOps
from nanovllm.ops.tiled import SHARED_ROWS, TiledOps
from nanovllm.ops.token_by_token import TokenByTokenOps
from nanovllm.ops.types import Ops
from nanovllm.options.engine_config import EngineConfig


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _check_driver()
        if name == "auto":
            return torch.device("cpu")
        raise ValueError(
            f"device={name!r}, but torch {torch.__version__} finds no CUDA GPU; try device='cpu'"
        )
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise ValueError(f"device={name!r}, but there are only {torch.cuda.device_count()} GPUs")
    major, minor = torch.cuda.get_device_capability(index)
    if major >= 8 and not torch.version.hip:
        return torch.device("cuda", index)
    card = torch.cuda.get_device_name(index)
    problem = f"{card} is SM{major}{minor}, and a GPU must be SM80 (Ampere) or later"
    if torch.version.hip:  # torch's ROCm builds call AMD's cards "cuda" too
        problem = f"{card} runs on ROCm, and the kernels need an NVIDIA GPU"
    if name != "auto":
        raise ValueError(f"{problem}; try device='cpu'")
    logger.warning("%s: using the CPU", problem)
    return torch.device("cpu")


def _check_driver() -> None:
    """torch says that CUDA is unavailable whatever the cause. Only starting it tells which."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a torch without CUDA raises the first
        if re.search("driver on your system is too old|Error 80[34]", str(error)):  # both mean a mismatch
            raise ValueError(
                f"the NVIDIA driver is too old for torch {torch.__version__}, which was built for CUDA "
                f"{torch.version.cuda}. Update the driver (CUDA 13 needs 580 or later), or install a torch "
                "built for the CUDA version that nvidia-smi shows. To run on the CPU, pass device='cpu'"
            ) from error


def choose_dtype(name: str, model: ModelConfig, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if model.dtype == "float16" else torch.bfloat16


def _check_flash(config: EngineConfig, model: ModelConfig, device: torch.device) -> None:
    if any(layer.window or layer.has_sinks or layer.has_post_norms for layer in model.layers):
        raise ValueError(
            "attention_backend='flash_attn' does not work with sliding windows, Gemma or gpt-oss"
        )
    dtype = choose_dtype(config.dtype, model, device)
    if obstacle := flash.obstacle(device, dtype, model.head_dim, config.kv_cache_quant is not None):
        raise ValueError(f"attention_backend='flash_attn' cannot run: {obstacle}")


def choose_ops(config: EngineConfig, model: ModelConfig, device: torch.device) -> Ops:
    if config.quantization == "fp8_w8a8" and device.type == "cuda":
        _check_fp8_arithmetic(device)
    if config.attention_backend == "flash_attn":
        _check_flash(config, model, device)
    pytorch_ops: Ops = CpuOps()
    if config.batch_invariant:
        _check_invariant_model(model)
        pytorch_ops = TokenByTokenOps()
    elif device.type == "cuda":  # one request at a time would leave a GPU idle, and need much more memory
        pytorch_ops = TiledOps()
    if config.attention_backend == "torch" or (config.attention_backend == "auto" and device.type == "cpu"):
        return pytorch_ops
    dtype = choose_dtype(config.dtype, model, device)
    if obstacle := _model_obstacle(model, dtype) or _machine_obstacle(device):
        if config.attention_backend != "auto":
            raise ValueError(f"attention_backend={config.attention_backend!r} cannot run: {obstacle}")
        warnings.warn(f"{obstacle}; using the PyTorch reference ops, which are much slower", stacklevel=2)
        return pytorch_ops
    from nanovllm.ops.kernels.invariant import InvariantOps
    from nanovllm.ops.kernels.triton_ops import TritonOps

    return InvariantOps() if config.batch_invariant else TritonOps()


def _check_fp8_arithmetic(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        raise ValueError(
            f"quantization='fp8_w8a8' needs SM89 (Ada) or later, and this GPU is SM{major}{minor}: use 'fp8'"
        )


def _check_invariant_model(model: ModelConfig) -> None:
    if model.deltanet:  # prefill and decode use different forms of the recurrence
        raise ValueError("batch_invariant=True does not work with recurrent layers, which this model has")
    if model.quantization and model.quantization.is_4_bit:
        raise ValueError("batch_invariant=True does not work with 4-bit weights, which this model has")


def _has_python_header() -> bool:
    """Where Triton tells the C compiler to look, and where that looks by itself."""
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for name in "CPATH", "C_INCLUDE_PATH":
        folders += os.environ.get(name, "").split(os.pathsep)
    return any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders)


def _machine_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run here, or None if it can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") != "1":
        if device.type == "cpu":
            return "Triton needs a GPU"
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            return "Triton needs a C compiler (gcc or clang), and there is none"
        if not _has_python_header():
            return "Triton needs Python.h, which on Debian and Ubuntu is in the package python3-dev"
    return None


def _model_obstacle(model: ModelConfig, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot compute this model, or None if they can."""
    widest = 512 if dtype.itemsize == 2 else 128  # more would not fit in shared memory
    if any(
        each.head_dim > widest or each.num_heads // each.num_kv_heads > SHARED_ROWS for each in model.layers
    ):
        return f"the kernels take {dtype} heads of up to {widest} channels, and up to {SHARED_ROWS} a KV head"
    sizes = model.deltanet
    if sizes and not (sizes.key_dim == sizes.value_dim in (16, 32, 64, 128) and sizes.taps == 4):
        return "the DeltaNet kernels take 4 taps, and keys and values of one size: 16, 32, 64 or 128"
    return None

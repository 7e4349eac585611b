"""Rewrites a 16-bit checkpoint in 4 bits. The packing is done by compressed-tensors and by AutoRound.

python -m tests.models.packing FOLDER NEW_FOLDER compressed-tensors 32
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

METHODS = "awq", "gptq", "gptq_v2", "compressed-tensors"


def _arguments(group_size, symmetric):
    if sys.version_info < (3, 11):
        pytest.skip("the packing libraries need Python 3.11")
    from compressed_tensors.quantization import QuantizationArgs

    grouping = {"strategy": "channel"} if group_size == -1 else {"group_size": group_size}
    return QuantizationArgs(num_bits=4, symmetric=symmetric, **grouping)


def _round_to_nearest(matrix, arguments, lowest_zero):
    """The rounded matrix, the scales, and the zeros from -8 to 7."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = matrix.unflatten(1, (-1, arguments.group_size or matrix.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
    scales, zeros = scales.half().float(), zeros.clamp(min=lowest_zero)
    return fake_quantize(matrix, scales, zeros, arguments), scales, zeros


def pack_matrix(matrix, method, group_size, symmetric):
    """The stored tensors by suffix, and the values that they stand for."""
    arguments = _arguments(group_size, symmetric)
    # GPTQ's first format has no code for the lowest zero.
    rounded, scales, zeros = _round_to_nearest(matrix.float(), arguments, -7 if "gptq" in method else -8)
    if method == "compressed-tensors":
        from compressed_tensors.compressors import PackedQuantizationCompressor
        from compressed_tensors.quantization import QuantizationScheme

        state = {"weight": rounded, "weight_scale": scales, "weight_zero_point": zeros}
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        return PackedQuantizationCompressor.compress(state, scheme), rounded

    height, width = matrix.shape
    linear = torch.nn.Linear(width, height, bias=False, device="meta")
    linear.weight, zeros = torch.nn.Parameter(rounded, requires_grad=False), zeros.int() + 8
    if method == "awq":
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM

        packed = WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales.T, zeros.T, "cpu")
    else:
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        module = qlinear_torch_zp if method == "gptq" else qlinear_torch
        packed = module.QuantLinear(4, group_size, width, height, bias=False, g_idx=True)
        packed.device = "cpu"
        packed.pack(linear, scales, zeros, device="cpu")
    return packed.state_dict(), rounded


def settings(method, group_size=32, symmetric=False):
    if method == "compressed-tensors":
        weights = _arguments(group_size, symmetric).model_dump(mode="json")
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": method, "format": "pack-quantized", "config_groups": groups}
    common = {"bits": 4, "group_size": group_size}
    if method == "awq":
        return {**common, "quant_method": "awq", "version": "gemm", "zero_point": True}
    return {
        **common,
        "quant_method": "gptq",
        "checkpoint_format": method,
        "sym": symmetric,
        "desc_act": False,
    }


def pack_folder(source, folder, method, group_size=32, symmetric=False, skip=()):
    """Returns the tensors of a checkpoint that has the same values, unquantized."""
    Path(folder).mkdir(exist_ok=True)
    for file in Path(source).iterdir():
        if file.is_file() and file.suffix != ".safetensors":
            shutil.copyfile(file, Path(folder) / file.name)
    plain, stored = load_file(Path(source) / "model.safetensors"), {}
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")) and not any(s in name for s in skip):
            packed, plain[name] = pack_matrix(tensor, method, group_size, symmetric)
            stored |= {f"{module}.{suffix}": value.contiguous() for suffix, value in packed.items()}
        else:
            stored[name] = tensor
    save_file(stored, Path(folder) / "model.safetensors")
    config = json.loads((Path(source) / "config.json").read_text())
    config["quantization_config"] = settings(method, group_size, symmetric)
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return plain


if __name__ == "__main__":
    pack_folder(*sys.argv[1:4], int(sys.argv[4]))

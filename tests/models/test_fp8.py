"""compressed-tensors' FP8 checkpoints, and `quantization="fp8_w8a8"`. That library does the rounding."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from nanovllm import SamplingParams
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.devices import choose_ops
from tests.models.test_families import MOE, check, edit_config, edit_tensors
from tests.models.test_int4 import oracle_with
from tests.support import Tiny, engine, oracle_logprobs, random_prompts, run, tiny_model

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="compressed-tensors needs Python 3.11")

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
(PROMPT,) = random_prompts(40)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("dense"), "Qwen2", **SIZES)


def rounded(matrix, strategy):
    """The codes, the scales, the values that they stand for, and the settings."""
    from compressed_tensors.quantization import QuantizationArgs, dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    blocks = {"block_structure": [128, 128]} if strategy == "block" else {}
    arguments = QuantizationArgs(num_bits=8, type="float", strategy=strategy, **blocks)
    if strategy == "block":
        peaks = torch.nn.functional.max_pool2d(matrix.abs()[None], 128)[0]
    else:
        peaks = matrix.abs().amax(1, keepdim=True) if strategy == "channel" else matrix.abs().amax()
    scales, _ = calculate_qparams(-peaks, peaks, arguments)
    codes = quantize(matrix, scales, None, arguments, dtype=torch.float8_e4m3fn)
    return codes, scales, dequantize(codes, scales, None, arguments), arguments.model_dump(mode="json")


def in_fp8(model, folder, strategy):
    shutil.copytree(model.folder, folder)
    values = load_file(model.folder / "model.safetensors")

    def convert(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale"], values[name], weights = rounded(tensors[name], strategy)
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
        edit_config(folder, quantization_config=config)

    edit_tensors(folder, convert)
    return Tiny(folder, oracle_with(model, values, folder / "unquantized"))


def scores(llm, ids):
    (output,) = run(llm, [ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor(output["prompt_logprobs"][1:])


def oracle_scores(oracle, ids):
    return oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("strategy", ["tensor", "block"])
def test_a_scale_for_each_tensor_or_block(tmp_path, strategy):
    experts = {**MOE, "num_experts": 4, "moe_intermediate_size": 128, "mlp_only_layers": [1]}
    model = in_fp8(
        tiny_model(tmp_path / "source", "Qwen3Moe", **SIZES, **experts), tmp_path / "fp8", strategy
    )
    check(model, lengths=(5, 40))


def test_a_tensors_scale_may_have_no_dimensions(dense, tmp_path):
    model = in_fp8(dense, tmp_path / "fp8", "tensor")
    edit_tensors(model.folder, lambda all_: all_.update({n: t[0] for n, t in all_.items() if "_scale" in n}))
    check(model, lengths=(5,))


@pytest.mark.parametrize("stored", ["unquantized", "tensor", "channel", "block"])
def test_w8a8_rounds_the_inputs_of_large_steps_only(dense, tmp_path, stored):
    model = in_fp8(dense, tmp_path / "fp8", "channel" if stored == "unquantized" else stored)
    with engine((dense if stored == "unquantized" else model).folder, quantization="fp8_w8a8") as llm:
        small, large = scores(llm, PROMPT[:16]), scores(llm, PROMPT)
    unrounded = oracle_scores(model.oracle, PROMPT)
    torch.testing.assert_close(small, unrounded[:15], atol=2e-3, rtol=0)

    for name, module in model.oracle.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0][0], "channel")[2][None])
    # The last bit of a product now and then tips an input to the next code, which changes all later tokens.
    expected = oracle_scores(model.oracle, PROMPT)
    assert (large - expected).abs().quantile(0.25) < (large - unrounded).abs().quantile(0.25) / 10


def test_w8a8_on_two_ranks(dense):
    """Each rank has scales of its own for its part of a row, so the rounding differs from one rank's."""
    drifts = []
    for size in 1, 2:
        with engine(dense.folder, quantization="fp8_w8a8", tensor_parallel_size=size) as llm:
            drifts.append((scores(llm, PROMPT) - oracle_scores(dense.oracle, PROMPT)).norm())
    assert 0.5 < drifts[1] / drifts[0] < 1.5


def test_w8a8_needs_fp8_tensor_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(ValueError, match=r"fp8_w8a8.*SM89.*SM86"):
        choose_ops(EngineConfig("model", quantization="fp8_w8a8"), None, torch.device("cuda"))

"""4-bit checkpoints that other libraries packed, against transformers on the values that they stand for."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from nanovllm import LLM
from nanovllm.cli import main
from tests.models.hybrid_models import tiny_hybrid
from tests.models.packing import METHODS, pack_folder, pack_matrix, settings
from tests.models.test_families import MOE, check, edit_config, edit_tensors, tiny_minicpm
from tests.support import Tiny, engine, greedy, random_prompts, run, tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 384}
EXPERTS = {**MOE, "num_experts": 4, "moe_intermediate_size": 128}
DOWN = "model.layers.1.mlp.down_proj"
CT = "compressed-tensors"


def packed(model, folder, *args, **options):
    values = pack_folder(model.folder, folder, *args, **options)
    return Tiny(folder, oracle_with(model, values, folder / "unquantized"))


def oracle_with(model, values, folder):
    model.oracle.config.save_pretrained(folder)
    save_file(values, folder / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def refusal(folder, **options):
    with pytest.raises(ValueError) as error:
        LLM(folder, device="cpu", **options)
    return str(error.value)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("dense"), "Qwen2", **SIZES)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("moe"), "Qwen3Moe", **SIZES, **EXPERTS, mlp_only_layers=[1])


@pytest.fixture(scope="module")
def checkpoints(dense, tmp_path_factory):
    return {method: packed(dense, tmp_path_factory.mktemp(method), method) for method in METHODS}


@pytest.mark.parametrize(
    ("method", "group_size", "symmetric"),
    [
        *((method, size, False) for method in METHODS for size in (32, -1)),
        ("awq", 128, False), ("gptq", 64, True), (CT, 128, True), (CT, -1, True),
    ],
)  # fmt: skip
def test_each_format_with_dense_layers_and_experts(moe, tmp_path, method, group_size, symmetric):
    stats = check(packed(moe, tmp_path, method, group_size, symmetric), lengths=(5, 40))
    matrices = sum(t.numel() for n, t in load_file(moe.folder / "model.safetensors").items() if "_proj" in n)
    others = sum(p.numel() for p in moe.oracle.parameters()) - matrices
    scales = matrices // (group_size if group_size > 0 else 128)
    assert stats["weight_bytes"] == matrices // 2 + 4 * scales + 4 * others


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "MiniCPM", "Qwen3.5", "Qwen3.5 MoE"])
def test_families(tmp_path, family):
    if family == "MiniCPM":
        model = tiny_minicpm(tmp_path / "source")
    elif family.startswith("Qwen3.5"):
        sizes = {"shared_expert_intermediate_size": 64} if "MoE" in family else {}
        model = tiny_hybrid(tmp_path / "source", moe="MoE" in family, **sizes)
    else:
        values = {} if family == "Qwen3" else {"attention_bias": True, "mlp_bias": True}
        model = tiny_model(tmp_path / "source", family, **values)
    check(packed(model, tmp_path / "packed", CT), quantization=CT)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["dense", "moe"])
def test_the_kernels_give_what_pytorch_gives(request, tmp_path, family):
    shutil.copy(request.getfixturevalue(family).folder / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings("awq"))
    found = []
    for backend in "triton", "torch":
        options = {"attention_backend": backend, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        with engine(tmp_path, device="cuda", load_format="dummy", **options) as llm:
            outputs = run(llm, random_prompts(5, 90), greedy()) + run(llm, random_prompts(9), greedy())
        found.append(torch.tensor([output["logprobs"] for output in outputs]))
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


def test_a_fused_matrix_of_two_formats_is_dequantized(moe, tmp_path):
    with pytest.warns(UserWarning, match="differ in format"):
        check(packed(moe, tmp_path, "awq", skip=["k_proj", "experts.2."]), lengths=(5, 40))


@pytest.mark.parametrize("skip", [["self_attn"], ["layers.0."], ["down_proj"]], ids=str)
def test_the_tensors_decide_which_modules_are_quantized(moe, tmp_path, skip):
    check(packed(moe, tmp_path, "awq", skip=skip), lengths=(5, 40))


def test_a_quantized_lm_head_and_matrices_with_different_groups(dense, tmp_path):
    values = pack_folder(dense.folder, tmp_path, "gptq", 128)
    source, k_proj = load_file(dense.folder / "model.safetensors"), "model.layers.0.self_attn.k_proj"

    def repack(tensors):
        stored, values[f"{k_proj}.weight"] = pack_matrix(source[f"{k_proj}.weight"], "gptq", 32, False)
        tensors.update({f"{k_proj}.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()})
        # The packer needs a multiple of 32 rows, and the vocabulary has 311.
        stored, rounded = pack_matrix(source["lm_head.weight"].repeat(2, 1)[:320], "gptq", 128, False)
        tensors["lm_head.qweight"], tensors["lm_head.scales"] = (
            stored[suffix][:, :311].contiguous() for suffix in ("qweight", "scales")
        )
        tensors["lm_head.qzeros"], values["lm_head.weight"] = stored["qzeros"][:, :39].clone(), rounded[:311]
        del tensors["lm_head.weight"]

    edit_tensors(tmp_path, repack)
    config = {**settings("gptq", 128), "lm_head": True, "dynamic": {".*k_proj": {"group_size": 32}}}
    edit_config(tmp_path, quantization_config=config)
    check(Tiny(tmp_path, oracle_with(dense, values, tmp_path / "unquantized")), lengths=(5, 40))


def test_two_ranks_may_cut_a_group(moe, tmp_path):
    check(packed(moe, tmp_path, "awq", 128), lengths=(5, 40), tensor_parallel_size=2)


def test_a_rank_needs_whole_runs(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    edit_config(folder, quantization_config=settings("awq"))
    message = refusal(folder, load_format="dummy", tensor_parallel_size=2)
    assert "tensor_parallel_size=2" in message and "96" in message


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(checkpoints, tmp_path):
    """AutoGPTQ subtracts 1 from each zero before it packs them."""
    results = []
    for method, word in ("gptq_v2", 0x7650_4321), ("gptq", 0x7650_4321 - 0x1111_1111):
        folder = shutil.copytree(checkpoints[method].folder, tmp_path / method)
        edit_tensors(folder, lambda tensors, word=word: tensors[f"{DOWN}.qzeros"].fill_(word))
        with engine(folder) as llm:
            results.append(run(llm, random_prompts(9), greedy())[0]["logprobs"])
    assert results[0] == results[1]


def test_biases_of_zero_that_the_model_lacks_are_ignored(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["gptq"].folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(128)}))
    check(checkpoints["gptq"]._replace(folder=folder), lengths=(5,))
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.bias"].fill_(1))
    assert f"{DOWN}.bias" in refusal(folder)


@pytest.mark.parametrize(
    ("method", "suffix", "change"),
    [
        ("awq", "qweight", None),
        ("awq", "qzeros", None),
        ("awq", "qweight", lambda tensor: tensor.T.contiguous()),
        ("awq", "qweight", lambda tensor: tensor.float()),
        ("awq", "scales", lambda tensor: tensor[1:]),
        ("awq", "scales", lambda tensor: tensor / 0),
        ("gptq", "scales", None),
        ("gptq", "g_idx", lambda tensor: tensor.flip(0)),
        (CT, "weight_packed", None),
        (CT, "weight_zero_point", None),
        (CT, "weight_shape", lambda tensor: tensor + 1),
    ],
)
def test_a_damaged_tensor_is_named(checkpoints, tmp_path, method, suffix, change):
    folder, name = shutil.copytree(checkpoints[method].folder, tmp_path / "model"), f"{DOWN}.{suffix}"
    edit_tensors(folder, lambda all_: all_.update({name: change(all_[name])}) if change else all_.pop(name))
    assert name in refusal(folder)


def test_4_bit_tensors_need_their_settings(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["awq"].folder, tmp_path / "model")
    edit_config(folder, drop=["quantization_config"])
    assert "quantization_config" in refusal(folder)


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        ("awq", "bits", 8), ("awq", "version", "gemv"), ("awq", "zero_point", False),
        ("awq", "group_size", 16),
        ("gptq", "bits", 3), ("gptq", "desc_act", True), ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "dynamic", {".*": {"bits": 8}}), ("gptq", "dynamic", {"-:(": {}}),
        (CT, "format", "nvfp4-pack-quantized"), (CT, "transform_config", {"config_groups": {}}),
        (CT, "num_bits", 8), (CT, "actorder", "group"), (CT, "input_activations", {"num_bits": 8}),
    ],
)  # fmt: skip
def test_an_unsupported_setting_is_named(dense, tmp_path, method, key, value):
    config = place = settings(method)
    if key in ("num_bits", "actorder", "input_activations"):
        group = config["config_groups"]["group_0"]
        place = group if key == "input_activations" else group["weights"]
    place[key] = value
    shutil.copy(dense.folder / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    assert key in refusal(tmp_path, load_format="dummy")


def test_the_option_must_suit_the_checkpoint(dense, checkpoints):
    assert "not quantized" in refusal(dense.folder, quantization="awq")
    assert "'awq'" in refusal(checkpoints["awq"].folder, quantization="gptq")
    assert "4-bit" in refusal(checkpoints["awq"].folder, quantization="fp8_w8a8")


@pytest.mark.parametrize(
    ("method", "skipping"),
    [
        ("awq", {"modules_to_not_convert": ["self_attn"]}),
        ("gptq", {"dynamic": {"-:.*attn.*": {}}}),
        (CT, {"ignore": ["lm_head", "re:.*self_attn.*"]}),
    ],
)
def test_dummy_weights_and_a_dry_run_have_the_real_size(moe, tmp_path, capsys, method, skipping):
    pack_folder(moe.folder, tmp_path, method, 64, skip=["self_attn"])
    edit_config(tmp_path, quantization_config=settings(method, 64) | skipping)
    with engine(tmp_path) as llm:
        size = llm.stats()["weight_bytes"]
    with engine(tmp_path, load_format="dummy", kv_cache_quant="int8") as llm:
        assert 0 <= llm.stats()["weight_bytes"] - size < 1024  # the KV cache's balance
        assert "error" not in run(llm, random_prompts(9), greedy())[0]
    main(["serve", str(tmp_path), "--dry-run", "--device", "cpu"])
    assert f"({size:,} bytes)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "packing"),
    [("gptq", "auto_round:auto_gptq"), ("gptq_v2", "auto_round"), ("awq", "auto_round:auto_awq")],
)
def test_auto_round(checkpoints, tmp_path, method, packing):
    folder = shutil.copytree(checkpoints[method].folder, tmp_path / "model")
    config = {
        "quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": False,
        "data_type": "int", "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}},
    }  # fmt: skip
    edit_config(folder, quantization_config=config)
    check(checkpoints[method]._replace(folder=folder), lengths=[20])
    edit_config(folder, quantization_config=config | {"extra_config": {DOWN: {"bits": 8}}})
    assert f"{DOWN}.bits" in refusal(folder)


def test_stored_scales_for_the_kv_cache_are_not_needed(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints[CT].folder, tmp_path / "model")
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    edit_config(folder, quantization_config=settings(CT) | {"kv_cache_scheme": scheme})
    scales = {f"model.layers.0.self_attn.{kind}_scale": torch.ones(1) for kind in "kv"}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    check(checkpoints[CT]._replace(folder=folder), lengths=[20])

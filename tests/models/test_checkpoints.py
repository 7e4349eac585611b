"""Checkpoints as people have them: in FP8, on the hub, edited by hand, or broken."""

import copy
import json
import math
import random
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from nanovllm import LLM
from nanovllm.models.families import read_model_config
from nanovllm.models.rope import rope_table
from tests.models.test_families import (
    DEVICES,
    LLAMA3,
    LONG,
    MOE,
    ORIGINAL,
    SHORT,
    YARN,
    check,
    edit_config,
    edit_tensors,
    scaled,
)
from tests.support import (
    SMOLLM,
    TINY,
    Tiny,
    engine,
    greedy,
    ids_of,
    oracle_logprobs,
    random_prompts,
    run,
    tiny_model,
)

K_PROJ = "model.layers.1.self_attn.k_proj.weight"
BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def compressed(**changes):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", **changes}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def to_fp8(model, by_channel=False, scale_dtype=torch.float32):
    """Rewrite the folder in FP8, with scales far apart. The new oracle has the widened values."""
    generator = torch.Generator().manual_seed(0)
    twin = model.folder / "twin"
    twin.mkdir()
    for name in "config.json", "model.safetensors":
        shutil.copy(model.folder / name, twin)
    widened = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            height, width = tensors[name].shape
            rows, columns = torch.arange(height), torch.arange(width)
            rows, columns = (rows, columns * 0) if by_channel else (rows // 128, columns // 128)
            scales = torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1, generator=generator)
            scales = (0.004 * 16**scales).to(scale_dtype)
            each = scales.float()[rows[:, None], columns]
            tensors[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
            tensors[name + ("_scale" if by_channel else "_scale_inv")] = scales
            widened[name] = tensors[name].float() * each

    edit_tensors(model.folder, quantize)
    edit_config(model.folder, quantization_config=compressed() if by_channel else BLOCKS)
    edit_tensors(twin, lambda tensors: tensors.update(widened))
    return Tiny(model.folder, type(model.oracle).from_pretrained(twin))


@pytest.fixture
def folder(qwen3, tmp_path):
    return shutil.copytree(qwen3.folder, tmp_path / "model")


def refusal(folder, kind=ValueError, **options):
    with pytest.raises(kind) as caught:
        LLM(folder, device="cpu", **options)
    return str(caught.value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "by_channel", "scale_dtype"),
    [
        ("Qwen3", False, torch.float32),
        ("Qwen2", True, torch.bfloat16),
        ("Qwen3Moe", False, torch.bfloat16),
        ("Qwen3Moe", True, torch.float16),
    ],
)
def test_fp8_gives_what_its_widened_twin_gives(tmp_path, family, by_channel, scale_dtype, device):
    experts = {**MOE, "moe_intermediate_size": 144} if family == "Qwen3Moe" else {}
    model = tiny_model(tmp_path, family, hidden_size=160, intermediate_size=272, **experts)
    model = to_fp8(model, by_channel, scale_dtype)
    stored = load_file(tmp_path / "model.safetensors").values()
    codes = sum(tensor.numel() for tensor in stored if tensor.dtype == torch.float8_e4m3fn)
    others = sum(p.numel() for p in model.oracle.parameters()) - codes
    assert codes < check(model, device)["weight_bytes"] - 4 * others < 1.1 * codes


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, ["GemmaForCausalLM", "Qwen3MoeForCausalLM"]),
        ({"architectures": None, "model_type": "gemma"}, ["architectures", "LlamaForCausalLM"]),
        ({"hidden_act": "gelu"}, ["gelu", "silu"]),
        (scaled("axial", factor=2.0), ["axial", "yarn"]),
        ({"rope_scaling": {"type": "linear"}}, ["factor", "missing"]),
        (scaled("llama3"), ["low_freq_factor", "missing"]),
        (scaled("longrope", short_factor=[1.0], long_factor=LONG), ["short_factor", "16"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"use_sliding_window": True, "sliding_window": 16}, ["sliding", "full attention"]),
        ({"layer_types": ["full_attention", "sliding_attention"]}, ["sliding_attention"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ({"hidden_size": None}, ["hidden_size", "missing"]),
        ({"eos_token_id": "</s>"}, ["eos_token_id"]),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, ["bitsandbytes", "fp8", "awq"]),
        ({"quantization_config": {**BLOCKS, "weight_block_size": [64, 64]}}, ["weight_block_size", "128"]),
        ({"quantization_config": {**compressed(), "format": "int-quantized"}}, ["int-quantized"]),
        ({"quantization_config": compressed(type="int")}, ["'int'", "'float'"]),
        ({"quantization_config": compressed(strategy="group")}, ["'group'", "'channel'"]),
        ({"architectures": ["MiniCPMForCausalLM"], "sparse_config": {"dense_len": -1}}, ["sparse_config"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, values, words):
    edit_config(folder, **values)
    message = refusal(folder)
    assert all(word in message for word in ["config.json", *words]), message


def test_sparse_minicpm_runs_up_to_its_dense_length(folder):
    edit_config(folder, architectures=["MiniCPMForCausalLM"], sparse_config={"dense_len": 128})
    assert "sparse_config" in refusal(folder, load_format="dummy", max_model_len=129)
    with engine(folder, load_format="dummy") as llm:
        assert llm.stats()["max_model_len"] == 128


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (K_PROJ, None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        (K_PROJ, torch.zeros(64, 63), "[64, 63]"),
        (K_PROJ, torch.zeros(64, 64, dtype=torch.int8), "int8"),
        (K_PROJ, torch.zeros(64, 64, dtype=torch.float8_e4m3fn), "has no scale"),
        (K_PROJ.replace("weight", "bias"), torch.zeros(64), "no place"),
        (K_PROJ.replace("1", "2"), torch.zeros(64, 64), "no place"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, tensor, words):
    edit_tensors(
        folder, lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor})
    )
    message = refusal(folder)
    assert name in message and words in message


def test_tensors_under_other_names_are_shown(folder):
    def fuse(tensors):
        tensors[K_PROJ.replace("k_proj", "kv_proj")] = tensors.pop(K_PROJ)

    edit_tensors(folder, fuse)
    assert "model.layers.1.self_attn.kv_proj.weight" in refusal(folder)


@pytest.mark.parametrize(("suffix", "shape"), [("_scale", ()), ("_scale", (1,)), ("_scale_inv", ())])
def test_fp8_with_one_scale_a_tensor(qwen3, folder, suffix, shape):
    oracle = copy.deepcopy(qwen3.oracle)

    def quantize(tensors):
        for i, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
            scale = torch.full(shape, 0.003 * (i + 1))  # q, k and v are fused, though their scales differ
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[name + suffix], tensors[name.replace("weight", "input_scale")] = scale, scale.clone()
            oracle.get_parameter(name).copy_(tensors[name].float() * scale)

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    check(Tiny(folder, oracle), lengths=[20])


def test_a_missing_or_misshapen_fp8_scale_is_named(qwen3, folder):
    to_fp8(qwen3._replace(folder=folder))
    scale = K_PROJ + "_scale_inv"
    edit_tensors(folder, lambda tensors: tensors.update({scale: torch.ones(2, 1)}))
    assert scale in refusal(folder)
    edit_tensors(folder, lambda tensors: tensors.pop(scale))
    assert scale in refusal(folder)


def test_tensors_that_follow_from_the_config_are_ignored(qwen3, folder):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    check(qwen3._replace(folder=folder))


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}])
def test_suppressed_tokens_are_not_sampled(qwen3, folder, caplog, drafts):
    prompt, barred = random_prompts(9)[0] * 2, [*range(3, 280), 5000]
    settings = {"suppress_tokens": barred, "begin_suppress_tokens": [3]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    expected = qwen3.oracle.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None, **settings)
    with engine(folder, speculative_config=drafts and drafts | {"num_speculative_tokens": 3}) as llm:
        params = [greedy(12), greedy(12, logit_bias={7: 100}), greedy(2, allowed_token_ids=[7])]
        *outputs, hot = run(llm, [prompt] * 4, [*params, greedy(40, temperature=5.0, top_p=0.99)])
    ids = expected[0, len(prompt) :].tolist()
    assert ids_of(outputs) == [ids, ids, [7, 7]] and not set(hot["token_ids"]) & set(barred)
    own = oracle_logprobs(qwen3.oracle, prompt)[-1, ids[0]].item()  # the model's own, as with any other bias
    assert outputs[0]["logprobs"][0] == pytest.approx(own, abs=2e-3)
    assert "begin_suppress_tokens" in caplog.text


def test_missing_and_broken_weight_files(qwen3, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    message = refusal(folder, FileNotFoundError)
    assert ".safetensors" in message and ".bin" in message
    qwen3.oracle.save_pretrained(folder, max_shard_size="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in refusal(folder)
    shard.unlink()
    assert shard.name in refusal(folder, FileNotFoundError)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "weight_map" in refusal(folder)


def test_the_model_outlives_its_files(folder):
    with engine(folder, enable_prefix_caching=False) as llm:
        before = run(llm, random_prompts(9), greedy())[0]["logprobs"]
        (folder / "model.safetensors").write_bytes(b"")
        assert run(llm, random_prompts(9), greedy())[0]["logprobs"] == before


def test_what_can_only_be_a_path_is_not_looked_up(folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    for path in folder / "absent", "./absent", "~/absent-model", "a/b/c", folder / "config.json":
        assert "is not a folder" in refusal(path, FileNotFoundError)
    assert "has no config.json" in refusal(folder.parent, FileNotFoundError)


def test_a_cached_hub_model_loads_offline_and_quietly(qwen3, tmp_path, monkeypatch, capfd):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(qwen3.folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # what HF_HUB_OFFLINE=1 sets
    check(qwen3._replace(folder="someone/tiny"), revision="v2")
    assert "Fetching" not in capfd.readouterr().err
    assert "someone/tiny" in refusal("someone/tiny", FileNotFoundError, revision="v3")
    assert SMOLLM in refusal(SMOLLM, FileNotFoundError)


def test_a_partly_fetched_model_starts_offline_from_download_dir(qwen3, tmp_path, monkeypatch):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = shutil.copytree(qwen3.folder, repository / "snapshots" / commit)
    listed = [file.name for file in snapshot.iterdir()] + ["merges.txt", "vocab.json"]
    write_tree_cache(str(repository), commit, dict.fromkeys(listed, TreeCacheEntry(size=1, blob_id="b" * 40)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    options = {"revision": commit, "download_dir": tmp_path}
    check(qwen3._replace(folder="someone/tiny"), lengths=[5], **options)
    (snapshot / "model.safetensors").unlink()
    assert "no .safetensors" in refusal("someone/tiny", FileNotFoundError, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(qwen3, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    check(qwen3._replace(folder=folder))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", [b"", b'{"a": 1,}', b"[]", b"\xff\x00\xff", b"[" * 100_000], ids=range(5))
def test_broken_json_is_named(folder, name, text):
    (folder / name).write_bytes(text)
    assert name in refusal(folder)


@pytest.mark.filterwarnings("error")
def test_any_malformed_config_is_read_or_refused():
    bases = [
        {"architectures": ["LlamaForCausalLM"], **LLAMA3, "quantization_config": compressed()},
        {"architectures": ["Qwen2ForCausalLM"], **scaled("yarn", beta_fast=8, mscale=1, mscale_all_dim=1)},
        {"architectures": ["Qwen3ForCausalLM"], **YARN, "layer_types": ["full_attention"]},
        {"architectures": ["Qwen3MoeForCausalLM"], **MOE, "mlp_only_layers": [0]},
        {"architectures": ["Qwen3ForCausalLM"], "quantization_config": BLOCKS, "dtype": "float16"},
        {"architectures": ["MiniCPMForCausalLM"], "scale_emb": 12, "sparse_config": {"dense_len": 99},
         **scaled("longrope", short_factor=SHORT, long_factor=LONG)},
        {"architectures": ["GptOssForCausalLM"], "num_local_experts": 4, "sliding_window": 8, **YARN},
        {"architectures": ["Gemma4ForCausalLM"], "per_layer_config": {"1": {"head_dim": 64}},
         "rope_parameters": {"full_attention": {"rope_type": "proportional"}}, "num_kv_shared_layers": 0,
         "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 30},
    ]  # fmt: skip
    junk = [None, True, 0, -1, 1, 3, 0.5, 1e-320, 1e308, 10**400, math.nan, math.inf, "", "8", [], [[]], {}]
    rng, outcomes = random.Random(0), set()
    for _ in range(5000):
        values = copy.deepcopy({**TINY, **rng.choice(bases)})
        for _ in range(rng.randint(1, 2)):
            node, key = values, rng.choice([*values, "rope_parameters"])
            child = node.get(key)
            while isinstance(child, dict | list) and child and rng.random() < 0.8:
                node, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
                child = node[key]
            node[key] = copy.deepcopy(rng.choice(junk))
        try:
            model = read_model_config(values)
        except ValueError as error:
            assert "'" in str(error), json.dumps(values)  # it quotes a key
            outcomes.add("refused")
        else:
            assert rope_table(model.rope, ORIGINAL + 1, torch.device("cpu")).isfinite().all(), values
            outcomes.add("read")
    assert outcomes == {"read", "refused"}

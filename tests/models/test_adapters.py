"""LoRA adapters, against what peft computes without merging them."""

import copy
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.batch.fingerprints import model_fingerprints
from tests.models.hybrid_models import tiny_hybrid
from tests.models.test_checkpoints import refusal, to_fp8
from tests.models.test_families import MOE, check
from tests.support import Tiny, assert_matches, engine, greedy, random_prompts, run, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TIED = {"tie_word_embeddings": True}
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"layers\.1\..*_proj": 3},
    "alpha_pattern": {"v_proj": 5, "proj": 99},
}
ADAPTERS = {
    "plain": ({}, {}),
    "rslora": ({}, {"r": 16, "lora_alpha": 16, "use_rslora": True}),
    "patterns": ({}, {**PATTERNS, "use_rslora": True}),
    "dora": ({}, {"use_dora": True}),
    "one-layer": ({}, {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "biases": ({}, {"bias": "all"}),
    "saved-modules": ({}, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied-saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "kept-tied-saved": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept-tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "dora-embedding": ({}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "lora-bias": ({}, {"lora_bias": True}),
    "pissa": ({}, {"init_lora_weights": "pissa"}),
    "olora": ({}, {"init_lora_weights": "olora"}),
    "tokens": ({}, {"trainable_token_indices": {"embed_tokens": [*range(0, 311, 2)], "lm_head": [9, 4]}}),
    "tied-tokens": (TIED, {"trainable_token_indices": [*range(310, 0, -2)]}),
}
EXPERT_ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "parameters": {
        "target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.gate.weight"],
        "rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate.weight": 3},
    },
    "saved-experts": {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]},
}  # fmt: skip


def trained(base, folder, **settings):
    """Save a random adapter for `base`. The oracle is peft's model."""
    model = type(base.oracle).from_pretrained(base.folder)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS, **settings})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return Tiny(folder, model)


def edit_settings(folder, **values):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


@pytest.fixture
def adapter(qwen3, tmp_path):
    return trained(qwen3, tmp_path / "adapter")


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_what_peft_gives(tmp_path, name):
    values, settings = ADAPTERS[name]
    base = tiny_model(tmp_path / "base", "Qwen2", **values)
    adapter = trained(base, tmp_path / "adapter", **settings)
    with engine(base.folder, adapter=adapter.folder) as llm:
        outputs = run(llm, random_prompts(5, 40), greedy())
    assert_matches(adapter.oracle, outputs)
    with pytest.raises(AssertionError):
        assert_matches(base.oracle, outputs)


def assert_is(model, llm):
    assert_matches(model, run(llm, random_prompts(20), greedy(4)))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", EXPERT_ADAPTERS)
def test_an_adapter_of_experts(tmp_path, name, stacked):
    base = tiny_model(tmp_path / "base", "Qwen3Moe", **MOE)
    base.oracle.save_pretrained(base.folder, save_original_format=not stacked)
    adapter = trained(base, tmp_path / "adapter", **EXPERT_ADAPTERS[name])
    with engine(base.folder, adapter=adapter.folder) as llm:
        assert_is(adapter.oracle, llm)
        for model in base.oracle, adapter.oracle:
            llm.update_weights(model)
            assert_is(model, llm)


def test_an_adapter_with_tensors_for_each_expert(tmp_path):
    """As PEFT saved them under transformers 4. The oracle merges by hand."""
    base = tiny_model(tmp_path / "base", "Qwen3Moe", **MOE)
    base.oracle.save_pretrained(base.folder, save_original_format=False)
    folder = trained(base, tmp_path / "adapter", target_modules=["q_proj"]).folder
    a, b = torch.linspace(-1, 1, 256).view(4, 64), torch.linspace(-1, 1, 192).view(48, 4).sin()
    module = "base_model.model.model.layers.1.mlp.experts.3.up_proj"
    save_file(
        {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, folder / "adapter_model.safetensors"
    )
    base.oracle.model.layers[1].mlp.experts.gate_up_proj[3, 48:] += 2 * b @ a
    check(base, lengths=[60], adapter=folder)


@pytest.mark.parametrize("moe", [False, True])
def test_every_linear_layer_of_a_hybrid_model(tmp_path, moe):
    adapter = trained(tiny_hybrid(tmp_path / "base", moe), tmp_path / "adapter", target_modules="all-linear")
    check(adapter, lengths=[20])


@pytest.mark.parametrize(("size", "values"), [(320, {}), (300, TIED)])
def test_a_vocabulary_that_was_resized_for_training(tmp_path, size, values):
    base = tiny_model(tmp_path / "base", "Qwen2", **values)
    base.oracle.resize_token_embeddings(size, mean_resizing=False)
    model = peft.get_peft_model(base.oracle, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    with engine(base.folder, adapter=tmp_path / "adapter") as llm:
        assert_matches(model, run(llm, [[5, size - 1, 7]], greedy()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_50_updates_from_a_changing_lora_leave_no_drift(qwen3, tmp_path, dtype):
    model = trained(qwen3, tmp_path).oracle
    model.get_base_model().to(getattr(torch, dtype))  # merging in place would round each time
    frozen = {name: tensor.clone() for name, tensor in model.state_dict().items() if "lora_" not in name}
    noise, prompts = torch.Generator().manual_seed(0), random_prompts(20)
    with engine(qwen3.folder, dtype=dtype) as llm:
        for _ in range(50):
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.data += 0.01 * torch.randn(parameter.shape, generator=noise)
            llm.update_weights(model)
        outputs = run(llm, prompts, greedy())
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in frozen.items())
    with engine(qwen3.folder, dtype=dtype) as fresh:
        fresh.update_weights(model)
        assert run(fresh, prompts, greedy())[0]["logprobs"] == outputs[0]["logprobs"]
    if dtype == "float32":
        assert_matches(model, outputs, tolerance=1e-4)


@pytest.mark.parametrize("name", ["patterns", "dora", "saved-modules", "pissa", "kept-tied", "tied-tokens"])
def test_a_peft_model_is_an_update(tmp_path, name):
    values, settings = ADAPTERS[name]
    base = tiny_model(tmp_path / "base", "Qwen2", **values)
    model = trained(base, tmp_path / "adapter", **settings).oracle
    with engine(base.folder) as llm:
        llm.update_weights(torch.nn.ModuleDict({"module": model}))  # as DDP wraps it
        assert_is(model, llm)


def test_an_update_is_what_the_peft_model_computes_at_that_moment(qwen3, adapter):
    model = adapter.oracle
    with engine(qwen3.folder) as llm:

        def follow():
            llm.update_weights(model)
            assert_is(model, llm)

        with model.disable_adapter():
            follow()
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            follow()
        model.merge_adapter()
        follow()
        model.unmerge_adapter()
        model.add_adapter("other", peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj"]))
        follow()
        model.base_model.set_adapter(["default", "other"])
        follow()
        model = model.merge_and_unload()
        follow()


def test_a_peft_model_that_the_engine_cannot_follow(tmp_path):
    base = tiny_model(tmp_path / "base", "Qwen2", **TIED)
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with engine(base.folder) as llm:
        for model, words in (
            (trained(base, tmp_path / "head", modules_to_save=["lm_head"]).oracle, "ensure_weight_tying"),
            (trained(base, tmp_path / "bias", lora_bias=True).oracle, "lora_B.bias"),
            (peft.get_peft_model(copy.deepcopy(base.oracle), prompted), "peft_type"),
        ):
            with pytest.raises(ValueError, match=words):
                llm.update_weights(model)
        assert_is(base.oracle, llm)


def test_an_adapter_folder_goes_onto_the_base_of_the_engine(qwen3, adapter, tmp_path):
    first = trained(qwen3, tmp_path / "first", target_modules=["lm_head"])
    other = tiny_model(tmp_path / "other", "Qwen3", seed=1)
    with engine(qwen3.folder, adapter=first.folder) as llm:
        for named in other.folder, tmp_path / "a-4-bit-copy-that-is-gone":
            edit_settings(adapter.folder, base_model_name_or_path=str(named))
            llm.update_weights(adapter.folder)
            assert_is(adapter.oracle, llm)


def test_a_tied_folder_replaces_a_head_that_an_adapter_had_changed(tmp_path):
    base = tiny_model(tmp_path / "base", "Qwen2", **TIED)
    with engine(trained(base, tmp_path / "adapter", target_modules=["lm_head"]).folder) as llm:
        llm.update_weights(base.folder)
        assert_is(base.oracle, llm)


def test_two_ranks_follow_a_peft_model_with_experts(tmp_path):
    base = tiny_model(tmp_path / "base", "Qwen3Moe", **MOE)
    model = trained(base, tmp_path / "adapter", target_modules="all-linear").oracle
    with engine(base.folder, tensor_parallel_size=2) as llm:
        llm.update_weights(model)
        assert_is(model, llm)


def test_two_ranks_merge_their_own_parts(qwen3, tmp_path):
    modules = {"target_modules": [*PROJECTIONS, "lm_head"], "modules_to_save": ["embed_tokens"]}
    check(trained(qwen3, tmp_path, use_dora=True, **modules), tensor_parallel_size=2)


def test_the_base_model_is_found(qwen3, adapter, tmp_path):
    check(adapter)
    shutil.copy(qwen3.folder / "config.json", adapter.folder)  # as some trainers do
    check(adapter)
    edit_settings(adapter.folder, base_model_name_or_path=str(tmp_path / "moved"))
    assert "adapter=" in refusal(adapter.folder, FileNotFoundError)
    shutil.copy(qwen3.folder / "model.safetensors", adapter.folder)  # now the folder holds both
    check(adapter)
    check(adapter, adapter=adapter.folder)
    assert "only one" in refusal(adapter.folder, adapter=qwen3.folder)


def test_an_adapter_folder_is_an_update_too(qwen3, adapter):
    with engine(qwen3.folder) as llm:
        for source in adapter.folder, copy.deepcopy(adapter.oracle).merge_and_unload().named_parameters():
            llm.update_weights(source)
            assert_matches(adapter.oracle, run(llm, random_prompts(9), greedy()))


def test_the_merged_weights_are_quantized(qwen3, adapter, tmp_path):
    copy.deepcopy(adapter.oracle).merge_and_unload().save_pretrained(tmp_path / "merged")
    with (
        engine(adapter.folder, quantization="fp8") as ours,
        engine(tmp_path / "merged", quantization="fp8") as twin,
    ):
        first, second = (run(llm, random_prompts(20), greedy())[0]["logprobs"] for llm in (ours, twin))
    assert first == pytest.approx(second, abs=0.02)
    quantized = to_fp8(qwen3._replace(folder=shutil.copytree(qwen3.folder, tmp_path / "fp8")))
    assert "quantized" in refusal(quantized.folder, adapter=adapter.folder)


@pytest.mark.parametrize(
    "values",
    [
        {"peft_type": "IA3"}, {"task_type": "SEQ_CLS"}, {"init_lora_weights": "pissa_niter_4"},
        {"trainable_token_indices": [-1]}, {"r": 0},
        {"layer_replication": [[0, 1]]}, {"alora_invocation_tokens": [5]}, {"a_later_feature": True},
    ],
    ids=lambda values: next(iter(values)),
)  # fmt: skip
def test_a_setting_that_is_not_applied_is_refused_by_name(qwen3, adapter, values):
    edit_settings(adapter.folder, **values)
    message = refusal(qwen3.folder, adapter=adapter.folder)
    assert "adapter_config.json" in message and repr(next(iter(values))) in message


def test_an_adapter_that_does_not_fit(qwen3, adapter, tmp_path):
    for name, values in ("narrow", {"hidden_size": 32}), ("shallow", {"num_hidden_layers": 1}):
        other = tiny_model(tmp_path / name, "Qwen3", **values)
        assert "adapter_model.safetensors does not fit" in refusal(other.folder, adapter=adapter.folder)
    assert "adapter_config.json" in refusal(qwen3.folder, FileNotFoundError, adapter=qwen3.folder)
    (adapter.folder / "adapter_model.safetensors").rename(adapter.folder / "adapter_model.bin")
    assert "pickled" in refusal(adapter.folder, FileNotFoundError)


def test_a_batch_job_knows_its_adapter(qwen3, adapter):
    def fingerprint(**options):
        return model_fingerprints(EngineConfig(qwen3.folder, **options))["model"]

    before, file = fingerprint(adapter=adapter.folder), adapter.folder / "adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    assert len({fingerprint(), before, fingerprint(adapter=adapter.folder)}) == 3

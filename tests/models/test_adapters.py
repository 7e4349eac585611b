"""LoRA adapters, against what peft computes without merging them."""

import copy
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.batch.fingerprints import model_fingerprint
from tests.models.test_checkpoints import refusal, to_fp8
from tests.models.test_families import check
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
}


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
        return model_fingerprint(EngineConfig(qwen3.folder, **options))

    before, file = fingerprint(adapter=adapter.folder), adapter.folder / "adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    assert len({fingerprint(), before, fingerprint(adapter=adapter.folder)}) == 3

"""Checkpoints as trainers and downloads leave them. What transformers loads, we load with the same result."""

import logging
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from tests.models.test_checkpoints import refusal
from tests.models.test_families import MOE, check, edit_config, edit_tensors
from tests.serving.processes import ROOT
from tests.support import engine, greedy, ids_of, run, tiny_model

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 1503300328\n"


@pytest.fixture
def folder(qwen3, tmp_path):
    return shutil.copytree(qwen3.folder, tmp_path / "model")


def rename(change):
    def edit(tensors):
        renamed = {change(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)

    return edit


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("Qwen2", ["FSDPQwen2ForCausalLM"]),
        ("Qwen2", ["Qwen2ForCausalLMWithValueHead"]),
        ("Qwen2", ["PeftModelForCausalLM"]),
        ("Qwen3Moe", ["LigerQwen3MoeForCausalLM"]),
        ("Qwen3Moe", None),
        ("Llama", ["LLaMAForCausalLM"]),
    ],
)
def test_a_wrapper_in_the_class_name(tmp_path, family, names):
    model = tiny_model(tmp_path, family, **(MOE if family == "Qwen3Moe" else {}))
    edit_config(tmp_path, architectures=names)
    check(model, lengths=[20])


@pytest.mark.parametrize(
    "change",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: f"pretrained_model.{name}",
        lambda name: f"base_model.model.{name}".replace("_proj.", "_proj.base_layer."),
        lambda name: f"_fsdp_wrapped_module.{name}".replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
    ids=["compile", "ddp", "trl", "peft", "fsdp"],
)
def test_a_wrapper_in_the_tensor_names(qwen3, folder, change):
    edit_tensors(folder, rename(change))
    check(qwen3._replace(folder=folder), lengths=[20])


def test_a_tied_model_saved_without_its_head(tmp_path):
    model = tiny_model(tmp_path, "Qwen3", tie_word_embeddings=True)
    model.oracle.model.save_pretrained(tmp_path)
    check(model, lengths=[20])


def test_a_value_head_is_passed_over_and_logged(qwen3, folder, caplog):
    spare = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
    edit_tensors(folder, lambda tensors: tensors.update(spare))
    with caplog.at_level(logging.INFO, "nanovllm"):
        check(qwen3._replace(folder=folder), lengths=[20])
    assert "v_head.summary.weight" in caplog.text


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_the_rope_scalings_of_older_fine_tunes(tmp_path, kind):
    model = tiny_model(tmp_path, "Llama", max_position_embeddings=256)
    edit_config(tmp_path, ["rope_parameters"], rope_scaling={"type": kind, "factor": 4}, rope_theta=1e4)
    stats = check(model._replace(oracle=type(model.oracle).from_pretrained(tmp_path)))
    assert stats["max_model_len"] == {"linear": 1024, "dynamic": 256}[kind]


def test_what_cannot_generate_is_refused_by_its_cause(folder):
    edit_config(folder, architectures=["Qwen3ForTokenClassification"])
    assert "Qwen3ForTokenClassification, but the only such head" in refusal(folder)
    edit_config(folder, architectures=["MyQwen3ForCausalLM"], auto_map={"AutoModelForCausalLM": "my.Model"})
    assert "MyQwen3ForCausalLM" in refusal(folder)
    edit_config(folder, architectures=["Qwen3ForCausalLM"])
    edit_tensors(folder, lambda tensors: tensors.update({"score.weight": torch.ones(1, 64)}))
    assert "reward model" in refusal(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.lora_A.default.weight": torch.ones(8, 64)}))
    assert "merge_and_unload" in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_called_that(folder, name):
    (folder / name).write_text(POINTER)
    assert f"{name} is a git-LFS pointer" in refusal(folder)


def test_a_run_folder_points_to_its_checkpoint(qwen3, tmp_path):
    for step in 500, 1000:
        shutil.copytree(qwen3.folder, tmp_path / f"checkpoint-{step}")
    assert "checkpoint-1000?" in refusal(tmp_path, FileNotFoundError)


SILENT_HUB_SCRIPT = """
from nanovllm import LLM, SamplingParams
llm = LLM("someone/tiny", device="cpu", num_kvcache_blocks=64)
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
print(llm.generate([5, 6], params)["outputs"][0]["token_ids"])
LLM("someone/uncached", device="cpu")
"""


def test_a_hub_that_accepts_connections_and_never_answers(qwen3, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(qwen3.folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # the system accepts for us, and nobody reads
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path),
            "HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1",
        }  # fmt: skip
        command = [sys.executable, "-c", SILENT_HUB_SCRIPT]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True, timeout=200
        )
        silent.setblocking(False)
        silent.accept()[0].close()  # it raises if the hub was never asked
    with engine(qwen3.folder) as llm:
        assert done.stdout == f"{ids_of(run(llm, [[5, 6]], greedy()))[0]}\n", done.stderr
    assert "FileNotFoundError: 'someone/uncached'" in done.stderr and "did not answer" in done.stderr

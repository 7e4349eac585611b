"""Flags, mistakes, --dry-run and the terminal chat."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from nanovllm import SamplingParams
from nanovllm.cli import main
from tests import support
from tests.serving.processes import CPU, ROOT, talking_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(talking_model(tmp_path_factory.mktemp("talking")))


@pytest.fixture(autouse=True)
def keep_sigterm():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def test_help_and_the_package_import_no_extra_and_no_torch():
    code = (
        "import sys; sys.modules.update(dict.fromkeys("
        "'torch starlette uvicorn prometheus_client aiohttp psutil pynvml ray'.split()));"
        "import runpy; sys.argv[1:] = ['serve', '--help']; runpy.run_module('nanovllm', run_name='__main__')"
    )
    text = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout
    assert b"--no-enable-prefix-caching" in text


@pytest.mark.parametrize(
    ("missing", "command", "cause"),
    [
        ("starlette", "serve m", "pip install '.[serve]'"),
        ("pynvml", "bench-serve --base-url x", "-m pip install nvidia-ml-py"),
        ("ray", "run-batch m -i a -o b --ray local", "pip install '.[ray]'"),
        (None, "run-batch m -i a -o b --replicas 2", "needs --ray"),
        (None, "run-batch m -i /no/such/file -o b", "is not a file"),
        (None, "chat m --temperature -1", "temperature"),
        (None, "chat /no/such/folder", "is not a folder"),
        (None, "serve m --port 70000", "--port"),
        (None, "serve m --api-key=", "key is empty"),
        (None, "serve m --kv-cache-dtype int4", "kv_cache_quant"),
        (None, "serve --enable-lora m", "adapter"),
        (None, "serve m --pipeline-parallel-size 2", "pipeline_parallel_size"),
        (None, "bench-serve --base-url 127.0.0.1:8000", "--base-url"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(missing, command, cause, capsys, monkeypatch):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_port_in_use_is_found_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "/no/such/folder", "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("Qwen3", {"tie_word_embeddings": True}, {"dtype": "bfloat16", "kv_cache_dtype": "int8"}),
        ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, {}),
    ],
)
def test_a_dry_run_needs_no_weights_and_foretells_the_memory(family, sizes, options, tmp_path, capsys):
    support.tiny_model(tmp_path, family, **sizes)
    with support.engine(tmp_path, **options) as llm:
        stats = llm.stats()
    (tmp_path / "model.safetensors").unlink()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["serve", str(tmp_path), "--dry-run", "--api-key", "sesame", *CPU, *flags]) == 0
    text = capsys.readouterr().out
    weights, per_token = (int(each.replace(",", "")) for each in re.findall(r"([\d,]+) bytes", text))
    assert (
        weights == pytest.approx(stats["weight_bytes"], rel=0.02) and per_token == stats["kv_bytes_per_token"]
    )
    assert re.search(r"host +127.0.0.1\n", text) and re.search(r"max_model_len +1024\n", text)
    assert "sesame" not in text


def test_a_dry_run_allows_for_layers_that_keep_wide_keys(tmp_path, capsys):
    oracle = support.tiny_model(tmp_path, "Qwen2").oracle
    assert main(["serve", str(tmp_path), "--dry-run", *CPU, "--kv-cache-quant", "int8"]) == 0
    _, *foretold = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", capsys.readouterr().out))
    found = []
    for bias in 0, 300:
        for layer in oracle.model.layers:
            layer.self_attn.k_proj.bias[15] = bias
        oracle.save_pretrained(tmp_path)
        with support.engine(tmp_path, kv_cache_quant="int8") as llm:
            found.append(llm.stats()["kv_bytes_per_token"])
    assert foretold == found


def test_vllm_s_flags_set_our_options(model, capsys):
    flags = "--kv-cache-dtype fp8 --block_size=32 -tp 2 --trust-remote-code --enable-auto-tool-choice"
    flags += " --reasoning-parser gemma4 --generation-config auto --swap-space 4 --no-enable-log-requests"
    assert main(["serve", model, "--dry-run", *CPU, *flags.split()]) == 0
    shown = [line.split() for line in capsys.readouterr().out.splitlines()]
    for row in "kv_cache_quant fp8_e4m3fn", "kvcache_block_size 32", "tensor_parallel_size 2":
        assert row.split() in shown


def test_a_dry_run_refuses_what_a_start_would(model, capsys, monkeypatch):
    assert main(["serve", model, "--dry-run", "--num-kvcache-blocks", "2", "--max-model-len", "64"]) == 1
    assert "max_model_len=64 does not fit" in capsys.readouterr().out
    assert main(["serve", model, "--dry-run", *CPU, "--attention-backend", "flash_attn"]) == 2
    assert "Hopper" in capsys.readouterr().err
    old_card = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (7, 5),
        "get_device_name": "T4",
    }
    for name, value in old_card.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert main(["serve", model, "--dry-run", "--device", "cuda:0"]) == 2
    assert "SM80" in capsys.readouterr().err


def test_a_piped_chat_keeps_its_history_in_the_cache(model, capsys, monkeypatch):
    system, params = {"role": "system", "content": "Be brief."}, SamplingParams(temperature=0, max_tokens=5)
    answers, history = [], [system]
    with support.engine(model) as llm:
        for line in "你好, how are you?", "And now?":
            history.append({"role": "user", "content": line})
            answers.append(llm.chat(history, params, False)["outputs"][0]["text"])
            history.append({"role": "assistant", "content": answers[-1]})

    typed = f"\ufeff你好, how are you?\r\n\n{'x' * 2000}\nAnd now?\n/clear\n你好, how are you?\n/exit\nunread"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), "ascii"))
    assert (
        main(["chat", model, *CPU, "--temperature", "0", "--max-tokens", "5", "--system", "Be brief."]) == 1
    )
    out, err = capsys.readouterr()
    assert out == "\n".join([*answers, answers[0], ""])
    assert "max_model_len" in err
    first, second, _ = map(int, re.findall(r"(\d+) cached", err))
    assert first == 0 and second >= 32


def test_a_dry_run_plans_for_a_card_and_names_flags_that_fit(tmp_path, capsys):
    """Llama 3.1 8B's sizes: 15 GiB in 16 bits, with 128 KiB of KV cache a token."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
    config = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", **sizes, **heads}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def plan(card, *flags):
        status = main(["serve", str(tmp_path), "--dry-run", "--card-memory", str(card), *flags])
        return status, capsys.readouterr().out

    status, text = plan(24)
    context = int(re.search(r"The model fits, with a context of up to ([\d,]+)", text)[1].replace(",", ""))
    assert status == 0 and re.search(r"dtype +bfloat16", text) and 5 < context * 2**17 / 2**30 < 0.9 * 24 - 15
    status, text = plan(12)
    remedies = re.findall(
        r"^  (--.*) \(a context", text.partition("The model does not fit.")[2], re.MULTILINE
    )
    assert status == 1 and remedies == ["--quantization fp8", "--tensor-parallel-size 2"]
    assert plan(12, *remedies[0].split())[0] == 0
    assert main(["serve", str(tmp_path), "--card-memory", "8"]) == 2


def test_a_dry_run_on_a_cpu_counts_the_weights(model, capsys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000))
    assert main(["serve", model, "--dry-run", *CPU]) == 1
    assert "not enough memory for the weights" in capsys.readouterr().out

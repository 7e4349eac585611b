"""The workloads, the method of timing, and each script from its flags to its files."""

import hashlib
import itertools
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

import bench
import bench_cache_aware
import bench_contextpilot
import bench_kv_quant
import example
from benchmarks import constraints, embedding, images, script, timing
from benchmarks.tables import Column, table
from benchmarks.workloads import Workload, make_workload
from tests import support
from tests.models.packing import pack_folder
from tests.serving.processes import RELEASED, key_paths
from tests.vision.vision_models import tiny_vision


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm):
    """A tiny random model with a real tokenizer, in a folder as the hub's cache would name it."""
    folder = tmp_path_factory.mktemp("hub") / "models--owner--tiny" / "snapshots" / "abc123"
    support.tiny_model(folder, "Llama", vocab_size=49_152)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(Path(smollm, name), folder)
    return folder


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config_only")
    support.tiny_model(folder, "Qwen3", vocab_size=10_001)
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, config_only):
    """Runs a script on the CPU, by default with random weights, and returns the report that it wrote."""
    monkeypatch.chdir(tmp_path)

    def run(module, flags="", model=None):
        source = ["--model", str(model)] if model else ["--model", str(config_only), "--load-format", "dummy"]
        module.main([*source, "--device", "cpu", "--runs", "1", *flags.split()])
        (path,) = tmp_path.glob("results/*.json")
        assert str(tmp_path.parent) not in path.read_text()
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize(
    ("name", "requests", "tokens_in", "tokens_out", "digest"),
    [
        ("offline", 256, 142_827, 133_966, "199c6f016a1bff73"),
        ("single", 1, 128, 512, "0cd4f656cc8b89ce"),
        ("short", 8192, 656_541, 327_095, "6e1e41dde357174e"),
        ("prefill", 64, 256_000, 64, "88cc06661d47b3b0"),
        ("shared_prefix", 256, 1_040_428, 65_536, "aff9b0dcf0ce54b4"),
        ("cache_pressure", 512, 1_568_382, 16_384, "8194c34e84e4bc7a"),
        ("rag", 256, 1_311_144, 16_384, "c43e8f02aeb76d8e"),
        ("batch4", 4, 2_088, 1_024, "30935fd28c5073c4"),
        ("batch16", 16, 7_828, 4_096, "f32be9db76a79866"),
        ("batch32", 32, 16_523, 8_192, "3d17743717ce4002"),
        ("batch64", 64, 33_796, 16_384, "00e856f452f9243f"),
        ("long", 4, 120_000, 1_024, "b574a4ab36669082"),
        ("rollout", 256, 68_656, 210_607, "01ba8b759e874969"),
        ("classify", 8192, 3_033_181, 8_192, "944eea8583f6e2c5"),
    ],
)
def test_the_workloads_are_those_of_the_published_figures(name, requests, tokens_in, tokens_out, digest):
    work = make_workload(name)
    assert (len(work.prompts), sum(map(len, work.prompts))) == (requests, tokens_in)
    assert sum(work.max_tokens) == tokens_out
    assert hashlib.sha256(json.dumps([work.prompts, work.max_tokens]).encode()).hexdigest()[:16] == digest
    assert work.temperature == {"single": 0, "classify": 0, "rollout": 1}.get(name, 0.6)
    assert work.logprobs == {"classify": 20, "rollout": 0}.get(name)
    assert work.pool_tokens == (65_536 if name == "cache_pressure" else None)


@pytest.mark.parametrize(
    ("name", "rounds", "digest"), [("agent", 12, "5c762f1dac5fc72a"), ("agents", 8, "57d33a574033f401")]
)
def test_so_are_the_conversations(name, rounds, digest):
    work = make_workload(name)
    text = json.dumps([work.prompts, work.max_tokens, work.later])
    assert (1 + len(work.later), hashlib.sha256(text.encode()).hexdigest()[:16]) == (rounds, digest)


def scripted_engine(monkeypatch, durations):
    """An engine whose calls take these times by the clock that timing reads."""
    clock, llm = [0.0], Mock(spec=["generate", "reset_prefix_cache"])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def generate(prompts, params, use_tqdm):
        clock[0] += durations.pop(0)
        return {"outputs": [{"token_ids": [0] * p.max_tokens, "num_cached_tokens": 1} for p in params]}

    llm.generate.side_effect = generate
    return llm


@pytest.mark.parametrize(
    ("durations", "runs", "seconds"), [([2, 9, 1], None, 2), ([4, 12], None, 8), ([10, 1, 2, 4], 4, 3)]
)
def test_a_figure_is_the_median_of_runs_on_an_empty_cache(monkeypatch, durations, runs, seconds):
    llm = scripted_engine(monkeypatch, list(durations))
    row = timing.measure(llm, Workload([[1, 2, 3], [4] * 5], [2, 4]), runs)
    assert (row["run_seconds"], row["seconds"], row["hit_rate"]) == (durations, seconds, 0.25)
    assert (row["input_tok_s"], row["output_tok_s"]) == (8 / seconds, 6 / seconds)
    assert [call[0] for call in llm.mock_calls] == ["reset_prefix_cache", "generate"] * len(durations)


def test_the_decode_rate_of_a_single_request_leaves_out_its_first_token(monkeypatch):
    llm = scripted_engine(monkeypatch, [6, 6, 6, 9, 1, 1, 2, 3, 1, 3])
    row = timing.measure(llm, Workload([[1]], [101]))
    assert (row["first_token_s"], row["decode_tok_s"]) == (2, 25)


def test_each_round_of_a_conversation_extends_the_last(monkeypatch):
    llm = scripted_engine(monkeypatch, [1, 2, 4])
    row = timing.measure(llm, Workload([[5]], [2], later=[[[6]], [[7, 8]]]), 1)
    prompts = [call.args[0] for call in llm.generate.mock_calls]
    assert prompts == [[[5]], [[5, 0, 0, 6]], [[5, 0, 0, 6, 0, 0, 7, 8]]]
    assert (row["seconds"], row["input_tokens"], row["output_tokens"], row["hit_rate"]) == (7, 13, 6, 3 / 13)


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ([5], [4], "noise"),
        ([6, 4], [4, 4], "noise"),
        ([4.1, 4.1], [4, 4], "noise"),
        ([4.9, 5.1], [4, 4], "1.25"),
    ],
)
def test_a_gain_is_shown_only_if_it_is_beyond_the_noise(before, after, shown):
    baseline, row = ({"seconds": sum(runs) / len(runs), "run_seconds": runs} for runs in (before, after))
    assert Column("speedup", "", ".2f").text(timing.gains(baseline, row, speedup="seconds")) == shown


def test_latencies_are_taken_over_requests():
    run = timing.Run(10, 0, first_token=[1, 2, 4], last_token=[1, 8, 6])
    row = timing.summarize(Workload([[1]] * 3, [1, 4, 3]), [run])
    assert (row["ttft_first_s"], row["ttft_p50_s"], row["ttft_p99_s"]) == pytest.approx((1, 2, 3.96))
    assert (row["decode_p50_s"], row["tpot_p50_s"]) == (4, 1.5)


def test_a_table_leaves_out_what_nobody_measured():
    columns = [Column("a", "name"), Column("b", "ms", ",.0f", 1e3), Column("c", "absent")]
    assert table([{"a": "x", "b": 1.5, "c": None}, {"a": "y"}], columns).splitlines() == [
        "| name |    ms |",
        "| ---- | ----: |",
        "| x    | 1,500 |",
        "| y    |     - |",
    ]


def test_bench_writes_version_1_of_the_format(run, capsys):
    report = run(bench, "single cache_pressure --runs 2 rag agents --kv-cache-quant int8")
    assert "On a CPU the workloads are small" in capsys.readouterr().out
    # Stored reports are read by these names: add to them, but do not change them.
    assert (report["format_version"], report["benchmark"], report["size"]) == (1, "bench", "small")
    assert report.keys() >= {"created", "engine"}
    assert report["hardware"].keys() >= {"gpu", "gpu_bytes", "cpu", "cpu_threads"}
    assert report["software"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert report["model"].keys() >= {"name", "revision", "config_sha256", "dtype", "weights"}
    single, rag, agents, pressure = report["rows"]
    assert single.keys() >= {
        "workload", "options", "requests", "input_tokens", "output_tokens", "seconds", "run_seconds",
        "input_tok_s", "output_tok_s", "hit_rate", "ttft_first_s", "ttft_p50_s", "ttft_p90_s", "ttft_p99_s",
        "decode_p50_s", "tpot_p50_s", "first_token_s", "decode_tok_s", "weight_bytes", "kv_bytes_per_token",
        "pool_tokens", "peak_gpu_bytes",
    }  # fmt: skip
    assert agents["hit_rate"] > 0.6 and rag["options"]["kv_cache_quant"] == "int8"
    assert (len(single["run_seconds"]), single["hit_rate"]) == (2, 0)
    assert pressure["pool_tokens"] == 256 < rag["pool_tokens"]


@pytest.mark.parametrize(
    ("name", "module", "flags"),
    [("vllm", bench, "single"), ("long_context", bench_contextpilot, "long_context --modes baseline")],
)
def test_a_published_report_is_replaced_by_one_with_all_its_keys(run, name, module, flags):
    Path("results").mkdir()
    path = Path(shutil.copy(RELEASED / f"{name}.json", "results"))
    published = json.loads(path.read_bytes())
    report = run(module, f"{flags} --json {path}")
    assert report["created"] != published["created"]
    assert [report[key] for key in ("format_version", "benchmark")] == [1, published["benchmark"]]
    assert key_paths(report) >= key_paths(published)


@pytest.mark.parametrize(
    ("module", "flags", "cause"),
    [
        (bench, "ofline", "one of 'offline'"),
        (bench, "--runs 0", "--runs must be at least 1"),
        (bench, "--kv-cache-quant int4", "'int8', 'fp8_e4m3fn'"),
        (bench, "single --max-model-len 36", "gave 4 tokens, not 8: raise max_model_len"),
        (bench, "--json .", "cannot write"),
        (bench, "--json mine.jsonl", "would overwrite mine.jsonl"),
        (bench, "--engine vllm --device auto", "pip install vllm"),
        (bench, "--peer-options [1] --engine vllm", "takes a JSON object"),
        (bench_kv_quant, "--questions mine.jsonl", "need real weights"),
    ],
)
def test_bad_flags_name_their_cause(run, monkeypatch, module, flags, cause):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path("mine.jsonl").write_text("{}")
    with pytest.raises(SystemExit, match=cause):
        script.run_script(lambda: run(module, flags))
    assert Path("mine.jsonl").read_text() == "{}"


def vllm_result(params):
    completion = SimpleNamespace(token_ids=[0] * params.max_tokens)
    return SimpleNamespace(prompt_token_ids=[0] * 7, outputs=[completion], num_cached_tokens=None)


@pytest.fixture
def vllm(monkeypatch):
    vllm = Mock(SamplingParams=SimpleNamespace)
    vllm.LLM.return_value.generate.side_effect = lambda _, params, use_tqdm: list(map(vllm_result, params))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return vllm


def test_vllm_is_given_the_same_work(run, vllm, config_only):
    engine, weights = vllm.LLM.return_value, torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    engine.apply_model.side_effect = lambda function: function(weights)

    flags = "--engine vllm --device auto --size small"
    (row,) = run(bench, f"cache_pressure {flags} --kv-cache-quant fp8_e4m3fn")["rows"]
    vllm.LLM.assert_called_once_with(
        str(config_only), load_format="dummy", skip_tokenizer_init=True, max_model_len=256,
        block_size=16, num_gpu_blocks_override=16, kv_cache_dtype="fp8",
    )  # fmt: skip
    work = make_workload("cache_pressure", "small")
    prompts, params = engine.generate.call_args.args
    assert prompts == [{"prompt_token_ids": ids} for ids in work.prompts]
    assert params == [
        SimpleNamespace(temperature=0.6, max_tokens=n, ignore_eos=True, logprobs=None)
        for n in work.max_tokens
    ]
    assert weights.weight.std().item() == pytest.approx(0.02, rel=0.1)
    engine.llm_engine.engine_core.shutdown.assert_called_once()
    assert row["output_tokens"] == sum(work.max_tokens)
    for flag in "--kv-cache-quant int8", "--no-cache-aware", "--device cpu":
        with pytest.raises(ValueError, match="no counterpart"):
            run(bench, f"{flags} {flag}")


def test_a_peer_is_never_timed_with_a_warm_cache(run, vllm, config_only, monkeypatch):
    monkeypatch.setattr("benchmarks.peers.time.sleep", lambda seconds: None)
    engine, flags = vllm.LLM.return_value, "single --engine vllm --device auto --size small"
    engine.reset_prefix_cache.side_effect = itertools.cycle([False, True])
    run(bench, flags)
    assert engine.reset_prefix_cache.call_count == 2 * engine.generate.call_count
    engine.reset_prefix_cache.side_effect = itertools.repeat(False)
    with pytest.raises(ValueError, match="would not empty its prefix cache"):
        run(bench, flags)


def test_sglang_is_given_the_same_work(run, monkeypatch, config_only):
    def generate(input_ids, sampling_params, **logprobs):
        counts = [each["max_new_tokens"] for each in sampling_params]
        return [
            {"output_ids": [0] * n, "meta_info": {"completion_tokens": n, "cached_tokens": 1}} for n in counts
        ]

    sglang = Mock()
    engine = sglang.Engine.return_value
    engine.generate.side_effect = generate
    monkeypatch.setitem(sys.modules, "sglang", sglang)

    report = run(bench, 'classify --engine sglang --device auto --size small --peer-options {"page_size":4}')
    options = sglang.Engine.call_args.kwargs
    assert options.pop("context_length") == report["rows"][0]["options"]["max_model_len"]
    assert options == {
        "model_path": str(config_only), "load_format": "dummy", "skip_tokenizer_init": True, "page_size": 4,
    }  # fmt: skip
    work = make_workload("classify", "small")
    assert engine.generate.call_args.kwargs == {
        "input_ids": work.prompts,
        "sampling_params": [{"temperature": 0, "max_new_tokens": 1, "ignore_eos": True}] * len(work.prompts),
        "return_logprob": True,
        "top_logprobs_num": 20,
    }
    engine.shutdown.assert_called_once()
    assert report["peer_options"] == {"page_size": 4}


def test_vllm_is_given_images_that_it_may_open_and_has_not_seen(run, vllm, model):
    seen = []

    def chat(conversations, params, use_tqdm):
        for (message,) in conversations:
            path = Path(message["content"][0]["image_url"]["url"].removeprefix("file://"))
            assert path.parent == Path(vllm.LLM.call_args.kwargs["allowed_local_media_path"])
            with Image.open(path) as image:
                assert (image.format, image.size) == ("JPEG", (640, 480))
                seen.append(image.tobytes())
        return [vllm_result(params)] * len(conversations)

    vllm.LLM.return_value.chat.side_effect = chat
    (row,) = run(images, "--engine vllm --device auto --size small --counts 3 --runs 2", model)["rows"]
    assert len(set(seen)) == len(seen) == 1 + 2 * 3  # the first is the warm-up's
    assert (row["input_tokens"], row["output_tokens"], len(row["run_seconds"])) == (3 * 7, 3 * 4, 2)


def test_batches_of_images_are_timed_from_the_smallest_up(run, tmp_path):
    folder = tiny_vision(tmp_path / "vision", "qwen3-vl", vocab_size=10_001).folder
    one, three = run(images, "--counts 3 1", folder)["rows"]
    assert (three["requests"], three["input_tokens"]) == (3, 3 * one["input_tokens"])
    assert three["images_per_s"] == 3 / three["seconds"]
    assert three["peak_host_bytes"] >= one["peak_host_bytes"] > 1 << 27


def test_embedding_is_timed_beside_generating(run):
    generate, embed = run(embedding, "--runs 2")["rows"]
    assert (embed["call"], len(embed["run_seconds"])) == ("embed", 2)
    assert embed["speedup"] == generate["seconds"] / embed["seconds"]


def test_each_schema_is_timed_for_one_request_and_for_many(run, model):
    rows = run(constraints, model=model)["rows"]
    assert [(row["schema"], row["requests"]) for row in rows] == [
        (schema, requests) for schema in ("plain", "with maxLength") for requests in (1, 4)
    ]
    assert all(row["kept"] == row["schema_tok_s"] / row["free_tok_s"] for row in rows)


def test_bench_cache_aware_shows_what_the_order_saves(run):
    rows = run(bench_cache_aware)["rows"]
    pressure, shared = (make_workload(name, "small").prompts for name in ("cache_pressure", "shared_prefix"))
    # At best, all but the first request on each prefix find it in the cache.
    best_pressure, best_shared = 8 * 96 / sum(map(len, pressure)), 6 * 128 / sum(map(len, shared))
    assert [row["hit_rate"] for row in rows] == [0, 0, best_pressure, best_pressure, 0, *[best_shared] * 3]
    assert [row["options"]["shared_prefix_attention"] for row in rows] == [False, False, False, True] * 2
    (chart,) = Path("results").glob("*.png")
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_kv_quant_pairs_each_mode_with_the_unquantised_run(run, model):
    Path("q.jsonl").write_text('{"prompt": "Hi", "expected": "zebra crossing"}\n')
    flags = "--modes int8 fp8_weights --questions q.jsonl --answer-tokens 4 --text-tokens 32"
    report = run(bench_kv_quant, flags, model)
    assert (report["model"]["name"], report["model"]["revision"]) == ("owner/tiny", "abc123")
    assert report["inputs"]["questions"]["sha256"] == hashlib.sha256(Path("q.jsonl").read_bytes()).hexdigest()
    plain, int8, fp8 = report["rows"]
    assert (plain["mode"], plain["drift"], plain["kl_lower_bound"], plain["speedup"]) == ("float32", 0, 0, 1)
    assert 0 < int8["drift"] < fp8["drift"]
    assert int8["kv_bytes_per_token"] < plain["kv_bytes_per_token"] / 2
    assert fp8["weight_bytes"] < plain["weight_bytes"]
    assert fp8["answers"][0]["baseline_answer"] == plain["answers"][0]["answer"] != ""
    assert len(list(Path("results").glob("*.png"))) == 1


def test_bench_kv_quant_compares_a_4_bit_checkpoint(run, model):
    pack_folder(model, "packed", "compressed-tensors")
    plain, packed = run(bench_kv_quant, "--modes --quantized packed --text-tokens 32", model)["rows"]
    assert packed["mode"] == "packed" and packed["drift"] > 0
    assert packed["weight_bytes"] < plain["weight_bytes"]
    with pytest.raises(ValueError, match="not a quantized checkpoint"):
        run(bench_kv_quant, f"--quantized {model}", model)


def test_bench_kv_quant_says_what_it_must_leave_out(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    rows = run(bench_kv_quant)["rows"]
    assert [row["mode"] for row in rows] == [
        "float32",
        "int8",
        "fp8_e4m3fn",
        "fp8_e5m2",
        "fp8_weights",
        "fp8_w8a8",
    ]
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Quality is not measured", "needs matplotlib", "| fp8_e5m2"))


def test_the_default_model_is_the_local_one_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert example.default_model("cpu") == support.SMOLLM
    (tmp_path / "huggingface" / "Qwen3-0.6B").mkdir(parents=True)
    assert example.default_model("cpu") == "~/huggingface/Qwen3-0.6B"


def test_the_example_answers_outside_the_repository(smollm, tmp_path, monkeypatch, capsys):
    for name in "benchmarks", *(name for name in sys.modules if name.startswith("benchmarks.")):
        monkeypatch.setitem(sys.modules, name, None)
    flags = "--model", str(smollm), "--max-tokens", "8", "--max-model-len", "256"
    monkeypatch.setattr(sys, "argv", ["example.py", example.QUESTIONS[0], *flags])
    runpy.run_path(str(shutil.copy(example.__file__, tmp_path)), run_name="__main__")
    assert "Paris" in capsys.readouterr().out

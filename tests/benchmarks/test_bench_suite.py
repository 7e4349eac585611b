"""bench.py --suite: what it runs, on tiny models, and what it makes of saved figures."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import bench
from benchmarks import script
from benchmarks.suite import run as suite
from benchmarks.suite.comparison import CASES
from benchmarks.workloads import make_workload
from nanovllm import LLM
from tests.serving.processes import RELEASED, ROOT
from tests.support import TINY


@pytest.fixture
def run(tmp_path):
    """Runs the suite on the CPU, and returns the saved rows by name."""
    for name in suite.HUB_IDS:
        config = {**TINY, "vocab_size": 10_001, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def run(*flags):
        out = tmp_path / "out.json"
        bench.main(["--suite", "--models", str(tmp_path), "--device", "cpu", "--json", str(out), *flags])
        assert str(tmp_path) not in out.read_text()
        return {row["name"]: row for row in json.loads(out.read_text())["rows"]}

    return run


def save(path, rows, gpu="NVIDIA H200", **fields):
    header = {"format_version": 1, "benchmark": "suite", "size": "full", "vllm_reports": []}
    path.write_text(json.dumps({**header, "hardware": {"gpu": gpu, "cpu": "x"}, "rows": rows, **fields}))
    return str(path)


def save_peer(path, rows, engine="vllm", **fields):
    about = {"model": {"name": "Qwen/Qwen3-0.6B"}, "software": {"vllm": "0.1.2", "sglang": "3.4"}}
    return save(path, rows, benchmark="bench", engine=engine, **about, **fields)


def cells(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line]
    return {row[0]: row[1:] for row in rows}


def test_every_row_runs_and_rows_share_engines(run, monkeypatch, capsys):
    engines, calls, caches = [], [], []
    warm_up, generate = script.warm_up, LLM.generate
    monkeypatch.setattr(script, "warm_up", lambda llm, size: engines.append(llm) or warm_up(llm, size))
    monkeypatch.setattr(
        LLM, "generate", lambda *a, **k: calls.append((a[1][0], a[2][0])) or generate(*a, **k)
    )
    monkeypatch.setattr(suite, "time_start_up", lambda setup, options, cache: caches.append(cache) or 1.0)
    rows = run("--only", ".")
    assert len(rows) == len(CASES)
    for case in CASES:
        row = rows[case.name]
        if case.flash:
            assert row["status"] == "not installed"
        else:
            assert row["seconds"] > 0 and row["runs"] == 1
            assert case.options.items() <= row["options"].items()
    assert len(engines) < len(CASES) / 2
    assert caches[0] == caches[1] != caches[2]
    plain = make_workload("offline", "small").prompts[0]
    assert {(0.95, 20), (0.95, calls[0][1].top_k)} < {(p.top_p, p.top_k) for ids, p in calls if ids == plain}
    assert " ".join(f"w{id_}" for id_ in plain) in [prompt for prompt, _ in calls]
    printed = capsys.readouterr().out
    assert rows.keys() <= cells(printed).keys()
    assert "speed-up" not in printed  # there is no ratio without a run of vLLM


def test_the_main_rows_run_by_default_and_each_cost_has_its_plain_row(run, monkeypatch):
    monkeypatch.setattr(
        suite, "run_group", lambda _, cases, *rest: [(case, {"seconds": 1}) for case in cases]
    )
    rows = run()
    assert rows.keys() == {case.name for case in CASES if case.is_main} and len(rows) < len(CASES)
    assert {f"{case.model} {case.workload}" for case in CASES if case.is_main and case.is_cost} <= rows.keys()


def test_start_up_is_timed_in_a_new_process(run):
    (row,) = run("--only", "6B start-up, cold").values()
    assert row["run_seconds"] == [row["seconds"]] and row["seconds"] > 0


def test_on_a_gpu_only_the_flash_rows_leave_triton(monkeypatch):
    setup = SimpleNamespace(device=torch.device("cuda"), options_for=lambda *needs: {})
    monkeypatch.setattr(suite, "flash_obstacle", lambda setup: None)
    monkeypatch.setattr(suite, "time_workloads", lambda *_: [{}])
    workloads = {"prefill": make_workload("prefill", "small")}
    rows = [
        next(suite.run_group(setup, [case], workloads, Path()))[1] for case in suite.select(["6B prefill"])
    ]
    assert [row["options"]["attention_backend"] for row in rows] == ["triton", "flash_attn"]


def test_a_failed_row_is_reported_and_the_rest_run(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run("--only", "6B prefill$", "6B shared", "--max-model-len", "200", "--runs", "2")
    failed, passed = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (failed["status"], passed["runs"]) == ("FAILED", 2)
    assert "max_model_len" in capsys.readouterr().out.partition("prefill failed: ")[2]


def test_an_engine_that_cannot_start_is_tried_once(run, monkeypatch, capsys):
    warm_up = Mock(side_effect=[MemoryError("no room"), None])
    monkeypatch.setattr(script, "warm_up", warm_up)
    with pytest.raises(SystemExit, match="1"):
        run("--only", "6B sh", "30B.*offline")
    assert (warm_up.call_count, capsys.readouterr().out.count("failed: MemoryError: no room")) == (2, 2)


def test_saved_figures_become_a_table_and_a_chart(tmp_path, capsys):
    first = [
        {"name": "Qwen3-0.6B offline", "runs": 3, "seconds": 9},
        {"name": "Qwen3-0.6B offline, fp8 KV on both", "runs": 3, "seconds": 3},
        {"name": "Qwen3-0.6B prefill, flash-attn", "runs": 3, "seconds": 0.75},
        {"name": "Qwen3-8B single, decode", "runs": 3, "decode_tok_s": 216},
        {"name": "Qwen3-0.6B offline, top_p=0.95", "runs": 1, "seconds": 5.5},
        {"name": "Qwen3-0.6B offline, text in and out", "runs": 1, "seconds": 5.1},
        {"name": "Qwen3-8B prefill, FP8 weights", "runs": 1, "seconds": 7},
    ]
    second = [
        {"name": "Qwen3-0.6B offline", "runs": 2, "seconds": 5},
        {"name": "Qwen3-0.6B prefill, flash-attn", "status": "not installed"},
    ]
    files = save(tmp_path / "a.json", first), save(tmp_path / "b.json", second)
    vllm = save_peer(tmp_path / "v.json", [{"workload": "offline", "options": {}, "seconds": 7.5}])
    bench.main(["--suite", "--from-json", *files, "--vllm-json", vllm])
    text = (tmp_path / "b.table.md").read_text()
    assert text in capsys.readouterr().out and "vLLM 0.1.2" in text
    assert [" / ".join(cells(text)[row["name"]]) for row in first] == [
        "2 / 5.00 s / 7.50 s / 1.50 / 73%",
        "3 / 3.00 s / - / - / 70%",
        "3 / 0.750 s / - / - / 67%",
        "3 / 216 tok/s / - / - / 75%",
        "1 / 5.50 s / 5.00 s / +10.0% / -",
        "1 / 5.10 s / 5.00 s / +2.0% / -",
        "1 / 7.00 s / - / - / needs the plain row",
    ]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("ours", "theirs", "model"),
    [
        (ROOT / "docs/results/suite.json", ROOT / "docs/results/vllm-Qwen3-8B.json", "Qwen3-8B"),
        (RELEASED / "suite_0.1.0.json", RELEASED / "vllm_0.1.0.json", "Qwen3-8B"),
        (RELEASED / "suite.json", RELEASED / "vllm.json", "Qwen3-0.6B"),
    ],
)
def test_published_and_older_reports_still_give_their_table(ours, theirs, model, tmp_path, capsys):
    files = "--from-json", ours, "--vllm-json", theirs, "--chart", tmp_path / "speed.png"
    bench.main(["--suite", *map(str, files)])
    table = cells(capsys.readouterr().out)
    our_rows = {row["name"]: row for row in json.loads(ours.read_bytes())["rows"]}
    assert our_rows.keys() <= table.keys()
    totals = [row for row in json.loads(theirs.read_bytes())["rows"] if row["workload"] != "single"]
    assert [row["workload"] for row in totals].count("offline") == 1
    for vllm_row in totals:
        name = f"{model} {vllm_row['workload']}"
        speed_up = vllm_row["seconds"] / our_rows[name]["seconds"]
        assert table[name][3] == f"{speed_up:.2f}"


def test_a_row_says_when_either_peer_is_as_fast_or_faster(tmp_path, capsys):
    workloads = "offline", "short", "prefill"
    ours = save(
        tmp_path / "a.json", [{"name": f"Qwen3-0.6B {name}", "seconds": 4} for name in workloads], "A"
    )
    flags = []
    for peer, times in ("vllm", (6, 4.1, 6)), ("sglang", (5, 8, 3)):
        rows = [{"workload": name, "options": {}, "seconds": each} for name, each in zip(workloads, times)]
        flags += [f"--{peer}-json", save_peer(tmp_path / f"{peer}.json", rows, peer, gpu="A")]
    bench.main(["--suite", "--from-json", ours, *flags])
    printed = capsys.readouterr().out
    assert [cells(printed)[f"Qwen3-0.6B {name}"] for name in workloads] == [
        ["4.00 s", "6.00 s", "1.50", "5.00 s", "1.25", "-"],
        ["4.00 s", "4.10 s", "1.02", "8.00 s", "2.00", "a tie, within noise"],
        ["4.00 s", "6.00 s", "1.50", "3.00 s", "0.75", "we are slower"],
    ]
    assert "SGLang 3.4 ran" in printed


def test_another_card_is_not_passed_off_as_the_same(tmp_path, capsys):
    ours = save(tmp_path / "a.json", [{"name": "Qwen3-0.6B offline", "seconds": 5}], gpu="NVIDIA H100")
    bench.main(["--suite", "--from-json", ours])
    printed = capsys.readouterr().out
    assert "speed-up" not in printed and "floor" not in printed
    with pytest.raises(ValueError, match="same GPU"):
        bench.main(["--suite", "--from-json", ours, "--vllm-json", save_peer(tmp_path / "v.json", [])])


def test_bad_input_is_named_before_anything_runs(run, tmp_path):
    for flags, message in [
        (["--only", "ofline"], "matches none of"),
        (["--only", "*"], "not a regular expression"),
        (["--runs", "0"], "--runs"),
        (["--models", str(tmp_path / "none")], "--models has no"),
        (["--vllm-json", save(tmp_path / "a.json", [])], "not a report of bench.py --engine vllm"),
        (["--from-json", __file__], "not a report of bench.py --suite"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(*flags)

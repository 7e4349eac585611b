"""bench-serve, against a stand-in for someone else's OpenAI server."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from nanovllm.cli import main
from nanovllm.cli.load_client import monitor
from nanovllm.cli.load_client.bench import read_prompts
from tests.serving.processes import RELEASED, key_paths

PAUSE = 0.05


class Handler(BaseHTTPRequestHandler):
    """It says "ab" in two chunks, unless the prompt names a way to fail."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "listed", "owned_by": self.server.owner}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        self.send_response(503 if prompt == "HTTP 503" else 200)
        self.end_headers()
        self.send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for text in "ab":
            time.sleep(PAUSE)
            self.send({"choices": [{"text": text} if "prompt" in body else {"delta": {"content": text}}]})
        if prompt in ("error event", "AttributeError"):
            self.send({"error": {"message": "no"}} if prompt == "error event" else [1])
        if prompt != "finish_reason":
            self.send({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        if prompt != "uncounted":
            self.send({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})

    def send(self, event):
        self.wfile.write(f": a comment\r\ndata:{json.dumps(event)}\r\n\r\n".encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.handle_error = [], lambda *_: None  # the client hangs up on a failed stream
        server.owner = "someone"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bench(server, folder, *flags):
    url, path = f"http://127.0.0.1:{server.server_port}", folder / "report.json"
    code = main(["bench-serve", "--base-url", url, "-o", str(path), *map(str, flags)])
    return code, json.loads(path.read_text())


def most_at_once(requests):
    spans = [(each["start_s"], each["start_s"] + each["latency_s"]) for each in requests]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_sequential_and_concurrent_runs_keep_every_request(server, tmp_path, capsys):
    flags = "--concurrency", 1, 3, "--num-requests", 6, "--api-key", "sesame", "--system", "s", "--top-p", 0.5
    code, report = bench(server, tmp_path, *flags)
    assert (code, report["format_version"], report["model"]) == (0, 1, "listed")
    assert "sesame" not in json.dumps(report)
    path, key, body = server.seen[0]
    assert (path, key) == ("/v1/chat/completions", "Bearer sesame")
    assert (body["model"], body["top_p"], body["max_tokens"]) == ("listed", 0.5, 128)
    assert body["messages"][0] == {"role": "system", "content": "s"}
    assert [most_at_once(run["requests"]) for run in report["runs"]] == [1, 3]
    for run in report["runs"]:
        summary = run["summary"]
        assert (summary["failures"], summary["prompt_tokens"], summary["output_tokens"]) == (0, 42, 18)
        assert summary["output_tokens_per_s"] == pytest.approx(18 / summary["seconds"])
        assert run["samples"][0]["memory_bytes"] > 0
        latencies = sorted(each["latency_s"] for each in run["requests"])
        assert summary["latency_s"]["p50"] == pytest.approx((latencies[2] + latencies[3]) / 2)
        for each in run["requests"]:
            assert each["response"] == "ab" and each["prompt"] in [
                seen[2]["messages"] for seen in server.seen
            ]
            assert PAUSE <= each["ttft_s"] <= each["latency_s"] - 2 * each["time_per_token_s"]
    assert "TTFT p99" in capsys.readouterr().out


@pytest.mark.parametrize(("owner", "num_salts"), [("nanovllm", 2), ("someone", 0)])
def test_a_run_does_not_reuse_the_cache_of_another(server, tmp_path, owner, num_salts):
    server.owner = owner
    bench(server, tmp_path, "--model", "m", "--concurrency", 2, 2, "--num-requests", 2)
    assert len({body["cache_salt"] for _, _, body in server.seen if "cache_salt" in body}) == num_salts


def test_failures_are_counted_and_named(server, tmp_path):
    causes = ["HTTP 503", "error event", "finish_reason", "AttributeError"]
    lines = [*causes, "", "uncounted", '{"body": {"prompt": "raw"}}']
    (tmp_path / "prompts").write_bytes("\r\n".join(lines).encode("utf-16"))
    flags = "--prompts", tmp_path / "prompts", "--concurrency", 4, "--request-rate", 50
    code, report = bench(server, tmp_path, *flags)
    (run,) = report["runs"]
    *failures, uncounted, raw = run["requests"]
    assert (code, run["summary"]["failures"], run["summary"]["output_tokens"]) == (1, 4, 2 + 3)
    assert all(cause in each["error"] for cause, each in zip(causes, failures, strict=True))
    assert uncounted["output_tokens_estimated"] and not raw["output_tokens_estimated"]
    assert [path for path, _, body in server.seen if "prompt" in body] == ["/v1/completions"]
    assert failures[1]["start_s"] > 0.02  # the seeded first gap is 37 ms


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_line_end_parts_prompts(tmp_path, line_end):
    (tmp_path / "prompts.txt").write_bytes(f"[1] one{line_end}two{line_end}".encode())
    texts = [body["messages"][0]["content"] for body in read_prompts(tmp_path / "prompts.txt")]
    assert texts == ["[1] one", "two"]


@pytest.mark.parametrize(("name", "lead"), [("a.json", ""), ("a.JSON", "\n"), ("a.jsonl", "")])
def test_a_json_array_is_not_sent_as_one_prompt(tmp_path, name, lead):
    (tmp_path / name).write_text(lead + '["one", "two"]')
    with pytest.raises(ValueError, match="JSON array"):
        read_prompts(tmp_path / name)


def test_gpu_readings_are_kept_even_if_one_is_missing(server, tmp_path, monkeypatch, capsys):
    def unsupported(*args):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": None, "Shutdown": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": 0,
        "DeviceGetName": "X", "DeviceGetTemperature": 61,
        "DeviceGetUtilizationRates": SimpleNamespace(gpu=80),
    }  # fmt: skip
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (run,) = bench(server, tmp_path, "--concurrency", 1, "--num-requests", 1)[1]["runs"]
    gpu = {"name": "X", "utilization_percent": 80, "memory_bytes": None, "temperature_c": 61}
    assert run["samples"][0]["gpus"] == [gpu] and "GPU temperature" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("listed", "cards"),
    [("2, 0", [2, 0]), ("GPU-1a,2", [1, 2]), ("0,-1,1", [0]), ("1,7,0", [1]), ("GPU-", []), ("", [])],
)
def test_only_visible_gpus_are_sampled(monkeypatch, listed, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    for name, answer in {"Init": None, "Shutdown": None, "DeviceGetCount": 3}.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda card: f"GPU-{card}abc")
    monkeypatch.setattr(monitor, "_gpu_sample", lambda card: card)
    with monitor.sampling() as samples:
        pass
    assert samples[-1]["gpus"] == cards


def test_a_released_report_is_replaced_by_one_with_all_its_keys(server, tmp_path):
    released = json.loads(
        Path(shutil.copy(RELEASED / "bench_serve.json", tmp_path / "report.json")).read_text()
    )
    code, report = bench(server, tmp_path, "--concurrency", 1, "--num-requests", 1, "--temperature", 0)
    assert (code, report["model"]) == (0, "listed")
    assert (report["format"], report["format_version"]) == (released["format"], released["format_version"])
    assert key_paths(report) >= key_paths(released)


def test_only_a_report_is_overwritten(server, tmp_path):
    (tmp_path / "report.json").write_text('"precious"')
    assert bench(server, tmp_path) == (2, "precious") and not server.seen

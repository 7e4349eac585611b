"""Several ranks say what one says, and none outlives or silently loses another."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from nanovllm import LLM, SamplingParams
from nanovllm.runtime import executor
from nanovllm.runtime.parallel import workers
from nanovllm.runtime.runner import Runner
from tests.models.test_checkpoints import K_PROJ, to_fp8
from tests.models.test_families import MOE, edit_config, edit_tensors
from tests.support import assert_matches, engine, greedy, ids_of, random_prompts, run, tiny_model

pytestmark = pytest.mark.timeout(180)

PROMPTS = random_prompts(20, 21, 33, 5)
CROWD = random_prompts(14, 15, 14, 15, seed=2)  # in 5 blocks they all start, and soon need 8
WHOLE_BLOCKS = {"num_attention_heads": 8, "head_dim": 64, "intermediate_size": 512}  # for up to 4 ranks


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The workers that the test starts. They must be gone by its end, and their files with them."""
    processes = []

    class Recorded(subprocess.Popen):
        def __init__(self, command, *args, **options):
            super().__init__(command, *args, **options)
            if "nanovllm.runtime.parallel.worker" in command:
                processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    yield processes
    assert all(process.poll() is not None and not Path(process.args[-1]).exists() for process in processes)
    assert not torch.distributed.is_initialized()


def assert_same(outputs, expected, tolerance=1e-3):
    assert ids_of(outputs) == ids_of(expected)
    for output, other in zip(outputs, expected):
        assert output["logprobs"] == pytest.approx(other["logprobs"], abs=tolerance)


def assert_equals_one_rank(folder, size, tolerance=1e-3, **options):
    with engine(folder, **options) as llm:
        expected, whole = run(llm, PROMPTS, greedy()), llm.stats()
    with engine(folder, tensor_parallel_size=size, **options) as llm:
        assert_same(run(llm, PROMPTS, greedy()), expected, tolerance)
        assert llm.stats()["weight_bytes"] < 1.25 * whole["weight_bytes"] / size
        assert llm.stats()["kv_bytes_per_token"] == whole["kv_bytes_per_token"] / 2


def test_two_ranks_with_experts_preemption_sampling_and_a_slow_worker(tmp_path, started):
    model = tiny_model(tmp_path, "Qwen3Moe", **MOE, mlp_only_layers=[0], attention_bias=True)
    model.oracle.save_pretrained(tmp_path, save_original_format=False)

    class Own(SamplingParams):  # which no worker could import
        pass

    sampled = Own(seed=1, n=2, top_p=0.9, presence_penalty=1, logprobs=2, prompt_logprobs=0, max_tokens=4)
    with engine(tmp_path) as llm:
        expected = run(llm, PROMPTS, sampled)
    with engine(tmp_path, tensor_parallel_size=2, num_kvcache_blocks=5, max_num_batched_tokens=24) as llm:
        (worker,) = started
        assert os.getpgid(worker.pid) != os.getpgid(0)  # so the terminal's Ctrl-C misses it
        assert_matches(model.oracle, run(llm, CROWD, greedy(logprobs=None)))
        assert llm.stats()["preemptions"] > 0
        next(llm.stream(PROMPTS, greedy()))  # abandoned with a step in flight

        worker.send_signal(signal.SIGSTOP)
        threading.Timer(1, worker.send_signal, [signal.SIGCONT]).start()
        outputs = run(llm, PROMPTS, sampled)
        assert_same(outputs, expected)
        assert outputs[0]["prompt_logprobs"][1:] == pytest.approx(
            expected[0]["prompt_logprobs"][1:], abs=1e-3
        )


def test_four_ranks_with_two_kv_heads_until_one_dies(tmp_path, started):
    model = tiny_model(tmp_path, "Llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    with engine(tmp_path, tensor_parallel_size=4, num_kvcache_blocks=5) as llm:
        edges = [0, 77, 78, 155, 156, 233, 234, 310]  # of each rank's part of the 311 tokens
        assert_matches(model.oracle, run(llm, [*CROWD, edges], greedy()))
        assert llm.stats()["preemptions"] > 0
        with pytest.raises(RuntimeError, match="rank 2 died: Killed"):
            for _ in llm.stream(PROMPTS[0], greedy(60)):
                started[1].kill()
        with pytest.raises(RuntimeError, match="rank 2 died"):
            run(llm, PROMPTS, greedy())
        assert all(process.poll() is not None for process in started)


def test_four_ranks_with_fp8_experts(tmp_path):
    experts = {**MOE, "moe_intermediate_size": 512, "mlp_only_layers": [0]}
    to_fp8(tiny_model(tmp_path, "Qwen3Moe", **WHOLE_BLOCKS, **experts))
    assert_equals_one_rank(tmp_path, 4)


def test_weights_quantised_at_load_and_an_int8_cache_with_a_huge_bias_on_one_rank(tmp_path):
    tiny_model(tmp_path, "Qwen2", **WHOLE_BLOCKS)
    edit_tensors(tmp_path, lambda tensors: tensors[K_PROJ.replace("weight", "bias")][-1:].fill_(40))
    # A sum in another order may round a cached value to the next code.
    assert_equals_one_rank(tmp_path, 2, tolerance=2e-2, quantization="fp8", kv_cache_quant="int8")


def test_a_rank_short_of_memory_sets_the_cache_size_for_all(qwen3, tmp_path, monkeypatch):
    with engine(qwen3.folder, load_format="dummy") as llm:
        expected, block_bytes = run(llm, PROMPTS, greedy()), 16 * llm.stats()["kv_bytes_per_token"]
    short = f"from nanovllm.runtime import memory; memory.CPU_CACHE_BYTES = {block_bytes * 9 // 2}"
    (tmp_path / "sitecustomize.py").write_text(short)  # which only a new process runs
    monkeypatch.syspath_prepend(tmp_path)
    with engine(qwen3.folder, load_format="dummy", tensor_parallel_size=2, num_kvcache_blocks=None) as llm:
        assert llm.stats()["total_blocks"] == 4
        assert_same(run(llm, PROMPTS, greedy()), expected)


@pytest.mark.parametrize(
    ("size", "values", "options", "words"),
    [
        (3, {}, {}, "4 attention heads"),
        (3, {"num_attention_heads": 12}, {}, "2 KV heads"),
        (2, {"intermediate_size": 97}, {}, "MLP width of 97"),
        (4, {**WHOLE_BLOCKS, "intermediate_size": 768}, {"quantization": "fp8"}, "768 inside an FP8 block"),
        (2, {}, {"device": "cuda"}, "needs 2 GPUs"),
    ],
)
def test_a_bad_size_starts_no_worker(qwen3, tmp_path, monkeypatch, started, size, values, options, words):
    shutil.copy(qwen3.folder / "config.json", tmp_path)
    edit_config(tmp_path, **values)
    if "device" in options:
        monkeypatch.setattr(executor, "choose_device", lambda name: torch.device("cuda", 0))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(executor.Executor, "close", lambda self: None)
    with pytest.raises(ValueError, match=f"tensor_parallel_size={size} .*{words}"):
        LLM(tmp_path, **{"device": "cpu", "load_format": "dummy", "tensor_parallel_size": size, **options})
    assert not started


def test_one_rank_has_no_worker_and_no_group(qwen3, started):
    with engine(qwen3.folder) as llm:
        assert not started and llm._client.executor.control.decoder.ranks.group is None


@pytest.mark.parametrize("stage", ["wait", "Control"])
def test_a_worker_killed_at_start_up(qwen3, monkeypatch, started, stage):
    real = getattr(workers, stage)
    monkeypatch.setattr(workers, stage, lambda *args: started[0].kill() or real(*args))
    with pytest.raises(RuntimeError, match="rank 1 died"):
        LLM(qwen3.folder, device="cpu", tensor_parallel_size=2)


def test_an_error_that_only_a_worker_meets_is_passed_on(qwen3, tmp_path, monkeypatch):
    folder = shutil.copytree(qwen3.folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.pop(K_PROJ))
    real, whole = workers.Control, [qwen3.folder / "model.safetensors"]

    def from_the_whole_file(config, checkpoint, *rest):
        return real(config, replace(checkpoint, weight_files=whole), *rest)

    monkeypatch.setattr(workers, "Control", from_the_whole_file)
    with pytest.raises(ValueError, match=f"rank 1 failed: .* lacks the tensor {K_PROJ}"):
        LLM(folder, device="cpu", tensor_parallel_size=2)


def test_ctrl_c_is_survived_but_an_exception_in_a_step_stops_the_ranks(qwen3, monkeypatch, started):
    real, faults = Runner.forward, []

    def forward(runner, plan):  # the workers have the plan by now
        while faults:
            faults.pop()()
        return real(runner, plan)

    monkeypatch.setattr(Runner, "forward", forward)
    with LLM(qwen3.folder, device="cpu", num_kvcache_blocks=256, tensor_parallel_size=2) as llm:
        faults += [lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)]
        with pytest.raises(KeyboardInterrupt):
            run(llm, PROMPTS, greedy(200))
        assert_matches(qwen3.oracle, run(llm, PROMPTS, greedy()))
        faults += [lambda: 1 / 0]
        with pytest.raises(ZeroDivisionError):
            run(llm, PROMPTS, greedy())
        assert started[0].poll() is not None
        with pytest.raises(RuntimeError, match=r"cut short by ZeroDivisionError.*new LLM"):
            run(llm, PROMPTS, greedy())


@contextmanager
def ctrl_c_until_the_end(is_ready=lambda: True):
    """It is pressed once the block has had time to begin waiting."""
    ended, main = threading.Event(), threading.get_ident()

    def press():
        while not ended.wait(0.2):
            if is_ready():
                signal.pthread_kill(main, signal.SIGINT)

    def interrupt_once(*_):
        if not ended.is_set():
            ended.set()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt_once)
    threading.Thread(target=press, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def assert_ctrl_c_escapes(llm, worker):
    worker.send_signal(signal.SIGSTOP)
    ranks, began, may_clean_up = llm._client.executor._workers, threading.Event(), threading.Event()
    call, stop = ranks.call, ranks._stop
    ranks.call = lambda *args: began.set() or call(*args)
    ranks._stop = lambda reason: may_clean_up.wait(60) and stop(reason)
    with pytest.raises(KeyboardInterrupt), ctrl_c_until_the_end(began.is_set):
        run(llm, PROMPTS, greedy(logprobs=None))
    with pytest.raises(KeyboardInterrupt), ctrl_c_until_the_end():
        llm.close()  # it waits for the step
    # The program may exit now, before the engine's thread has cleaned up.
    assert not Path(worker.args[-1]).exists() and worker.wait(30) == -signal.SIGKILL
    may_clean_up.set()


def test_ctrl_c_escapes_a_stopped_worker(qwen3, started):
    with LLM(qwen3.folder, device="cpu", num_kvcache_blocks=256, tensor_parallel_size=2) as llm:
        assert_ctrl_c_escapes(llm, started[0])


def test_the_watcher_has_the_group_during_the_first_collective(qwen3, monkeypatch, started):
    """Otherwise it could not abort that collective."""
    instances, published = [], []
    watch = workers.Workers._watch
    monkeypatch.setattr(workers.Workers, "_watch", lambda self: instances.append(self) or watch(self))

    def barrier(ranks, device):
        published.append(instances[0]._ranks.group is ranks.group)
        raise ValueError("no further")

    monkeypatch.setattr(workers.Ranks, "barrier", barrier)
    with pytest.raises(ValueError, match="no further"):
        LLM(qwen3.folder, device="cpu", tensor_parallel_size=2)
    assert published == [True]


def test_nccl_is_told_never_to_end_the_caller_s_process(tmp_path, monkeypatch):
    def group(*args):
        return dict(os.environ)

    group.Options = SimpleNamespace
    monkeypatch.setattr(torch._C._distributed_c10d, "ProcessGroupNCCL", group, raising=False)
    before = dict(os.environ)
    during = workers.connect(str(tmp_path), 0, [torch.device("cuda", 0)]).group
    assert during["TORCH_NCCL_RETHROW_CUDA_ERRORS"] == during["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert dict(os.environ) == before


def test_the_newer_nccl_group_gets_its_device_and_is_never_polled(tmp_path, monkeypatch):
    group = Mock(Options=SimpleNamespace)
    for name in "ProcessGroupNCCL", "ProcessGroupNCCL2":
        monkeypatch.setattr(torch._C._distributed_c10d, name, group, raising=False)
    ranks = workers.connect(str(tmp_path), 0, [torch.device("cuda", 2)])
    *_, options, device = group.call_args.args
    assert options.lazy_init and device == torch.device("cuda", 2)
    ranks.group.name.return_value = "nccl2"
    ranks.all_reduce(torch.zeros(1))
    assert ranks.group.allreduce.called and not ranks.group.allreduce.return_value.mock_calls


# It has no __main__ guard, finds the package through sys.path alone, and never calls close().
SCRIPT = """
import json, os, sys, time
sys.path.insert(0, {root!r})
from nanovllm import LLM, SamplingParams
llm = LLM({folder!r}, device="cpu", tensor_parallel_size=2)
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
if sys.argv[1] == "exit":  # forks get an error, and neither their close() nor their exit harms our workers
    for end in llm.close, sys.exit:
        if os.fork() == 0:
            try:
                llm.generate([3], params, use_tqdm=False)
            except RuntimeError as error:
                assert "fork" in str(error)
                sys.exit(end())
            sys.exit(1)
        assert os.wait()[1] == 0
ids = [output["token_ids"] for output in llm.generate({prompts}, params, use_tqdm=False)["outputs"]]
workers = llm._client.executor._workers
def report(*plan):
    print(json.dumps([ids, next(iter(workers._processes.values())).pid, workers._folder]), flush=True)
    if plan:  # the worker sits in this step's first collective
        time.sleep(100)
if sys.argv[1] == "hang":
    if os.fork() == 0:  # keeps our pipes and sockets open until the test ends, as a pool's child would
        sys.stdin.read()
        os._exit(0)
    workers.control.forward = report
    llm.generate([3], params, use_tqdm=False)
report()
"""


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def test_two_scripts_at_once_whose_workers_end_with_them_and_not_with_their_forks(qwen3, tmp_path):
    script = tmp_path / "script.py"
    root = str(Path(__file__).parents[2])
    script.write_text(SCRIPT.format(root=root, folder=str(qwen3.folder), prompts=PROMPTS))
    with engine(qwen3.folder) as llm:
        expected = ids_of(run(llm, PROMPTS, greedy()))
    options = {"cwd": tmp_path, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, script, "exit"], **options) as leaving,
        subprocess.Popen([sys.executable, script, "hang"], **options) as hanging,
    ):
        try:
            reports = [json.loads(parent.stdout.readline()) for parent in (leaving, hanging)]
            assert is_running(reports[1][1])
        finally:
            hanging.kill()
        assert leaving.wait() == 0
        deadline = time.monotonic() + 10
        for ids, worker, folder in reports:
            while is_running(worker) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert ids == expected and not is_running(worker) and not Path(folder).exists()


SMALL_GPU_ENGINE = {"device": "cuda", "max_num_seqs": 4, "max_num_batched_tokens": 64}


def assert_matches_both_ways(model, llm):
    for logprobs in 0, None:
        assert_matches(model.oracle, run(llm, PROMPTS, greedy(logprobs=logprobs)))


@pytest.mark.gpu
def test_two_ranks_on_one_card_over_gloo(qwen3, monkeypatch, started):
    monkeypatch.setattr(executor, "rank_devices", lambda first, size: [first] * size)
    options = {"dtype": "float32", "num_kvcache_blocks": 256, "enforce_eager": True, **SMALL_GPU_ENGINE}
    with LLM(qwen3.folder, tensor_parallel_size=2, **options) as llm:
        assert_matches_both_ways(qwen3, llm)
        assert_ctrl_c_escapes(llm, started[0])


@pytest.mark.gpu
def test_ctrl_c_ends_a_wait_for_the_device():
    torch.cuda._sleep(3 * 10**9)  # cycles
    busy = torch.cuda.current_stream().record_event()
    with pytest.raises(KeyboardInterrupt), ctrl_c_until_the_end():
        workers.Ranks().wait_for(busy)
    assert not busy.query()


@pytest.mark.gpu
def test_nccl_collectives_are_captured_in_the_graphs(qwen3, tmp_path, monkeypatch):
    """A group of one rank takes the collective path. Its all-gather copies, so the logits depend on it."""
    ranks = workers.connect(str(tmp_path), 0, [torch.device("cuda", torch.cuda.current_device())])
    assert ranks.group.name() in ("nccl", "nccl2")
    ranks.barrier(torch.device("cuda"))
    real, calls = type(ranks)._run, []

    def record(self, collective, *tensors, options):
        calls.append((collective.__name__, torch.cuda.is_current_stream_capturing()))
        real(self, collective, *tensors, options=options)

    monkeypatch.setattr(type(ranks), "_run", record)
    monkeypatch.setattr(executor, "Ranks", lambda *_: ranks)
    try:
        with engine(qwen3.folder, **SMALL_GPU_ENGINE) as llm:
            assert {("allreduce", True), ("allgather", True)} <= set(calls)
            calls.clear()
            assert_matches(qwen3.oracle, run(llm, random_prompts(9, seed=1), greedy(logprobs=None)))
            assert not calls  # every step was a replay
            assert_matches_both_ways(qwen3, llm)
    finally:  # it would wait for ever if a graph were left
        aborting = threading.Thread(target=ranks.group.abort, daemon=True)
        aborting.start()
        aborting.join(20)
    assert not aborting.is_alive()


@pytest.mark.gpu
def test_two_cards_over_nccl_until_one_dies(qwen3, started):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with engine(qwen3.folder, tensor_parallel_size=2, **SMALL_GPU_ENGINE) as llm:
        assert_matches_both_ways(qwen3, llm)
    with engine(qwen3.folder, tensor_parallel_size=2, **SMALL_GPU_ENGINE) as llm:
        started[1].send_signal(signal.SIGSTOP)  # so that rank 0 is inside a graph's collective
        threading.Timer(1, started[1].kill).start()
        with pytest.raises(RuntimeError, match="rank 1 died"):
            run(llm, PROMPTS, greedy(logprobs=None))

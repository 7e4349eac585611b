"""Interrupts, failures, threads and teardown: the engine stays usable, and gives back what it held."""

import gc
import itertools
import multiprocessing
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

from nanovllm import LLM
from nanovllm.client.call import Call
from nanovllm.client.updates import Reporter
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.driver import Driver
from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import Scheduler
from nanovllm.runtime.caches.storage import CacheLayout, CacheMemory
from nanovllm.runtime.executor import Executor
from nanovllm.runtime.runner import Launched
from tests import scripted
from tests.support import assert_matches, engine, greedy, ids_of, random_prompts, run

PROMPTS = random_prompts(40, 20, 33)
pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def llm(qwen3):
    with engine(qwen3.folder, max_num_batched_tokens=32) as llm:
        yield llm


@pytest.fixture
def before_call(monkeypatch):
    """Run `action` just before the `number`th call of a method from now on."""

    def install(owner, name, number, action):
        original, calls = getattr(owner, name), itertools.count(1)

        def method(*args, **kwargs):
            if next(calls) == number:
                action()
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, method)

    return install


def during_step(before_call, step, action):
    """Run `action` in the engine's thread, but not before the next call has begun to wait."""
    is_waiting = threading.Event()
    before_call(Call, "wait", 1, is_waiting.set)
    before_call(Executor, "forward", step, lambda: is_waiting.wait() and action())


@contextmanager
def ctrl_c_during_step(before_call, step):
    """The step waits until the block has ended."""
    has_ended = threading.Event()

    def press():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_ended.wait()

    during_step(before_call, step, press)
    try:
        yield has_ended
    finally:
        has_ended.set()


def assert_recovered(llm, model):
    stats = llm.stats()
    assert (stats["running"], stats["waiting"], stats["free_blocks"]) == (0, 0, stats["total_blocks"])
    outputs = run(llm, PROMPTS, greedy())
    assert [output["prompt_token_ids"] for output in outputs] == PROMPTS
    assert_matches(model.oracle, outputs)


def test_leaving_a_stream_cancels_the_rest(llm, qwen3):
    for _ in llm.stream(PROMPTS * 3, greedy(200)):
        break
    assert llm.stats()["generated_tokens"] < 9
    assert_recovered(llm, qwen3)


@pytest.mark.parametrize("step", [1, 2, 6])
def test_ctrl_c_cancels_its_call_and_spares_others(llm, qwen3, before_call, step):
    stream = llm.stream([5], greedy(20))
    deltas = [next(stream)]
    with ctrl_c_during_step(before_call, step), pytest.raises(KeyboardInterrupt):
        run(llm, PROMPTS, greedy(200))
    assert llm.stats()["generated_tokens"] < 20
    deltas += stream
    assert [delta["token_ids"][0] for delta in deltas] == ids_of(run(llm, [5], greedy(20)))[0]
    assert_recovered(llm, qwen3)


def test_ctrl_c_just_after_queueing_cancels_too(llm, qwen3, monkeypatch):
    def add(self, requests, add=Driver.add):
        add(self, requests)
        if requests:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Driver, "add", add)
        run(llm, PROMPTS, greedy(900))
    assert_recovered(llm, qwen3)


def test_there_is_one_engine_thread_even_if_ctrl_c_makes_it_look_dead(llm, monkeypatch):
    threads = set(threading.enumerate())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "is_alive", lambda _: False)
        run(llm, [5], greedy())
    assert set(threading.enumerate()) <= threads


def test_a_callers_own_handler_may_use_the_llm_and_the_call_goes_on(llm, qwen3, before_call):
    seen = []
    with ctrl_c_during_step(before_call, 5) as step_may_end:
        signal.signal(
            signal.SIGINT, lambda *_: (step_may_end.set(), seen.append(llm.stats()["prompt_tokens"]))
        )
        assert_matches(qwen3.oracle, run(llm, PROMPTS, greedy()))
    assert seen == [sum(map(len, PROMPTS))]


def test_a_stream_that_is_not_read_runs_no_step(llm, qwen3):
    stream = llm.stream([5], greedy(20))
    next(stream)
    llm.sleep()
    llm.wake_up()
    assert llm.stats()["generated_tokens"] <= 2  # the second was in flight
    assert len(list(stream)) == 19


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_use_the_llm(llm, qwen3):
    expected = ids_of(run(llm, PROMPTS, greedy()))
    fork = multiprocessing.get_context("fork")
    child = fork.Process(
        target=lambda: sys.exit(ids_of(run(llm, PROMPTS, greedy())) != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_process_may_end_while_the_engine_is_stepping(qwen3):
    script = f"""
import threading, nanovllm
llm = nanovllm.LLM({str(qwen3.folder)!r}, device="cpu", num_kvcache_blocks=256)
params = nanovllm.SamplingParams(max_tokens=1000, ignore_eos=True)
threading.Thread(target=llm.generate, args=([[5]] * 50, params, False), daemon=True).start()
while not llm.stats()["generated_tokens"]:
    pass
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr


def test_closing_from_inside_a_step_as_the_garbage_collector_may(qwen3, before_call):
    llm = LLM(qwen3.folder, device="cpu", num_kvcache_blocks=64)
    during_step(before_call, 2, llm.close)
    assert {output["error"] for output in run(llm, PROMPTS, greedy())} == {"the engine was closed"}


@pytest.mark.parametrize("kind", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (Scheduler, "add", 1), (BlockPool, "allocate", 2), (BlockPool, "release", 1),
        (Executor, "forward", 1), (Executor, "forward", 4), (Executor, "sample", 4), (Launched, "result", 3),
        (Request, "record", 5), (Reporter, "report", 1),
    ],
)  # fmt: skip
def test_an_exception_anywhere_ends_every_request(llm, qwen3, before_call, owner, name, number, kind):
    def fail():
        raise kind("injected")

    stream = llm.stream([5], greedy(200))
    next(stream)
    before_call(owner, name, number, fail)
    with pytest.raises(kind, match="injected"):
        run(llm, PROMPTS, greedy())
    assert "injected" in list(stream)[-1]["error"]
    assert_recovered(llm, qwen3)


def test_a_request_between_two_queues_is_not_lost_to_an_exception(llm, before_call):
    stream = llm.stream(PROMPTS, greedy(200))
    next(stream)  # the last prompt is still waiting
    before_call(BlockPool, "share", 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(llm, [5], greedy())
    assert [delta["finish_reason"] for delta in stream].count("error") == 3


def test_threads_get_their_own_outputs(qwen3):
    def work(seed):
        prompts = random_prompts(20, 5 + seed, seed=seed)
        next(llm.stream(prompts, greedy(50)))
        llm.reset_prefix_cache()
        outputs = run(llm, prompts, greedy(20))
        assert [output["prompt_token_ids"] for output in outputs] == prompts
        return outputs

    with engine(qwen3.folder, num_kvcache_blocks=12) as llm, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(12)))
    assert_matches(qwen3.oracle, [output for outputs in results for output in outputs])


def test_two_engines_in_turn(llm, qwen3, llama):
    with engine(llama.folder) as other:
        streams = [each.stream(PROMPTS[0], greedy()) for each in (llm, other)]
        for model, deltas in zip((qwen3, llama), zip(*zip(*streams))):
            ids = [delta["token_ids"][0] for delta in deltas]
            assert_matches(model.oracle, [{"prompt_token_ids": PROMPTS[0], "token_ids": ids}])


def test_use_after_close_is_an_error_and_a_second_close_is_not(qwen3):
    with LLM(qwen3.folder, device="cpu", num_kvcache_blocks=64) as llm:
        stream = llm.stream([5], greedy())
        next(stream)
    llm.close()
    calls = [llm.stats, llm.reset_prefix_cache, lambda: next(stream), lambda: llm.chat([])]
    calls += [lambda call=call: call([[5]]) for call in (llm.generate, llm.stream, llm.generate_iter)]
    for call in calls:
        with pytest.raises(RuntimeError, match="closed"):
            call()


@pytest.fixture
def storages(monkeypatch):
    """Weak references to the weights and caches made from now on. The cycle collector is off meanwhile."""
    references = []

    def watch(kind, tensor_of):
        original = kind.__init__

        def init(self, *args):
            original(self, *args)
            references.append(weakref.ref(tensor_of(self, *args)))

        monkeypatch.setattr(kind, "__init__", init)

    watch(CacheLayout, lambda layout, decoder, quant: decoder.embedding)
    watch(CacheMemory, lambda memory, *args: memory.layers[0].keys)
    gc.disable()
    yield references
    gc.enable()


@pytest.mark.parametrize("close", [True, False], ids=["close", "del"])
def test_closing_or_dropping_frees_the_tensors_at_once(qwen3, storages, close):
    for _ in range(5):
        llm = LLM(qwen3.folder, device="cpu", num_kvcache_blocks=64)
        run(llm, PROMPTS, greedy(2))
        next(llm.stream(PROMPTS))
        with pytest.raises(ValueError):
            list(llm.generate_iter([[]]))
        assert any(reference() is not None for reference in storages)
        if close:
            llm.close()
        else:
            del llm
        assert all(reference() is None for reference in storages)


@pytest.mark.parametrize("skip_invalid", [True, False])
def test_a_bad_document_does_not_keep_a_dropped_model_alive(tmp_path, storages, skip_invalid):
    llm = LLM(scripted.save(tmp_path), device="cpu", num_kvcache_blocks=64)
    with nullcontext() if skip_invalid else pytest.raises(ValueError, match="a document must be text"):
        llm.generate_with_context("q", [7], greedy(1), use_tqdm=False, skip_invalid=skip_invalid)
    del llm
    assert storages and all(reference() is None for reference in storages)


def test_a_failed_constructor_keeps_no_tensors(qwen3, storages):
    with pytest.raises(ValueError) as kept:
        LLM(qwen3.folder, device="cpu", num_kvcache_blocks=1, max_model_len=100)
    assert storages and all(reference() is None for reference in storages)
    assert "max_model_len" in str(kept.value)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_torchs_defaults_are_left_alone_and_change_nothing(qwen3, load_format):
    def sample():
        with engine(qwen3.folder, load_format=load_format) as llm:
            return ids_of(run(llm, PROMPTS, greedy(temperature=1, seed=0, top_p=0.9, presence_penalty=1)))

    expected, state = sample(), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        assert sample() == expected
        assert (torch.get_default_dtype(), torch.get_default_device().type) == (torch.float64, "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state) and torch.is_grad_enabled()


def test_a_call_leaves_its_process_as_it_was(llama, before_call, monkeypatch):
    def settings():
        return gc.get_threshold(), gc.isenabled(), signal.getsignal(signal.SIGINT), sys.getswitchinterval()

    monkeypatch.delattr(gc, "freeze")  # the count would not do: it falls when an earlier test's objects die
    before, threads, during = settings(), set(threading.enumerate()), []
    with engine(llama.folder) as llm:
        before_call(Executor, "forward", 2, lambda: during.append(settings()))
        run(llm, [[5, 6]], greedy(3))
    assert during == [before] and settings() == before
    assert set(threading.enumerate()) <= threads

"""AsyncLLM gives what LLM gives, shares steps between tasks, and never makes the event loop wait for one."""

import asyncio
import gc
import inspect
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from nanovllm import LLM, AsyncLLM
from nanovllm.runtime.executor import Executor
from tests import scripted
from tests.support import assert_matches, engine, greedy, ids_of, random_prompts, run

OPTIONS = {"device": "cpu", "num_kvcache_blocks": 256}
PROMPTS = random_prompts(40, 20, 33)
pytestmark = pytest.mark.timeout(120)


def on_engine(folder, main, **options):
    """What `main(llm)` returns. It must leave no request behind."""

    async def checked():
        async with AsyncLLM(folder, **OPTIONS, **options) as llm:
            result = await main(llm)
            stats = await llm.stats()
            assert (stats["running"], stats["waiting"], stats["free_blocks"]) == (0, 0, stats["total_blocks"])
        return result

    return asyncio.run(checked())


@pytest.fixture
def gate(monkeypatch):
    """Steps wait until this event is set. Its `sizes` counts the requests of each step that has begun."""
    forward, gate = Executor.forward, threading.Event()
    gate.sizes = []

    def gated(self, plan):
        gate.sizes.append(len(plan.rows))
        assert gate.wait(60)
        forward(self, plan)

    monkeypatch.setattr(Executor, "forward", gated)
    return gate


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_it_has_every_method_of_llm_with_the_same_arguments():
    for name in (name for name in vars(LLM) if not name.startswith("_")):
        if callable(method := getattr(LLM, name)):
            assert inspect.signature(getattr(AsyncLLM, name)) == inspect.signature(method)
        else:
            assert isinstance(getattr(AsyncLLM, name), property)


def test_each_method_gives_what_llms_does(tmp_path, capsys):
    folder, ask, params = (
        scripted.save(tmp_path),
        [{"role": "user", "content": "hi"}],
        greedy(4, logprobs=None),
    )
    calls = {
        "generate": ([">", "1"], params), "chat": (ask, params), "stream": ([">", ask], params),
        "generate_iter": ([">", ask], params), "score": (">", "ab"), "choose": (">", ["x", "a"]),
        "generate_with_context": ("q", ["one", "two"], params),
    }  # fmt: skip

    def without_times(result):
        return result["outputs"] if isinstance(result, dict) else list(result)

    async def main(llm):
        results = []
        for name, args in calls.items():
            call = getattr(llm, name)(*args)
            results.append(await call if inspect.isawaitable(call) else [item async for item in call])
        return results

    results = on_engine(folder, main)
    assert "Generating" not in capsys.readouterr().err  # a thousand tasks must not draw a thousand bars
    with engine(folder) as llm:
        expected = [without_times(getattr(llm, name)(*args)) for name, args in calls.items()]
    assert list(map(without_times, results)) == expected


def test_tasks_share_steps_and_the_loop_runs_during_one(qwen3, gate):
    prompts = random_prompts(*[5] * 50)

    async def main(llm):
        first = asyncio.create_task(llm.generate([5], greedy()))
        await until(lambda: gate.sizes)
        num_threads = threading.active_count()
        tasks = [asyncio.create_task(llm.generate(prompt, greedy())) for prompt in prompts]
        with pytest.raises(ValueError, match="no tokens"):  # it is prepared after all of those
            await asyncio.create_task(llm.generate([[]]))
        assert gate.sizes == [1] and threading.active_count() <= num_threads
        gate.set()
        return [result["outputs"][0] for result in await asyncio.gather(*tasks, first)]

    outputs = on_engine(qwen3.folder, main)
    assert [output["prompt_token_ids"] for output in outputs] == [*prompts, [5]]
    assert_matches(qwen3.oracle, outputs)
    assert gate.sizes[1] == 51 and len(gate.sizes) == 9


def test_a_timeout_cancels_its_own_requests_alone(qwen3, gate):
    async def main(llm):
        other = asyncio.create_task(llm.generate(PROMPTS, greedy()))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(llm.generate(PROMPTS, greedy(900)), 0.2)
        gate.set()
        outputs = (await other)["outputs"]
        assert (await llm.stats())["generated_tokens"] == 3 * 8
        return outputs

    assert_matches(qwen3.oracle, on_engine(qwen3.folder, main))


@pytest.mark.parametrize("method", ["stream", "generate_iter"])
def test_leaving_a_loop_cancels_the_rest(qwen3, method):
    async def main(llm):
        async for _ in getattr(llm, method)(PROMPTS, [greedy(1), greedy(900), greedy(900)]):
            break
        while (stats := await llm.stats())["running"]:
            pass
        assert stats["generated_tokens"] < 1800

    on_engine(qwen3.folder, main)


def test_a_seed_gives_tasks_the_samples_of_the_same_calls_in_turn(qwen3):
    params = greedy(temperature=1)

    async def main(llm):
        return await asyncio.gather(*(llm.generate([5], params) for _ in range(20)))

    with engine(qwen3.folder, seed=3) as llm:
        expected = ids_of(run(llm, [[5]] * 20, params))
    assert [result["outputs"][0]["token_ids"] for result in on_engine(qwen3.folder, main, seed=3)] == expected


def test_a_call_copies_its_arguments_before_it_is_awaited(qwen3):
    async def main(llm):
        ids, params = [5, 6], greedy(1)
        calls = llm.generate(ids, sampling_params=params), llm.generate([ids], [params])
        ids.append(7)
        params.max_tokens = 2
        return [result["outputs"][0] for result in await asyncio.gather(*calls)]

    outputs = on_engine(qwen3.folder, main)
    assert [(each["prompt_token_ids"], len(each["token_ids"])) for each in outputs] == [([5, 6], 1)] * 2


def test_a_failed_step_raises_in_every_task_and_the_engine_goes_on(qwen3, gate, monkeypatch):
    async def main(llm):
        with monkeypatch.context() as patch:
            patch.setattr(Executor, "sample", lambda *_: 1 / 0)
            tasks = [llm.generate(prompt, greedy()) for prompt in PROMPTS]
            gate.set()
            errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert list(map(type, errors)) == [ZeroDivisionError] * 3
        await llm.sleep(level=2)
        await llm.wake_up()
        await llm.update_weights(qwen3.oracle.state_dict())
        return (await llm.generate(PROMPTS, greedy()))["outputs"]

    assert_matches(qwen3.oracle, on_engine(qwen3.folder, main))


def test_it_serves_one_event_loop_after_another_and_is_freed_when_dropped(qwen3):
    llm = AsyncLLM(qwen3.folder, **OPTIONS)
    weights = weakref.ref(llm._llm._client.executor.control.decoder.embedding)
    for _ in range(2):
        assert_matches(qwen3.oracle, asyncio.run(llm.generate(PROMPTS, greedy()))["outputs"])
    del llm
    gc.collect()
    assert weights() is None


def test_a_stream_does_not_wait_for_the_threads_that_tools_run_in(qwen3):
    async def main(llm):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        has_streamed = threading.Event()
        tool = asyncio.create_task(asyncio.to_thread(has_streamed.wait, 30))
        assert len([delta async for delta in llm.stream([5], greedy(3))]) == 3
        has_streamed.set()
        return await tool

    assert on_engine(qwen3.folder, main)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_use_it(qwen3):
    def work():
        assert len(asyncio.run(llm.generate([5], greedy(3)))["outputs"][0]["token_ids"]) == 3

    llm = AsyncLLM(qwen3.folder, **OPTIONS)
    work()
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0

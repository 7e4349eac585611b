"""What a server says is what the model says: on real weights, and in a crowd."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from benchmarks import serving as benchmark
from nanovllm import SamplingParams
from nanovllm.cli.load_client.sender import Target, run_load
from nanovllm.serving.apis.bodies import COMPLETIONS
from nanovllm.text.tokenizer import Tokenizer
from tests import scripted, support
from tests.serving.processes import CPU, count_lines, serving, talking_model, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's word on /v1/completions
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def client(smollm, tmp_path_factory):
    with serving(smollm, tmp_path_factory.mktemp("smollm")) as server, server.client() as client:
        yield client
        server.wait_until_idle()


@pytest.fixture(scope="module")
def oracle(smollm):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(smollm)


def test_a_chat_is_transformers_answer_and_its_history_is_cached(client, smollm, oracle):
    model, tokenizer = oracle
    messages = [{"role": "user", "content": f"Be brief.\n{QUESTION}"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    expected = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=8)[0, length:], skip_special_tokens=True
    )
    assert "Paris" in expected

    fields = {"model": client.models.list().data[0].id, "temperature": 0, "max_completion_tokens": 8}
    assert fields["model"] == smollm
    answer = client.chat.completions.create(messages=messages, **fields)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (expected, length)

    parts = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("Be brief.", QUESTION)]}
    ]
    with client.chat.completions.stream(
        messages=parts, stream_options={"include_usage": True}, **fields
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == (length - 1) // 16 * 16


def test_echo_gives_transformers_logprobs_and_every_byte(client, smollm, oracle):
    model, tokenizer = oracle
    text = "Tea 🍵 is hot"
    ids = tokenizer(text)["input_ids"]
    (choice,) = client.completions.create(
        model=smollm, prompt=ids, echo=True, logprobs=1, max_tokens=0
    ).choices
    expected = support.oracle_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
    assert choice.text == text
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=2e-3)
    raw = [
        bytes.fromhex(name[6:].replace("\\x", "")) if name.startswith("bytes:") else name.encode()
        for name in choice.logprobs.tokens
    ]
    assert b"".join(raw).decode() == text


def test_a_seed_repeats_samples_that_differ(client, smollm):
    def sample():
        answer = client.completions.create(model=smollm, prompt="Once", n=3, seed=7, max_tokens=5)
        return [choice.text for choice in answer.choices]

    assert len(set(first := sample())) == 3 and sample() == first


def test_200_clients_get_what_they_would_alone_while_others_leave_or_send_junk(tmp_path):
    model, rng = talking_model(tmp_path), random.Random(0)
    heads = support.random_prompts(40, 40, 40, vocab=scripted.VOCAB)
    tails = support.random_prompts(*(rng.randint(1, 30) for _ in range(114)), seed=1, vocab=scripted.VOCAB)
    prompts = [rng.choice(heads) + tail for tail in tails]
    fields = [
        {"seed": i, "temperature": i % 2, "max_tokens": rng.randint(1, 30), "stop": "a" if i % 3 else None}
        for i in range(len(prompts))
    ]
    with support.engine(model, enable_prefix_caching=False) as llm:
        alone = [support.run(llm, p, SamplingParams(**f))[0] for p, f in zip(prompts, fields)]
    bodies = [{"prompt": prompt, **each} for prompt, each in zip(prompts, fields)]

    async def endless(session, url, index):
        body = {"prompt": heads[index % 3], "max_tokens": 900, "ignore_eos": True, "stream": bool(index % 2)}
        async with session.post(url, json=body) as response:
            await response.read()

    async def leave(tasks):
        for task in tasks:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    async def junk(session, url):
        async with session.post(url, data=rng.randbytes(rng.randint(0, 200))) as response:
            assert response.status == 400

    async def plain(session, url, body):
        async with session.post(url, json=body) as response:
            (choice,) = (await response.json())["choices"]
            return choice["text"], choice["finish_reason"]

    async def crowd(server):
        target, url = Target(f"{server.url}/v1"), server.url + COMPLETIONS
        async with target.session() as session:
            with server.fault("gated"):  # so that no endless request ends before its client leaves
                # 50 are in the engine for certain when they leave. 16 more may not even have connected.
                leavers = [asyncio.create_task(endless(session, url, index)) for index in range(50)]
                await asyncio.to_thread(wait_for, lambda: count_lines(tmp_path / "submitted") == 50)
                leavers += [asyncio.create_task(endless(session, url, index)) for index in range(16)]
                stayers = asyncio.gather(
                    asyncio.gather(*(junk(session, url) for _ in range(20))),
                    run_load(target, bodies[:80], concurrency=80),
                    *(plain(session, url, body) for body in bodies[80:]),
                )
                rng.shuffle(leavers)
                for start in range(0, len(leavers), 6):
                    await asyncio.to_thread(server.permit_step)
                    await leave(leavers[start : start + 6])
            _, streamed, *answers = await stayers
        return [(result["response"], result["finish_reason"]) for result in streamed] + answers

    with serving(model, tmp_path, "--num-kvcache-blocks", 128) as server:
        assert asyncio.run(crowd(server)) == [(output["text"], output["finish_reason"]) for output in alone]
        server.wait_until_idle()
        metrics, ended = server.metrics(), "nanovllm_requests_total"
        assert 50 <= metrics[ended, "cancelled"] <= 66
        assert metrics[ended, "stop"] + metrics[ended, "length"] == len(bodies)
        assert "Traceback" not in server.log()


def test_text_does_not_depend_on_where_chunks_end(smollm, tmp_path):
    rng = random.Random(0)
    for tokenizer in Tokenizer(Path(smollm)), Tokenizer(scripted.save(tmp_path)):
        whole = tokenizer.encode(" big 😀中 world é")
        for _ in range(200):
            ids = [id_ for id_ in whole * 3 if rng.random() < 0.9]  # which breaks some characters
            each, chunked = (tokenizer.detokenizer(whole, SamplingParams()) for _ in range(2))
            while ids:
                chunk, ids = ids[: (size := rng.randint(0, 7))], ids[size:]
                for id_ in chunk:
                    each.push(id_)
                chunked.push_all(chunk)
                assert chunked.take() == each.take()


def test_the_serving_benchmark_runs_all_three_ways(tmp_path):
    support.tiny_model(tmp_path, "Qwen3", vocab_size=12_000)
    report = tmp_path / "report.json"
    benchmark.main(
        ["--model", str(tmp_path), "--size", "small", "--json", str(report), "--no-cache-aware", *CPU]
    )
    rows = json.loads(report.read_text())["rows"]
    assert [row["through"] for row in rows] == ["generate", "run-batch", "server"]
    assert rows[2]["of_generate"] == pytest.approx(rows[2]["output_tok_s"] / rows[0]["output_tok_s"])

"""Faults that inference engines are prone to, where a test needs a checkpoint or a process of its own."""

import json
import subprocess
import sys

import pytest
import torch

from nanovllm import SamplingParams
from nanovllm.cli import main
from nanovllm.serving.apis.bodies import CHAT
from tests import scripted
from tests.scripted import ids
from tests.serving.processes import CPU, ROOT, read_records, write_lines
from tests.support import assert_matches, engine, greedy, oracle_logprobs, random_prompts, run, tiny_model


def edit_json(path, **values):
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


def records_for(folder, bodies):
    """What run-batch answers, which is what the server would."""
    source, target = write_lines(folder / "in.jsonl", bodies), folder / "out.jsonl"
    main(["run-batch", str(folder), "-i", str(source), "-o", str(target), *CPU])
    return sorted(read_records(target), key=lambda record: int(record["custom_id"]))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_every_member_of_an_eos_list_stops(tmp_path, name):
    edit_json(scripted.save(tmp_path) / name, eos_token_id=ids("cd", "gh", "!"))
    prompts = [ids(">"), ids("cd"), ids("gh", "</s>")]
    with engine(tmp_path) as llm:
        stopped, ignored, barred = (
            run(llm, prompts, SamplingParams(temperature=0, max_tokens=3, **fields))
            for fields in ({}, {"ignore_eos": True}, {"min_tokens": 3})
        )
    assert [(output["token_ids"], output["text"], output["finish_reason"]) for output in stopped] == [
        (ids("ab", "cd"), "ab", "stop"),
        (ids("ef", "gh"), "ef", "stop"),
        (ids("▁again", "!"), " again", "stop"),
    ]
    for output, past, around in zip(stopped, ignored, barred):
        assert past["token_ids"][:2] == output["token_ids"] and past["finish_reason"] == "length"
        assert around["token_ids"] == output["token_ids"][:1] + ids(".", ".")


def test_a_served_chat_has_the_template_s_own_ids(tmp_path):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "prompt_logprobs": 0}
    (record,) = records_for(scripted.save(tmp_path), [body])
    bos, *others = record["response"]["body"]["choices"][0]["prompt_logprobs"]
    assert bos is None
    assert [int(id_) for entry in others for id_ in entry] == ids("user:", "▁", "hi\n>")


def test_without_a_template_chats_are_refused_and_completions_run(tmp_path):
    edit_json(scripted.save(tmp_path) / "tokenizer_config.json", chat_template=None)
    bodies = [{"url": CHAT, "messages": [{"role": "user", "content": "hi"}]}, {"prompt": ">"}]
    chat, completion = records_for(tmp_path, bodies)
    assert chat["error"]["code"] == "invalid_request" and "no chat template" in chat["error"]["message"]
    assert completion["response"]["body"]["choices"][0]["text"] == "abcdefgh"


def test_a_hopeless_token_gets_openai_s_least_logprob(tmp_path):
    oracle = tiny_model(tmp_path, "Llama").oracle
    oracle.lm_head.weight.mul_(1e6)
    oracle.save_pretrained(tmp_path)
    (prompt,) = random_prompts(2)
    assert oracle_logprobs(oracle, prompt)[0, prompt[1]] < -9999
    (record,) = records_for(tmp_path, [{"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}])
    scores = record["response"]["body"]["choices"][0]["logprobs"]
    assert scores["token_logprobs"] == [None, -9999]
    assert sorted(scores["top_logprobs"][1].values()) == [-9999, 0]


@pytest.mark.parametrize("mode", ["int8", "fp8_e4m3fn", "fp8_e5m2"])
def test_a_key_channel_offset_by_300_adds_no_drift_to_any_8_bit_cache(tmp_path, mode):
    # RoPE all but leaves the last pair of channels alone, so the offset hardly changes the attention.
    rope = {"rope_type": "default", "rope_theta": 1e6}
    oracle = tiny_model(tmp_path, "Qwen2", rope_parameters=rope).oracle
    (prompt,), drifts = random_prompts(200), []
    for offset in 0, 300:
        for layer in oracle.model.layers:
            layer.self_attn.k_proj.bias.view(2, -1)[:, 15] += offset
        oracle.save_pretrained(tmp_path)
        with engine(tmp_path, kv_cache_quant=mode, max_num_batched_tokens=32) as llm:
            (output,) = run(llm, prompt, greedy(0, prompt_logprobs=0))
        expected = oracle_logprobs(oracle, prompt)[range(len(prompt) - 1), prompt[1:]]
        drifts.append((torch.tensor(output["prompt_logprobs"][1:]) - expected).square().mean().sqrt())
    assert 0 < drifts[1] <= drifts[0]


@pytest.mark.timeout(180)
def test_two_ranks_start_again_straight_after_their_parent_is_killed(qwen3):
    script = (
        "import sys, nanovllm\n"
        "llm = nanovllm.LLM(sys.argv[1], device='cpu', num_kvcache_blocks=64, tensor_parallel_size=2)\n"
        "next(stream := llm.stream([5]))\n"
        "print('decoding', flush=True)\n"
        "sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, qwen3.folder], cwd=ROOT, **pipes) as parent:
        try:
            assert parent.stdout.readline() == b"decoding\n"
        finally:
            parent.kill()
    with engine(qwen3.folder, tensor_parallel_size=2) as llm:
        assert_matches(qwen3.oracle, run(llm, random_prompts(5, 20), greedy()))

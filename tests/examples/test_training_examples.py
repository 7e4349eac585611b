"""The examples of training loops, on tiny random models."""

import re
from argparse import Namespace

import peft
import pytest
import torch

import bench_training
from examples import grpo, trl_grpo
from tests import scripted
from tests.serving.processes import talking_model
from tests.support import VOCAB, engine, oracle_logprobs, random_prompts, tiny_model


@pytest.mark.parametrize("has_lora", [False, True])
def test_grpo_raises_the_reward(tmp_path, has_lora):
    model = tiny_model(tmp_path, "Llama").oracle.requires_grad_()
    if has_lora:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
            )
    prompts = iter(random_prompts(*[3, 7] * 100))

    def share_of_low_ids(output):
        return sum(3 <= id_ < VOCAB // 4 for id_ in output["token_ids"]) / 4

    args = Namespace(steps=40, prompts=2, group=8, max_tokens=4, lr=3e-2 if has_lora else 1e-2)
    with engine(tmp_path, seed=0) as llm:
        rewards, gaps = zip(*grpo.train(model, llm, lambda: ("", next(prompts), share_of_low_ids), args))
    # Training magnifies rounding, so each torch and CPU takes a path of its own. Any should end near 1.
    assert sum(rewards[:3]) / 3 < 0.5 and sum(rewards[-10:]) / 10 > 0.6
    assert max(gaps) < 1e-4  # so every step sampled from the trainer's weights of that step


def test_the_reward_for_a_sum():
    tokenizer = Namespace(apply_chat_template=lambda messages, **_: messages[0]["content"])
    question, _, reward = grpo.addition(tokenizer, grpo.random.Random(0))
    total = sum(map(int, re.findall(r"\d+", question)))
    replies = [
        (f"It is {total}.", "stop"),
        (f"{total}", "length"),
        (f"{total} + 1", "stop"),
        (f"0.{total}", "stop"),
    ]
    assert [reward({"text": text, "finish_reason": reason}) for text, reason in replies] == [1, 0, 0, 0]


def test_grpo_from_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    flags = "--steps 2 --prompts 2 --group 2 --max-tokens 3 --lora-rank 2"
    grpo.main(f"--model {talking_model(tmp_path)} {flags}".split())
    assert re.findall(r"step +(\d) +reward [01]\.\d+ .* gap 0\.0000", capsys.readouterr().out) == ["1", "2"]


@pytest.mark.parametrize("prompt", ["hello", [{"role": "user", "content": "hello"}]])
def test_the_rollout_for_trl_samples_from_the_trainer(tmp_path, prompt):
    with engine(talking_model(tmp_path), logprobs_mode="processed_logprobs") as llm:
        model = tiny_model(tmp_path / "new", "Llama", seed=1, vocab_size=scripted.VOCAB).oracle
        args = Namespace(
            temperature=0.7, top_p=1, top_k=None, max_completion_length=5, chat_template_kwargs=None
        )
        result = trl_grpo.make_rollout_func(llm)([prompt] * 3, Namespace(model=model, args=args))
        assert llm.is_sleeping and len(result["logprobs"]) == 3
    for ids, reply, logprobs in zip(result["prompt_ids"], result["completion_ids"], result["logprobs"]):
        expected = (oracle_logprobs(model, ids + reply)[len(ids) - 1 : -1] / 0.7).log_softmax(-1)
        assert logprobs == pytest.approx(expected[range(len(reply)), reply].tolist(), abs=1e-3)


def test_the_benchmark_reports_both_levels(qwen3, capsys):
    flags = "--runs 2 --device cpu --num-kvcache-blocks 64 --lora-rank 2"
    bench_training.main(f"--model {qwen3.folder} {flags}".split())
    assert re.findall(r"blocks +(\S+) +\S+ +(\S+)", capsys.readouterr().out) == [("64.000", "64.000")] * 2

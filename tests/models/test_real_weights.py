"""SmolLM2-135M-Instruct in fp32 on the CPU, against transformers."""

import pytest
import torch

from nanovllm import SamplingParams
from tests.support import assert_matches, engine, greedy

QUESTIONS = ["What is the capital of France?", "Name three animals.", "Say 'naïve café 😀' again."]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def oracle(smollm):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)


def test_chats_match_transformers_cold_and_warm(smollm, oracle):
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    with engine(smollm) as llm:
        cold, warm = (llm.chat(CHATS, params, use_tqdm=False)["outputs"] for _ in range(2))
        tokenizer = llm.tokenizer
        with pytest.raises(ValueError, match="prompt 0: it has no tokens"):
            llm.generate("")
    assert_matches(oracle, cold + warm)
    assert (cold[0]["text"], cold[0]["finish_reason"]) == ("The capital of France is Paris.", "stop")
    for chat, output in zip(CHATS, warm):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert (output["prompt_token_ids"], output["num_cached_tokens"]) == (prompt, 32)
        assert output["text"] == tokenizer.decode(output["token_ids"], skip_special_tokens=True)


def test_preempted_and_chunked_text_matches_transformers(smollm, oracle):
    with engine(smollm, kvcache_block_size=4, num_kvcache_blocks=9, max_num_batched_tokens=7) as llm:
        outputs = llm.generate(QUESTIONS, greedy(14), use_tqdm=False)["outputs"]
        assert llm.stats()["preemptions"] > 0
        assert [output["prompt_token_ids"] for output in outputs] == llm.tokenizer(QUESTIONS)["input_ids"]
    assert_matches(oracle, outputs)

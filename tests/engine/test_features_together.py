"""Random traffic with constraints, drafts, weight updates and cancelling in a small KV cache.

Every token is compared with transformers, for dense, recurrent and 4-bit models.
"""

import random
import re
from collections import Counter
from dataclasses import dataclass, field

import pytest

from nanovllm import SamplingParams
from tests.models.hybrid_models import tiny_hybrid
from tests.models.test_int4 import packed
from tests.support import engine, oracle_logprobs, random_prompts, tiny_model
from tests.text.tool_models import save_tokenizer

PATTERN = r"[a-c]{3,12}-\d{2}"
SMALL = {"kvcache_block_size": 4, "num_kvcache_blocks": 27, "max_num_batched_tokens": 24, "max_num_seqs": 6}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}


def versions_of(kind, folder):
    """The weights that the engine switches between. 4-bit weights take no update, so they have one."""
    end = save_tokenizer(folder / "0").token_to_id("<end>")
    save_tokenizer(folder / "1")
    if kind == "recurrent":
        return [tiny_hybrid(folder / str(seed), moe=True, seed=seed, eos_token_id=end) for seed in (0, 1)]
    models = [tiny_model(folder / str(seed), "Llama", seed, eos_token_id=end) for seed in (0, 1)]
    return [packed(models[0], folder / "packed", "awq")] if kind == "4-bit" else models


def random_params(rng):
    fields = {"temperature": rng.choice([0, 0, 0.8]), "max_tokens": rng.randint(16, 40), "logprobs": 0}
    rule = rng.choice([{}, {"allowed_token_ids": [40, 41, 42]}, {"structured_outputs": {"regex": PATTERN}}])
    return SamplingParams(seed=rng.randrange(100), **fields, **rule)


@dataclass
class Call:
    """One stream. A token may have been sampled under any weights that were in use since it began."""

    prompt: list
    params: SamplingParams
    deltas: object
    oracles: list
    text: str = ""
    generated: list = field(default_factory=list)

    def check(self, delta):
        for token_id, logprob in zip(delta["token_ids"], delta["logprobs"], strict=True):
            rows = [oracle_logprobs(oracle, self.prompt + self.generated)[-1] for oracle in self.oracles]
            row = min(rows, key=lambda row: abs(row[token_id] - logprob))
            assert abs(row[token_id] - logprob) < 2e-3
            allowed = self.params.allowed_token_ids or range(len(row))
            assert token_id in allowed
            if self.params.temperature == 0 and not self.params.structured_outputs:
                assert row[token_id] > row[allowed].max() - 1e-4
            self.generated.append(token_id)
        self.text += delta["text"]
        if delta["finish_reason"] and self.params.structured_outputs:
            assert delta["finish_reason"] == "stop" and re.fullmatch(PATTERN, self.text)


@pytest.mark.parametrize(
    ("kind", "drafter"),
    [
        ("dense", "ngram"),
        ("dense", "model"),
        ("recurrent", None),
        ("recurrent", "ngram"),
        ("4-bit", "ngram"),
    ],
)
def test_random_traffic(tmp_path, kind, drafter):
    rng, versions, seen = random.Random(0), versions_of(kind, tmp_path), Counter()
    drafts = {"ngram": NGRAMS, "model": {**NGRAMS, "method": "draft_model", "model": tmp_path / "0"}}
    options = {
        "speculative_config": drafts.get(drafter),
        "num_state_copies": 4 if kind == "recurrent" else None,
    }
    prefixes, calls, current = random_prompts(9, 17), [], versions[0]
    with engine(current.folder, **SMALL, **options) as llm:
        for _ in range(700):
            chance = rng.random()
            if len(calls) < 6:
                prompt = rng.choice(prefixes) + random_prompts(rng.randint(1, 9), seed=rng.random())[0]
                params = random_params(rng)
                calls.append(Call(prompt, params, llm.stream(prompt, params), [current.oracle]))
            elif chance < 0.02:
                calls.pop(rng.randrange(len(calls))).deltas.close()
                seen["cancelled"] += 1
            elif chance < 0.03 and len(versions) > 1:
                current = next(each for each in versions if each is not current)
                before = llm.stats()["preemptions"]
                llm.update_weights(current.oracle.named_parameters())
                seen["preempted by an update"] += llm.stats()["preemptions"] - before
                for call in calls:
                    call.oracles = [each.oracle for each in versions]
            else:
                call = rng.choice(calls)
                call.check(delta := next(call.deltas))
                if delta["finish_reason"]:
                    calls.remove(call)
                    seen["finished"] += 1
        for call in calls:
            call.deltas.close()
        stats = llm.stats()
        assert seen["finished"] > 5 and seen["cancelled"] and stats["cached_prompt_tokens"]
        assert stats["preemptions"] > seen["preempted by an update"]
        assert bool(stats["accepted_tokens"]) == bool(drafter)

        # If a row or a state had leaked, these could not all run at once.
        params = SamplingParams(max_tokens=3, ignore_eos=True)
        order = [delta["index"] for delta in llm.stream([[5]] * SMALL["max_num_seqs"], params)]
        first_to_end = min(i for i, index in enumerate(order) if order[: i + 1].count(index) == 3)
        assert len(set(order[:first_to_end])) == SMALL["max_num_seqs"]

"""Drafts on Qwen3.5: from its own head, from n-grams and from a smaller recurrent model."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import bench_speculation
from nanovllm import LLM, SamplingParams
from nanovllm.cli import main
from nanovllm.engine.drafts.policy import Policy
from nanovllm.models.drafter import Drafter, in_4_bits
from nanovllm.ops.types import Weight
from tests.engine.test_speculation import assert_same
from tests.models.head_models import head_oracle, sentences, tiny_with_head, trained_with_head
from tests.models.packing import pack_folder
from tests.runtime.test_graphs import graphed, poison
from tests.support import assert_matches, engine, greedy, ids_of, is_older, random_prompts, run

MTP = {"method": "mtp", "adaptive": False}
TWO_TOKENS = {"logit_bias": {7: 30.0, 8: 30.0}}  # then even a random head is often right
SMALL = {"kvcache_block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 24, "num_state_copies": 12}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_with_head(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return trained_with_head(tmp_path_factory.mktemp("trained"))


@pytest.mark.skipif(is_older("transformers", "5.27"), reason="its MtpModel cannot read Qwen3.5's head")
@pytest.mark.parametrize("moe", [False, True], ids=["dense", "experts"])
def test_the_heads_logits_equal_transformers(dense, moe, tmp_path, monkeypatch):
    """After a prompt in chunks, after accepted and rejected drafts, and on a prefix from the cache.

    The second prompt leaves the first at a block's edge, and the third continues the first reply.
    """
    model, passes = tiny_with_head(tmp_path, moe=True) if moe else dense, []
    with engine(model.folder, speculative_config=MTP, **SMALL) as llm:
        runner = llm._client.executor.control.runtime.runner
        table, sample = runner.drafts.table, runner._sampler.sample

        def recording(logits, sampling, needs, out):
            if out is not runner._sampled:
                row, column, length, _ = table.samples[:, 0].tolist()
                ids = (
                    table.slot_ids[runner._requests.device_block_tables[row - 1]].flatten()[:length].tolist()
                )
                passes.append((ids, column - 1, logits[0].clone()))
            sample(logits, sampling, needs, out)

        monkeypatch.setattr(runner._sampler, "sample", recording)
        (prompt,) = random_prompts(33)
        (first,) = run(llm, [prompt], greedy(20, **TWO_TOKENS))
        others = [[*prompt[:28], 5, 6], prompt + first["token_ids"] + [9]]
        cached = [run(llm, [each], greedy(7, **TWO_TOKENS))[0]["num_cached_tokens"] for each in others]
        assert cached[0] == 24 and cached[1] >= 44
        assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]
    # Passes that would go beyond a request's `max_tokens` all run at its last position, and mean nothing.
    checked = [each for each in passes if len(each[0]) not in (33 + 20, 30 + 7, 54 + 7)]
    assert len(checked) > 25
    oracle = head_oracle(model.folder)
    for ids, depth, logits in checked[:: 1 + moe]:
        torch.testing.assert_close(logits, oracle(ids, depth), atol=2e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu-tiled", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_trained_head_gives_over_two_tokens_a_round(trained, device):
    prompts = sentences(4, 9, torch.Generator().manual_seed(5)).tolist()
    params = [greedy(40), *(SamplingParams(seed=i, max_tokens=40, ignore_eos=True) for i in range(3))]
    with engine(trained.folder) as llm:
        expected = run(llm, prompts, params)
    with graphed(
        trained.folder, device, speculative_config=MTP, max_num_seqs=4, max_num_batched_tokens=64
    ) as llm:
        poison(llm)
        outputs, stats = run(llm, prompts, params), llm.stats()
    assert ids_of(outputs) == ids_of(expected)
    assert_matches(trained.oracle, outputs[:1])
    assert stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["generated_tokens"] / (stats["generated_tokens"] - stats["accepted_tokens"]) > 2


def two_turns(llm):
    settings = [{"temperature": 0, "logprobs": 1}, {"presence_penalty": 0.5}, {"min_tokens": 9}, {"n": 2}]
    params = [
        SamplingParams(seed=i, max_tokens=22, stop_token_ids=[8] * (i == 2), **TWO_TOKENS, **each)
        for i, each in enumerate(settings)
    ]
    first = run(llm, random_prompts(1, 30, 6, 13), params)
    return first + run(llm, [each["prompt_token_ids"] + each["token_ids"] for each in first[:4]], params)


@pytest.fixture(scope="module")
def expected(dense):
    with engine(dense.folder, **SMALL) as llm:
        return two_turns(llm)


@pytest.mark.parametrize("device", ["cpu-plain", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["mtp", "ngram", "draft_model"])
def test_drafts_on_a_state_with_preemption_and_reuse(dense, expected, method, device, monkeypatch):
    """Drafts also come and go, for one step or for several."""
    rng, counts = random.Random(0), Policy.counts
    monkeypatch.setattr(Policy, "counts", lambda *args: [rng.randint(0, n) for n in counts(*args)])
    config = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    config |= {"model": dense.folder} if method == "draft_model" else {}
    with graphed(dense.folder, device, speculative_config=config, num_kvcache_blocks=26, **SMALL) as llm:
        assert_same(two_turns(llm), expected)
        stats = llm.stats()
    assert stats["preemptions"] and stats["cached_prompt_tokens"] and stats["accepted_tokens"] > 20
    if method == "draft_model":  # it drafts for itself, so only a wrong state could make a draft wrong
        assert stats["accepted_tokens"] == stats["drafted_tokens"]


def test_an_update_may_hold_the_head_or_leave_it(trained):
    prompts = sentences(2, 9, torch.Generator().manual_seed(5)).tolist()
    with engine(trained.folder, speculative_config=MTP, quantization="fp8", kv_cache_quant="int8") as llm:
        first, accepted = run(llm, prompts, greedy(12)), llm.stats()["accepted_tokens"]
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(trained.oracle)
        assert run(llm, prompts, greedy(12)) == first and llm.stats()["accepted_tokens"] == 2 * accepted > 20
        llm.update_weights({name: 0 * tensor for name, tensor in trained.head_tensors().items()})
        assert ids_of(run(llm, prompts, greedy(12))) == ids_of(first)
        assert llm.stats()["accepted_tokens"] < 2.2 * accepted
        llm.update_weights(trained.folder)
        assert run(llm, prompts, greedy(12)) == first and llm.stats()["accepted_tokens"] >= 3 * accepted


@pytest.mark.parametrize("skip", [(), ("mtp.",)], ids=["packed", "left in 16 bits"])
def test_the_head_of_a_4_bit_checkpoint(trained, skip, tmp_path):
    """Its config does not say that the head was left out. The tensors decide."""
    pack_folder(trained.folder, tmp_path, "awq", skip=skip)
    prompts = sentences(2, 9, torch.Generator().manual_seed(5)).tolist()
    with engine(tmp_path) as plain, engine(tmp_path, speculative_config=MTP) as llm:
        assert_same(run(llm, prompts, greedy(12)), run(plain, prompts, greedy(12)))
        assert llm.stats()["accepted_tokens"] > 10


def test_the_cheap_copy_of_lm_head_follows_an_update(dense):
    old, new = torch.randn(2, 50, 256, generator=torch.Generator().manual_seed(0))
    with engine(dense.folder, speculative_config=MTP) as llm:
        decoder = llm._client.executor.control.decoder
    own = replace(decoder.drafter.decoder, lm_head=in_4_bits(old))
    assert (own.lm_head.values(torch.float32) - old).std() < 0.11
    Drafter(3, own, decoder.drafter.head).follow_update(replace(decoder, lm_head=Weight(new)))
    assert (own.lm_head.values(torch.float32) - new).std() < 0.11


def test_the_heads_file_is_needed_only_when_it_is_asked_for(dense, llama, tmp_path, capsys):
    folder = shutil.copytree(dense.folder, tmp_path / "shards")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: "head.safetensors" if name.startswith("mtp.") else "body.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in "body.safetensors", "head.safetensors":
        with pytest.raises(FileNotFoundError, match=file):
            LLM(folder, speculative_config=MTP)
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
        LLM(folder, device="cpu", num_kvcache_blocks=8).close()
    LLM(folder, device="cpu", num_kvcache_blocks=8, speculative_config=MTP).close()

    dense.oracle.save_pretrained(tmp_path / "fine-tuned")  # transformers drops the head
    with pytest.raises(ValueError, match=r"'mtp' needs a head, but .*fine-tuned has none"):
        LLM(tmp_path / "fine-tuned", speculative_config=MTP)
    flags = ["--dry-run", "--card-memory", "8", "--speculative-config", json.dumps(MTP)]
    assert main(["serve", str(folder), *flags]) == 0 and "draft head" in capsys.readouterr().out
    assert main(["serve", str(llama.folder), *flags]) == 2 and "has none" in capsys.readouterr().err


def test_the_benchmark_times_a_round_on_random_weights(dense, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.workloads.VOCAB_SIZE", 200)
    monkeypatch.setattr("benchmarks.report.try_chart", lambda *arguments: None)
    flags = ["--model", dense.folder, "--device", "cpu", "--load-format", "dummy", "--json", tmp_path / "r"]
    bench_speculation.main(list(map(str, [*flags, "--runs", 1, "--speculative-config", json.dumps(MTP)])))
    (row,) = json.loads((tmp_path / "r").read_text())["rows"]
    assert row["case"].startswith("random weights") and row["drafted_tokens"] > row["output_tokens"]
    assert row["speedup"] == pytest.approx(row["tokens_per_step"] / row["round_cost"])

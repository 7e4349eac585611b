"""With speculation, every output is that of plain decoding."""

import argparse
import json
import re
import shutil
from itertools import islice

import pytest
import torch

import bench_speculation
from nanovllm import LLM, SamplingParams
from nanovllm.cli import main
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.flags import add_engine_flags, engine_options
from nanovllm.runtime.memory import DryRun
from nanovllm.start import start
from tests import scripted, support
from tests.runtime.test_batch_invariant import MOE, bits, mixed_requests
from tests.runtime.test_graphs import graphed
from tests.scripted import ID, byte_ids
from tests.support import assert_matches, engine, greedy, ids_of, random_prompts, run

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
PROMPTS = ["abcabcabc", "one two one two one", "x", "a longer prompt, which fills several small blocks"]
FEW_IDS = [*byte_ids("abc"), ID["</s>"]]
SETTINGS = [
    {"temperature": 0, "logprobs": 3, "prompt_logprobs": 1},
    {"temperature": 0.7, "n": 2},
    {"top_k": 3, "top_p": 0.9, "min_p": 0.05, "logprobs": 0},
    {"temperature": 0.3, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"logit_bias": dict.fromkeys(FEW_IDS, 8.0), "min_tokens": 9},
    {"allowed_token_ids": FEW_IDS[:3], "stop": ["abc", "cca"]},
    {"allowed_token_ids": FEW_IDS, "bad_words": ["aa", "bcb"], "min_tokens": 12},
    {"structured_outputs": {"regex": "(ab|abc|ca){4,9}!"}, "logprobs": 1},
    {"structured_outputs": {"json": {"type": "array", "items": {"enum": [True, "ab"]}, "minItems": 4}}},
    {"structured_outputs": {"regex": "abababay"}, "bad_words": ["y"]},  # it fails, after some tokens
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A random model with a tokenizer, and a draft model that is nearly the same."""
    script = scripted.save(tmp_path_factory.mktemp("script"))
    main, draft = tmp_path_factory.mktemp("main"), tmp_path_factory.mktemp("draft")
    oracle = support.tiny_model(main, "Llama", vocab_size=len(scripted.TOKENS)).oracle
    head = oracle.lm_head.weight
    head += 0.03 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    oracle.save_pretrained(draft)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(script / name, main)
        shutil.copy(script / name, draft)
    return main, draft


def every_setting(llm):
    params = [SamplingParams(seed=i, max_tokens=21 + i, **each) for i, each in enumerate(SETTINGS)]
    return run(llm, [PROMPTS[i % len(PROMPTS)] for i in range(len(params))], params)


@pytest.fixture(scope="module")
def expected(models):
    with engine(models[0]) as llm:
        return every_setting(llm)


def assert_same(actual, expected):
    """Equal, except for rounding, and for what a preemption does to the prefix cache."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected.keys() - {"num_cached_tokens"}:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    else:
        assert actual == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected)


TIGHT = {"num_kvcache_blocks": 24, "kvcache_block_size": 4, "max_num_batched_tokens": 32}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ngram", {}),
        ("ngram", TIGHT),
        ("model", {"max_num_seqs": 3}),
        ("model", TIGHT),
        ("model", {"tensor_parallel_size": 2}),
        pytest.param("model", {"device": "cuda", "max_num_seqs": 3, **TIGHT}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_outputs_equal_plain_decoding(models, expected, method, options):
    config = NGRAM if method == "ngram" else {**NGRAM, "method": "draft_model", "model": models[1]}
    if options == {"max_num_seqs": 3}:  # the draft model has room for only some of the requests
        config["num_kvcache_blocks"] = 6
    with engine(models[0], speculative_config=config, **options) as llm:
        assert_same(every_setting(llm), expected)
        stats = llm.stats()
    assert 10 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["generated_tokens"] == sum(map(len, ids_of(expected)))
    assert {output["finish_reason"] for output in expected} == {"stop", "length", "error"}
    assert bool(stats["preemptions"]) == (options is TIGHT) or "device" in options


@pytest.fixture(scope="module")
def own_drafter(models):
    """The model drafts for itself, so every draft is right."""
    config = {"model": models[0], "num_speculative_tokens": 5, "adaptive": False}
    with engine(models[0], max_model_len=48, kvcache_block_size=4, speculative_config=config) as llm:
        yield llm


def test_a_draft_model_samples_with_the_same_noise_and_settings(own_drafter):
    before = own_drafter.stats()
    params = [SamplingParams(seed=i, max_tokens=30, **each) for i, each in enumerate(SETTINGS[:5])]
    run(own_drafter, PROMPTS[:1] * 5, params)
    drafted, accepted = (
        own_drafter.stats()[key] - before[key] for key in ("drafted_tokens", "accepted_tokens")
    )
    assert drafted == accepted > 80


@pytest.mark.parametrize(
    "form", [{"regex": "(ab|abc){6}"}, {"grammar": 'start: word "cab"\nword[max_tokens=9]: /[ab]+/'}], ids=str
)
def test_a_grammar_and_a_thinking_budget_are_rolled_back(models, own_drafter, form):
    """Drafts cross the end of the reasoning. The second grammar's matcher cannot roll back."""
    bias = dict.fromkeys(byte_ids("ab"), 20.0)
    params = [
        SamplingParams(
            seed=n, max_tokens=40, logit_bias=bias, structured_outputs=form, thinking_token_budget=n
        )
        for n in range(8)
    ]
    before = own_drafter.stats()["accepted_tokens"]
    with engine(models[0], max_model_len=48) as plain:
        expected = run(plain, ["<think>"] * 8, params)
    assert all("</think>" in output["text"] and output["finish_reason"] == "stop" for output in expected)
    assert_same(run(own_drafter, ["<think>"] * 8, params), expected)
    assert own_drafter.stats()["accepted_tokens"] > before + 30


def test_every_end_may_fall_inside_a_draft(models, own_drafter):
    def params(**values):
        return SamplingParams(**{"seed": 1, "max_tokens": None, "ignore_eos": True, **values})

    with engine(models[0], max_model_len=48) as plain:
        (whole,) = run(plain, "ab", params())
        assert len(whole["prompt_token_ids"] + whole["token_ids"]) == 48
        endings = [params(), *(params(max_tokens=count) for count in range(1, 10))]
        endings += [params(stop_token_ids=[id_]) for id_ in whole["token_ids"][2:10]]
        for each in endings:
            assert_same(run(own_drafter, "ab", each), run(plain, "ab", each))
        streams = [list(llm.stream("ab", params(logprobs=1))) for llm in (own_drafter, plain)]
        assert_same(*streams)


def test_a_reply_is_cached_without_its_rejected_tokens(qwen3, llama):
    config = {"model": llama.folder, "num_speculative_tokens": 5, "adaptive": False}
    with engine(qwen3.folder, kvcache_block_size=2, speculative_config=config) as llm:
        (first,) = run(llm, random_prompts(5), greedy(20))
        (second,) = run(llm, [first["prompt_token_ids"] + first["token_ids"] + [7]], greedy())
        assert llm.stats()["drafted_tokens"] > 60 and second["num_cached_tokens"] == 24
    assert_matches(qwen3.oracle, [first, second])


@pytest.mark.parametrize("device", ["cpu-tiled", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_verification_runs_in_graphs(qwen3, device, monkeypatch):
    config = {"model": qwen3.folder, "num_speculative_tokens": 9, "adaptive": False}
    (system,) = random_prompts(300)
    prompts = [system + tail for tail in random_prompts(3, 20, 9, seed=1)]
    with graphed(
        qwen3.folder, device, max_num_seqs=3, max_num_batched_tokens=64, speculative_config=config
    ) as llm:
        graphs, fitted = llm._client.executor.control.runtime.launcher.graphs, []
        forward = graphs.forward
        monkeypatch.setattr(graphs, "forward", lambda *args: fitted.append(forward(*args)) or fitted[-1])
        assert_matches(qwen3.oracle, run(llm, prompts, greedy(40)) + run(llm, prompts[:1], greedy(40)))
        assert llm.stats()["accepted_tokens"] > 120 and None not in fitted


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Qwen3", {"kv_cache_quant": "int8"}),
        ("Qwen3Moe", {"dtype": "bfloat16"}),
        pytest.param("Qwen3", {"dtype": "bfloat16", "device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_batch_invariance_keeps_every_bit(family, options, tmp_path):
    support.tiny_model(tmp_path, family, **MOE if family == "Qwen3Moe" else {})
    options = {"batch_invariant": True, "max_num_seqs": 4, "max_num_batched_tokens": 32, **options}
    prompts, params = mixed_requests(8, 40, 48, support.VOCAB)
    with engine(tmp_path, **options) as llm:
        expected = run(llm, prompts, params)
    config = {"model": tmp_path, "adaptive": False}
    with engine(tmp_path, speculative_config=config, **options) as llm:
        assert bits(run(llm, prompts, params)) == bits(expected)
        assert llm.stats()["accepted_tokens"] > 100


def test_a_stream_goes_on_after_a_sleep(own_drafter):
    """The draft model wakes with an empty cache, so a draft from its old blocks would be wrong."""
    params = SamplingParams(seed=3, max_tokens=40, ignore_eos=True)
    (whole,), before = run(own_drafter, "ab", params), own_drafter.stats()
    stream = own_drafter.stream("ab", params)
    deltas = list(islice(stream, 15))
    own_drafter.sleep()
    own_drafter.wake_up()
    assert "".join(delta["text"] for delta in [*deltas, *stream]) == whole["text"]
    drafted, accepted = (own_drafter.stats()[k] - before[k] for k in ("drafted_tokens", "accepted_tokens"))
    assert drafted == accepted > 20


def test_a_real_model_that_copies_text(smollm):
    chat = [
        {"role": "user", "content": "Repeat this: The ferry drifted four miles and came to rest in a field."}
    ]
    outputs = []
    for config in None, {"method": "ngram"}:
        with engine(smollm, speculative_config=config) as llm:
            outputs.append(llm.chat(chat, greedy(14), use_tqdm=False)["outputs"])
            accepted = llm.stats()["accepted_tokens"]
    assert_same(*outputs)
    assert accepted >= 4


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("ngram", "must be a dict"),
        ({}, "method must be one of"),
        ({"method": "eagle"}, "method must be one of 'ngram', 'draft_model', 'mtp', not 'eagle'"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be at least 1"),
        ({"method": "ngram", "num_speculative_tokens": 2.5}, "num_speculative_tokens must be an integer"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_max must be at"),
        ({"method": "ngram", "model": "x"}, "not 'model'"),
        ({"method": "ngram", "adaptive": "no"}, "adaptive must be True or False"),
        ({"method": "draft_model"}, "model must be a folder"),
        ({"method": "mtp", "model": "x"}, "not 'model'"),
    ],
)
def test_bad_settings_are_refused(config, cause):
    with pytest.raises(ValueError, match=f"speculative_config.*{cause}"):
        LLM("unused", speculative_config=config)


def test_another_vocabulary_is_refused(models, llama, tmp_path):
    with pytest.raises(ValueError, match="speculative_config's model: its vocabulary has 311 tokens"):
        LLM(models[0], speculative_config={"model": llama.folder})
    other = shutil.copytree(models[1], tmp_path / "other")
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text("utf-8").replace('"gh"', '"hg"'), "utf-8"
    )
    with pytest.raises(ValueError, match="has another vocabulary"):
        LLM(models[0], speculative_config={"model": other})


@pytest.mark.gpu
def test_the_draft_model_is_inside_the_memory_budget(qwen3):
    budget, total = 3 << 30, torch.cuda.mem_get_info()[1]
    options = {"gpu_memory_utilization": budget / total, "max_num_seqs": 3, "max_num_batched_tokens": 64}
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    config = {"model": qwen3.folder}
    with LLM(qwen3.folder, dtype="float32", speculative_config=config, **options) as llm:
        run(llm, random_prompts(100), greedy())
        assert 0.8 * budget < torch.cuda.memory_reserved() - before <= budget


def test_a_dry_run_checks_and_counts_the_draft_model(models, llama, capsys):
    def dry_run(draft, blocks=10):
        config = json.dumps({"model": str(draft), "num_kvcache_blocks": blocks})
        return main(["serve", str(models[0]), "--dry-run", "--device", "cpu", "--speculative-config", config])

    with engine(models[1]) as llm:
        size = llm.stats()["weight_bytes"]
    assert dry_run(models[1]) == 0
    assert re.search(f"draft model .*{size:,} bytes of the weights, and 160 tokens", capsys.readouterr().out)
    assert dry_run(llama.folder) == 2 and "vocabulary" in capsys.readouterr().err
    assert dry_run(models[1], 10**8) == 1 and "config.num_kvcache_blocks" in capsys.readouterr().out


def test_a_draft_model_takes_a_tenth_of_the_cache_and_is_priced_by_its_weights(tmp_path):
    """Qwen3-0.6B beside Qwen3-8B, on a card of 80 GB."""
    common = {"architectures": ["Qwen3ForCausalLM"], "vocab_size": 151_936, "max_position_embeddings": 40_960}
    common |= {"head_dim": 128, "num_key_value_heads": 8}
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    for name, sizes in ("main", (4096, 12_288, 32, 36)), ("draft", (1024, 3072, 16, 28)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(common | dict(zip(keys, sizes))))
    plain, paired = (
        start(EngineConfig(tmp_path / "main", speculative_config=config), DryRun(80))
        for config in (None, {"model": tmp_path / "draft"})
    )
    assert paired.stats()["kv_bytes_per_token"] == plain.stats()["kv_bytes_per_token"]
    assert 0.85 < paired.stats()["total_blocks"] / plain.stats()["total_blocks"] < 0.9
    assert paired.assembly._drafts.pass_cost.dense_bytes == pytest.approx(2 * 0.6e9, rel=0.01)


def test_the_flag_takes_json(capsys):
    add_engine_flags(parser := argparse.ArgumentParser())
    assert engine_options(parser.parse_args(["--speculative-config", json.dumps(NGRAM)])) == {
        "speculative_config": NGRAM
    }
    with pytest.raises(SystemExit):
        parser.parse_args(["--speculative-config", "{method: ngram}"])
    assert "not valid JSON" in capsys.readouterr().err


def test_the_benchmark_on_own_prompts(models, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.workloads.VOCAB_SIZE", 200)
    monkeypatch.setattr("benchmarks.report.try_chart", lambda *arguments: None)

    def rows(*flags):
        config = json.dumps({"model": str(models[0]), "adaptive": False})
        common = [
            "--model",
            models[0],
            "--device",
            "cpu",
            "--speculative-config",
            config,
            "--runs=1",
            "--json",
            tmp_path / "r",
        ]
        bench_speculation.main(list(map(str, [*common, *flags])))
        return json.loads((tmp_path / "r").read_text())["rows"]

    (tmp_path / "p.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "ab"}\r\n\r\n{"prompt": "cd"}\r\n')
    (row,) = rows("--prompts", tmp_path / "p.jsonl", "--max-tokens", 12)
    assert (row["requests"], row["acceptance"], row["same_outputs"]) == (2, 1, 1)
    assert row["tokens_per_step"] == 12 / 3  # the prefill, one decode, and one step of ten tokens

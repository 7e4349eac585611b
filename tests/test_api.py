"""What LLM takes and what it gives back."""

import itertools
import json
import random
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from nanovllm import LLM
from nanovllm.llm import MIN_WINDOW
from nanovllm.options.engine_config import EngineConfig
from tests.support import VOCAB, assert_matches, engine, greedy, ids_of, random_prompts, run


@pytest.fixture
def llm(qwen3):
    with engine(qwen3.folder) as llm:
        yield llm


def test_the_result_is_json_with_ordered_timings(llm):
    params = [
        greedy(3, n=2, logprobs=2, prompt_logprobs=1),
        greedy(),
        greedy(0, prompt_logprobs=0),
        greedy(9),
    ]
    prompts = [[5, 6], [], [7, 8], [9]]
    result = llm.generate(prompts, params, use_tqdm=False, skip_invalid=True)
    assert type(result) is dict and json.loads(json.dumps(result, allow_nan=False)).keys() == result.keys()
    assert [output["prompt_token_ids"] for output in result["outputs"]] == [[5, 6], *prompts]
    first, last = result["per_request_ttft"], result["per_request_completion_time"]
    assert first[2] is first[3] is last[2] is None
    assert 0 < result["ttft"] == result["ttft_token"] == min(first[0], first[1], first[4])
    assert result["ttft"] <= last[3] < result["ttfd_decode_step"] < last[0] < last[4] < result["total_time"]


def test_moments_that_never_come_are_none(llm):
    assert llm.generate([5], greedy(1), use_tqdm=False)["ttfd_decode_step"] is None
    result = llm.generate([], greedy())
    assert (result["outputs"], result["ttft"], result["per_request_ttft"]) == ([], None, [])


def test_every_spelling_of_a_prompt(llm):
    ids = [5, 6, 7]
    spellings = [ids, tuple(ids), {"prompt_token_ids": ids}, np.array(ids), torch.tensor(ids), range(5, 8)]
    outputs = [output for prompt in spellings for output in run(llm, prompt, greedy(1))]
    outputs += run(llm, iter(spellings), greedy(1)) + run(llm, np.array([ids, ids]), greedy(1))
    assert json.dumps([output["prompt_token_ids"] for output in outputs]) == json.dumps([ids] * 14)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [([], "no tokens"), ([5, -1], "position 1"), ([VOCAB], "at most 310"), ("text", "no tokenizer")],
)
def test_a_bad_prompt_is_named_before_anything_runs_or_is_skipped(llm, qwen3, bad, cause):
    for call in llm.generate, llm.stream:
        with pytest.raises(ValueError, match=f"prompt 1: .*{cause}"):
            call([[5], bad, [6]], greedy())
    assert llm.stats()["computed_tokens"] == 0
    outputs = llm.generate([[5], bad, [6]], greedy(n=2), use_tqdm=False, skip_invalid=True)["outputs"]
    assert all(output["finish_reason"] == "error" and cause in output["error"] for output in outputs[2:4])
    assert_matches(qwen3.oracle, outputs[:2] + outputs[4:])


def test_a_skipped_prompt_has_no_value_under_a_json_constraint(llm):
    params = greedy(structured_outputs={"json_object": True})
    assert llm.generate([[]], params, use_tqdm=False, skip_invalid=True)["outputs"][0]["parsed"] is None


def test_a_dropped_llm_stays_open_for_its_stream(qwen3):
    assert len(list(LLM(qwen3.folder, device="cpu", num_kvcache_blocks=8).stream([5], greedy(3)))) == 3


def test_odd_prompts_are_refused_or_run_as_given(llm):
    rng = random.Random(0)
    atoms = [0, 5, 5, 5, VOCAB - 1, VOCAB, -1, 2**31, 2**32 + 5, 10**5000, 5.0, None, "a", b"\x05", {5}]
    atoms += [np.int64(5), np.array(5), np.array([5.5]), torch.tensor([5]), torch.tensor(5), bytearray(4)]

    def draw(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(atoms)
        if rng.random() < 0.2:
            return {rng.choice(["prompt_token_ids", "role"]): draw(depth - 1)}
        return [draw(depth - 1) for _ in range(rng.randint(0, 2))]

    reasons = set()
    for _ in range(1000):
        prompts = draw(3)
        try:
            outputs = llm.generate(prompts, greedy(1), use_tqdm=False, skip_invalid=True)["outputs"]
        except ValueError as error:
            assert str(error).startswith("prompts must be") and not isinstance(prompts, list)
            continue
        for output in outputs:
            reasons.add(output["finish_reason"])
            assert set(output["prompt_token_ids"]) <= {0, 5, VOCAB - 1}
            assert re.match("it |the token id|this checkpoint", output.get("error", "it ran")), output[
                "error"
            ]
    assert reasons == {"length", "error"}


def test_sampling_params_must_be_one_or_one_each(llm):
    with pytest.raises(ValueError, match="2 SamplingParams for 3 prompts"):
        llm.generate([[5], [6], [7]], [greedy(), greedy()])
    with pytest.raises(ValueError, match="sampling_params"):
        llm.generate([5], {"temperature": 0})
    for count, cause in (1, "more prompts"), (3, "more SamplingParams"):
        with pytest.raises(ValueError, match=cause):
            list(llm.generate_iter([[5], [6]], [greedy(1)] * count))


def test_a_field_may_be_set_to_an_array(llm):
    params = greedy(1)
    params.allowed_token_ids = np.array([7, 7])
    assert ids_of(run(llm, [[5], [6]], [params] * 2)) == [[7], [7]]


def test_each_prompt_keeps_its_own_sampling_params(llm):
    wanted = [(1, 7), (2, 8), (1, 9), (2, 8), (1, 7), (1, 7)]
    params = [greedy(count, allowed_token_ids=[id_]) for count, id_ in wanted]
    assert ids_of(run(llm, [[5]] * 6, params)) == [[id_] * count for count, id_ in wanted]


def test_a_long_source_of_sampling_params_is_not_kept(llm):
    params = (greedy(count) for count in itertools.count(1))
    specs = llm._factory.for_iterable(itertools.repeat([5]), params, False, None)
    copies = [weakref.ref(spec.params) for spec in itertools.islice(specs, 3000)]
    assert sum(copy() is not None for copy in copies) <= 1024


def test_stream_deltas_add_up_to_the_outputs(llm):
    prompts, params = random_prompts(5, 20), greedy(6, n=2, temperature=1, seed=0)
    deltas = list(llm.stream(prompts, params))
    keys = {"index", "text", "token_ids", "finish_reason", "logprobs", "top_logprobs"}
    assert all(delta.keys() == keys for delta in deltas)
    streamed = [[id_ for d in deltas if d["index"] == i for id_ in d["token_ids"]] for i in range(4)]
    assert streamed == ids_of(run(llm, prompts, params))


def test_generate_iter_yields_every_output_once(llm):
    prompts = random_prompts(*[2] * (2 * MIN_WINDOW + 1))
    params = [greedy(1 + i % 3, n=1 + i % 2) for i in range(len(prompts))]
    pairs = sorted(llm.generate_iter(iter(prompts), iter(params)), key=lambda pair: pair[0])
    expected = ids_of(run(llm, prompts, params))
    assert [(index, output["token_ids"]) for index, output in pairs] == list(enumerate(expected))


@pytest.mark.parametrize("method", ["generate_iter", "stream"])
def test_a_lazy_call_copies_its_sampling_params_at_once(llm, method):
    params = greedy(1)
    items = getattr(llm, method)([[5]], params)
    params.n = 3
    assert len(list(items)) == 1


def test_generate_iter_reads_an_endless_source_a_window_ahead(llm):
    counter = itertools.count()
    outputs = llm.generate_iter(([5, number % VOCAB] for number in counter), greedy(1))
    assert len(list(itertools.islice(outputs, 1000))) == 1000
    assert next(counter) <= 1000 + 2 * MIN_WINDOW
    outputs.close()
    assert llm.stats()["waiting"] == 0


def test_generate_iter_loses_nothing_to_a_bad_prompt_or_source(llm):
    def failing():
        yield from ([5], [6])
        raise OSError("disk")

    for source, kind, cause in (failing(), OSError, "disk"), ([[5], [6], [], [7]], ValueError, "prompt 2"):
        outputs = llm.generate_iter(source, greedy())
        assert {next(outputs)[0], next(outputs)[0]} == {0, 1}
        with pytest.raises(kind, match=cause):
            next(outputs)
    outputs = dict(llm.generate_iter([[5], [], [7]], greedy(), skip_invalid=True))
    assert [outputs[index]["finish_reason"] for index in range(3)] == ["length", "error", "length"]


def test_stats_count_bytes(llm, qwen3):
    stats = llm.stats()
    assert (stats["total_blocks"], stats["kv_bytes_per_token"]) == (256, 2 * 2 * 2 * 32 * 4)
    assert stats["weight_bytes"] == sum(parameter.nbytes for parameter in qwen3.oracle.parameters())


def test_the_progress_bar_shows_both_rates_unless_it_is_off(llm, capsys):
    run(llm, [5], greedy())
    assert capsys.readouterr() == ("", "")
    llm.generate(random_prompts(9, 9, 9), greedy())
    out, err = capsys.readouterr()
    assert not out and re.search(r"3/3.*prefill=[1-9][\d,]* tok/s, decode=[1-9][\d,]* tok/s", err)


def test_an_unknown_option_suggests_the_nearest():
    with pytest.raises(TypeError, match=r"'max_model_length'.*'max_model_len'"):
        LLM("anything", max_model_length=5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("enable_lora", "one of vLLM's that nanovllm does not have; adapter="),
        ("pipeline_parallel_size", "one of vLLM's that nanovllm does not have$"),
        ("block_size", "vLLM's name for 'kvcache_block_size'"),
        ("colour", "^unknown option 'colour'$"),
    ],
)
def test_an_option_that_is_no_typo_gets_no_guess(name, message):
    with pytest.raises(TypeError, match=message):
        LLM("anything", **{name: 1})


def test_other_spellings_of_options():
    config = EngineConfig.from_options("m", kv_cache_dtype="fp8", trust_remote_code=True, dtype=torch.half)
    assert (config.kv_cache_quant, config.dtype) == ("fp8_e4m3fn", "float16")
    modes = [EngineConfig("m", kv_cache_quant=value).kv_cache_quant for value in (True, False, "none")]
    assert modes == ["int8", None, None]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"), ("dtype", "int8"), ("load_format", "pt"), ("max_model_len", 0), ("seed", "0"),
        ("max_num_seqs", 1.5), ("max_num_batched_tokens", -1), ("gpu_memory_utilization", 90),
        ("kvcache_block_size", 0), ("num_kvcache_blocks", 0), ("enable_prefix_caching", "no"),
        ("kv_cache_quant", "int4"), ("quantization", "awq"), ("attention_backend", []), ("revision", 1),
        ("tensor_parallel_size", 0),
    ],
)  # fmt: skip
def test_a_bad_option_is_named(qwen3, name, value):
    with pytest.raises(ValueError, match=name):
        LLM(qwen3.folder, **{name: value})


def test_a_fresh_script_imports_lazily_and_logs_one_line(qwen3):
    script = (
        "import sys, nanovllm, nanovllm.engine.scheduler\n"
        "nanovllm.SamplingParams()\n"
        "print(sorted({'torch', 'transformers'} & sys.modules.keys()))\n"
        "llm = nanovllm.LLM(sys.argv[1], device='cpu', num_kvcache_blocks=64)\n"
        "next(stream := llm.stream([5]))\n"  # left open at exit
        "assert 'transformers' not in sys.modules\n"  # this model has no tokenizer
    )
    done = subprocess.run([sys.executable, "-c", script, qwen3.folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
    assert re.fullmatch(r"nanovllm: .*float32 on cpu.* 1,024 tokens.*\n", done.stderr)

"""Scripts written for vLLM and nano-vllm, with only their import changed."""

import json
import shutil
import time

import pytest

from nanovllm.compat import LLM, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from tests import scripted
from tests.support import oracle_logprobs, random_prompts

SMALL = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 32}


@pytest.fixture(scope="module")
def llm(smollm):
    with LLM(model=smollm, tokenizer=smollm, **SMALL) as llm:
        yield llm


def test_a_vllm_script(llm):
    prompts = ["The capital of France is", TextPrompt(prompt="1, 2,"), TokensPrompt(prompt_token_ids=[5, 6])]
    results = llm.generate(prompts, SamplingParams(temperature=0, n=2, ignore_eos=True), lora_request=None)
    assert [result.prompt for result in results] == [prompts[0], "1, 2,", None]
    assert len({result.request_id for result in results}) == 3
    assert results[0].prompt_token_ids == llm.get_tokenizer().encode(prompts[0])
    assert results[0].outputs[1].text.startswith(" Paris")
    for result in results:
        assert [output.index for output in result.outputs] == [0, 1] and result.prompt_logprobs is None
        output = result.outputs[0]
        assert (len(output.token_ids), output.finish_reason, output.stop_reason) == (16, "length", None)
        assert output.logprobs is None and output.cumulative_logprob is None


def test_the_modules_fields_and_metrics_of_vllm(llm):
    from nanovllm.compat.outputs import RequestOutput
    from nanovllm.compat.sampling_params import RequestOutputKind

    params = SamplingParams(logprobs=True, extra_args={"a": []}, output_kind=RequestOutputKind.DELTA, n=2)
    clone, before = params.clone(), time.time()
    clone.extra_args["a"].append(1)
    clone.max_tokens, clone.ignore_eos = 3, True
    assert (params.logprobs, params.extra_args, params.max_tokens) == (1, {"a": []}, 16)
    (result,) = llm.generate("Hi", clone)
    metrics = result.metrics
    assert isinstance(result, RequestOutput) and metrics.num_generation_tokens == 6
    assert before <= metrics.arrival_time <= time.time() and llm.reset_prefix_cache()
    assert 0 < metrics.first_token_latency < metrics.last_token_ts - metrics.queued_ts


def test_yarn_and_drafts_as_vllms_scripts_turn_them_on(qwen3, tmp_path):
    length = qwen3.oracle.config.max_position_embeddings
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 2.0, "original_max_position_embeddings": length}
    options = {
        "hf_overrides": {"rope_parameters": yarn, "max_model_len": 2 * length},
        "download_dir": tmp_path,
    }
    options |= {"spec_method": "ngram", "spec_tokens": 2, "num_gpu_blocks_override": length // 8}
    with LLM(qwen3.folder, device="cpu", **options) as llm:
        assert llm.stats()["max_model_len"] == 2 * length and "drafted_tokens" in llm.stats()


def test_a_nano_vllm_script(llm):
    (output,) = llm.generate(["1, 2, 3,"], SamplingParams(temperature=0.01, max_tokens=3), False)
    assert output["text"] == llm.tokenizer.decode(output["token_ids"]) == " 4,"


def test_what_stopped_a_request(llm):
    (five,) = llm.tokenizer.encode("5")
    stops = [{"stop": ["x", ", 6"]}, {"stop_token_ids": [five]}]
    results = llm.generate(["1, 2, 3,"] * 2, [SamplingParams(temperature=0, **stop) for stop in stops])
    outputs = [result.outputs[0] for result in results]
    assert [(each.text, each.stop_reason) for each in outputs] == [(" 4, 5", ", 6"), (" 4, ", five)]


def test_a_failed_request_has_its_cause(tmp_path):
    with LLM(scripted.save(tmp_path), **SMALL | {"dtype": "float16"}) as llm:
        (output,) = llm.generate([scripted.OVERFLOW])[0].outputs
    assert output.finish_reason == "error" and "NaN" in output.stop_reason


def test_chat(llm):
    messages = [{"role": "user", "content": "Is ice cold?"}]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    (result,) = llm.chat(messages, params, chat_template=None, chat_template_content_format="auto")
    rendered = llm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    (output,) = result.outputs
    assert result.prompt == rendered and output.text in ("yes", "no")
    assert (output.finish_reason, output.stop_reason) == ("stop", None)


def test_logprobs_and_ranks_are_those_of_transformers(qwen3):
    params = SamplingParams(logprobs=2, prompt_logprobs=1, ignore_eos=True)
    with LLM(qwen3.folder, **SMALL) as llm:
        (result,) = llm.generate(random_prompts(7), params)
    (output,), (nothing, *scores) = result.outputs, result.prompt_logprobs
    ids = result.prompt_token_ids + output.token_ids
    expected = oracle_logprobs(qwen3.oracle, ids)[:-1]
    counts = [1] * 6 + [2] * 16
    for id_, found, row, count in zip(ids[1:], scores + output.logprobs, expected, counts, strict=True):
        assert next(iter(found)) == id_ and found.keys() == {id_, *row.topk(count).indices.tolist()}
        for candidate, entry in found.items():
            assert entry.logprob == pytest.approx(row[candidate].item(), abs=2e-3)
            assert entry.rank == 1 + (row > row[candidate]).sum()
    total = expected[range(6, 22), output.token_ids].sum().item()
    assert nothing is None and output.cumulative_logprob == pytest.approx(total, abs=0.01)


def test_decoded_tokens_spell_the_text(llm):
    (output,) = llm.generate("Once upon a", SamplingParams(temperature=0, logprobs=0))[0].outputs
    pieces = [each[id_].decoded_token for id_, each in zip(output.token_ids, output.logprobs)]
    assert "".join(pieces) == output.text


def test_seeds_are_as_in_vllm(qwen3):
    """The engine's is 0 by default, and a request's -1 means that it has none."""
    runs = []
    for _ in range(2):
        with LLM(qwen3.folder, **SMALL) as llm:
            runs.append([each["token_ids"] for each in llm.generate([[5, 6]] * 2, SamplingParams(seed=-1))])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize(("source", "expected"), [("auto", (0.5, 3)), ("vllm", (1.0, 16))])
def test_the_generation_config(qwen3, tmp_path, source, expected):
    folder = shutil.copytree(qwen3.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "max_new_tokens": 3}))
    with LLM(folder, generation_config=source, **SMALL) as llm:
        params = llm.get_default_sampling_params()
        assert (params.temperature, params.max_tokens) == expected
        assert len(llm.generate([5, 6])[0]["token_ids"]) == expected[1]


def test_options_are_translated_or_passed_over(qwen3):
    options = {"block_size": 8, "swap_space": 4, "disable_log_stats": True, "enable_chunked_prefill": True}
    options |= {"enable_lora": False, "pipeline_parallel_size": 1, "enable_prefix_caching": None}
    with LLM(qwen3.folder, max_model_len=-1, trust_remote_code=True, **options, **SMALL) as llm:
        assert (llm.stats()["block_size"], llm.stats()["total_blocks"]) == (8, 32)


@pytest.mark.parametrize(
    "option", [{"enable_lora": True}, {"cpu_offload_gb": 4}, {"tokenizer": "other"}, {"no_such_option": 1}]
)
def test_an_option_that_we_lack_is_refused_by_name(option):
    with pytest.raises(TypeError, match=next(iter(option))):
        LLM("unused", **option)


def test_an_argument_that_we_lack_is_refused_by_name(llm):
    with pytest.raises(TypeError, match="lora_request"):
        llm.generate("a", lora_request=object())
    with pytest.raises(TypeError, match="chat_template_content_format"):
        llm.chat([{"role": "user", "content": "a"}], chat_template_content_format="openai")
    with pytest.raises(ValueError, match="no vision tower"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})

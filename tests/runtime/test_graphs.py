"""Steps that are padded to a CUDA graph's shape give what transformers gives.

A CPU has no graphs. There the same padded inputs are run directly, so that CI covers the padding too.
They run with tiled attention, as on a GPU, and with plain attention.
"""

from array import array
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from nanovllm import SamplingParams
from nanovllm.ops.tiled import TiledOps
from nanovllm.ops.torch_ops import TorchOps
from nanovllm.step import IN_FLIGHT, Admission, NewBlocks, StepPlan
from tests import support
from tests.support import assert_matches, greedy, ids_of, random_prompts, run


@pytest.fixture(params=["cpu-plain", "cpu-tiled", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@contextmanager
def graphed(folder, device, **options):
    device, _, attention = device.partition("-")
    with support.engine(folder, device=device, **options) as llm, pytest.MonkeyPatch.context() as patch:
        runner, launcher = llm._client.executor.control.runtime
        if device == "cpu":
            runner.decoder = replace(runner.decoder, ops=TiledOps() if attention == "tiled" else TorchOps())
            for _, run_drafter in launcher.others:
                owner = run_drafter.__self__
                owner.decoder = replace(owner.decoder, ops=runner.decoder.ops)
            patch.setattr("nanovllm.runtime.launcher.capture", lambda work, device: dict(work))
            launcher.capture_graphs(runner)
        replayed = set()
        for shape, replay in launcher.graphs.replays.items():
            launcher.graphs.replays[shape] = lambda shape=shape, replay=replay: (
                replayed.add(shape),
                replay(),
            )
        yield llm
        assert replayed


def poison(llm):
    runner = llm._client.executor.control.runtime.runner
    caches = runner.memory.layers + runner.memory.head_layers
    if runner.limits.draft_model:
        caches += runner.drafts.runner.memory.layers
    with torch.inference_mode():
        for tensor in [runner._hidden, *(t for cache in caches for t in cache if torch.is_tensor(t))]:
            tensor.view(torch.uint8).fill_(255)  # NaN, in every floating-point type


@pytest.mark.parametrize("max_num_seqs", [1, 12, 100])
def test_a_full_batch_that_drains_one_by_one(qwen3, device, max_num_seqs):
    prompts = random_prompts(*(3 + i % 23 for i in range(max_num_seqs)))
    params = [greedy(2 + i, logprobs=None) for i in range(max_num_seqs)]
    with graphed(qwen3.folder, device, max_num_seqs=max_num_seqs, num_kvcache_blocks=1000) as llm:
        assert_matches(qwen3.oracle, run(llm, prompts, params))


@pytest.mark.parametrize("max_model_len", [1000, 1024])
def test_decoding_to_the_limit_and_then_a_short_prompt(qwen3, device, max_model_len):
    with graphed(qwen3.folder, device, max_num_seqs=4, max_model_len=max_model_len) as llm:
        long = run(llm, random_prompts(980, 970), greedy(None))
        assert [len(ids) for ids in ids_of(long)] == [max_model_len - 980, max_model_len - 970]
        assert_matches(qwen3.oracle, long + run(llm, random_prompts(5), greedy()))


@pytest.mark.parametrize("budget", [7, 64])
def test_chunks_and_preemption(qwen3, device, budget):
    with graphed(qwen3.folder, device, num_kvcache_blocks=8, max_num_batched_tokens=budget) as llm:
        assert_matches(qwen3.oracle, run(llm, random_prompts(*[20] * 8), greedy(40, logprobs=None)))
        assert llm.stats()["preemptions"] > 0


def test_a_step_that_fits_no_graph_runs_between_steps_that_do(qwen3, device):
    with graphed(qwen3.folder, device, max_num_seqs=100) as llm:
        assert_matches(qwen3.oracle, run(llm, random_prompts(*[2] * 60), greedy(3, logprobs=None)))


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "fp8", "kv_cache_quant": "fp8"}], ids=["plain", "fp8"]
)
def test_nan_in_unused_slots_and_padding_changes_nothing(qwen3, device, options):
    prompts = random_prompts(5, 17, 30)
    with graphed(qwen3.folder, device, max_num_seqs=8, max_num_batched_tokens=64, **options) as llm:
        clean = run(llm, prompts, greedy(20))
        llm.reset_prefix_cache()
        poison(llm)
        assert run(llm, prompts, greedy(20)) == clean


def test_sampling_draws_what_the_eager_reference_draws(qwen3, device):
    kinds = [{}, {"top_k": 5}, {"top_p": 0.7, "min_p": 0.02}, {"temperature": 0}]
    processed = [
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5, "min_tokens": 3}
    ]
    with graphed(qwen3.folder, device, max_num_seqs=8) as llm, support.engine(qwen3.folder) as eager:
        for fields in kinds[:1], kinds, kinds + processed:
            params = [SamplingParams(seed=i, n=2, max_tokens=12, **each) for i, each in enumerate(fields)]
            prompts = random_prompts(*[9] * len(fields))
            assert ids_of(run(llm, prompts, params)) == ids_of(run(eager, prompts, params))


def test_a_result_collected_between_forward_and_sample(qwen3, device):
    """The second step's input is the first step's token, which it must find on the device."""
    (prompt,) = random_prompts(5)
    with graphed(qwen3.folder, device, max_num_seqs=4) as llm:
        executor = llm._client.executor
        admitted = [Admission(0, greedy(logprobs=None), 0, 5, frozenset())]
        blocks = [NewBlocks(0, 0, [0])]
        executor.forward(StepPlan([0], [0], [5], array("i", prompt), admitted, [0], new_blocks=blocks))
        first = executor.sample(None)
        executor.forward(StepPlan([0], [5], [1], array("i", [IN_FLIGHT]), sampled=[0]))
        token_ids = first().token_ids
        token_ids += executor.sample(None)().token_ids
    assert_matches(qwen3.oracle, [{"prompt_token_ids": prompt, "token_ids": token_ids}])


def test_shared_prefixes_on_several_levels(qwen3, device):
    system, *documents = random_prompts(200, 300, 290, 310)
    questions = random_prompts(*range(3, 21), seed=1)
    prompts = [system + documents[i % 3] + question for i, question in enumerate(questions)]
    prompts += random_prompts(150, 7, seed=2)
    with graphed(qwen3.folder, device, max_num_seqs=32) as llm, pytest.MonkeyPatch.context() as patch:
        from nanovllm.runtime.caches import tiles

        found, find_groups = [], tiles.find_groups
        patch.setattr(tiles, "find_groups", lambda *args: found.append(find_groups(*args)) or found[-1])
        assert_matches(qwen3.oracle, run(llm, prompts, [greedy(6 + i) for i in range(len(prompts))]))
    assert [18, 6, 6, 6] in [[len(group.members) for group in groups] for groups in found]

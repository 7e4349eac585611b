"""With batch_invariant=True, a request's ids and log-probabilities are the same bits whatever else runs."""

import json
import random

import pytest
import torch

from nanovllm import LLM, SamplingParams
from nanovllm.ops.kernels.invariant import InvariantOps
from nanovllm.ops.types import Residual
from nanovllm.runtime.caches.invariant_tiles import InvariantTiler
from tests import support
from tests.ops import kernel_cases as cases
from tests.ops.conftest import seeded  # noqa: F401
from tests.ops.kernel_cases import HALF, assert_near, randn, reference
from tests.support import assert_matches, engine, greedy, random_prompts, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
    {"temperature": 0.7, "min_p": 0.02, "repetition_penalty": 1.2, "presence_penalty": 0.3},
]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return support.tiny_model(tmp_path_factory.mktemp("moe"), "Qwen3Moe", **MOE)


def mixed_requests(count, longest_prompt, longest_reply, vocab):
    """Greedy and seeded requests of many lengths. Every third begins with the same prefix."""
    rng = random.Random(0)
    prompts = random_prompts(*(rng.randint(1, longest_prompt) for _ in range(count)), vocab=vocab)
    (prefix,) = random_prompts(longest_prompt // 2, seed=1, vocab=vocab)
    prompts[::3] = [prefix + prompt for prompt in prompts[::3]]
    lengths = [rng.randint(longest_reply // 4, longest_reply) for _ in prompts]
    return prompts, [
        SamplingParams(max_tokens=length, seed=i, logprobs=i % 3, ignore_eos=True, **SETTINGS[i % 4])
        for i, length in enumerate(lengths)
    ]


def bits(outputs):
    return [(output["token_ids"], output["logprobs"]) for output in outputs]


def each_alone(llm, prompts, params):
    outputs = []
    for prompt, one in zip(prompts, params):
        llm.reset_prefix_cache()
        outputs += run(llm, [prompt], one)
    return outputs


def assert_scoring_repeats(llm, outputs):
    texts = [output["prompt_token_ids"] + output["token_ids"] for output in outputs]
    for output, scored in zip(outputs, run(llm, texts, greedy(1, prompt_logprobs=0)), strict=True):
        assert scored["prompt_logprobs"][-len(output["token_ids"]) :] == output["logprobs"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3", {}),
        ("moe", {"dtype": "bfloat16"}),
        ("llama", {"quantization": "fp8", "kv_cache_quant": "int8"}),
    ],
)
def test_a_crowded_batch_gives_what_each_request_gives_alone(model, options, request):
    folder, options = request.getfixturevalue(model).folder, {"batch_invariant": True, **options}
    prompts, params = mixed_requests(12, 12, 48, support.VOCAB)
    small = {"kvcache_block_size": 4, "num_kvcache_blocks": 20, "max_num_batched_tokens": 13}
    with engine(folder, **small, **options) as llm:
        together = run(llm, prompts, params)
        assert llm.stats()["preemptions"] and any(output["num_cached_tokens"] for output in together)
    with engine(folder, **options) as llm:
        assert bits(each_alone(llm, prompts, params)) == bits(together)
        assert_scoring_repeats(llm, together)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_results_are_those_of_transformers(moe, backend):
    options = {"attention_backend": backend, "device": cases.DEVICE, "max_num_batched_tokens": 8}
    with engine(moe.folder, batch_invariant=True, **options) as llm:
        assert_matches(moe.oracle, run(llm, random_prompts(3, 9), greedy(2)))


@pytest.mark.parametrize(
    "option", [{"tensor_parallel_size": 2}, {"attention_backend": "flash_attn"}, {"quantization": "fp8_w8a8"}]
)
def test_what_would_reorder_a_sum_is_refused(option):
    with pytest.raises(ValueError, match=f"batch_invariant.*{next(iter(option))}"):
        LLM("unused", batch_invariant=True, **option)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 70, 300])
def test_the_matmul_kernels(tokens, fp8):
    x, norm, weight = randn(tokens, 512, dtype=HALF), cases.norm(512), cases.weight(74, 512, HALF, fp8)
    ops = InvariantOps()
    expected = cases.linear(reference, x, weight, norm, gated=True)
    assert_near(ops.norm_linear(Residual(x), norm, weight, gated=True), expected, HALF, slack=2)
    ops.add_linear(stream := Residual(x.new_ones(tokens, 74)), x, weight, 0.5)
    ops.flush(stream)
    assert_near(stream.hidden, 1 + reference.linear(x, weight) / 2, HALF)


def test_a_flush_after_the_experts_changes_no_bit():
    """A step with images flushes there, to add their embeddings."""
    ops, experts, norm = InvariantOps(), cases.experts(2, 2, 32, 16, HALF), cases.norm(32)
    ops.add_experts(x := Residual(randn(1, 32, dtype=HALF)), randn(1, 32, dtype=HALF), experts, 1.0)
    ops.flush(flushed := Residual(x.hidden.clone(), x.pending))
    assert torch.equal(ops.normalize(x, norm), ops.normalize(flushed, norm))


def test_the_attention_kernel():
    chunks = [(0, 1), (0, 40), (290, 1), (131, 2), (50, 33)]
    tables = cases.block_tables(chunks, 16)
    cache = cases.empty_cache(tables.max() + 1, 2, 16, 64, HALF, HALF)
    cases.fill(cache, chunks, tables)
    q, batch = randn(77, 6, 64, dtype=HALF) * 2, cases.batch(chunks, tables, cache, 6, tiler=InvariantTiler)
    expected = cases.dense_attention(q, cache, chunks, tables)
    assert_near(InvariantOps().attention(q, cache, batch), expected, HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_matmul_gives_a_token_the_same_bits_under_every_tile(fp8):
    x, norm, ops = randn(5000, 2560, dtype=torch.bfloat16), cases.norm(2560), InvariantOps()
    for height, gated in (2560, False), (19_456, True):
        weight = cases.weight(height, 2560, torch.bfloat16, fp8)
        rows = {n: cases.linear(ops, x[:n], weight, norm, gated)[0] for n in (1, 16, 32, 64, 100, 200, 5000)}
        assert [n for n, row in rows.items() if not torch.equal(row, rows[1])] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"architectures": ["Qwen3MoeForCausalLM"], **MOE, "moe_intermediate_size": 768}, {}),
        ({}, {"quantization": "fp8", "kv_cache_quant": "fp8"}),
        (
            {"architectures": ["Qwen2ForCausalLM"], "vocab_size": 50_257, "head_dim": 64}
            | {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2},
            {"dtype": "float16"},
        ),
    ],
    ids=["dense", "experts", "8-bit", "odd shapes"],
)
def test_200_requests_on_a_gpu(tmp_path, fields, options):
    config = {
        "architectures": ["Qwen3ForCausalLM"], "vocab_size": 151_936, "hidden_size": 2560,
        "intermediate_size": 9728, "num_hidden_layers": 3, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 8, "max_position_embeddings": 4096, "tie_word_embeddings": True, **fields,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", **options}
    options |= {"batch_invariant": True, "max_num_seqs": 256}
    prompts, params = mixed_requests(200, 900, 120, 50_000)
    with engine(tmp_path, num_kvcache_blocks=10_000, max_num_batched_tokens=8192, **options) as llm:
        together = run(llm, prompts, params)
        assert any(output["num_cached_tokens"] for output in together)
        assert bits(each_alone(llm, prompts[:24], params[:24])) == bits(together[:24])
        assert_scoring_repeats(llm, together)
    options |= {"enforce_eager": True, "max_num_batched_tokens": 333}
    shortest = sorted(range(200), key=lambda i: len(prompts[i]))[:30]  # these outgrow their first blocks most
    with engine(tmp_path, num_kvcache_blocks=32, **options) as llm:
        outputs = run(llm, [prompts[i] for i in shortest], [params[i] for i in shortest])
        assert bits(outputs) == bits([together[i] for i in shortest])
        assert llm.stats()["preemptions"]
    with engine(tmp_path, num_kvcache_blocks=500, **options) as llm:
        assert bits(run(llm, prompts[:60], params[:60])) == bits(together[:60])
    assert torch.tensor([value for output in together for value in output["logprobs"]]).isfinite().all()

"""Models with recurrent layers, end to end against transformers."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovllm import LLM
from nanovllm.cli import main
from nanovllm.ops.quantize import quantize_matrix
from tests.models.hybrid_models import tiny_hybrid
from tests.runtime import test_graphs
from tests.support import assert_matches, engine, greedy, ids_of, oracle_logprobs, random_prompts, run


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("moe"), moe=True)


def cached(outputs):
    return [output["num_cached_tokens"] for output in outputs]


def edit_config(source, folder, **changes):
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("budget", [1, 3, 63, 64, 65, 1024])
def test_the_size_of_chunks_changes_nothing(dense, budget):
    with engine(dense.folder, max_num_batched_tokens=budget) as llm:
        assert_matches(dense.oracle, run(llm, random_prompts(1, 2, 140 if budget > 3 else 20), greedy(4)))


def test_experts_under_preemption_and_reuse(moe):
    prefix, *tails = random_prompts(40, 5, 9, 30, 1, 17)
    with engine(moe.folder, num_kvcache_blocks=12, num_state_copies=6, max_num_batched_tokens=50) as llm:
        outputs = run(llm, [prefix + tail for tail in tails], greedy(40))
        assert llm.stats()["preemptions"] > 0
    assert_matches(moe.oracle, outputs)
    assert cached(outputs).count(32) == 4


@pytest.mark.parametrize("together", [True, False])
def test_a_row_never_starts_from_the_state_of_its_last_owner(dense, together):
    prefix, a, b, unrelated = random_prompts(100, 20, 25, 60)
    prompts = [prefix + a, unrelated, prefix + b]
    with engine(dense.folder, max_num_seqs=1, cache_aware=False) as llm:
        calls = [prompts] if together else [[prompt] for prompt in prompts]
        outputs = [output for call in calls for output in run(llm, call, greedy(3))]
    assert_matches(dense.oracle, outputs)
    assert cached(outputs) == [0, 0, 96]


@pytest.mark.parametrize("arrival", ["together", "in order", "one by one"])
def test_shared_prefixes_are_computed_about_once(dense, arrival):
    rng = random.Random(0)
    prefixes, tails = random_prompts(300, 421, 555), random_prompts(*rng.choices(range(30, 90), k=30), seed=1)
    prompts = [prefixes[i % 3] + tail for i, tail in enumerate(tails)]
    with engine(dense.folder, num_kvcache_blocks=512, cache_aware=arrival != "in order") as llm:
        calls = [[prompt] for prompt in prompts] if arrival == "one by one" else [prompts]
        outputs = [output for call in calls for output in run(llm, call, greedy(1))]
        assert llm.stats()["computed_tokens"] <= 1.15 * sum(map(len, prefixes + tails))
    assert_matches(dense.oracle, outputs[-3:])


@pytest.mark.parametrize("keeps_the_reply", [True, False])
def test_a_second_turn_computes_little_more_than_its_message(dense, keeps_the_reply):
    """A thinking model's template drops the reasoning, and the prompt's last tokens with it."""
    prompt, message, other = random_prompts(161, 20, 70)
    with engine(dense.folder) as llm:
        (reply,) = ids_of(run(llm, [prompt], greedy(40)))
        run(llm, [other], greedy(20))
        history = prompt + reply if keeps_the_reply else prompt[:-2]
        outputs = run(llm, [history + message], greedy(3))
        assert len(history) - 16 <= cached(outputs)[0] <= len(history)
        llm.reset_prefix_cache()
        assert cached(run(llm, [history + message], greedy(1))) == [0]
    assert_matches(dense.oracle, outputs)


def test_samples_of_one_prompt_share_it_and_scoring_reads_all_of_it(dense):
    (prompt,) = random_prompts(70)
    with engine(dense.folder, max_num_batched_tokens=48) as llm:
        outputs = run(llm, [prompt] * 3, greedy(4))
        assert cached(outputs) == [0, 64, 64]
        (scored,) = run(llm, [prompt], greedy(1, prompt_logprobs=0))
    assert_matches(dense.oracle, outputs)
    expected = oracle_logprobs(dense.oracle, prompt)[range(69), prompt[1:]]
    assert (torch.tensor(scored["prompt_logprobs"][1:]) - expected).abs().max() < 2e-3


@pytest.mark.parametrize("options", [{"num_state_copies": 0}, {"enable_prefix_caching": False}])
def test_without_copies_nothing_is_reused(dense, options):
    with engine(dense.folder, **options) as llm:
        outputs = run(llm, random_prompts(40) * 2, greedy(20))
    assert cached(outputs) == [0, 0]
    assert_matches(dense.oracle, outputs)


def test_sleep_forgets_the_copies(dense):
    prompts = random_prompts(40)
    with engine(dense.folder) as llm:
        outputs = run(llm, prompts * 2, greedy(3))
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            if level == 2:
                llm.update_weights(dense.oracle.named_parameters())
            outputs += run(llm, prompts * 2, greedy(3))
    assert cached(outputs) == [0, 32] * 3
    assert_matches(dense.oracle, outputs)


def test_a_constrained_request_has_the_best_allowed_tokens(dense):
    (prompt,), allowed = random_prompts(40), list(range(10, 30))
    with engine(dense.folder) as llm:
        (ids,) = ids_of(run(llm, [prompt], greedy(20, allowed_token_ids=allowed)))
    assert ids == (10 + oracle_logprobs(dense.oracle, prompt + ids)[39:-1, allowed].argmax(1)).tolist()


def test_two_ranks(moe):
    prefix, *tails = random_prompts(70, 5, 30)
    with engine(moe.folder, tensor_parallel_size=2, max_num_batched_tokens=50) as llm:
        outputs = run(llm, [prefix + tail for tail in tails], greedy(4))
    assert_matches(moe.oracle, outputs)
    assert cached(outputs) == [0, 64]


@pytest.mark.parametrize("device", ["cpu-plain", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_padding_of_graphs_changes_no_state(moe, device):
    prefix, *tails = random_prompts(70, 1, 5, 9, 30, 17, 2)
    options = {"max_num_seqs": 5, "max_num_batched_tokens": 96, "num_state_copies": 8}
    with test_graphs.graphed(moe.folder, device, **options) as llm:
        test_graphs.poison(llm)
        outputs = run(llm, [prefix + tail for tail in tails], [greedy(3 + 5 * i) for i in range(6)])
    assert_matches(moe.oracle, outputs)
    assert cached(outputs).count(64) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [False, True])
def test_bf16_with_real_head_sizes_is_as_near_to_fp32_as_transformers_is(tmp_path, experts):
    sizes = {"hidden_size": 256, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes |= {"num_experts_per_tok": 4} if experts else {}  # all of them, so that rounding changes no choice
    folder, oracle = tiny_hybrid(tmp_path, experts, max_position_embeddings=8192, **sizes)
    oracle.bfloat16().save_pretrained(folder)
    exact, rounded = (type(oracle).from_pretrained(folder, dtype=d).cuda() for d in ("float32", "bfloat16"))
    options = {"num_kvcache_blocks": 1024, "max_num_seqs": 2, "max_num_batched_tokens": 1500}
    with LLM(folder, **options) as llm:
        (output,) = run(llm, random_prompts(4000), greedy(400, prompt_logprobs=0))
    ids = output["prompt_token_ids"] + output["token_ids"]
    ours = torch.tensor(output["prompt_logprobs"][1:] + output["logprobs"])
    truth, peer = (oracle_logprobs(model, ids)[range(len(ours)), ids[1:]] for model in (exact, rounded))
    for name, part in ("prefill", slice(3999)), ("decode", slice(3999, None)):
        our_error, their_error = ((x - truth)[part].square().mean().sqrt().item() for x in (ours, peer))
        print(f"RMS error in {name}: ours {our_error:.4f}, transformers' bf16 {their_error:.4f}")
        assert our_error <= 1.5 * their_error


def test_a_quantized_kv_cache(dense):
    prefix, *tails = random_prompts(17, 2, 5)
    with engine(dense.folder, kv_cache_quant="int8") as llm:
        outputs = run(llm, [prefix + tail for tail in tails], greedy(2))
    assert cached(outputs) == [0, 16]
    assert_matches(dense.oracle, outputs, tolerance=0.05)


def test_a_checkpoint_as_published(moe, tmp_path):
    """Nested settings, another prefix, stacked experts, and vision and MTP shards that are never opened."""
    text = json.loads((moe.folder / "config.json").read_text())
    (prompt,) = random_prompts(30)
    text["eos_token_id"] = int(oracle_logprobs(moe.oracle, prompt)[-1].argmax())
    config = {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": text,
        "vision_config": {},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {k.replace("model.", "model.language_model.", 1): v for k, v in moe.oracle.state_dict().items()}
    tensors["model.visual.merger.norm.weight"] = torch.ones(3)
    save_file(tensors, tmp_path / "text.safetensors")
    files = dict.fromkeys(tensors, "text.safetensors")
    files |= {"model.visual.pos_embed.weight": "vision.safetensors", "mtp.fc.weight": "mtp.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with engine(tmp_path) as llm:
        assert_matches(moe.oracle, run(llm, [prompt], greedy(4)))
        assert ids_of(run(llm, [prompt], greedy(4, ignore_eos=False))) == [[text["eos_token_id"]]]


def test_an_fp8_checkpoint_and_quantizing_at_load(tmp_path):
    """As in Qwen's FP8 checkpoints, in_proj_a and in_proj_b stay unquantized."""
    source, oracle = tiny_hybrid(tmp_path / "source")
    tensors, parameters = load_file(source / "model.safetensors"), dict(oracle.named_parameters())
    for name in [name for name in tensors if name.endswith(("proj.weight", "_qkv.weight", "_z.weight"))]:
        weight = quantize_matrix(tensors[name])
        tensors[name], tensors[f"{name}_scale_inv"] = weight.data, weight.scales[::128].contiguous()
        parameters[name.replace("language_model.", "")].copy_(weight.values(torch.float32))
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(
        source, tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    for folder, quantization in (tmp_path, None), (source, "fp8"):
        with engine(folder, quantization=quantization) as llm:
            assert_matches(oracle, run(llm, random_prompts(30), greedy(4)))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"layer_types": ["linear_attention"] * 3}, {}, "one with full attention"),
        ({"layer_types": ["sliding_attention"] * 3}, {}, "layer_types"),
        ({"linear_num_value_heads": 3}, {}, "must divide 'linear_num_value_heads'"),
        ({"output_gate_type": "sigmoid"}, {}, "output_gate_type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, {}, "partial_rotary_factor"),
        ({}, {"tensor_parallel_size": 4}, "2 DeltaNet key heads"),
        (
            {"linear_key_head_dim": 4096, "linear_value_head_dim": 256},
            {"max_num_seqs": 1000},
            "max_num_seqs=1000",
        ),
        ({"linear_key_head_dim": 32}, {"attention_backend": "triton"}, "DeltaNet kernels"),
        ({}, {"num_state_copies": 10**9}, "num_state_copies=1000000000 needs"),
        ({}, {"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_what_cannot_run_is_refused_by_name(dense, tmp_path, changes, options, message):
    edit_config(dense.folder, tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, device="cpu", load_format="dummy", **options)


def test_a_dry_run_divides_memory_as_the_engine_does(dense, capsys, caplog, monkeypatch):
    monkeypatch.setattr("nanovllm.runtime.memory.CPU_CACHE_BYTES", room := 16 << 20)
    main(["serve", str(dense.folder), "--device", "cpu", "--dry-run"])
    rows = {line[:25].strip(): line[25:] for line in capsys.readouterr().out.splitlines()}
    with LLM(dense.folder, device="cpu") as llm:
        stats = llm.stats()
    tokens, num_states = 16 * stats["total_blocks"], int(rows["max_num_seqs"]) + int(rows["num_state_copies"])
    assert rows["KV cache"].startswith(f"up to {tokens:,} tokens of 512 bytes")  # one layer has a KV cache
    state = 2 * (4 * 16 * 16 + 4 * 128) * 4  # two layers, each with four matrices and four inputs, in fp32
    assert 0.98 * room < num_states * state + tokens * 512 <= room
    assert 1 < int(rows["max_num_seqs"]) < 64 < int(rows["num_state_copies"])

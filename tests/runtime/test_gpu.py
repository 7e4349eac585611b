"""What only a GPU can show: real weights in bf16, and the use of its memory."""

import gc
import importlib.util
import json

import pytest
import torch

from nanovllm import LLM, SamplingParams
from nanovllm.runtime.control.sleep import Offloaded
from tests import support
from tests.support import assert_matches, greedy, ids_of, oracle_logprobs, random_prompts, run

pytestmark = pytest.mark.gpu
GIB = 1 << 30


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A config with a real vocabulary and a real layer's KV size, for dummy weights."""
    folder = tmp_path_factory.mktemp("wide")
    config = {
        "architectures": ["Qwen3ForCausalLM"], "vocab_size": 151_936, "hidden_size": 1024,
        "intermediate_size": 3072, "num_hidden_layers": 4, "num_attention_heads": 16, "head_dim": 128,
        "num_key_value_heads": 8, "max_position_embeddings": 8192, "tie_word_embeddings": True,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def share(num_bytes):
    return num_bytes / torch.cuda.mem_get_info()[1]


def test_real_weights_in_bf16_are_as_near_to_fp32_as_transformers_is(smollm):
    from transformers import AutoModelForCausalLM

    from example import QUESTIONS

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with LLM(smollm, num_kvcache_blocks=512) as llm:
        together = llm.chat(chats, SamplingParams(temperature=0, max_tokens=128, logprobs=0), False)[
            "outputs"
        ]
        alone = [llm.chat(chat, greedy(128), False)["outputs"][0] for chat in chats]
        plain = llm.chat(chats, SamplingParams(temperature=0, max_tokens=128), False)["outputs"]
    assert "Paris" in together[0]["text"]
    assert all(output["text"].strip() for output in together)
    assert "Paris" in plain[0]["text"]

    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(smollm, dtype=d).cuda() for d in ("float32", "bfloat16")
    )
    for outputs in together, alone:  # a single request takes other kernels
        ours, theirs = [], []
        for output in outputs:
            ids, start = output["prompt_token_ids"] + output["token_ids"], len(output["prompt_token_ids"])
            truth, peer = (
                oracle_logprobs(m, ids)[range(start - 1, len(ids) - 1), ids[start:]] for m in (exact, rounded)
            )
            ours.append(torch.tensor(output["logprobs"]) - truth)
            theirs.append(peer - truth)
        our_error, their_error = (
            torch.cat(errors).square().mean().sqrt().item() for errors in (ours, theirs)
        )
        print(f"RMS error of log-probabilities: ours {our_error:.4f}, transformers' bf16 {their_error:.4f}")
        assert our_error <= 1.5 * their_error


def test_without_triton_the_reference_ops_run_with_a_warning(qwen3, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "triton" else find_spec(name, *a)
    )
    with (
        pytest.warns(UserWarning, match="Triton is not installed"),
        support.engine(qwen3.folder, device="cuda") as llm,
    ):
        assert_matches(qwen3.oracle, run(llm, random_prompts(5, 40, 17), greedy()))


def test_an_overflow_in_float16_fails_only_its_own_request(tmp_path):
    model = support.tiny_model(tmp_path, "Qwen3")
    model.oracle.model.embed_tokens.weight[9] = 1e6
    model.oracle.save_pretrained(tmp_path)
    with support.engine(tmp_path, device="cuda", dtype="float16", max_num_seqs=4, max_model_len=32) as llm:
        params = greedy(3, logprobs=None)
        good, bad = run(llm, [[5, 6, 7], [5, 9, 7]], params)
        assert (bad["finish_reason"], bad["token_ids"]) == ("error", [])
        assert "bfloat16" in bad["error"]
        assert good["token_ids"] == run(llm, [[5, 6, 7], [5, 8, 7]], params)[0]["token_ids"]


def test_two_engines_in_turn_leave_torch_as_it_was(qwen3, llama):
    before = torch.cuda.get_rng_state(), torch.get_default_dtype(), torch.get_default_device()
    with (
        support.engine(qwen3.folder, device="cuda") as one,
        support.engine(llama.folder, device="cuda") as two,
    ):
        for seed in range(2):
            for llm, model in (one, qwen3), (two, llama):
                assert_matches(
                    model.oracle, run(llm, random_prompts(5, 40, seed=seed), greedy(logprobs=None))
                )
    assert torch.equal(torch.cuda.get_rng_state(), before[0])
    assert (torch.get_default_dtype(), torch.get_default_device()) == before[1:]


class TestMemory:
    """These take much of the card, so run them without other tests beside them."""

    @pytest.mark.parametrize("close", [True, False], ids=["close", "del"])
    def test_memory_returns_and_the_pool_holds_steady(self, wide, close):
        sizes, held = [], []
        for _ in range(6):
            llm = LLM(wide, load_format="dummy", gpu_memory_utilization=share(3 * GIB))
            run(llm, [[1, 2, 3]], greedy(2))
            sizes.append(llm.stats()["total_blocks"])
            if close:
                llm.close()
            else:
                del llm
            held.append(torch.cuda.memory_reserved())
        # A process's first engine also pays for cuBLAS's workspaces, which stay.
        assert max(sizes[1:]) - min(sizes[1:]) <= sizes[1] / 100
        assert held[-1] <= held[0] < GIB / 2

    def test_it_starts_on_a_card_that_is_half_taken(self, wide):
        taken = torch.empty(torch.cuda.mem_get_info()[1] // 2, dtype=torch.uint8, device="cuda")
        for utilization in 0.3, 0.9:
            with LLM(wide, load_format="dummy", gpu_memory_utilization=utilization) as llm:
                assert [len(ids) for ids in ids_of(run(llm, random_prompts(*[500] * 40), greedy(4)))] == [
                    4
                ] * 40
        del taken

    def test_too_little_memory_is_an_error_with_the_numbers_that_leaks_nothing(self, wide):
        gc.collect()
        before = torch.cuda.memory_allocated()
        with pytest.raises(
            ValueError, match=r"weights \(0\.4\d GiB\).*0\.25 GiB.*gpu_memory_utilization"
        ) as error:
            LLM(wide, load_format="dummy", gpu_memory_utilization=share(GIB / 4))
        assert torch.cuda.memory_allocated() == before, error

    def test_full_steps_with_prompt_logprobs_fit_the_default_share(self, wide):
        with LLM(wide, load_format="dummy") as llm:
            params = SamplingParams(
                max_tokens=2, prompt_logprobs=5, logprobs=5, top_p=0.9, repetition_penalty=1.1
            )
            outputs = run(llm, random_prompts(*[8000] * 3), params)
        assert [len(output["prompt_logprobs"]) for output in outputs] == [8000] * 3


def test_sleep_pins_only_as_much_memory_as_the_weights_take():
    weight = torch.randn(33 << 20, device="cuda")  # 132 MiB, which torch alone would round up to 256
    expected, offloaded = weight.clone(), Offloaded([weight], [])
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    offloaded.free(keep_weights=True, wait=torch.cuda.synchronize)
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before <= expected.nbytes
    assert weight.untyped_storage().nbytes() == 0
    offloaded.restore()
    assert torch.equal(weight, expected)

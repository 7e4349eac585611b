"""What 8-bit storage costs, on real weights, and that it changes nothing else. `pytest -s` shows the drifts.

Drift is the RMS change in the log-probabilities of a text's tokens, against transformers in fp32.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovllm import LLM, SamplingParams
from tests.support import engine, greedy, ids_of, oracle_logprobs, random_prompts, run, tiny_model

PASSAGE = Path(__file__).parents[2] / "benchmarks" / "inputs" / "passage.txt"
KV_MODES = ["int8", "fp8_e4m3fn", "fp8_e5m2"]
ONE_CODE = dict(zip(KV_MODES, [3e-3, 1e-2, 2e-2]))  # under a tenth of what the storage itself can change
STORAGES = [*({"kv_cache_quant": mode} for mode in KV_MODES), {"quantization": "fp8"}]


class Text(NamedTuple):
    """A model, a text, and what transformers makes of each token after the first."""

    folder: Any
    ids: list[int]
    expected: torch.Tensor

    @classmethod
    def scored(cls, folder, oracle, ids):
        return cls(folder, ids, oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]])

    def drift(self, **options):
        # In chunks, so that keys and values must come back from the cache however attention is written.
        with engine(self.folder, max_num_batched_tokens=256, **options) as llm:
            (output,) = run(llm, [self.ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
        drift = (torch.tensor(output["prompt_logprobs"][1:]) - self.expected).square().mean().sqrt().item()
        print(f"{options}: drift {drift:.4f}")
        return drift

    def unprotected_drift(self, **options):
        """The harm shows within the first 512 tokens, in half the time."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("nanovllm.runtime.load.protect_keys", lambda decoder, _: decoder)
            print("unprotected", end=" ")
            return self._replace(ids=self.ids[:512], expected=self.expected[:511]).drift(**options)


def load_oracle(folder, **overrides):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **overrides)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def passage(smollm):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(smollm)(PASSAGE.read_text(encoding="utf-8"))["input_ids"][:1024]
    assert len(ids) == 1024
    return Text.scored(smollm, load_oracle(smollm), ids)


@pytest.fixture
def large_folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep it, and it holds half a gigabyte


@pytest.mark.parametrize(("storage", "limit"), list(zip(STORAGES, [0.06, 0.16, 0.28, 0.20])), ids=str)
def test_drift_on_real_weights(passage, storage, limit):
    assert limit / 10 < passage.drift(**storage) <= limit  # with no drift, nothing was stored in 8 bits


def test_an_outlier_rope_pair_is_balanced(passage, large_folder):
    model = load_oracle(passage.folder)
    for layer in model.model.layers:  # this changes no score, so the passage's figures still hold
        attention = layer.self_attn
        attention.k_proj.weight.view(-1, 2, 32, 576)[:, :, 5] *= 40
        attention.q_proj.weight.view(-1, 2, 32, 576)[:, :, 5] /= 40
    model.save_pretrained(large_folder)
    planted = passage._replace(folder=large_folder)
    assert planted.drift(kv_cache_quant="int8") <= 0.08
    assert planted.unprotected_drift(kv_cache_quant="int8") > 0.16


def test_layers_with_huge_key_biases_keep_wide_keys(passage, large_folder):
    model = load_oracle(passage.folder, attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.zero_()
    for index, bias in (0, 300), (1, -200), (15, 100):
        # In the channels that RoPE turns slowest, which leaves a model that can still read.
        model.model.layers[index].self_attn.k_proj.bias.view(-1, 64)[:, 31] = bias
    model.save_pretrained(large_folder)
    planted = Text.scored(large_folder, model, passage.ids)
    assert planted.expected.mean() > passage.expected.mean() - 0.5
    assert planted.drift(kv_cache_quant="int8") <= 0.06
    assert planted.drift(kv_cache_quant="fp8_e4m3fn") <= 0.16
    assert planted.unprotected_drift(kv_cache_quant="int8") > 0.12


def test_outliers_in_k_norm_are_balanced(tmp_path):
    folder, oracle = tiny_model(tmp_path / "plain", "Qwen3")
    plain = Text.scored(folder, oracle, random_prompts(512)[0])
    for layer in oracle.model.layers:
        layer.self_attn.k_norm.weight.view(2, -1)[:, 5] *= 40
        layer.self_attn.q_norm.weight.view(2, -1)[:, 5] /= 40
    oracle.save_pretrained(tmp_path / "planted")
    planted, usual = plain._replace(folder=tmp_path / "planted"), plain.drift(kv_cache_quant="int8")
    assert planted.drift(kv_cache_quant="int8") <= min(1.1 * usual, 0.08)
    assert planted.unprotected_drift(kv_cache_quant="int8") > 5 * usual


def test_only_the_layer_with_a_huge_bias_pays_for_it(tmp_path):
    folder, oracle = tiny_model(tmp_path, "Qwen2")
    sizes = []
    for bias in 1, 300:
        oracle.model.layers[1].self_attn.k_proj.bias[15] = bias
        oracle.save_pretrained(folder)
        with engine(folder, kv_cache_quant="int8", dtype="bfloat16") as llm:
            sizes.append(llm.stats()["kv_bytes_per_token"])
    narrow, wide = 2 * (32 + 4), 2 * 32 * 2  # two heads of codes and a scale, or of 16-bit numbers
    assert sizes == [4 * narrow, 3 * narrow + wide]


@pytest.mark.parametrize("mode", KV_MODES)
def test_caching_chunks_preemption_and_recycling_change_nothing(qwen3, mode):
    (prefix,) = random_prompts(17, seed=1)
    prompts = [prefix + tail for tail in random_prompts(1, 9, 4, 14)] + random_prompts(30, 3, seed=2)
    with engine(qwen3.folder, kv_cache_quant=mode, enable_prefix_caching=False) as llm:
        alone = [run(llm, [prompt], greedy(12))[0] for prompt in prompts]
    tight = {"kvcache_block_size": 4, "num_kvcache_blocks": 16, "max_num_batched_tokens": 7}
    with engine(qwen3.folder, kv_cache_quant=mode, **tight) as llm:
        for _ in range(2):  # the second time, every block has held other tokens and their scales
            outputs = run(llm, prompts, greedy(12))
            assert ids_of(outputs) == ids_of(alone)
            found, expected = (torch.tensor([o["logprobs"] for o in each]) for each in (outputs, alone))
            # The last bit of a product depends on the batch, and now and then tips a number to the next code.
            errors = (found - expected).abs()
            assert errors.median() < 1e-4 and errors.max() < ONE_CODE[mode]
            assert any(output["num_cached_tokens"] for output in outputs)
        assert llm.stats()["preemptions"] > 0


def test_the_same_memory_holds_nearly_twice_the_tokens(tmp_path):
    folder, sizes = tiny_model(tmp_path, "Qwen3", head_dim=128).folder, {}
    for mode in None, *KV_MODES:
        with engine(folder, dtype="bfloat16", kv_cache_quant=mode) as llm:
            sizes[mode] = llm.stats()["kv_bytes_per_token"]
    assert sizes[None] == 2 * 2 * 2 * 128 * 2  # layers, keys and values, heads, channels, bytes
    assert all(1.9 <= sizes[None] / sizes[mode] < 2 for mode in KV_MODES)


@pytest.mark.parametrize(
    ("option", "modes"),
    [("kv_cache_quant", KV_MODES), ("kv_cache_dtype", KV_MODES), ("quantization", ["fp8"])],
)
def test_an_unknown_mode_lists_the_modes(qwen3, option, modes):
    with pytest.raises(ValueError, match="int4") as error:
        LLM(qwen3.folder, **{option: "int4"})
    assert all(mode in str(error.value) for mode in modes)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("factor", [0, 1e3, 1e6])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_zeros_and_huge_weights_stay_finite(request, tmp_path, family, factor, storage):
    folder = shutil.copytree(request.getfixturevalue(family).folder, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if any(part in name for part in ("k_proj", "k_norm", "v_proj")):
            weights[name] = weights[name] * factor
    save_file(weights, tmp_path / "scaled")
    (tmp_path / "scaled").replace(folder / "model.safetensors")
    with engine(folder, **storage) as llm:
        (output,) = run(llm, random_prompts(20), greedy(3, prompt_logprobs=0))
    logprobs = torch.tensor(output["prompt_logprobs"][1:] + output["logprobs"])
    assert len(logprobs) == 22 and logprobs.isfinite().all()

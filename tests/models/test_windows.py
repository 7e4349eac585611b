"""Models with sliding windows, against transformers, with prompts that are several windows long."""

import json
import re
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nanovllm import LLM
from nanovllm.models.families import read_model_config
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.devices import choose_dtype
from nanovllm.runtime.memory import DryRun
from nanovllm.start import start
from tests.models.packing import pack_folder
from tests.models.test_families import check, edit_config, edit_tensors
from tests.models.window_models import FULL, MODELS, SLIDING, WINDOW, tiny_windowed
from tests.ops.kernel_cases import DEVICE
from tests.runtime.test_graphs import graphed, poison
from tests.support import (
    Tiny,
    assert_matches,
    engine,
    greedy,
    ids_of,
    oracle_logprobs,
    random_prompts,
    run,
    tiny_model,
)
from tests.text.tool_models import save_tokenizer

NEW_PARTS = ["gpt-oss", "gemma4-small", "gemma4-experts"]  # together they have all that the others have
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny_windowed(tmp_path_factory.mktemp(name), name) for name in MODELS}


def copy_of(model, folder):
    return model._replace(folder=shutil.copytree(model.folder, folder, dirs_exist_ok=True))


def reloaded(model, folder):
    return Tiny(folder, type(model.oracle).from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_chunks_preemption_and_reuse(models, name, device):
    model, (stem, *ends) = models[name], random_prompts(70, 3, 20, 41)
    options = {"num_kvcache_blocks": 72, "kvcache_block_size": 4, "max_num_batched_tokens": 29}
    with engine(model.folder, device=device, **options) as llm:
        poison(llm)
        first = run(llm, [stem + end for end in ends] + random_prompts(2, 5, 9, seed=1), greedy(40))
        assert_matches(model.oracle, first)
        assert llm.stats()["preemptions"] and llm.stats()["cached_prompt_tokens"]


@pytest.mark.parametrize("device", ["cpu-tiled", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-small"])
def test_graphs_with_drafts_and_scoring(models, name, device):
    model, prompts = models[name], [prompt * 3 for prompt in random_prompts(2, 11, 50)]
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "speculative_config": NGRAMS}
    with graphed(model.folder, device, **options) as llm:
        poison(llm)
        outputs = run(llm, prompts, [greedy(30), greedy(30, prompt_logprobs=0), greedy(30)])
        assert_matches(model.oracle, outputs)
        assert llm.stats()["drafted_tokens"]
    expected = oracle_logprobs(model.oracle, prompts[1])[range(len(prompts[1]) - 1), prompts[1][1:]]
    assert outputs[1]["prompt_logprobs"][1:] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NEW_PARTS)
def test_bf16_with_real_heads_errs_at_most_twice_as_much_as_transformers(tmp_path, name):
    heads = {"head_dim": 64} if name == "gpt-oss" else {"head_dim": 256, "global_head_dim": 512}
    sizes = {"hidden_size": 320, "num_attention_heads": 16, "sliding_window": 128, **heads}
    model, (prompt,) = tiny_windowed(tmp_path / "plain", name, **sizes), random_prompts(500)
    model = in_mxfp4(model, tmp_path / "packed") if name == "gpt-oss" else model
    with engine(model.folder, device="auto", dtype="bfloat16", enforce_eager=True) as llm:
        (output,) = run(llm, [prompt], greedy(200, prompt_logprobs=0, temperature=1.0, seed=0))
    ids = prompt + output["token_ids"]
    oracle, found = model.oracle, output["prompt_logprobs"][1:] + output["logprobs"]
    exact = oracle_logprobs(oracle, ids)[range(699), ids[1:]]
    for weight in oracle.parameters():  # as from_pretrained would load it: RoPE's frequencies stay in fp32
        weight.data = weight.data.bfloat16()
    theirs = oracle_logprobs(oracle.to(DEVICE), ids)[range(699), ids[1:]]
    for part in slice(499), slice(499, None):  # prefill, and decode
        ours, allowed = ((each - exact)[part].abs().mean() for each in (torch.tensor(found), theirs))
        assert ours <= 2 * allowed


def test_a_request_may_be_longer_than_its_window_layers_could_store(models):
    model = models["gemma3"]  # a block holds the full layer, or one of the two window layers
    with engine(model.folder, num_kvcache_blocks=28) as llm:
        assert llm.stats()["max_model_len"] == 16 * (28 - 2 * 4)
        assert_matches(model.oracle, run(llm, random_prompts(300), greedy(20)))


def test_layers_with_shared_kv_compute_only_the_last_token_of_a_prompt(models, monkeypatch):
    with engine(models["gemma4-small"].folder) as llm:
        ops, counts = llm._client.executor.control.decoder.ops, []
        attention = ops.attention
        monkeypatch.setattr(ops, "attention", lambda q, *rest: counts.append(len(q)) or attention(q, *rest))
        run(llm, random_prompts(50), greedy(1))
    assert counts == [50, 50, 50, 1, 1]


def test_a_draft_model_with_windows(models):
    model = models["gemma4-small"]
    drafts = {"model": str(model.folder), "num_speculative_tokens": 3, "adaptive": False}
    with engine(model.folder, speculative_config=drafts) as llm:
        assert_matches(model.oracle, run(llm, random_prompts(5, 70), greedy(30)))
        assert llm.stats()["accepted_tokens"] == llm.stats()["drafted_tokens"] > 30


def test_constraints_and_penalties_with_drafts(models, tmp_path):
    model, (prompt,) = copy_of(models["gemma4-small"], tmp_path), random_prompts(60)
    save_tokenizer(tmp_path)
    settings = {"max_new_tokens": 30, "repetition_penalty": 3.0, "eos_token_id": None}
    expected = model.oracle.generate(torch.tensor([prompt]), **settings)[0, 60:].tolist()
    with engine(tmp_path, speculative_config=NGRAMS, max_num_batched_tokens=29) as llm:
        params = [greedy(40, structured_outputs={"regex": "[ab]{30}"}), greedy(30, repetition_penalty=3.0)]
        constrained, penalized = run(llm, [prompt] * 2, params)
    assert re.fullmatch("[ab]{30}", constrained["text"]) and penalized["token_ids"] == expected
    assert constrained["logprobs"] == pytest.approx(
        scores_of(model.oracle, prompt + constrained["token_ids"])[59:].tolist(), abs=2e-3
    )


def scores_of(oracle, prompt):
    return oracle_logprobs(oracle, prompt)[range(len(prompt) - 1), prompt[1:]]


def in_fp8(matrix):
    """The values after rounding, with a scale for each block of 128 x 128. It may be a stack of matrices."""
    if matrix.ndim == 3:
        return torch.stack([in_fp8(each) for each in matrix])
    rounded = matrix.clone()
    for block in (block for rows in rounded.split(128) for block in rows.split(128, 1)):
        scale = block.abs().max() / 448
        block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return rounded


@pytest.mark.parametrize("name", NEW_PARTS)
def test_fp8_weights_give_what_their_rounded_values_give(models, name):
    model = reloaded(models[name], models[name].folder)
    for key, weight in model.oracle.state_dict().items():
        if key.endswith(("_proj", "_proj.weight", "_projection.weight", "input_gate.weight")):
            weight.copy_(in_fp8(weight))
    with engine(model.folder, quantization="fp8", max_num_batched_tokens=40) as llm:
        assert_matches(model.oracle, run(llm, random_prompts(60), greedy(4)))


@pytest.mark.parametrize("name", NEW_PARTS)
def test_an_8_bit_cache_gives_what_rounded_keys_and_values_give(models, name, monkeypatch):
    model, (prompt,) = reloaded(models[name], models[name].folder), random_prompts(90)
    with engine(model.folder, kv_cache_quant="int8", max_num_batched_tokens=40) as llm:
        poison(llm)
        (output,) = run(llm, [prompt], greedy(2, prompt_logprobs=0))
        layers = llm._client.executor.control.decoder.layers
    found, unrounded = torch.tensor(output["prompt_logprobs"][1:]), scores_of(model.oracle, prompt)

    def in_int8(x, balance=1):
        scale = (x / balance).abs().amax(-1, keepdim=True) / 127
        return (x / balance / scale).round() * scale * balance

    def attend(module, q, k, v, *args, **kwargs):
        rotary = layers[module.layer_idx].mixer.rotary
        balance = torch.ones(k.shape[1], k.shape[3]) if rotary.balance is None else rotary.balance
        # The engine keeps the channels that RoPE turns at the start of a head.
        turned = torch.arange(k.shape[3]) % (k.shape[3] // 2) < rotary.table.shape[1] // 2
        balance = balance[:, (~turned).argsort(stable=True).argsort()]
        return plain(module, q, in_int8(k, balance[:, None]), in_int8(v), *args, **kwargs)

    family = sys.modules[type(model.oracle).__module__]
    plain = family.eager_attention_forward
    monkeypatch.setattr(family, "eager_attention_forward", attend)
    model.oracle.set_attn_implementation("eager")
    # The last bit of a key now and then tips it to the next code, so the two are not always equal.
    error, drift = ((found - each).abs().median() for each in (scores_of(model.oracle, prompt), unrounded))
    assert error < drift / 10 and drift < 0.02


@pytest.mark.parametrize("name", NEW_PARTS)
def test_batch_invariance(models, name):
    with engine(models[name].folder, batch_invariant=True, max_num_batched_tokens=20) as llm:
        prompts = random_prompts(7, 37)
        together = run(llm, prompts, greedy(3))
        llm.reset_prefix_cache()
        assert run(llm, prompts[1:], greedy(3))[0]["logprobs"] == together[1]["logprobs"]
        assert_matches(models[name].oracle, together)


@pytest.mark.parametrize("name", NEW_PARTS)
def test_sleep_and_an_update(models, tmp_path, name):
    new = tiny_windowed(tmp_path, name, seed=1)
    with engine(models[name].folder) as llm:
        run(llm, random_prompts(60), greedy(2))
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(new.oracle)
        assert_matches(new.oracle, run(llm, random_prompts(60), greedy(4)))


@pytest.mark.filterwarnings("ignore:::peft")
def test_adapters(models, tmp_path):
    def trained(model, base=None, **settings):
        base = base or reloaded(model, model.folder).oracle
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **settings)).eval()
        adapted.save_pretrained(tmp_path)
        return model._replace(oracle=adapted)

    check(trained(models["gemma4-small"], target_modules="all-linear"), lengths=[60], adapter=str(tmp_path))
    packed = in_mxfp4(models["gpt-oss"], tmp_path / "packed")  # its attention is in 16 bits
    check(trained(packed, packed.oracle, target_modules="all-linear"), lengths=[60], adapter=str(tmp_path))
    model = trained(models["gpt-oss"], target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match="gpt-oss's experts is not supported"):
        LLM(model.folder, adapter=str(tmp_path), device="cpu")


def test_4_bit_gemma(models, tmp_path):
    model = copy_of(models["gemma4-experts"], tmp_path / "plain")
    save_file(pack_folder(model.folder, tmp_path / "packed", "awq"), model.folder / "model.safetensors")
    check(reloaded(model, model.folder)._replace(folder=tmp_path / "packed"), lengths=[60])


def in_mxfp4(model, folder):
    """Random codes for the experts. The oracle gets their values as transformers unpacks them."""
    model, generator = reloaded(model, copy_of(model, folder).folder), torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.oracle.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, width, height = tensors.pop(name).shape
            shape = count, height, width // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model


def test_mxfp4_stays_packed(models, tmp_path):
    model = in_mxfp4(models["gpt-oss"], tmp_path)
    size = check(model, lengths=[60])["weight_bytes"]
    experts = 2 * 6 * 3 * 64 * 64  # each row of 64 is filled up to 128
    assert check(models["gpt-oss"], lengths=[5])["weight_bytes"] - size == experts * (4 - 2 * 17 / 32)
    with engine(model.folder, load_format="dummy") as llm:
        assert llm.stats()["weight_bytes"] == size and len(ids_of(run(llm, [[5, 6]], greedy(2)))[0]) == 2


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-experts"])
def test_two_ranks(models, tmp_path, name):
    if name == "gpt-oss":
        model = in_mxfp4(models[name], tmp_path)
    else:
        extra = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 311}
        model = tiny_windowed(tmp_path, name, **extra)
    check(model, lengths=[60], tensor_parallel_size=2)


def as_published(folder, architecture, prefix, drop, **values):
    """Beside a vision tower, and with config.json in the spelling of the hub's files."""
    config = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in config.items() if key not in ("architectures", *drop)} | values
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], "text_config": text}))

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
        tensors["model.vision_tower.encoder.weight"] = torch.ones(3)

    edit_tensors(folder, rename)


@pytest.mark.parametrize("name", ["gemma4-small", "gemma4-experts"])
def test_dummy_weights_run_and_have_the_real_size(models, name):
    with engine(models[name].folder) as real, engine(models[name].folder, load_format="dummy") as dummy:
        assert dummy.stats()["weight_bytes"] == real.stats()["weight_bytes"]
        assert run(dummy, random_prompts(40), greedy(2))[0]["finish_reason"] == "length"


def test_a_mistral_that_lists_its_layers(tmp_path):
    model = tiny_model(tmp_path, "Ministral", layer_types=[FULL, SLIDING], sliding_window=WINDOW)
    edit_config(tmp_path, architectures=["MistralForCausalLM"], model_type="mistral")
    check(model, lengths=[60])


def test_32_000_tokens_of_gemma_4_26b_fit_in_1_gib(tmp_path):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    others = {"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    (tmp_path / "config.json").write_text(
        json.dumps({"architectures": ["Gemma4ForCausalLM"], **sizes, **others})
    )
    config = EngineConfig(str(tmp_path), max_model_len=32_000, num_kvcache_blocks=2600)
    stats = start(config, DryRun(card_gib=24)).stats()
    assert stats["total_blocks"] * stats["block_size"] * stats["kv_bytes_per_token"] < 2**30


def test_gemma3_as_published(models, tmp_path):
    model = copy_of(models["gemma3"], tmp_path)
    rope = {"rope_theta": 1e5, "rope_local_base_freq": 1e3, "rope_scaling": {"type": "linear", "factor": 8.0}}
    drop = "layer_types", "rope_parameters", "tie_word_embeddings"
    as_published(
        tmp_path,
        "Gemma3ForConditionalGeneration",
        "language_model.model.",
        drop,
        sliding_window_pattern=3,
        **rope,
    )
    assert check(model, lengths=[60])["max_model_len"] == 1024


@pytest.mark.parametrize("name", ["gemma4-small", "gemma4-experts"])
def test_gemma4_as_published(models, tmp_path, name):
    model = copy_of(models[name], tmp_path)
    if name == "gemma4-small":
        unused = {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 64)}
        edit_tensors(tmp_path, lambda tensors: tensors.update(unused))
        with engine(tmp_path) as llm:
            llm.update_weights(load_file(tmp_path / "model.safetensors"))
    sizes = {"global_head_dim": 64, "num_global_key_value_heads": 1}
    as_published(
        tmp_path, "Gemma4ForConditionalGeneration", "model.language_model.", ["per_layer_config"], **sizes
    )
    check(model, lengths=[60])


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"layer_types": [SLIDING, FULL]}, "must list 3 layers"),
        ("gemma3", {"quantization_config": {"quant_method": "mxfp4"}}, "only for gpt-oss"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4-small", {"per_layer_config": {"2": {"head_dim": 64}}}, "the same for all layers"),
        ("gemma4-small", {"per_layer_config": {"0": {"sliding_window": 9}}}, "sliding_window"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"sliding_window": 0}, "sliding_window"),
        ("gpt-oss", {"quantization_config": {"quant_method": "fp8"}}, "quant_method"),
    ],
)
def test_an_unsupported_setting_is_named(models, name, values, words):
    with pytest.raises(ValueError, match=words):
        read_model_config(json.loads((models[name].folder / "config.json").read_text()) | values)


def test_gemma_never_gets_float16_by_default(models):
    values = json.loads((models["gemma3"].folder / "config.json").read_text()) | {"dtype": "float16"}
    assert choose_dtype("auto", read_model_config(values), torch.device("cuda")) == torch.bfloat16


def test_flash_attention_is_refused(models):
    with pytest.raises(ValueError, match="does not work with sliding windows"):
        LLM(models["mistral"].folder, device="cpu", attention_backend="flash_attn")

"""Each family and RoPE type, as a tiny random model, against transformers."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nanovllm.models.families import read_model_config, with_overrides
from tests.models.hybrid_models import HYBRID
from tests.support import TINY, assert_matches, engine, greedy, random_prompts, run, tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
ORIGINAL = 64  # the context before scaling; the prompts end before it, cross it and go far past it
SHORT, LONG = [1 + i / 4 for i in range(16)], [1.0 + i for i in range(16)]


def scaled(kind, **values):
    original = {"original_max_position_embeddings": ORIGINAL}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **original, **values}}


LLAMA3 = scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = scaled("yarn", factor=16.0)
MODELS = {
    "llama": ("Llama", {}),
    "llama3-tied": ("Llama", {**LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2-yarn": ("Qwen2", YARN),
    "qwen3": ("Qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "moe": ("Qwen3Moe", {**MOE, "norm_topk_prob": True}),
    "moe-dense-layer": ("Qwen3Moe", {**MOE, "mlp_only_layers": [1]}),
}
# These differ from the above only in what the host works out.
CPU_MODELS = {
    "qwen2-derived-head": ("Qwen2", {"head_dim": 16, "use_sliding_window": False, "sliding_window": 8}),
    "qwen3-biases": ("Qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
    "smollm3": ("SmolLM3", {"no_rope_layers": [0, 1], **YARN}),
    "five-heads-a-group": ("Qwen3", {"num_attention_heads": 5, "num_key_value_heads": 1}),
    "moe-every-second-layer": ("Qwen3Moe", {**MOE, "decoder_sparse_step": 2}),
    "yarn-betas": ("Qwen3", scaled("yarn", factor=16.0, beta_fast=4.0, beta_slow=0.5, truncate=False)),
    "yarn-mscale": ("Qwen3", scaled("yarn", factor=16.0, mscale=2.0, mscale_all_dim=0.5)),
    "yarn-attention-factor": ("Qwen3", scaled("yarn", factor=16.0, attention_factor=0.7)),
}


def edit_config(folder, drop=(), **values):
    path = folder / "config.json"
    config = {**json.loads(path.read_text()), **values}
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def check(model, device="cpu", lengths=(5, 60, 200), **options):
    """Without log-probabilities a GPU samples in a graph, so both ways are run."""
    with engine(model.folder, device=device, max_num_seqs=4, max_num_batched_tokens=64, **options) as llm:
        for logprobs in 0, None:
            prompts = random_prompts(*lengths, seed=int(logprobs is None))
            assert_matches(model.oracle, run(llm, prompts, greedy(logprobs=logprobs)))
        return llm.stats()


def tiny_minicpm(folder, **overrides):
    """Granite has MiniCPM4's tensors and scales under other names. Its config is replaced by MiniCPM's."""
    rope = scaled("longrope", short_factor=SHORT, long_factor=SHORT, rope_theta=1e4)
    scales = {
        "embedding_multiplier": 12,
        "residual_multiplier": 1.4 / math.sqrt(2),
        "logits_scaling": 64 / 16,
    }
    values = {"attention_multiplier": 32**-0.5, "tie_word_embeddings": True, **scales, **rope, **overrides}
    model = tiny_model(folder, "Granite", **values)
    edit_config(
        folder,
        drop=["model_type", "rope_parameters", "tie_word_embeddings", "attention_multiplier", *scales],
        architectures=["MiniCPMForCausalLM"],
        auto_map={"AutoConfig": "configuration_minicpm.MiniCPMConfig"},
        rope_scaling={key: value for key, value in rope["rope_parameters"].items() if key != "rope_theta"},
        scale_emb=12,
        scale_depth=1.4,
        dim_model_base=16,
    )
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_family(tmp_path, name, device):
    family, values = MODELS[name]
    check(tiny_model(tmp_path, family, **values), device)


@pytest.mark.parametrize("name", CPU_MODELS)
def test_variant(tmp_path, name):
    family, values = CPU_MODELS[name]
    model = tiny_model(tmp_path, family, **values)
    if values.get("head_dim") == 16:
        edit_config(tmp_path, drop=["head_dim"], sliding_window=8)
    check(model)


@pytest.mark.parametrize("device", DEVICES)
def test_minicpm_with_its_defaults(tmp_path, device):
    check(tiny_minicpm(tmp_path), device)


@pytest.mark.parametrize(("window", "layers_a_block"), [(None, 2), (8192, 2), ("absent", 1)])
def test_mistral_needs_window_blocks_only_if_its_window_can_slide(tmp_path, window, layers_a_block):
    model = tiny_model(tmp_path, "Mistral", max_position_embeddings=8192)
    edit_config(tmp_path, drop=["sliding_window"] if window == "absent" else [], sliding_window=window)
    stats = check(model, num_kvcache_blocks=1100)
    assert (stats["max_model_len"], stats["kv_bytes_per_token"]) == (8192, layers_a_block * 2 * 2 * 32 * 4)


if hasattr(transformers, "MiniCPM5MoeConfig"):  # older versions of transformers have no oracle for it

    @pytest.mark.parametrize("device", DEVICES)
    def test_minicpm5_moe(tmp_path, device):
        sizes = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
        model = tiny_model(tmp_path, "MiniCPM5Moe", n_shared_experts=2, **sizes)
        model.oracle.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.linspace(-0.3, 0.3, 8))
        for as_published in True, False:
            model.oracle.save_pretrained(tmp_path, save_original_format=as_published)
            check(model, device)


def test_minicpm_untied(tmp_path):
    model = tiny_minicpm(tmp_path, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=False, model_type="minicpm")
    check(model)


@pytest.mark.parametrize("extra", [{}, {"factor": 4.0}, {"attention_factor": 1.3}])
def test_longrope_keeps_the_original_context_unless_more_is_asked_for(tmp_path, extra):
    model = tiny_model(tmp_path, "Llama", **scaled("longrope", short_factor=SHORT, long_factor=LONG, **extra))
    assert check(model, lengths=(5, 50))["max_model_len"] == ORIGINAL
    check(model, lengths=(ORIGINAL + 1, 200), max_model_len=256)


@pytest.mark.parametrize("key", ["rope_type", "type"])
@pytest.mark.parametrize("rope", [LLAMA3, YARN, CPU_MODELS["yarn-betas"][1], MODELS["qwen3"][1]])
def test_the_spelling_of_transformers_4(rope, key):
    """It gives the same model as version 5's spelling, which the tests above compare with transformers."""
    values, scaling = {"architectures": ["LlamaForCausalLM"], **TINY}, dict(rope["rope_parameters"])
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    scaling = None if scaling == {"rope_type": "default"} else scaling
    old = {"rope_theta": theta, "rope_scaling": scaling, "torch_dtype": "float16"}
    assert read_model_config(values | old) == read_model_config(values | rope | {"dtype": "float16"})


def test_yarn_lengthens_a_config_that_was_left_alone(tmp_path):
    model = tiny_model(tmp_path, "Qwen2", **YARN)
    edit_config(tmp_path, max_position_embeddings=ORIGINAL)
    assert check(model)["max_model_len"] == 16 * ORIGINAL


@pytest.mark.parametrize("stacked", [False, True])
def test_both_layouts_of_experts(tmp_path, stacked):
    model = tiny_model(tmp_path, "Qwen3Moe", **MOE)
    model.oracle.save_pretrained(tmp_path, save_original_format=not stacked)
    assert ("model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")) == stacked
    spellings = ["num_experts", "num_local_experts"]
    edit_config(tmp_path, drop=[spellings[not stacked]], **{spellings[stacked]: 8})
    check(model)


def test_a_tied_model_may_store_either_matrix_or_both(tmp_path):
    model, embedding = tiny_model(tmp_path, "Qwen3", tie_word_embeddings=True), "model.embed_tokens.weight"
    size = check(model)["weight_bytes"]
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors[embedding].clone()}))
    assert check(model)["weight_bytes"] == size
    edit_tensors(tmp_path, lambda tensors: tensors.pop(embedding))
    assert check(model)["weight_bytes"] == size


def test_a_fine_tuned_head_is_used_although_the_config_says_tied(tmp_path):
    model = tiny_model(tmp_path, "Qwen3")
    edit_config(tmp_path, tie_word_embeddings=True)
    check(model._replace(oracle=type(model.oracle).from_pretrained(tmp_path)))
    check(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_16_bit_weights(tmp_path, dtype):
    model = tiny_model(tmp_path / "whole", "Qwen2")
    model.oracle.to(dtype).save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    oracle = type(model.oracle).from_pretrained(tmp_path / "shards", dtype=torch.float32)
    check(model._replace(folder=tmp_path / "shards", oracle=oracle))


@pytest.mark.parametrize("model_type", [None, "minicpm"])
def test_minicpm_gets_one_bos_and_none_of_its_code_runs(tmp_path, model_type):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tiny_minicpm(tmp_path)
    edit_config(tmp_path, drop=[] if model_type else ["model_type"], model_type=model_type)
    (tmp_path / "configuration_minicpm.py").write_text("raise SystemExit('the checkpoint was run')")
    words = ["<unk>", "<s>", "</s>", "user", "hello", "assistant"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>",
        "chat_template": "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant",
    }  # fmt: skip
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with engine(tmp_path) as llm:
        chat = llm.chat([{"role": "user", "content": "hello"}], greedy(1), use_tqdm=False)["outputs"]
        outputs = chat + run(llm, ["hello", "<s> hello"], greedy(1))
    assert [output["prompt_token_ids"] for output in outputs] == [[1, 3, 4, 5], [1, 4], [1, 4]]


@pytest.mark.parametrize("stored_as_4", [False, True])
@pytest.mark.parametrize(("section", "key"), [("rope_scaling", "type"), ("rope_parameters", "rope_type")])
def test_hf_overrides_turn_on_yarn_in_any_spelling(tmp_path, stored_as_4, section, key):
    model = tiny_model(tmp_path, "Qwen3", **YARN)
    if stored_as_4:
        edit_config(tmp_path, ["rope_parameters"], rope_theta=5e4, rope_scaling={"rope_type": "default"})
    else:
        edit_config(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5e4})
    overrides = {section: {key: "yarn", "factor": 16.0, "original_max_position_embeddings": ORIGINAL}}
    with engine(tmp_path, hf_overrides=overrides) as llm:
        llm.update_weights(tmp_path)  # its config.json gets the overrides too
        assert_matches(model.oracle, run(llm, random_prompts(100), greedy()))


@pytest.mark.parametrize("is_nested", [False, True])
def test_hf_overrides_reach_the_text_model(is_nested):
    def read(text, overrides):
        values = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": HYBRID | text}
        return read_model_config(with_overrides(values, overrides))

    stored = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    yarn = {"rope_type": "yarn", "factor": 4.0}
    overrides = {"text_config": {"rope_parameters": yarn}} if is_nested else {"rope_scaling": yarn}
    overridden = read({"rope_parameters": stored}, overrides)
    assert overridden == read({"rope_parameters": stored | yarn}, {}) and overridden.max_positions == 4096


@pytest.mark.parametrize("family", ["SmolLM3", "GptOss", "Gemma4"])
def test_hf_overrides_keep_the_rope_settings_that_they_do_not_name(family):
    def read(rope, overrides):
        values = {"architectures": [f"{family}ForCausalLM"], **TINY, "num_local_experts": 4}
        return read_model_config(with_overrides(values | {"rope_parameters": rope}, overrides))

    stored, yarn = {"rope_type": "default", "rope_theta": 5e6}, {"rope_type": "yarn", "factor": 2.0}
    if family == "Gemma4":
        nested = {"rope_parameters": {"full_attention": yarn}}
        assert read({"full_attention": stored}, nested) == read({"full_attention": stored | yarn}, {})
    assert read(stored, {"rope_scaling": yarn}) == read(stored | yarn, {}) != read(yarn, {})


@pytest.mark.parametrize(
    ("key", "overrides"),
    [
        ("max_position_embedings", {"max_position_embedings": 4096}),
        ("rope_scalling", {"rope_scalling": {"rope_type": "yarn", "factor": 4.0}}),
        ("betafast", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_slow": 2, "betafast": 8}}),
    ],
)
def test_a_misspelt_override_is_refused(qwen3, key, overrides):
    with (
        pytest.raises(ValueError, match=f"hf_overrides: '{key}'"),
        engine(qwen3.folder, hf_overrides=overrides),
    ):
        pass

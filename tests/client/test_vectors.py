"""Embeddings and classifiers, against transformers' hidden states and logits."""

import base64
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

from examples import grpo
from nanovllm import LLM, compat
from nanovllm.cli import main
from tests import scripted
from tests.models.hybrid_models import tiny_hybrid
from tests.serving.processes import CPU, read_records, talking_model, write_lines
from tests.support import TINY, assert_matches, engine, greedy, random_prompts, tiny_model

TEXTS = ["a short one", "and one that is rather longer than the other, with 中文 in it"]
END = scripted.ID["<note>"]


def edit(path, **values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def write_modules(folder, *kinds):
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(["Transformer", *kinds])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """As Qwen3-Embedding-8B: untied, with no lm_head and no "model.", and with an added end token."""
    folder = scripted.save(tmp_path_factory.mktemp("embedder"))
    body = tiny_model(folder, "Qwen3", vocab_size=scripted.VOCAB).oracle.model
    body.save_pretrained(folder)
    edit(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <note>", special_tokens=[("<note>", END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_modules(folder, "Pooling", "Normalize")
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    edit(folder / "1_Pooling/config.json", word_embedding_dimension=64, **flags)
    return folder, body, tokenizer


@pytest.fixture
def own(embedder, tmp_path):
    return shutil.copytree(embedder[0], tmp_path / "own")


def states(body, prompts):
    return np.array([body(torch.tensor([ids])).last_hidden_state[0, -1].numpy() for ids in prompts])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_embeddings_are_the_same_in_chunks_and_from_the_cache(embedder):
    folder, body, tokenizer = embedder
    ids = [tokenizer.encode(text).ids for text in TEXTS]
    expected = states(body, ids)
    with engine(folder, max_num_batched_tokens=8) as llm:
        cold, warm = llm.embed(TEXTS), llm.embed(ids)
        stats = llm.stats()
        assert stats["cached_prompt_tokens"] >= 48 and stats["generated_tokens"] == 0
        assert llm.embed(TEXTS[1], dimensions=10) == pytest.approx(unit(expected[1:, :10]), abs=1e-5)
        cut = llm.embed(TEXTS, truncate_prompt_tokens=5)
        assert llm.embed([]).shape == (0, 64)
        for call, cause in [
            (lambda: llm.generate("a"), "use embed"),
            (lambda: llm.classify("a"), "ForSequenceClassification"),
            (lambda: llm.embed("a", dimensions=65), "dimensions"),
            (lambda: llm.embed(["a", "b" * 2000]), "prompt 1: its 2001 tokens"),
        ]:
            with pytest.raises(ValueError, match=cause):
                call()
    assert cold.dtype == np.float32
    assert np.stack([cold, warm]) == pytest.approx(np.stack([unit(expected)] * 2), abs=1e-5)
    assert cut == pytest.approx(unit(states(body, [[*each[:4], END] for each in ids])), abs=1e-5)


def test_the_folder_sets_the_prefix_the_length_and_the_norm(embedder, own):
    _, body, tokenizer = embedder
    write_modules(own, "Pooling")
    edit(own / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    edit(own / "config_sentence_transformers.json", prompts={"query": "Q: "}, default_prompt_name="query")
    ids = [[*tokenizer.encode(f"q: {text}").ids[:-1][:19], END] for text in TEXTS]
    with engine(own) as llm:
        assert llm.embed([text.upper() for text in TEXTS]) == pytest.approx(states(body, ids), abs=1e-4)


def test_what_we_lack_is_refused_by_name(own):
    def assert_refused(cause):
        with pytest.raises(ValueError, match=cause), engine(own) as llm:
            llm.embed("a")

    edit(own / "1_Pooling/config.json", pooling_mode_lasttoken=False, pooling_mode_mean_tokens=True)
    assert_refused("mean_tokens")
    write_modules(own, "Pooling", "Dense")
    assert_refused("Dense")
    edit(own / "config.json", is_causal=False)
    assert_refused("both ways")
    edit(own / "config.json", architectures=["BertModel"], model_type="bert")
    assert_refused("BertModel is an encoder")


@pytest.mark.parametrize("kind", ["speculating", "hybrid"])
def test_a_causal_model_embeds_while_it_generates(kind, qwen3, tmp_path):
    model, prompts = tiny_hybrid(tmp_path) if kind == "hybrid" else qwen3, random_prompts(1, 16, 40)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}
    with engine(model.folder, speculative_config=None if kind == "hybrid" else drafts) as llm:
        deltas = []
        for delta in llm.stream([[5, 6, 7] * 4], greedy(6)):
            deltas += delta["token_ids"]
            assert llm.embed(prompts) == pytest.approx(unit(states(model.oracle.model, prompts)), abs=1e-4)
    assert_matches(model.oracle, [{"prompt_token_ids": [5, 6, 7] * 4, "token_ids": deltas}])


@pytest.mark.parametrize(
    ("labels", "problem", "activation"),
    [
        (1, None, torch.sigmoid),
        (2, None, lambda x: x.softmax(0)),
        (3, "multi_label_classification", torch.sigmoid),
    ],
)
def test_classifiers_match_transformers(labels, problem, activation, own):
    (own / "modules.json").unlink()
    sizes = TINY | {"vocab_size": scripted.VOCAB, "pad_token_id": END, "initializer_range": 0.2}
    config = transformers.LlamaConfig(**sizes, num_labels=labels, problem_type=problem)
    model = transformers.LlamaForSequenceClassification(config).eval().requires_grad_(False)
    model.save_pretrained(own)
    conversation = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    with engine(own) as llm:
        ids = llm.tokenizer(TEXTS)["input_ids"]  # these end in the padding token
        ids.append(llm.tokenizer.apply_chat_template(conversation, return_dict=False))
        for _ in range(2):
            for result, each in zip(llm.classify([*TEXTS, conversation]), ids, strict=True):
                logits = model(torch.tensor([each])).logits[0]
                assert result["logits"] == pytest.approx(logits.tolist(), abs=1e-4)
                assert result["probabilities"] == pytest.approx(activation(logits).tolist(), abs=1e-4)
                assert result["label"] == f"LABEL_{logits.argmax()}"
            model.score.weight.neg_()
            llm.update_weights(model)
        for method in llm.generate, llm.embed:
            with pytest.raises(ValueError, match="use classify"):
                method("a")
    with compat.LLM(own, device="cpu", dtype="float32", num_kvcache_blocks=16, runner="pooling") as llm:
        (output,) = llm.classify(TEXTS[0])
    logits = model(torch.tensor(ids[:1])).logits[0]
    assert output.outputs.probs == pytest.approx(activation(logits).tolist(), abs=1e-4)


def test_an_overflow_is_an_error_and_no_vector(tmp_path):
    with LLM(scripted.save(tmp_path), device="cpu", dtype="float16", num_kvcache_blocks=8) as llm:
        with pytest.raises(RuntimeError, match=r"prompt 1: .* NaN"):
            llm.embed([[5], [scripted.OVERFLOW]])
        assert np.isfinite(llm.embed([5])).all()


def test_vllm_scripts_and_batch_files_get_the_same_vectors(embedder, tmp_path):
    folder, body, tokenizer = embedder
    ids = [tokenizer.encode(text).ids for text in TEXTS]
    expected = unit(states(body, ids)[:, :8])
    with compat.LLM(folder, device="cpu", num_kvcache_blocks=16, task="embed") as llm:
        outputs = llm.embed(
            [TEXTS[0], {"prompt": TEXTS[1]}], pooling_params=compat.PoolingParams(dimensions=8)
        )
    assert np.array([each.outputs.embedding for each in outputs]) == pytest.approx(expected, abs=1e-5)
    assert [each.prompt_token_ids for each in outputs] == ids

    bodies = [{"input": TEXTS}, {"input": ids[1], "encoding_format": "base64"}, {"input": []}]
    lines = [
        {"custom_id": i, "url": "/v1/embeddings", "body": {**each, "dimensions": 8}}
        for i, each in enumerate(bodies)
    ]
    write_lines(tmp_path / "in", lines)
    files = "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")
    main(["run-batch", str(folder), *files, "--temperature", "0", *CPU])
    floats, packed, empty = sorted(read_records(tmp_path / "out"), key=lambda record: record["custom_id"])
    reply = floats["response"]["body"]
    assert np.array([each["embedding"] for each in reply["data"]]) == pytest.approx(expected, abs=1e-5)
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == sum(map(len, ids))
    raw = base64.b64decode(packed["response"]["body"]["data"][0]["embedding"])
    assert np.frombuffer(raw, "<f4") == pytest.approx(expected[1], abs=1e-5)
    assert "no tokens" in json.dumps(empty)


def test_grpo_takes_its_rewards_from_a_reward_model(own, tmp_path, capsys):
    config = transformers.LlamaConfig(**TINY | {"vocab_size": scripted.VOCAB}, num_labels=1)
    model = transformers.LlamaForSequenceClassification(config).requires_grad_(False)
    model.model.embed_tokens.weight.fill_(1)
    for layer in model.model.layers:  # so every text's last state is all ones
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.score.weight.fill_(0.5)
    model.save_pretrained(own)
    flags = "--steps 2 --prompts 1 --group 2 --max-tokens 2"
    grpo.main(f"--model {talking_model(tmp_path)} --reward-model {own} {flags}".split())
    assert capsys.readouterr().out.count("reward 32.000") == 2

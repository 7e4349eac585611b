"""Ids and text are those of the checkpoint's own files, as the tokenizers library reads them."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers

from nanovllm.text.tokenizer import Tokenizer
from tests import scripted
from tests.support import engine, greedy
from tests.text import tool_models

TEXT = " Hello  big world\n\t12345 naïve 😀 don't ."


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        "bytes": tool_models.random_model(tmp_path_factory.mktemp("bytes")),
        "pieces": scripted.save(tmp_path_factory.mktemp("pieces")),
    }


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["bytes"], tmp_path / "model")


def edit_json(path, **values):
    path.write_text(json.dumps({**json.loads(path.read_text("utf-8")), **values}))


@pytest.mark.parametrize(
    "name", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "TheirOwnTokenizer"]
)
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_the_class_in_the_config_changes_nothing(originals, tmp_path, kind, name):
    folder = shutil.copytree(originals[kind], tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name, clean_up_tokenization_spaces=True)
    oracle, tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), Tokenizer(folder)
    ids = oracle.encode(TEXT).ids
    assert tokenizer.encode(TEXT) == tokenizer.public.encode(TEXT) == ids
    assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=False)


def test_a_trainers_padding_and_truncation_are_not_applied(folder):
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = [each.ids for each in oracle.encode_batch([TEXT, "a"])]
    oracle.enable_truncation(4)
    oracle.enable_padding(length=4, pad_token="<end>")
    oracle.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokenizer.encode_batch, [[TEXT, "a"]] * 50)) == [expected] * 50


def test_every_file_may_have_a_bom(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\r\n!")
    for path in *folder.glob("*.json"), folder / "chat_template.jinja":
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    with engine(folder) as llm:
        (output,) = llm.chat([{"role": "user", "content": "é"}], greedy(1), use_tqdm=False)["outputs"]
        assert output["prompt_token_ids"] == llm.tokenizer.encode("é\n!")


def test_a_vocabulary_and_merges_serve_without_tokenizer_json(smollm, tmp_path):
    for name in "vocab.json", "merges.txt", "tokenizer_config.json", "config.json":
        shutil.copy(Path(smollm) / name, tmp_path)
    text = "Hello big world<|im_end|>"
    assert Tokenizer(tmp_path).encode(text) == Tokenizer(Path(smollm)).encode(text)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(ValueError, match=r"merges\.txt"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "is a git-LFS pointer"),
        ("tokenizer.json", b'{"version": "1.0", "trunc', "cannot be read"),
        ("tokenizer_config.json", b"", "cannot be read"),
        ("tokenizer_config.json", b"[]", "does not hold a JSON object"),
        ("chat_template.jinja", b"\xff\xfe{\x00", "cannot be read: 'utf-8'"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(folder, name, data, cause):
    (folder / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        Tokenizer(folder)


def test_a_sentencepiece_model_names_the_packages_that_it_needs(folder, monkeypatch):
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ValueError, match="pip install sentencepiece"):
        Tokenizer(folder)

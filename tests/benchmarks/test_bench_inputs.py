"""The flags, and the files that users give the benchmarks."""

import argparse
import codecs
import hashlib
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from benchmarks.inputs import files
from benchmarks.inputs.files import InputFile, text_field
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.flags import add_engine_flags, engine_options


def parse_flags(line, **how):
    parser = argparse.ArgumentParser()
    add_engine_flags(parser, **how)
    return engine_options(parser.parse_args(line.split()))


def test_flags_give_typed_options_and_only_those_that_were_named():
    assert parse_flags("") == {}
    options = parse_flags(
        "--max-model-len 4096 --no-enable-prefix-caching --enforce-eager --gpu-memory-utilization .5 "
        "--kv-cache-quant fp8 --revision 123"
    )
    assert options == {
        "max_model_len": 4096, "enable_prefix_caching": False, "enforce_eager": True,
        "gpu_memory_utilization": 0.5, "kv_cache_quant": "fp8", "revision": "123",
    }  # fmt: skip
    assert EngineConfig("model", **options).kv_cache_quant == "fp8_e4m3fn"


def test_every_option_is_a_flag_unless_it_is_omitted():
    parser = argparse.ArgumentParser()
    add_engine_flags(parser, omit=["seed"])
    words = parser.format_help().replace(",", " ").split()
    missing = [f.name for f in fields(EngineConfig) if "--" + f.name.replace("_", "-") not in words]
    assert missing == ["model", "seed"]


def test_flags_do_not_import_torch():
    code = "import sys, nanovllm.options.flags; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


def read_texts(tmp_path, data):
    (tmp_path / "in.jsonl").write_bytes(data)
    return InputFile.read(tmp_path / "in.jsonl").records(lambda record: text_field(record, "text"))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = '{"text": "café\u2028北京"}\n\n \t\n{"text": "a\tb", "other": 1}'
    data = text.replace("\n", line_end).encode(encoding)
    assert read_texts(tmp_path, data) == {1: "café\u2028北京", 4: "a\tb"}
    file = InputFile.read(tmp_path / "in.jsonl")
    assert file.text == text
    assert file.describe() == {"name": "in.jsonl", "sha256": hashlib.sha256(data).hexdigest()}


def test_joined_files_may_each_have_a_bom(tmp_path):
    assert read_texts(tmp_path, (codecs.BOM_UTF8 + b'{"text": "a"}\n') * 2) == {1: "a", 2: "a"}


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (b'{"text": ', "one JSON object"),
        (b"[1, 2]", "one JSON object"),
        (b'{"text": null, "txet": "a"}', "value for 'text', and has only .'txet'"),
        (b'{"text": 5}', "'text' must be text"),
        (b'{"text": "\\ud800"}', "'text' must be text with no lone surrogate"),
        (b'{"text": "caf\xe9"}', "save it as UTF-8"),
        pytest.param(b"[" * 1_000_000, "nested too deeply", id="nested"),
    ],
)
@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
def test_a_bad_line_is_named(tmp_path, bom, second_line, cause):
    with pytest.raises(ValueError, match=f"in.jsonl, line 2: .*{cause}"):
        read_texts(tmp_path, bom + b'{"text": "a"}\r\n' + second_line)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b" \r\n", "empty"), (b"PK\3\4\0\0", "not text"), (b"a" * 65, "larger")],
)
def test_a_file_that_is_no_text_is_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(files, "MAX_BYTES", 64)
    with pytest.raises(ValueError, match=cause):
        read_texts(tmp_path, data)

"""run-batch never mixes two jobs in one output, and resumes whatever is still the same job."""

import json
import os
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from nanovllm.cli import main
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.bodies import COMPLETIONS, Defaults
from nanovllm.serving.batch.fingerprints import (
    command_fingerprints,
    model_fingerprints,
    request_fingerprints,
)
from nanovllm.serving.batch.job import open_job
from tests.models.test_families import edit_config, edit_tensors
from tests.serving.processes import CPU, RELEASED, read_records, talking_model, texts_of, write_lines

APPLE, BANANA, CHERRY = ({"prompt": word} for word in ("apple", "banana", "cherry"))
A, B, C = ({"custom_id": line["prompt"][0], **line} for line in (APPLE, BANANA, CHERRY))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talking_model(tmp_path_factory.mktemp("talking"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(model, out, tmp_path):
    def run(lines, *flags, model=model, piped=False):
        source = lines if isinstance(lines, Path) else write_lines(tmp_path / "in.jsonl", lines)
        reader, writer = os.pipe()
        with open(reader), open(writer, "wb") as pipe:
            pipe.write(source.read_bytes())
            pipe.close()
            files = "-i", f"/dev/fd/{reader}" if piped else source, "-o", out
            greedy = "--temperature", 0, "--max-tokens", 4
            return main(list(map(str, ["run-batch", model, *files, *CPU, *greedy, *flags])))

    return run


@pytest.fixture
def refused(run, out, capsys):
    """The error of a run that must change nothing, not even the cut record at the output's end."""

    def refused(*args, **options):
        out.write_bytes(before := out.read_bytes() + b'{"id":"batch_req_1')
        capsys.readouterr()
        assert run(*args, **options) == 2 and out.read_bytes() == before
        error = capsys.readouterr().err
        assert "--force-resume" in error
        return error

    return refused


def prompt_tokens(out):
    """By custom_id. "apple" has 6 with its BOS, and "banana" 7."""
    answers = [record for record in read_records(out) if record["response"]]
    return {each["custom_id"]: each["response"]["body"]["usage"]["prompt_tokens"] for each in answers}


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([APPLE, BANANA], [CHERRY, APPLE, BANANA], "line 1 of the input"),
        ([APPLE, BANANA], [BANANA], "goes by its number"),
        ([A, B], [[1], C, A, {**B, "prompt": "bananas"}], "line 4 of the input"),
        ([A, B], [A, {**B, "max_tokens": 2}], "line 2 of the input"),
        ([A, {**B, "top_k": -5}], [A, B], "delete that record"),
        ([A, B], [C], "no answer in"),
    ],
)
def test_a_changed_input_is_refused_at_its_first_changed_line(run, refused, first, second, cause, piped):
    run(first)
    assert cause in refused(second, piped=piped)


@pytest.mark.parametrize(
    "flag", [("--temperature", 1), ("--top-p", 0.5), ("--max-tokens", 5), ("--system", "x"), ("--seed", 0)]
)
def test_other_defaults_are_refused(run, refused, flag):
    assert run([A]) == 0
    assert "other defaults" in refused([A, B], *flag)


OTHER_MODELS = {
    "one weight": lambda folder: edit_tensors(folder, lambda each: each["lm_head.weight"][9, 9].add_(1)),
    "config": lambda folder: edit_config(folder, rms_norm_eps=0.1),
    "template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    "images": lambda folder: (folder / "preprocessor_config.json").write_text('{"max_pixels": 9}'),
    "sampling": lambda folder: (folder / "generation_config.json").write_text('{"top_k": 3}'),
}


@pytest.mark.parametrize("lines", [[A], [A, B]], ids=["complete", "incomplete"])
@pytest.mark.parametrize("change", OTHER_MODELS)
def test_another_model_in_the_same_folder_is_refused(run, refused, model, tmp_path, change, lines):
    folder = shutil.copytree(model, tmp_path / "model")
    assert run([A], model=folder) == 0
    OTHER_MODELS[change](folder)
    assert "another model" in refused(lines, model=folder)


@pytest.mark.parametrize("flag", [("--load-format", "dummy"), ("--kv-cache-quant", "int8")])
def test_an_option_that_changes_the_answers_is_refused(run, refused, flag):
    assert run([A]) == 0
    assert "another model" in refused([A, B], *flag)


@pytest.mark.parametrize("flag", [("--logprobs-mode", "processed_logprobs"), ("--max-model-len", 64)])
def test_other_options_are_refused(run, refused, flag):
    assert run([A]) == 0
    assert "other options" in refused([A, B], *flag)


def test_an_option_that_is_added_later_changes_the_fingerprint(monkeypatch):
    later = make_dataclass("Later", [("new", int, 0)], bases=(EngineConfig,))
    monkeypatch.setattr(EngineConfig, "new", 0, raising=False)
    configs = EngineConfig("m"), later("other", max_num_seqs=2), later("m", new=1)
    today, harmless, changed = (command_fingerprints(each, Defaults({})) for each in configs)
    assert today == harmless != changed


def test_the_order_of_a_schema_s_properties_counts_and_a_message_s_does_not(run, refused):
    def line(names, message):
        schema = {"properties": {name: {"type": "boolean"} for name in names}}
        return {"custom_id": "s", "messages": [message], "structured_outputs": {"json": schema}}

    message = {"role": "user", "content": "hi"}
    assert run([line("xy", message)]) == run([line("xy", dict(reversed(message.items())))]) == 0
    assert "line 1 of the input" in refused([line("yx", message)])


def test_replicas_must_have_the_same_model(out, tmp_path):
    with open_job(write_lines(tmp_path / "in", [A]), out, EngineConfig("m"), Defaults({})) as job:
        job.use_model({"model": "one"})
        with pytest.raises(ValueError, match="two replicas"):
            job.use_model({"model": "another"})


@pytest.mark.parametrize("piped", [False, True])
def test_the_same_job_resumes_however_it_is_moved_or_saved(run, model, out, tmp_path, piped):
    assert run([APPLE, A, {**B, "max_tokens": 3}]) == 0
    before = out.read_bytes()
    resaved = {"custom_id": "b", "url": COMPLETIONS, "body": {"max_tokens": 3.0, "n": None, **BANANA}}
    moved = shutil.copytree(model, tmp_path / "elsewhere")
    flags = "--max-num-seqs", 2, "--served-model-name", "other"
    assert run([APPLE, C, resaved, A, BANANA], *flags, model=moved, piped=piped) == 0
    assert out.read_bytes().startswith(before) and texts_of(out).keys() == {"1", "a", "b", "c", "5"}
    assert run([A]) == 0  # nor need all lines stay


def test_force_resume_keeps_the_records_and_runs_the_rest(run, refused, out):
    assert run([A]) == 0
    before, lines = out.read_bytes(), [{**A, "prompt": "apricot"}, B]
    assert run(lines, "--force-resume", "--max-tokens", 2, "--load-format", "dummy") == 0
    assert out.read_bytes().startswith(before) and prompt_tokens(out) == {"a": 6, "b": 7}
    assert "line 2 of" in refused([A, B])  # the output is known to be mixed from now on


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([APPLE, {"custom_id": "1", **BANANA}], {"line-1": 6, "1": 7}),
        ([APPLE, {"custom_id": 1, **APPLE}], {"line-1": 6, 1: 6}),
        ([{"custom_id": "2", **APPLE}, BANANA], {"2": 6, "line-2": 7}),
    ],
)
def test_a_custom_id_does_not_collide_with_a_line_s_number(run, out, lines, expected):
    assert run(lines) == 0 and prompt_tokens(out) == expected
    for record in out.read_bytes().splitlines(keepends=True):
        out.write_bytes(record)
        assert run(lines) == 0 and prompt_tokens(out) == expected and len(read_records(out)) == 2


def test_a_custom_id_cannot_take_over_a_numbered_record(run, out):
    assert run([APPLE]) == 0
    assert run([APPLE, {"custom_id": "1", **BANANA}]) == 1
    assert prompt_tokens(out) == {"1": 6} and "its number" in read_records(out)[1]["error"]["message"]


def test_a_released_output_resumes_and_its_new_records_are_checked(run, refused, out, tmp_path):
    released = (RELEASED / "batch_output.jsonl").read_bytes()
    out.write_bytes(released)
    source = tmp_path / "longer.jsonl"
    source.write_bytes((RELEASED / "batch_input.jsonl").read_bytes() + json.dumps(A).encode())
    assert run(source) == 1  # some of its lines had failed
    assert json.loads(out.read_bytes().removeprefix(released))["custom_id"] == "a"
    assert "other defaults" in refused(source, "--max-tokens", 9)


def test_a_released_output_with_fingerprints_is_recognised_and_resumes(run, refused, out):
    *kept, _ = (RELEASED / "batch_output_fingerprints.jsonl").read_bytes().splitlines(keepends=True)
    source, model = RELEASED / "batch_input_fingerprints.jsonl", RELEASED / "batch_model"
    flags = ["--seed", 1, "--reasoning-parser", "qwen3", "--logprobs-mode", "processed_logprobs"]
    out.write_bytes(b"".join(kept))
    assert "another model" in refused(source, *flags, model=model)
    assert run(source, *flags, "--kv-cache-quant", "int8", model=model) == 1  # some of its lines had failed
    assert json.loads(out.read_bytes().removeprefix(b"".join(kept)))["custom_id"] == "schema"


def test_fingerprints_keep_their_values_since_records_store_them(tmp_path):
    sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **dict.fromkeys(sizes, 64)}
    (tmp_path / "preprocessor_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(
        json.dumps({**config, "max_position_embeddings": 64, "head_dim": 16})
    )
    options = EngineConfig(tmp_path, max_model_len=9, seed=1, load_format="dummy")
    of_job = command_fingerprints(options, Defaults({"top_p": 0.5})) | model_fingerprints(options)
    assert request_fingerprints(COMPLETIONS, APPLE) | of_job == {
        "request": "1f5334de9a10f81b",
        "order": "b3ff7c8209cdb443",
        "defaults": "634a5160f53965c1",
        "options": "e40b299fc497e80c",
        "model": "ad723cb82e20cdd3",
        "processor": "874d26d318373cf6",
    }

"""run-batch: files as people save them, bad lines, and runs that are cut short."""

import codecs
import json
import math
import random
import re
import resource
import shutil
import subprocess
import sys
import tracemalloc

import pytest

from nanovllm import SamplingParams
from nanovllm.cli import main
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.bodies import CHAT, COMPLETIONS, EMBEDDINGS, MAX_IMAGE_BODY_BYTES, Defaults
from nanovllm.serving.batch import job as batch
from nanovllm.serving.batch.output_file import OutputFile, failed
from tests import support
from tests.serving.processes import (
    CPU,
    RELEASED,
    count_lines,
    key_paths,
    permit_step,
    read_records,
    running,
    start,
    talking_model,
    texts_of,
    write_lines,
)

CHINESE = [{"role": "user", "content": "你好\u2028世界\x85"}]  # str.splitlines would cut this twice
LINES = [
    {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"model": "any", "messages": CHINESE}},
    {"custom_id": "中", "method": "POST", "url": COMPLETIONS, "body": {"prompt": [5, 6, 7]}},
    {"custom_id": 9, "prompt": "hello"},
]
GREEDY = "--temperature", 0, "--max-tokens", 6
MANY = [{"custom_id": f"r{i}", "prompt": f"line {i}", "max_tokens": 5 + i % 20} for i in range(120)]
SAMPLING = list(vars(SamplingParams()))
SEEDED = "--seed", 1, "--max-num-seqs", 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talking_model(tmp_path_factory.mktemp("talking"))


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def arguments(model, files, *flags):
    return list(map(str, ["run-batch", model, "-i", files[0], "-o", files[1], *CPU, *flags]))


@pytest.fixture(scope="module")
def expected(model):
    params = SamplingParams(temperature=0, max_tokens=6)
    with support.engine(model) as llm:
        outputs = llm.chat(CHINESE, params, False)["outputs"] + support.run(llm, [[5, 6, 7], "hello"], params)
    return {line["custom_id"]: output["text"] for line, output in zip(LINES, outputs)}


@pytest.fixture(scope="module")
def uninterrupted(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    files = write_lines(folder / "in", MANY), folder / "out"
    assert main(arguments(model, files, *SEEDED)) == 0
    assert count_lines(files[1]) == len(MANY)
    return texts_of(files[1])


SAVED = {
    "clean": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.mark.parametrize("way", SAVED)
def test_any_way_of_saving_gives_the_offline_answers(model, files, expected, way):
    files[0].write_bytes(SAVED[way](write_lines(files[0], LINES).read_bytes().decode()))
    assert main(arguments(model, files, *GREEDY)) == 0
    assert texts_of(files[1]) == expected


def test_a_pipe_in_an_ascii_locale(model, files, expected):
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    process = start(*arguments(model, ("/dev/stdin", files[1]), *GREEDY), env=env, stdin=subprocess.PIPE)
    process.communicate(write_lines(files[0], LINES).read_bytes())
    assert process.returncode == 0 and texts_of(files[1]) == expected


def test_bare_bodies_go_by_line_number_and_flags_are_only_defaults(model, files):
    user, system = {"role": "user", "content": "x"}, {"role": "system", "content": "own"}
    bodies = [
        {"messages": [user], "max_tokens": None},
        {"messages": [system, user], "max_completion_tokens": 2},
    ]
    files[0].write_text("\n\n".join(json.dumps({**body, "ignore_eos": True}) for body in bodies))
    assert main(arguments(model, files, *GREEDY, "--system", "from the flag")) == 0
    usage = {r["custom_id"]: r["response"]["body"]["usage"] for r in read_records(files[1])}
    assert {name: (each["prompt_tokens"], each["completion_tokens"]) for name, each in usage.items()} == {
        "1": (1 + len("system: from the flag\nuser: x\n>"), 6),
        "3": (1 + len("system: own\nuser: x\n>"), 2),
    }


def test_a_data_frame_s_nulls_and_floats_are_read_as_meant(model, files):
    empty = {"messages": None, "prompt": "x", "max_tokens": None, "n": None, "ignore_eos": True}
    write_lines(files[0], [empty, {**empty, "max_tokens": 3.0, "n": 3.0}, {**empty, "max_tokens": 2.5}])
    assert main(arguments(model, files, *GREEDY)) == 1
    records = {record["custom_id"]: record for record in read_records(files[1])}
    assert [records[line]["response"]["body"]["usage"]["completion_tokens"] for line in "12"] == [6, 9]
    assert "max_tokens must be an integer" in records["3"]["error"]["message"]


BAD = {
    "not valid JSON": b'{"custom_id": "x"',
    "JSON object": b"[1]",
    "not [1]": b"[1]",
    "UTF-8": b'{"prompt": "\xff"}',
    "url": b'{"custom_id": "u", "url": "/v1/moderations", "body": {}}',
    "same custom_id": b'{"custom_id": "a", "prompt": "x"}',
    "custom_id must be": b'{"custom_id": [], "prompt": "x"}',
    "neither": b'{"custom_id": "t", "text": "x"}',
    "max_model_len": json.dumps({"custom_id": "long", "prompt": "x" * 2000}).encode(),
    "surrogate": b'{"custom_id": "\\ud800", "prompt": "\\ud800"}',
    "nested": b"[" * 100_000,
    "longer than": b" " * MAX_IMAGE_BODY_BYTES + b'{"prompt": "x"}',
}


def test_a_bad_line_costs_only_itself_and_is_not_recorded_twice(model, files, expected):
    first, *others = write_lines(files[0], LINES).read_bytes().splitlines()
    lines = [first, *BAD.values(), *others]
    files[0].write_bytes(b"\n".join(lines))
    assert main(arguments(model, files, *GREEDY)) == 1
    records = read_records(files[1])
    errors = {record["error"]["line"]: record for record in records if record["response"] is None}
    for number, cause in enumerate(BAD, 2):
        message = errors[number]["error"]["message"]
        assert message.startswith(f"line {number}: ") and cause in message
    assert {record["custom_id"] for record in records if record["error"] is None} == expected.keys()
    assert len({record["id"] for record in records}) == len(records) == len(lines)

    files[0].write_bytes(b"\n".join([first, *reversed(lines[1:])]))
    assert main(arguments("/no/model/is/needed", files, *GREEDY)) == 1
    assert read_records(files[1]) == records


def malformed_line(rng, number):
    """A good line with one value replaced, or a few bytes."""
    odd = [None, True, 0, -1, 2, 0.5, 10**30, math.nan, math.inf, "", "x", "\ud800", "\0", CHAT, COMPLETIONS]
    odd += [[], [[]], [None], [3, "x"], [{}], {}, {"role": 1}, {"text": "x"}, CHINESE]
    message = dict(CHINESE[0])
    body = rng.choice([{"messages": [message]}, {"prompt": "x"}])
    entry = {"custom_id": f"r{number}", "method": "POST", "body": body}
    if rng.random() < 0.7:
        names = "prompt messages echo stream_options chat_template_kwargs top_logprobs max_completion_tokens"
        where, names = rng.choice(
            [(entry, [*entry, "url"]), (message, [*message]), (body, names.split()), (body, SAMPLING)]
        )
        where[rng.choice(names)] = rng.choice(odd)
        return json.dumps(entry).encode()
    line = bytearray(json.dumps(entry).encode())
    start = rng.randrange(1, len(line))
    line[start : start + rng.choice([0, 1, 5, 1000])] = rng.randbytes(rng.randrange(3)).replace(b"\n", b"")
    return bytes(line)


def test_any_malformed_line_gets_one_record_that_answers_or_explains_it(model, files):
    rng = random.Random(0)
    lines = [malformed_line(rng, number) for number in range(1500)]
    files[0].write_bytes(b"\n".join(lines))
    assert main(arguments(model, files, "--max-tokens", 1, "--max-model-len", 48)) == 1
    records = read_records(files[1])
    assert len({record["id"] for record in records}) == len(records) == len(lines)
    errors = [record["error"] for record in records if record["response"] is None]
    assert len(lines) / 2 < len(errors) == len({error["line"] for error in errors}) < len(lines)
    for error in errors:
        assert error["code"] == "invalid_request" and re.match(rf"line {error['line']}: \S", error["message"])
    assert main(arguments("/no/model/is/needed", files, "--max-tokens", 1, "--max-model-len", 48)) == 1
    assert read_records(files[1]) == records


@pytest.mark.parametrize("left", [b"", b"\r\n"])
def test_an_output_that_an_editor_has_emptied_resumes(model, files, left):
    write_lines(files[0], LINES)
    files[1].write_bytes(codecs.BOM_UTF8 + left)
    assert main(arguments(model, files, *GREEDY)) == 0
    assert main(arguments("/no/model/is/needed", files, *GREEDY)) == 0


@pytest.mark.parametrize("keep", [1, 30, -1])
def test_a_cut_output_and_a_reordered_input_resume(model, files, uninterrupted, keep):
    write_lines(files[0], MANY[:10])
    assert main(arguments(model, files, *SEEDED)) == 0
    *whole, last = files[1].read_bytes().splitlines(keepends=True)[:5]
    files[1].write_bytes(b"".join(whole) + last[:keep])
    write_lines(files[0], MANY[11::-1])
    assert main(arguments(model, files, *SEEDED)) == 0
    assert files[1].read_bytes().startswith(b"".join(whole) + (last if keep == -1 else b""))
    assert texts_of(files[1]) == {f"r{i}": uninterrupted[f"r{i}"] for i in range(12)}


def test_a_released_output_resumes_with_nothing_left_to_do(files):
    released = RELEASED / "batch_output.jsonl"
    shutil.copy(released, files[1])
    assert main(arguments("/no/model/is/needed", (RELEASED / "batch_input.jsonl", files[1]))) == 1
    assert files[1].read_bytes() == released.read_bytes()


def test_records_have_the_released_ids_and_keys(model, files):
    assert main(arguments(model, (RELEASED / "batch_input.jsonl", files[1]), *GREEDY)) == 1
    records = {record["id"]: record for record in read_records(files[1])}
    for released in read_records(RELEASED / "batch_output.jsonl"):
        record = records.pop(released["id"])
        assert record["custom_id"] == released["custom_id"] and key_paths(record) >= key_paths(released)
        if error := released["error"]:
            assert (record["error"]["code"], record["error"]["line"]) == (error["code"], error["line"])
    assert not records


def test_a_seed_gives_each_custom_id_its_own_noise(model, files):
    write_lines(files[0], [{"prompt": "x", "ignore_eos": True}] * 4)
    assert main(arguments(model, files, *SEEDED)) == 0
    assert len(set(texts_of(files[1]).values())) == 4


def test_embeddings_take_no_seed_and_no_defaults(model, files):
    write_lines(files[0], [{"url": EMBEDDINGS, "body": {"input": "x"}}])
    assert main(arguments(model, files, *SEEDED, *GREEDY)) == 0
    assert len(read_records(files[1])[0]["response"]["body"]["data"]) == 1


def test_sigkill_and_a_full_disk_lose_and_double_nothing(
    model, files, uninterrupted, tmp_path, monkeypatch, capsys
):
    rng = random.Random(0)
    write_lines(files[0], MANY)
    (tmp_path / "gated").touch()  # or the job could end before the kill
    for _ in range(2):
        goal = count_lines(files[1]) + rng.randint(1, 15)
        with running(tmp_path, *arguments(model, files, *SEEDED)):
            while count_lines(files[1]) < goal:
                permit_step(tmp_path)
    assert count_lines(files[1]) < len(MANY) - 10

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would cut a .pyc file too
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (files[1].stat().st_size + 1234, limits[1]))
    try:
        code = main(arguments(model, files, *SEEDED))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err
    assert code == 2 and "cannot write" in message and "Traceback" not in message

    monkeypatch.setattr(batch, "WINDOW_LINES", 20)
    assert main(arguments(model, files, *SEEDED)) == 0
    assert texts_of(files[1]) == uninterrupted


def test_an_engine_failure_is_not_blamed_on_the_lines(model, files, monkeypatch, capsys):
    write_lines(files[0], LINES)
    monkeypatch.setattr("nanovllm.runtime.executor.Executor.forward", lambda *_: 1 / 0)
    assert main(arguments(model, files)) == 2  # 1 would say that every line has its record
    assert re.search("Traceback.*ZeroDivisionError", capsys.readouterr().err, re.DOTALL)
    assert files[1].read_bytes() == b""


def test_an_output_that_is_not_ours_is_left_intact(model, files, tmp_path, capsys):
    before = write_lines(files[0], LINES).read_bytes()
    (tmp_path / "link").hardlink_to(files[0])
    (tmp_path / "copy").write_bytes(before)
    (tmp_path / "note").write_bytes(b"no newline")
    (tmp_path / "CR").write_bytes(b"\r".join((RELEASED / "batch_output.jsonl").read_bytes().splitlines()))
    for name in "in.jsonl", "link", "copy", "note", "CR":
        held = (tmp_path / name).read_bytes()
        assert main(arguments(model, (files[0], tmp_path / name))) == 2
        assert (tmp_path / name).read_bytes() == held
    other_run = OutputFile(files[1])
    assert main(arguments(model, files)) == 2
    assert "another run" in capsys.readouterr().err
    other_run.close()


def test_no_more_than_a_window_of_prompts_is_held(files, monkeypatch):
    monkeypatch.setattr(batch, "WINDOW_CHARS", 100_000)
    write_lines(files[0], [{"prompt": "x" * 20_000}] * 500)

    tracemalloc.start()
    with batch.open_job(*files, EngineConfig("m"), Defaults({})) as job:
        while tasks := job.window():
            for task in tasks:
                job.write(failed(task, "not run"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert job.num_failed == 500 and peak < files[0].stat().st_size / 4

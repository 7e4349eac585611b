"""examples/agent.py and examples/extract.py, run as scripts."""

import runpy
import sys

import pandas as pd
import pytest

from tests.serving.processes import CPU, ROOT
from tests.text import tool_models


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args), *CPU])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


def test_the_agent_calls_its_tool_and_answers(run_example, tmp_path, capsys):
    run_example("agent.py", "--model", tool_models.scripted_model(tmp_path))
    call, answer = capsys.readouterr().out.splitlines()
    assert call.startswith('get_weather({"city": "Oslo"})') and "-3" in call and answer == "It is cold."


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_extract_fills_a_row_for_each_text(run_example, smollm, tmp_path, suffix):
    source, target = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    frame = pd.DataFrame({"text": [None, "Maria, who is 34, lives in Lisbon."], "id": [1, 2]}, index=[5, 5])
    if suffix == ".csv":
        frame.to_csv(source, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    else:
        frame.to_parquet(source)
    run_example("extract.py", source, "-o", target, "--model", smollm)
    empty, filled = (pd.read_csv if suffix == ".csv" else pd.read_parquet)(target).to_dict("records")
    assert (filled["id"], filled["name"], filled["age"], filled["city"]) == (2, "Maria", 34, "Lisbon")
    assert pd.isna(filled["error"]) and pd.isna(empty["name"]) and "must be text" in empty["error"]
    with pytest.raises(SystemExit):  # it overwrites nothing
        run_example("extract.py", source, "-o", target)

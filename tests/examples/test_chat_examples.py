"""The examples that chat, run as scripts."""

import runpy
import sys
from unittest.mock import MagicMock

import pandas as pd
import pytest
import torch

from tests.serving.processes import CPU, ROOT
from tests.support import oracle_logprobs
from tests.text import tool_models


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args), *CPU])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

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


def test_a_rollouts_loss_mask_covers_what_the_model_wrote_and_nothing_else(run_example, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tool_models.scripted_model(tmp_path)
    episodes = run_example("rollouts.py", "--model", folder, "--episodes", 3)["episodes"]
    tokenizer, oracle = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    assert len({tuple(episode.token_ids) for episode in episodes}) == 3
    for episode in episodes:
        ids, mask = torch.tensor(episode.token_ids), torch.tensor(episode.loss_mask)
        pieces = [*tool_models.CALL_PIECES, "<end>", *tool_models.ANSWER_PIECES, "<end>"]
        assert tokenizer.decode(ids[mask]) == "".join(pieces)
        assert "tool:error: there is no tool 'get_weather'" in tokenizer.decode(ids[~mask])
        expected = oracle_logprobs(oracle, episode.token_ids)[range(len(ids) - 1), ids[1:]] * mask[1:]
        assert episode.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_extract_only_copies_the_other_columns_and_writes_no_formula(
    run_example, tmp_path, monkeypatch, suffix
):
    found = {"finish_reason": "stop", "parsed": {"name": "=1+1", "age": 7, "city": "-5"}}
    llm = MagicMock()
    llm.return_value.__enter__.return_value.chat.return_value = {
        "outputs": [found, {"finish_reason": "length"}]
    }
    monkeypatch.setattr("nanovllm.LLM", llm)
    source, target = tmp_path / f"in{suffix}", tmp_path / "out.csv"
    columns = {"zip": ["01234", "NA"], "id": pd.array([12345678901234567, None]), "Text ": ["a", "é"]}
    frame = pd.DataFrame(columns).set_index("zip")
    frame.to_csv(source) if suffix == ".csv" else frame.to_parquet(source)
    run_example("extract.py", source, "-o", target)
    assert target.read_text("utf-8-sig").splitlines() == [
        "zip,id,Text ,name,age,city,error",
        "01234,12345678901234567,a,'=1+1,7,-5,",
        "NA,,é,,,,the reply was cut short by max_tokens",
    ]

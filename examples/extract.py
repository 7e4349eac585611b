"""Fill a pydantic class from each text in a CSV or parquet file, and get a data frame.

pip install pandas pyarrow pydantic
python examples/extract.py people.csv --column text -o people.parquet
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, Field

from nanovllm import LLM, SamplingParams
from nanovllm.options.flags import add_engine_flags, engine_options


class Person(BaseModel, extra="forbid"):
    """Replace this with your own class. With a limit on every field, each reply ends within max_tokens."""

    name: str = Field(max_length=60)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=60)


def extract(llm: LLM, texts: pd.Series, kind: type[BaseModel]) -> pd.DataFrame:
    """A column for each field, and one named "error" for the rows that have no result."""
    # The grammar only bars tokens. The prompt must still say what is wanted.
    instruction = f"Extract these fields from the text as JSON: {json.dumps(list(kind.model_fields))}"
    conversations: list[Any] = [
        [{"role": "system", "content": instruction}, {"role": "user", "content": text.strip() or None}]
        for text in texts.fillna("").astype(str)
    ]
    params = SamplingParams(temperature=0, max_tokens=512, structured_outputs={"json": kind})
    result = llm.chat(
        conversations, params, chat_template_kwargs={"enable_thinking": False}, skip_invalid=True
    )
    rows = [
        kind.model_validate_json(output["message"]["content"]).model_dump()
        if output["finish_reason"] == "stop"
        else {"error": output.get("error", "the reply was cut short by max_tokens")}
        for output in result["outputs"]
    ]
    return pd.DataFrame(rows, texts.index, [*kind.model_fields, "error"]).convert_dtypes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a .csv or .parquet file")
    parser.add_argument("--column", default="text", help="the column with the texts")
    parser.add_argument("-o", "--output", type=Path, help="a new .csv or .parquet file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add_engine_flags(parser)
    args = parser.parse_args()
    if args.output and args.output.exists():
        parser.error(f"{args.output} exists already")
    try:
        frame = (pd.read_parquet if args.input.suffix == ".parquet" else pd.read_csv)(args.input)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.input}: {error}")
    if args.column not in frame:
        parser.error(f"{args.input} has no column {args.column!r}, only {list(frame.columns)}")

    frame = frame.reset_index(drop=True)  # a parquet file's index may have repeats, which join would multiply
    with LLM(args.model, **engine_options(args)) as llm:
        frame = frame.join(extract(llm, frame[args.column], Person), rsuffix="_extracted")
    print(frame)
    if args.output:
        (frame.to_parquet if args.output.suffix == ".parquet" else frame.to_csv)(args.output, index=False)

"""Fill a pydantic class from each text or image in a CSV or parquet file, and get a data frame.

pip install pandas pyarrow
python examples/extract.py people.csv --column text -o people.parquet
python examples/extract.py cards.csv --column file --images --model HuggingFaceTB/SmolVLM-256M-Instruct
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, Field, ValidationError

from nanovllm import LLM, SamplingParams
from nanovllm.options.flags import add_engine_flags, engine_options


class Person(BaseModel):
    """Replace this with your own class. With a limit on every field, each reply ends within max_tokens."""

    name: str = Field(max_length=60)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=60)


def extract(llm: LLM, texts: pd.Series, kind: type[BaseModel], folder: Path | None = None) -> pd.DataFrame:
    """A column for each field, and one named "error" for the rows that have no result.

    With `folder`, each text is the name of an image file there.
    """

    def content(text: str) -> Any:
        return [{"type": "image", "image": folder / text}] if folder and text else text or None

    source = "image" if folder else "text"
    # The grammar only bars tokens. The prompt must still say what is wanted.
    instruction = f"Extract these fields from the {source} as JSON: {json.dumps(list(kind.model_fields))}"
    conversations: list[Any] = [
        [{"role": "system", "content": instruction}, {"role": "user", "content": content(text.strip())}]
        for text in texts.astype("string").fillna("")
    ]
    params = SamplingParams(temperature=0, max_tokens=512, structured_outputs={"json": kind})
    result = llm.chat(
        conversations, params, chat_template_kwargs={"enable_thinking": False}, skip_invalid=True
    )
    rows = [as_row(output, kind) for output in result["outputs"]]
    # As objects first, or a column of integers that has a gap would become floats.
    return pd.DataFrame(rows, texts.index, [*kind.model_fields, "error"], dtype=object).convert_dtypes()


def as_row(output: Any, kind: type[BaseModel]) -> dict[str, Any]:
    if output["finish_reason"] != "stop":
        return {"error": output.get("error", "the reply was cut short by max_tokens")}
    try:
        return kind.model_validate(output["parsed"]).model_dump(mode="json")
    except ValidationError as error:  # from a validator of your own, which no grammar knows
        return {"error": str(error)}


def read_table(path: Path, separator: str, encoding: str) -> pd.DataFrame:
    """Every value stays as it was saved: 01234 and NA are text, and a long integer keeps its digits."""
    if is_parquet(path):
        frame = pd.read_parquet(path, dtype_backend="pyarrow")
        return frame.reset_index(drop=not any(frame.index.names))
    # With a header, pandas would rename some columns, and shift a row that has too many cells.
    cells = pd.read_csv(path, sep=separator, encoding=encoding, header=None, dtype=str, na_filter=False)
    return cells[1:].set_axis(list(cells.iloc[0]), axis=1).reset_index(drop=True)


def without_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """A spreadsheet runs a CSV file's cell such as =1+1, unless an apostrophe comes first."""
    formula = re.compile(r"\s*(?![+-][\d.]+\Z)[=+@-]")
    return frame.astype(object).apply(
        lambda column: pd.Series(
            [f"'{x}" if isinstance(x, str) and formula.match(x) else x for x in column], dtype=object
        )
    )


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a .csv or .parquet file")
    parser.add_argument("--column", default="text", help="the column with the texts")
    parser.add_argument("--images", action="store_true", help="it names image files, from the input's folder")
    parser.add_argument("--separator", default=",", help="of a CSV file; default: a comma")
    parser.add_argument("--encoding", default="utf-8", help="of a CSV file; default: utf-8")
    parser.add_argument("-o", "--output", type=Path, help="a new .csv or .parquet file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add_engine_flags(parser)
    args = parser.parse_args()
    if args.output and (args.output.exists() or not args.output.parent.is_dir()):
        parser.error(f"{args.output} must be a new file in a folder that exists")
    try:
        table = read_table(args.input, args.separator, args.encoding)
    except (OSError, ValueError, LookupError) as error:
        parser.error(f"cannot read {args.input}: {str(error).strip()}. Is --separator or --encoding needed?")
    names = list(table.columns)
    columns = [name for name in names if name == args.column] or [
        name for name in names if str(name).strip().casefold() == args.column.casefold()
    ]
    if len(columns) != 1:
        parser.error(
            f"{args.input} needs one column {args.column!r}, and has {names}. See --column and --separator"
        )

    with LLM(args.model, **engine_options(args)) as llm:
        found = extract(llm, table[columns[0]], Person, args.input.parent if args.images else None)
    if args.output and not is_parquet(args.output):
        # The cells of a CSV file are copied as they are.
        table, found = without_formulas(table) if is_parquet(args.input) else table, without_formulas(found)
    frame = table.join(found.rename(columns=lambda name: f"{name}_extracted" if name in table else name))
    if args.output and is_parquet(args.output):
        frame.to_parquet(args.output, index=False)
    elif args.output:
        frame.to_csv(args.output, index=False, encoding="utf-8-sig")  # Excel needs the mark to read UTF-8
    print(frame)

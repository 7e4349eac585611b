"""What a JSON schema costs: the same requests with it and without it.

python -m benchmarks.constraints --model Qwen/Qwen3-4B

The schema asks for more records than fit in a reply, so every request generates all its tokens. A second
schema gives its string a maxLength, which makes the last few masks of each string more costly.
"""

from dataclasses import replace
from itertools import product
from random import Random
from statistics import median

from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, Row, table
from benchmarks.timing import is_noise
from benchmarks.workloads import draw
from nanovllm import LLM, SamplingParams

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
}
SCHEMAS = {"plain": FIELDS, "with maxLength": {**FIELDS, "name": {"type": "string", "maxLength": 40}}}
COLUMNS = [
    Column("schema", "schema"),
    Column("requests", "requests"),
    Column("free_tok_s", "free tok/s", ",.1f"),
    Column("schema_tok_s", "schema tok/s", ",.1f"),
    Column("kept", "kept", ".1%"),
]


def list_of(fields: Row) -> Row:
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 100}


def compare(llm: LLM, schema: str, requests: int, length: int, runs: int) -> Row:
    """Each request has `length` tokens in and out. A short run first compiles the schema."""
    rng = Random(0)
    prompts = [draw(rng, length) for _ in range(requests)]

    def speed(params: SamplingParams) -> float:
        llm.reset_prefix_cache()
        result = llm.generate(prompts, params, use_tqdm=False)
        return sum(len(output["token_ids"]) for output in result["outputs"]) / result["total_time"]

    free = SamplingParams(max_tokens=length, ignore_eos=True)
    bound = SamplingParams(max_tokens=length, structured_outputs={"json": list_of(SCHEMAS[schema])})
    for params in free, bound:
        speed(replace(params, max_tokens=2))
    # The two take turns, so that a busy spell of the machine hits both.
    without, under = zip(*((speed(free), speed(bound)) for _ in range(runs)))
    row: Row = {
        "free_tok_s": median(without),
        "schema_tok_s": median(under),
        "kept": median(under) / median(without),
    }
    within_noise = ["kept"] if row["kept"] > 1 and is_noise(without, under) else []
    return {"schema": schema, "requests": requests, **row, "within_noise": within_noise}


def main(argv: list[str] | None = None) -> None:
    args = make_parser(__doc__).parse_args(argv)
    setup = Setup.from_args(args, compares=True)
    report = Report("constraints", setup, args.json)
    many, length = (256, 256) if setup.size == "full" else (4, 8)
    with setup.engine(setup.options_for()) as llm:
        for schema, requests in product(SCHEMAS, (1, many)):
            report.add(row := compare(llm, schema, requests, length, setup.runs or 3))
            print(f"{schema}, {requests} at once: {COLUMNS[-1].text(row)}", flush=True)
    print(f"\n{report.title}\n\n{table(report.rows, COLUMNS)}\n\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)

"""What a JSON schema costs: the same requests with it and without it.

python -m benchmarks.constraints --model Qwen/Qwen3-4B

The schema asks for more records than fit in a reply, so every request generates all its tokens, and its
strings are short, so even random weights pass through keys, numbers and punctuation.
"""

from dataclasses import replace
from random import Random
from statistics import median

from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, table
from benchmarks.workloads import draw
from nanovllm import LLM, SamplingParams

FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}
COLUMNS = [
    Column("requests", "requests"),
    Column("free_tok_s", "free tok/s", ",.1f"),
    Column("schema_tok_s", "schema tok/s", ",.1f"),
    Column("kept", "kept", ".1%"),
]


def compare(llm: LLM, requests: int, length: int, runs: int) -> dict[str, float]:
    """Each request has `length` tokens in and out. The first run, which compiles the schema, is short."""
    rng = Random(0)
    prompts = [draw(rng, length) for _ in range(requests)]

    def speed(params: SamplingParams) -> float:
        llm.reset_prefix_cache()
        result = llm.generate(prompts, params, use_tqdm=False)
        return sum(len(output["token_ids"]) for output in result["outputs"]) / result["total_time"]

    free = SamplingParams(max_tokens=length, ignore_eos=True)
    bound = SamplingParams(max_tokens=length, structured_outputs={"json": SCHEMA})
    speed(replace(bound, max_tokens=2))
    without, under = (median(speed(params) for _ in range(runs)) for params in (free, bound))
    return {"requests": requests, "free_tok_s": without, "schema_tok_s": under, "kept": under / without}


def main(argv: list[str] | None = None) -> None:
    args = make_parser(__doc__).parse_args(argv)
    setup = Setup.from_args(args)
    report = Report("constraints", setup, args.json)
    many, length = (256, 256) if setup.size == "full" else (4, 8)
    with setup.engine(setup.options_for()) as llm:
        for requests in 1, many:
            report.add(row := compare(llm, requests, length, setup.runs or 3))
            print(f"{requests} at once: {row['kept']:.1%}", flush=True)
    print(f"\n{report.title}\n\n{table(report.rows, COLUMNS)}\n\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)

"""Images a second and peak memory, for batches of different images, on this engine or an installed vLLM.

python -m benchmarks.images
python -m benchmarks.images --counts 256 2560 --runs 1
python -m benchmarks.images --engine vllm --json vllm.json

A request is one JPEG file of 640 x 480 and a short question. Reading and decoding the files is timed. They
are drawn from noise, with about a photograph's bytes, and no run sees a file that an earlier one saw.
"""

import resource
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.peers import Vllm, add_peer_flags, chosen_engine
from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, Row, table
from benchmarks.timing import check_lengths, exact_params
from nanovllm import LLM
from nanovllm.options import checks

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDTH, HEIGHT = 640, 480
QUESTION = "Describe this image."
SIZES = {"full": (256, 64), "small": (2, 4)}  # images, and tokens in a reply
COLUMNS = [
    Column("requests", "images", ","),
    Column("input_tokens", "tokens in", ","),
    Column("seconds", "total s", ".2f"),
    Column("images_per_s", "images/s", ",.2f"),
    Column("peak_gpu_bytes", "peak GPU GiB", ".2f", 2**-30),
    Column("peak_host_bytes", "peak host GiB", ".2f", 2**-30),
]


def draw_images(folder: Path) -> Iterator[Path]:
    """Endless files. Each has smooth shapes under a fine grain, which decides how long it takes to decode."""
    rng = np.random.default_rng(0)
    for number in count():
        coarse = Image.fromarray(rng.integers(0, 240, (HEIGHT // 32, WIDTH // 32, 3), np.uint8))
        shapes = np.asarray(coarse.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
        grain = rng.integers(0, 16, (HEIGHT, WIDTH, 1), np.uint8)
        Image.fromarray(shapes + grain).save(path := folder / f"{number}.jpg", quality=90)
        yield path


def ask(llm: LLM | Vllm, path: Path) -> list[dict[str, Any]]:
    image: dict[str, Any] = {"type": "image", "image": path}
    if isinstance(llm, Vllm):
        image = {"type": "image_url", "image_url": {"url": path.as_uri()}}
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def run_once(llm: LLM | Vllm, paths: list[Path], max_tokens: int) -> tuple[float, int]:
    """The seconds, and the tokens of all prompts, which show whether two engines did the same work."""
    params = exact_params(llm, max_tokens, temperature=0)
    conversations, start = [ask(llm, path) for path in paths], time.perf_counter()
    outputs = llm.chat(conversations, params, use_tqdm=False)["outputs"]
    seconds = time.perf_counter() - start
    check_lengths(outputs, [max_tokens] * len(paths))
    return seconds, sum(len(output["prompt_token_ids"]) for output in outputs)


def measure(llm: LLM | Vllm, images: Iterator[Path], requests: int, max_tokens: int, runs: int) -> Row:
    times, tokens = zip(*(run_once(llm, list(islice(images, requests)), max_tokens) for _ in range(runs)))
    return {
        "requests": requests,
        "input_tokens": tokens[0],
        "output_tokens": requests * max_tokens,
        "seconds": median(times),
        "run_seconds": list(times),
        "images_per_s": requests / median(times),
    }


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, model=MODEL)
    parser.add_argument("--counts", nargs="+", type=int, metavar="N", help="default: 256, or 2 on a CPU")
    add_peer_flags(parser, ["vllm"])
    args = parser.parse_args(argv)
    setup = Setup.from_args(args)
    usual, max_tokens = SIZES[setup.size]
    # The peaks are those since the start, so the larger batch comes later.
    counts = sorted(checks.integer("each of --counts", each, 1) for each in args.counts or [usual])
    report = Report("images", setup, args.json, engine=args.engine, peer_options=args.peer_options)

    with TemporaryDirectory() as folder:
        engine = chosen_engine(args, allowed_local_media_path=folder)
        with setup.engine(setup.options_for(), engine) as llm:
            images = draw_images(Path(folder))
            run_once(llm, list(islice(images, max(usual // 8, 1))), 2)  # to warm the tower up
            for requests in counts:
                row = measure(llm, images, requests, max_tokens, setup.runs or 3)
                if isinstance(llm, LLM):  # vLLM works in another process
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                    row |= {**setup.memory(llm), "peak_host_bytes": peak}
                report.add(row)
                print(f"{requests} images: {row['seconds']:.2f} s", flush=True)
    print(f"\n{args.engine}, {report.title}\n\n{table(report.rows, COLUMNS)}\n\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)

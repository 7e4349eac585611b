"""The command line. Each command imports what it needs, so that help and mistakes are answered at once."""

import argparse
import importlib.util
import io
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from nanovllm.cli.vllm_flags import add_vllm_flags, all_engine_options
from nanovllm.log import logger, show_log_unless_configured
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.flags import add_engine_flags
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.serving.apis.bodies import Defaults

_PACKAGE_OF = {"pynvml": "nvidia-ml-py"}  # a module's package, where pip knows it by another name
_SAMPLING_FLAGS = "temperature", "top_p", "max_tokens"


def main(argv: list[str] | None = None) -> int:
    # vLLM's launch commands may spell a flag with underscores.
    words = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args([re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), w) for w in words])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may say what the terminal cannot show
    show_log_unless_configured()
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        print(f"nanovllm: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:  # left to Python, it would exit with 1, which says that the work ran to its end
        traceback.print_exc()
        return 2


def _serve(args: argparse.Namespace) -> int:
    config, name = _config(args), args.served_model_name or args.model
    checks.integer("--port", args.port, 0, 65_535)
    checks.integer("--max-queue", args.max_queue, 1)
    key = os.environ.get("NANOVLLM_API_KEY") if args.api_key is None else args.api_key
    if key == "":  # most likely an unset shell variable, and the server would be open to all
        raise ValueError("the API key is empty")
    origins = list(map(_origin, args.allowed_origins))
    if args.card_memory is not None:
        checks.number("--card-memory", args.card_memory, 1, 4096)
        if not args.dry_run:
            raise ValueError("--card-memory only plans, so it needs --dry-run")
    if args.dry_run:
        from nanovllm.cli.dry_run import dry_run

        shown = {"host": args.host, "port": args.port, "served_model_name": name, "max_queue": args.max_queue}
        return 0 if dry_run(config, args.card_memory, {**shown, "api_key": "set" if key else None}) else 1
    _require("serve", "starlette", "uvicorn", "prometheus_client")
    from nanovllm.serving.http.routes import Settings
    from nanovllm.serving.http.server import serve

    serve(config, Settings(args.host, args.port, name, key, args.max_queue, origins))
    return 0


def _run_batch(args: argparse.Namespace) -> int:
    from nanovllm.serving.batch.job import open_job
    from nanovllm.serving.batch.on_ray import run_on_ray
    from nanovllm.serving.batch.replica import run_here

    config, name = _config(args), args.served_model_name or args.model
    if checks.integer("--replicas", args.replicas, 1, 1024) > 1 and not args.ray:
        raise ValueError("--replicas needs --ray: an address, or 'local' for this machine")
    if args.ray:
        _require("ray", "ray")
    with open_job(args.input, args.output, config, _defaults(args), args.force_resume) as job:
        if job.upcoming and args.ray:
            run_on_ray(job, name, args.ray, args.replicas)
        elif job.upcoming:
            run_here(job, name)
    resumed = f" ({job.num_resumed} of them in an earlier run)" if job.num_resumed else ""
    advice = "; to try a failed line again, delete its record" if job.num_failed else ""
    logger.info(f"{args.output}: {job.num_answered} answered and {job.num_failed} failed{resumed}{advice}")
    return int(job.num_failed > 0)


def _bench_serve(args: argparse.Namespace) -> int:
    _require("serve", "aiohttp", "pynvml")
    from nanovllm.cli.load_client.bench import bench_serve

    return bench_serve(args, _defaults(args))


def _chat(args: argparse.Namespace) -> int:
    config, defaults = _config(args), _defaults(args)
    from nanovllm.cli.terminal import chat

    return chat(config, defaults)


def _config(args: argparse.Namespace) -> EngineConfig:
    try:
        return EngineConfig.from_options(args.model, **all_engine_options(args))
    except TypeError as error:  # an option of vLLM's that asks for what we do not do
        raise ValueError(str(error)) from None


def _defaults(args: argparse.Namespace) -> Defaults:
    sampling = {name: value for name in _SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    SamplingParams(**sampling)  # a bad value is one error now, and not one for each request
    return Defaults(sampling, args.system)


def _require(extra: str, *modules: str) -> None:
    """The command names the packages themselves: PyPI does not have ours, and there may be no clone."""
    if missing := [_PACKAGE_OF.get(name, name) for name in modules if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"this command needs the extra {extra!r}. In a clone, run: pip install '.[{extra}]'; "
            f"elsewhere: {shlex.quote(sys.executable)} -m pip install {' '.join(missing)}"
        )


def _origin(text: str) -> str:
    """As a browser sends it. Anything else would never match, and nothing would say why."""
    if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/\s*,]+", origin := text.lower().removesuffix("/")):
        raise checks.refuse("each of --allowed-origins", "'*' or like 'http://localhost:3000'", text)
    return origin


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nanovllm", description="Run a language model. See docs/serving.md.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary)
        each.set_defaults(run=run)
        return each

    chat = command("chat", _chat, "chat in the terminal; with piped input, each line is a turn")

    serve = command("serve", _serve, "serve OpenAI's and Anthropic's APIs")
    add = serve.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    add("--api-key", metavar="KEY", help="requests must send it; default: $NANOVLLM_API_KEY")
    add("--max-queue", type=int, default=8192, metavar="N", help="running and waiting; default: %(default)s")
    add("--allowed-origins", nargs="+", default=[], metavar="ORIGIN", help="web pages that may call (CORS)")
    add("--dry-run", action="store_true", help="show the settings, device and memory, and load no weights")
    add("--card-memory", type=float, metavar="GIB", help="with --dry-run: plan for a card of this size")

    batch = command("run-batch", _run_batch, "run a file of requests; a second run resumes")
    add = batch.add_argument
    add("-i", "--input", "--input-file", type=_path, required=True, metavar="FILE", help="a request a line")
    add("-o", "--output", "--output-file", type=_path, required=True, metavar="FILE", help="a record a line")
    add("--force-resume", action="store_true", help="resume although the input, model or defaults differ")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster; 'local' starts a private one")
    add("--replicas", type=int, default=1, metavar="N", help="engines on Ray; default: 1")

    bench = command("bench-serve", _bench_serve, "measure the latency and throughput of any OpenAI server")
    add = bench.add_argument
    add("--base-url", required=True, metavar="URL", help="as in http://127.0.0.1:8000/v1")
    add("--model", help="default: the first that the server lists")
    add("--api-key", metavar="KEY")
    add("--prompts", type=_path, metavar="FILE", help="on each line, text or a request as for run-batch")
    add("--concurrency", type=int, nargs="+", default=[1, 16], metavar="N", help="a run each; default: 1 16")
    add("--num-requests", type=int, metavar="N", help="default: all of --prompts, or 2 a client, at least 16")
    add("--request-rate", type=float, metavar="X", help="mean arrivals a second; default: all at once")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for a request; default: %(default)s")
    add("-o", "--output", type=_path, metavar="FILE", help="write everything as JSON")

    for each in serve, batch:
        each.add_argument("--served-model-name", metavar="NAME", help="default: the model, as typed")
    for each in chat, batch, bench:
        add = each.add_argument_group("defaults for requests").add_argument
        add("--temperature", type=float, metavar="X")
        add("--top-p", type=float, metavar="X")
        add("--max-tokens", type=int, metavar="N")
        add("--system", metavar="TEXT", help="the system message of conversations that have none")
    bench.set_defaults(max_tokens=128)
    for each in chat, serve, batch:
        each.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face id")
        add_engine_flags(each)
        add_vllm_flags(each)
    return parser

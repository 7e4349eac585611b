"""The docs' examples run, their links resolve, and the reference matches the public interface."""

import ast
import re
import textwrap
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pytest

import nanovllm
import nanovllm.compat
from nanovllm import LLM, SamplingParams
from nanovllm.client.outputs import Chosen, Delta, Output, Result, Score
from nanovllm.options.engine_config import EngineConfig
from tests.serving.processes import serving, talking_model
from tests.support import engine
from tests.vision.vision_models import tiny_vision

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"""\]\(<?([^)\s>]+)|^\[[^\]]+\]: +(\S+)|\b(?:src|srcset|href)="([^"]+)""", re.MULTILINE)
SERVER_URL = re.compile(r"http://(127\.0\.0\.1|localhost):\d+")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    """Each Python block, pushed down to its own line so that a traceback points into the page."""
    text = read(page)
    blocks = [match for match in FENCE.finditer(text) if match[2] == "python"]
    assert len(blocks) == text.count("```python"), f"{page} has a fence that is not closed"
    return ["\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3]) for block in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, smollm, llama, tmp_path, monkeypatch):
    """A page's blocks run in order and share their names. Small models stand in for those that they name."""
    blocks = examples(page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nanovllm.models.families.FAMILIES", dict(nanovllm.models.families.FAMILIES))
    with ExitStack() as stack:

        def small_llm(kind, model, **options):
            is_split = options.get("tensor_parallel_size", 1) > 1  # SmolLM2's nine heads do not divide
            options = {**options, "device": "cpu", "num_kvcache_blocks": 512, "max_model_len": 128}
            folder = tiny_vision(tmp_path / "vision", "smolvlm").folder if "VLM" in model else smollm
            return stack.enter_context(kind(llama.folder if is_split else folder, **options))

        for module in nanovllm, nanovllm.compat:
            monkeypatch.setitem(vars(module), "LLM", partial(small_llm, module.LLM))
        monkeypatch.setattr("nanovllm.async_llm.LLM", nanovllm.LLM)
        if any(map(SERVER_URL.search, blocks)):
            name = re.search(r'model="([^"]+)"', "".join(blocks))[1]
            model = talking_model(tmp_path)
            flags = "--served-model-name", name, "--max-model-len", 64
            server = stack.enter_context(serving(model, tmp_path, *flags))
            blocks = [SERVER_URL.sub(server.url, block) for block in blocks]
            monkeypatch.setenv("no_proxy", "127.0.0.1")
        names = {}
        for block in blocks:
            exec(compile(block, str(ROOT / page), "exec"), names)


def anchors(path):
    """As GitHub makes them from headings. A repeated one gets a number."""
    found = []
    for heading in re.findall(r"^#+ +(.*)", FENCE.sub("", read(path)), re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading.strip().lower())
        found.append(re.sub(r"[^\w -]", "", words).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:i].count(name)) else name for i, name in enumerate(found)}


def resolves(page, link):
    name, _, anchor = unquote(link).partition("#")
    target = ((ROOT / page).parent / name).resolve() if name else ROOT / page
    if not (target.exists() and target.is_relative_to(ROOT.resolve())):
        return False
    if lines := re.fullmatch(r"(?:L\d+-)?L(\d+)", anchor):
        return int(lines[1]) <= len(read(target).splitlines())
    return not anchor or (target.suffix == ".md" and anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", read(page)))
    links = ["".join(groups) for groups in LINK.findall(prose)]
    assert [link for link in links if not re.match(r"\w+:", link) and not resolves(page, link)] == []


@pytest.mark.parametrize("kind", [EngineConfig, SamplingParams])
def test_the_reference_gives_every_default(kind):
    stated = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", read("docs/api.md"), re.MULTILINE))
    defaults = {field.name: field.default for field in fields(kind) if field.name != "model"}
    assert {name: ast.literal_eval(stated[name]) for name in defaults if name in stated} == defaults


def test_the_reference_names_every_method_and_key(llama):
    names = [name for name in vars(LLM) if not name.startswith("_")]
    names += [key for kind in (Result, Output, Delta, Score, Chosen) for key in kind.__annotations__]
    with engine(llama.folder) as llm:
        names += llm.stats()
    reference = read("docs/api.md")
    assert [name for name in names if not re.search(rf'[`"]{name}[`"(]', reference)] == []

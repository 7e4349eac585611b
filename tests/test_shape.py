"""The shape that keeps the package readable. `lint-imports` checks the layers."""

import ast
import io
import re
import tokenize
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("nanovllm/**/*.py")
}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}
CLASSES = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def reading_path():
    section = (
        (ROOT / "docs/architecture.md").read_text("utf-8").split("## A reading path")[1].split("\n## ")[0]
    )
    return [
        f"nanovllm.{name.replace('/', '.')}"
        for name in re.findall(r"^\| \[(\S+)\.py\]", section, re.MULTILINE)
    ]


def imports(module):
    """Pairs of one of our modules and a name from it, wherever in the file the import stands."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanovllm"):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in FILES else node.module, alias.name


def code_lines(module):
    """Those that hold more than a comment or a docstring."""
    lines = set()
    for token in tokenize.generate_tokens(io.StringIO(FILES[module].read_text("utf-8")).readline):
        if token.string.strip() and token.type != tokenize.COMMENT:
            lines.update(range(token.start[0], token.end[0] + 1))
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            lines -= set(range(node.lineno, node.end_lineno + 1))
    return len(lines)


def test_the_reading_path_is_short():
    counts = {module: code_lines(module) for module in reading_path()}
    assert len(counts) >= 10 and sum(counts.values()) < 1200, counts


def test_the_reading_path_needs_no_other_file():
    path = reading_path()
    outside = {name for module in path for source, name in imports(module) if source not in path}
    assert outside == {"SamplingParams", "ModelConfig"}
    assert not [module for module in path if re.search(r"\bskip\b", FILES[module].read_text("utf-8"), re.I)]


def test_no_module_imports_itself_through_others():
    graph = {module: {source for source, _ in imports(module)} for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) >= set(FILES)  # it raises for a circle


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in FILES.values() if path.name != "__init__.py")
    assert [folder for folder, size in sizes.items() if size > 14] == []


def test_a_name_means_one_file_or_one_class():
    files = Counter(path.name for path in FILES.values() if path.name != "__init__.py")
    classes = Counter(node.name for node in CLASSES if not node.name.startswith("_"))
    repeated = [name for name, count in (files + classes).items() if count > 1]
    assert sorted(repeated) == ["LLM", "SamplingParams"]  # nanovllm.compat has vLLM's names


def test_there_is_one_scheduler_and_no_hidden_forwarding():
    assert not [node.name for node in CLASSES if "Scheduler" in map(ast.unparse, node.bases)]
    forwarding = [
        node.name for node in CLASSES for item in node.body if getattr(item, "name", "") == "__getattr__"
    ]
    assert forwarding == []

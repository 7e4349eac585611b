"""Refuses a grammar that llguidance could not compile without overflowing the stack, which ends the process.

llguidance follows rules and `$ref`s by recursion, and visits each definition once. So its depth is at most
that of the longest path through the definitions, where each counts as deep as it is nested.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from nanovllm.options.structured_outputs import nesting

MAX_LEVELS = 1000  # a level takes under 8 kB, and a thread usually has a stack of 8 MB
if sys.platform == "linux":  # there it follows `ulimit -s`, and is only 2 MB if that is unlimited
    import resource

    _stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    MAX_LEVELS = min(MAX_LEVELS, (2 << 20 if _stack == resource.RLIM_INFINITY else _stack) // 8192)
MAX_PROPERTIES = 10_000  # in a whole schema. llguidance also goes through an object's properties by recursion

# A comment, a string, a regex or a token's name, which may hold anything; a name; a bracket; a line's end.
_LARK_TOKEN = re.compile(r'(?:#|//).*|<[^<>\s]+>|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|(%?[\w-]+|[][(){}\n|])')


def check_lark(source: str, at: int = 0) -> int:
    """Reads from `at` to the end of the text, or of a nested grammar. Returns where that is."""
    depths: Counter[str] = Counter()
    uses: dict[str, set[str]] = defaultdict(set)
    rule, brackets, starts_line = "", 0, True
    while brackets >= 0 and (match := _LARK_TOKEN.search(source, at)):
        token, at = match[1] or "", match.end()
        if token == "%json":
            schema, at = json.JSONDecoder().raw_decode(source, source.index("{", at))
            check_schema(schema)
        elif token == "%lark":  # it is compiled by itself, and has its own names
            at = check_lark(source, source.index("{", at) + 1)
        elif token in ("(", "[", "{", ")", "]", "}"):
            brackets += 1 if token in "([{" else -1
        elif starts_line and not brackets and token not in ("", "\n", "|"):
            rule = token
        elif token:
            uses[rule].add(token)
        depths[rule] = max(depths[rule], 1 + brackets)
        starts_line = token == "\n"
    _check_paths(depths, {name: uses[name] & depths.keys() for name in depths})
    return at


def check_schema(schema: Any) -> None:
    def references(value: Any) -> list[str]:
        return [each["$ref"] for each in objects(value) if isinstance(each.get("$ref"), str)]

    everything = objects(schema)
    for keyword in "properties", "required":
        lists = [each[keyword] for each in everything if isinstance(each.get(keyword), dict | list)]
        if sum(map(len, lists)) > MAX_PROPERTIES:
            raise ValueError(f"it has more than {MAX_PROPERTIES:,} properties")
    targets = {ref: resolve(schema, ref) for ref in references(schema)}
    # With ids and anchors, only llguidance knows where a `$ref` points. Each may then lead to any other.
    has_ids = any(isinstance(each.get("$id", each.get("id")), str) for each in everything[1:])
    if has_ids or None in targets.values():
        _check_paths({"": len(references(schema)) * len(nesting(schema))}, {"": set()})
    else:
        depths = {ref: len(nesting(target)) for ref, target in targets.items()}
        _check_paths(depths, {ref: set(references(target)) for ref, target in targets.items()})


def objects(value: Any) -> list[dict[str, Any]]:
    return [each for level in nesting(value) for each in level if isinstance(each, dict)]


def resolve(root: Any, ref: str) -> Any:
    """What a JSON pointer such as `#/$defs/Name` points to. None for any other `$ref`."""
    first, *keys = unquote(ref).split("/")
    try:
        for key in keys:
            root = root[int(key) if isinstance(root, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return root if first == "#" else None


def _check_paths(depths: Mapping[str, int], uses: Mapping[str, set[str]]) -> None:
    if sum(depths.values()) <= MAX_LEVELS:
        return
    import networkx  # only now, since it is slow to import

    # Definitions that refer to each other form one group, and a path may visit all of a group.
    groups, longest = networkx.condensation(networkx.DiGraph(uses)), dict[int, int]()
    for group in reversed(list(networkx.topological_sort(groups))):
        below = max(map(longest.__getitem__, groups[group]), default=0)
        longest[group] = below + sum(map(depths.__getitem__, groups.nodes[group]["members"]))
    if max(longest.values()) > MAX_LEVELS:
        raise ValueError(f"following its rules or $refs goes more than {MAX_LEVELS:,} levels deep")

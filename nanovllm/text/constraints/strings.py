"""A schema's rules for a string (`format`, `pattern` and lengths) as a terminal of llguidance's Lark."""

import json
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from llguidance import regex_to_lark

from nanovllm.options.structured_outputs import MAX_CHARS

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?"
_TIME = f"{_LOCAL_TIME}(Z|[+-]{_MINUTE})"
_DURATION = "P((#Y(#M(#D)?)?|#M(#D)?|#D)(@)?|@|#W)".replace("@", "T(#H(#M(#S)?)?|#M(#S)?|#S)")
_OCTET, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_IPV4, _GROUP = rf"({_OCTET}\.){{3}}{_OCTET}", _HEX + "{1,4}"
# Eight groups, or `::` between `before` groups and at most 7 - before more.
_IPV6 = (
    f"(({_GROUP}:){{7}}({_GROUP}|:)|"
    + "|".join(
        f"{':'.join([_GROUP] * before)}::({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" for before in range(7)
    )
    + ")"
)
_IPV4_NET, _IPV6_NET = rf"{_IPV4}/(3[0-2]|[12]?\d)", rf"{_IPV6}/(12[0-8]|1[01]\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_EMAIL = rf"[\w'+-]+(\.[\w'+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"
_URI_CHAR = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_HOST = rf"(({_LABEL}\.)*[a-zA-Z]([a-zA-Z0-9-]*[a-zA-Z0-9])?|{_IPV4}|\[{_IPV6}\])"
_PORT = r"(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_QUERY = rf"(\?({_URI_CHAR}|[/?])*)?(#({_URI_CHAR}|[/?])*)?"
_PATH = f"(/{_URI_CHAR}*)*{_QUERY}"
_URI = rf"([a-zA-Z][a-zA-Z0-9+.-]*:(//([\w.:~-]+@)?{_HOST}(:{_PORT})?|{_URI_CHAR}+)|file://){_PATH}"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}"

# JSON Schema's formats, then pydantic's and zod's. Any other is only a label, as the standard says.
# llguidance's own patterns are not used: they allow 2025-02-29, a 60th second and the address a@b.
FORMATS = {
    "date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}",
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}", "duration": _DURATION.replace("#", r"\d{1,6}"),
    "email": _EMAIL, "idn-email": _EMAIL, "hostname": rf"{_LABEL}(\.{_LABEL})*", "ipv4": _IPV4, "ipv6": _IPV6,
    "uri": _URI, "iri": _URI, "uri-reference": rf"{_URI}|[\w.~-]*{_PATH}", "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    "name-email": f"{_EMAIL}|[a-zA-Z]+( [a-zA-Z]+)* <{_EMAIL}>", "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_NET, "ipv6interface": _IPV6_NET, "ipvanyinterface": f"{_IPV4_NET}|{_IPV6_NET}",
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}[a-zA-Z0-9+/=]=)?", "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "base64url": r"([\w-]{4})*([\w-]{2}[\w=-]=)?",
}  # fmt: skip
# Formats that validators check, and that have no pattern here.
_UNENFORCED = {
    "idn-hostname", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex",
    "ipv4network", "ipv6network", "ipvanynetwork", "json-string", "jwt", "zoneinfo",
}  # fmt: skip

TEXT, _EMPTY = "/(?s:.*)/", "/a{0}/"
# Any bytes, for the open end of a term that is combined by & or ~. llguidance drops such a term once it has
# matched. With TEXT it would go through every length to see if the text can go on, and run out of fuel.
BYTES = r"(~/[^\s\S]/)"
_LOOKAHEADS = "(?=", "(?!"
# The opening of a group, an escape, a class of characters, or any other character.
_PIECE = re.compile(r"\(\?(?:[=!:]|P?<\w+>)|\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def patterns_of(schema: dict[str, Any]) -> list[str]:
    """The patterns that a string must match: its own, and its format's."""
    name = schema.get("format", schema.get("contentEncoding"))
    if name in _UNENFORCED and "pattern" not in schema:
        raise ValueError(f"the format {name!r} cannot be enforced: give a pattern")
    patterns = [f"^({FORMATS[name]})$"] if name in FORMATS else []
    return [schema["pattern"], *patterns] if "pattern" in schema else patterns


def has_lookahead(pattern: str) -> bool:
    return any(piece in _LOOKAHEADS for piece in _PIECE.findall(pattern))


def choice_rule(texts: Iterable[str]) -> str:
    """In Lark, exactly one of these texts."""
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


def string_terminal(schema: dict[str, Any]) -> str:
    """The texts, without quotes or escapes, that a string's schema allows. It has no $ref or union."""
    parts = [f"({choice_rule(schema['enum'])})"] if "enum" in schema else []
    if schema.keys() & {"minLength", "maxLength"}:
        most = f"{schema['maxLength']:d}" if "maxLength" in schema else ""
        parts.append(f"/(?s:.{{{schema.get('minLength', 0):d},{most}}})/")
    if pattern := schema.get("pattern"):
        flags = match[0] if (match := re.match(r"\(\?[isu]+\)", pattern)) else ""
        parts.append(_either(pattern.removeprefix(flags), flags, TEXT, TEXT))
    parts += [part for each in schema.get("allOf", ()) if (part := string_terminal(each)) != TEXT]
    return " & ".join(parts) or TEXT


def _either(pattern: str, flags: str, before: str | None, after: str) -> str:
    """The texts made of `before`, a match of `pattern`, and `after`. `flags` are such as `(?i)`.

    `before` is `TEXT` while the match may start anywhere, "" at the text's start, and None further on.
    """
    alternatives: list[list[str]] = [[]]  # each is a list of atoms: a piece, or a whole group
    depth = 0
    for piece in _PIECE.findall(pattern):
        if depth:
            alternatives[-1][-1] += piece
        elif piece == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
        depth += piece.startswith("(") - (piece == ")")
    either = " | ".join(_sequence(atoms, flags, before, after) for atoms in alternatives)
    if depth or len(either) > MAX_CHARS:
        raise ValueError(f"this pattern is too complex, or its brackets do not match: {pattern}")
    return f"({either})"


def _sequence(atoms: list[str], flags: str, before: str | None, after: str) -> str:
    """llguidance's regexes cannot look ahead, but its terminals have & and ~. `A(?!B)C` is `A (C & ~B.*)`."""
    plain = list(takewhile(lambda atom: not {"^", "$", *_LOOKAHEADS} & set(_PIECE.findall(atom)), atoms))
    if not atoms:
        return f"{before or ''} {after}"
    if plain:
        regex = regex_to_lark(flags + "".join(plain), "dw")
        return f"{before or ''} /{regex}/ {_sequence(atoms[len(plain) :], flags, None, after)}"
    atom, *rest = atoms
    opening = _PIECE.findall(atom)[0]
    inner, is_optional = atom[len(opening) : -1], rest[:1] == ["?"]
    if rest[:1] in (["*"], ["+"], ["{"]) or (atom == "^" and before is None):
        raise ValueError(f"{atom} cannot be enforced inside a repeat, nor ^ after the start")
    if atom == "^":
        return _sequence(rest, flags, "", after)
    if atom == "$" or opening in _LOOKAHEADS:
        here = "" if before == "" else None
        ahead = _EMPTY if atom == "$" else "~" * (opening == "(?!") + _either(inner, flags, here, BYTES)
        return f"{before or ''} (({_sequence(rest, flags, here, after)}) & {ahead})"
    return _either(
        inner + "|" * is_optional, flags, before, _sequence(rest[is_optional:], flags, None, after)
    )

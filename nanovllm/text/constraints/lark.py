"""Collects the rules of a grammar in llguidance's Lark.

A *terminal* is a regex, which the lexer matches whole and as far as it can. It never goes back.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping

from nanovllm.text.constraints.strings import BYTES, TEXT, choice_rule

_MAX_TRACKED = 64  # the bits of a rule's parameter


class Lark:
    """Each method returns an expression for use in other rules."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag_ids = tag_ids
        self._bodies: dict[str, str] = {}  # by the rule's name, with its options
        self._names: dict[Hashable, str] = {}

    def source(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())

    def once(
        self, key: Hashable, write: Callable[[], Iterable[str]], prefix: str = "rule", option: str = ""
    ) -> str:
        """The rule for `key`. It is named before `write` gives its options, so it may refer to itself."""
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            if not (options := [each or '""' for each in write()]):
                raise ValueError("no value is valid for a part of the schema")
            self._bodies[name + option] = " | ".join(options)
        return self._names[key]

    def rule(self, *options: str, prefix: str = "rule", option: str = "") -> str:
        """Any one of the options. Equal rules are written once."""
        return self.once((prefix, option, options), lambda: options, prefix, option)

    def terminal(self, *options: str) -> str:
        return self.rule(*options, prefix="T")

    def literal(self, text: str) -> str:
        """llguidance never matches an added token by its text, so those are named by id."""
        ids = self._tag_ids
        return " ".join(
            f"<[{ids[part]}]>" if part in ids else choice_rule([part]) for part in self._parts(text)
        )

    def text_until(self, tag: str) -> str:
        """Any text, up to and with the first `tag`."""
        spelled = self.rule(f"{TEXT} {choice_rule([tag])}", option="[lazy]")
        return f"({spelled} | {TEXT} <[{self._tag_ids[tag]}]>)" if tag in self._tag_ids else spelled

    def text_then(self, terminal: str, closing: str) -> str:
        """A match of `terminal` that does not hold the tag in `closing`, and then `closing`."""
        tag = closing.strip()
        if terminal == TEXT:
            return f"{self.text_until(tag)} {self.literal(closing.partition(tag)[2])}"
        body = f"(({terminal}) & ~({BYTES} {choice_rule([tag])} {BYTES}))"
        # What follows must be in the same terminal, or the lexer would take it for more of the text.
        if (first := self._parts(closing)[0]) not in self._tag_ids:
            body, closing = f"{body} {choice_rule([first])}", closing.removeprefix(first)
        return f"{self.terminal(body)} {self.literal(closing)}"

    def in_order(self, rules: Mapping[str, bool], comma: str) -> str:
        """One or more of the rules, each once, with all those that are required (True)."""
        some, may_be_empty = "", True  # `some` is one or more of the rules so far
        for each, is_required in rules.items():
            options = [f"{some} {comma} {each}"] if some else []
            options += [each] * may_be_empty + [some] * bool(some and not is_required)
            some, may_be_empty = self.rule(*options), may_be_empty and not is_required
        return some

    def any_order(self, rules: Mapping[str, bool], other: str, comma: str) -> str:
        """As `in_order`, but in any order, and with `other` any number of times.

        A rule's parameter has a bit for each, which is set once it has come. Beyond the bits, the required
        come first and in order, and the optional may repeat.
        """
        required = [each for each in rules if rules[each]]
        fixed, required = required[:-_MAX_TRACKED], required[-_MAX_TRACKED:]
        listed = required + [each for each in rules if not rules[each]]
        tracked, untracked = listed[:_MAX_TRACKED], listed[_MAX_TRACKED:] + ([other] if other else [])
        if not tracked:
            return other and f"{other} ({comma} {other})*"
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"

        def some() -> str:
            return self.once((*listed, other, comma, len(required)), options, option="::_")

        def options() -> list[str]:
            more = self.rule(f'""{may_end}', f"{comma} {some()}::_{may_go_on}", option="::_")
            once = [f"{each} {more}::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(tracked)]
            return once + [f"{each} {more}::_" for each in untracked]

        return self.rule("".join(f"{each} {comma} " for each in fixed) + f"{some()}::0x0")

    def _parts(self, text: str) -> list[str]:
        """`text`, cut before and after each added token."""
        tags = sorted((tag for tag in self._tag_ids if tag in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text)))

"""Writes the grammar that holds a reply to valid tool calls, in the model's own dialect."""

import re
from collections.abc import Mapping

from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.grammar import FROM_SCHEMAS, form_rule
from nanovllm.text.constraints.lark import Lark
from nanovllm.text.constraints.schema import naming_faults
from nanovllm.text.constraints.strings import TEXT, choice_rule
from nanovllm.text.parser import Tools
from nanovllm.text.tools.argument_grammar import ArgumentGrammar
from nanovllm.text.tools.dialects import BARE_CALL


class CallGrammar:
    def __init__(self, tools: Tools, tag_ids: Mapping[str, int]) -> None:
        self._dialect, self._lark = dialect, lark = tools.dialect, Lark(tag_ids)
        # Whether one block may follow another.
        self._repeats = tools.allows_many and dialect.allows_many and not dialect.separator
        calls = []
        for name, schema in tools.schemas.items():
            try:
                with naming_faults():
                    arguments = ArgumentGrammar(lark, schema).arguments(dialect.values)
            except ValueError as error:
                raise ValueError(f"the parameters of the tool {name!r}: {error}") from None
            if key := dialect.arguments_key:
                calls.append(self._literal(f'"{name}", "{key}": ') + f' {arguments} "}}"')
            else:
                calls.append(f"{self._literal(name + dialect.middle)} {arguments}")
        call, before_name = lark.rule(*calls), '{"name": ' if dialect.arguments_key else ""
        opening = self._literal(dialect.opening + before_name)
        if dialect.separator:  # Mistral's tokenizers differ in whether a space follows the marker
            opening = f'" "? {self._literal(dialect.opening.lstrip() + before_name)}'
            call += f" ({self._literal(dialect.separator + before_name)} {call})*" * tools.allows_many
        elif not dialect.marker:  # then the call's own start serves as one
            opening = self._literal(": ")
        self._rest = lark.rule(f"{opening} {call} {self._literal(dialect.closing)}")  # all after the marker
        block = lark.rule(self._literal(dialect.marker or '{"name"') + " " + self._rest)
        self._calls = f'{block} ("\\n"? {block})*' if self._repeats else block

    def only_calls(self) -> StructuredOutputsParams:
        return self._grammar(self._calls)

    def calls_in_text(self) -> StructuredOutputsParams:
        if self._dialect.marker:
            block = f"{self._lark.text_until(self._dialect.marker)} {self._rest}"
        else:
            block = self._lark.rule(f"{TEXT} /{BARE_CALL}/", option="[lazy]") + " " + self._rest
        return self._grammar(f"({block})* {TEXT}" if self._repeats else f"{block} | {TEXT}")

    def calls_or(self, answer: StructuredOutputsParams | None, header: str) -> StructuredOutputsParams:
        """`header` is what the model writes before an answer. With no `answer`, any text may follow it."""
        rule = form_rule(answer) if answer else TEXT
        start = f"{self._calls} | {self._literal(header)} {self._lark.rule(rule)}"
        return self._grammar(start, has_users_grammar=bool(answer and answer.grammar))

    def _grammar(self, start: str, has_users_grammar: bool = False) -> StructuredOutputsParams:
        head = "%llguidance {}\n" if has_users_grammar else FROM_SCHEMAS  # either tells Lark from GBNF
        return StructuredOutputsParams(grammar=head + self._lark.source(start))

    def _literal(self, text: str) -> str:
        if self._dialect.marker:
            return self._lark.literal(text)
        # An answer in JSON could begin instead of the call, so the two must be cut into the same terminals.
        return " ".join(choice_rule([part]) for part in re.findall(r'"[^"]*"|.', text))

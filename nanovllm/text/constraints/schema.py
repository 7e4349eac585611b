"""Reads a JSON schema of any draft into one plain form, which has only the keywords that we enforce."""

import itertools
from collections.abc import Iterator
from typing import Any

from nanovllm.text.constraints.depth import objects, resolve
from nanovllm.text.constraints.strings import patterns_of

Schema = dict[str, Any]
NEVER: Schema = {"enum": []}  # the schema `false`
MAX_OPTIONAL = 1000  # properties of one object. A mask's time grows with the square of their number
MAX_STEPS = 500_000  # of our own work on one schema. Merging unions can otherwise take exponential time

BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_VALUES = {
    "type", "enum", "required", "minLength", "maxLength", "minItems", "maxItems", "minProperties",
    "maxProperties", "multipleOf", "uniqueItems", *BOUNDS,
}  # fmt: skip
_ONE = "items", "additionalProperties", "propertyNames"  # these hold a schema
_LISTS = "prefixItems", "allOf", "anyOf", "oneOf"
_MAPS = "properties", "patternProperties"
_UNENFORCED = {
    "not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems",
    "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class Document:
    """No schema here is a boolean or has `const` or `format`. Each `$ref` names a definition."""

    def __init__(self, source: Schema, is_enforced: bool = True) -> None:
        """One that is not enforced only tells the types of values, so it may have any keyword."""
        self._is_enforced = is_enforced
        self.definitions: dict[str, Schema] = {}
        self._source, self._steps = source, itertools.count()
        self._names: dict[int, str] = {}  # of the definitions, by the id() of their source
        self._unread: list[tuple[str, Any, Schema]] = []
        self._unions: list[tuple[Schema, Any]] = []  # each oneOf, with its discriminator
        self.root = self._read(source, source)
        for name, target, base in self._unread:  # the list grows meanwhile
            self.definitions[name] = self._read(target, base)
        for union, discriminator in self._unions:
            self._settle(union, discriminator)

    def step(self) -> None:
        if next(self._steps) > MAX_STEPS:
            raise ValueError("the schema is too complex")

    def target(self, schema: Schema) -> Schema:
        return self.definitions[schema["$ref"].removeprefix("#/$defs/")]

    def reachable(self, schema: Schema) -> Iterator[Schema]:
        """`schema`, and every schema that it holds or refers to."""
        stack, seen = [schema], set()
        while stack:
            self.step()
            yield (schema := stack.pop())
            stack += [schema[key] for key in _ONE if key in schema]
            stack += [each for key in _LISTS for each in schema.get(key, ())]
            stack += [each for key in _MAPS for each in schema.get(key, {}).values()]
            if "$ref" in schema and schema["$ref"] not in seen:
                seen.add(schema["$ref"])
                stack.append(self.target(schema))

    def branches(self, schema: Schema) -> list[Schema]:
        """Schemas that are no unions, of which every valid value matches at least one."""
        self.step()
        if "$ref" in schema:
            return self.branches(self.target(schema))
        options = schema.get("anyOf", schema.get("oneOf"))
        return [schema] if options is None else [each for option in options for each in self.branches(option)]

    def _read(self, source: Any, base: Schema) -> Schema:
        """`base` is the nearest enclosing schema that has an id. A JSON pointer starts there."""
        if isinstance(source, bool):
            return {} if source else NEVER
        if not isinstance(source, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {source!r:.80}")
        if source.get("not") in ({}, True):
            return NEVER
        if self._is_enforced and (unenforced := sorted(_UNENFORCED & source.keys())):
            raise ValueError(f"the keyword {unenforced[0]!r} cannot be enforced")
        if isinstance(id_ := source.get("$id", source.get("id")), str) and not id_.startswith("#"):
            base = source
        if isinstance(source.get("items"), list):  # a tuple, as drafts before 2020 write it
            source = source | {"prefixItems": source["items"], "items": source.get("additionalItems", True)}
        schema: Schema = {}
        for key, value in source.items():
            if key in _VALUES and value is not False:
                schema[key] = value
            elif key in _ONE:
                schema[key] = self._read(value, base)
            elif key in _LISTS:
                schema[key] = [self._read(each, base) for each in value]
            elif key in _MAPS:
                schema[key] = {name: self._read(each, base) for name, each in value.items()}
        if "const" in source:
            schema["enum"] = (
                [source["const"]] if source["const"] in schema.get("enum", [source["const"]]) else []
            )
        if "$ref" in source:
            schema["$ref"] = "#/$defs/" + self._define(source["$ref"], base)
        if self._is_enforced and (patterns := patterns_of(source)):
            schema["pattern"] = patterns[0]
            if patterns[1:]:
                schema["allOf"] = [*schema.get("allOf", ()), {"pattern": patterns[1]}]
        if len(schema.get("properties", {}).keys() - schema.get("required", ())) > MAX_OPTIONAL:
            raise ValueError(f"an object has more than {MAX_OPTIONAL:,} optional properties")
        if schema.get("propertyNames") in ({}, {"type": "string"}):
            del schema["propertyNames"]
        if "oneOf" in schema:
            self._unions.append((schema, source.get("discriminator")))
        return schema

    def _define(self, ref: str, base: Schema) -> str:
        if (target := resolve(base, ref)) is None:  # it may name an id or an anchor
            address, _, pointer = ref.partition("#")
            for each in objects(self._source):
                self.step()
                if ref in (each.get("$id"), each.get("id"), f"#{each.get('$anchor')}"):
                    target = each
                elif address and address in (each.get("$id"), each.get("id")):
                    target, base = resolve(each, "#" + pointer), each
        if target is None:
            raise ValueError(f"the $ref {ref!r} points to nothing in this schema")
        if id(target) not in self._names:
            self._names[id(target)] = name = f"d{len(self._names)}"
            self._unread.append((name, target, base))
        return self._names[id(target)]

    def _settle(self, union: Schema, discriminator: Any) -> None:
        """A grammar cannot say "exactly one". But where no value matches two options, oneOf is anyOf."""
        if isinstance(discriminator, dict):  # pydantic needs the tag even if its field has a default
            for branch in self.branches({"anyOf": union["oneOf"]}):
                if (tag := discriminator.get("propertyName")) in branch.get("properties", ()):
                    branch["required"] = list(dict.fromkeys([*branch.get("required", ()), tag]))
        pairs = itertools.combinations(union["oneOf"], 2)
        if "anyOf" not in union and all(self._are_disjoint(a, b, depth=2) for a, b in pairs):
            union["anyOf"] = union.pop("oneOf")

    def _are_disjoint(self, first: Schema, second: Schema, depth: int) -> bool:
        """False if that cannot be shown by types, by constants, or by properties down to `depth`."""

        def key_differs(a: Schema, b: Schema, key: str) -> bool:
            return self._are_disjoint(_property(a, key), _property(b, key), depth - 1)

        for a, b in itertools.product(self.branches(first), self.branches(second)):
            self.step()
            shared = _kinds(a) & _kinds(b)
            if "enum" in a and "enum" in b and not any(value in b["enum"] for value in a["enum"]):
                continue
            required = [*a.get("required", ()), *b.get("required", ())]
            if shared and not (
                shared == {"object"} and depth and any(key_differs(a, b, k) for k in required)
            ):
                return False
        return True


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "number")


def types_of(schema: Schema) -> list[str]:
    types = schema.get("type", [*_TYPES.values(), "number"])
    return [types] if isinstance(types, str) else types


def _kinds(schema: Schema) -> set[str]:
    types = map(type_of, schema["enum"]) if "enum" in schema else types_of(schema)
    return {"number" if each == "integer" else each for each in types}


def _property(schema: Schema, key: str) -> Schema:
    others = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
    return schema.get("properties", {}).get(key, others)

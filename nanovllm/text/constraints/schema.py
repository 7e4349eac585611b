"""Reads a JSON schema of any draft into one plain form, which has only the keywords that we enforce."""

import graphlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nanovllm.options import checks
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
# Keywords of which each changes what the others in its group mean.
_GROUPS = {"properties", "patternProperties", "additionalProperties"}, {"prefixItems", "items"}
_TYPES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
    dict: "object",
}  # fmt: skip


@contextmanager
def naming_faults() -> Iterator[None]:
    """Whatever a wrong schema raises in here becomes a ValueError."""
    try:
        yield
    except graphlib.CycleError:
        raise ValueError("a $ref leads back to itself, with no array or object between") from None
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"a keyword of the schema has a value of the wrong type: {error}") from None


class Document:
    """No schema here is a boolean or has `const` or `format`. Each `$ref` names a definition."""

    def __init__(self, source: Schema, is_enforced: bool = True) -> None:
        """One that is not enforced only tells the types of values, so it may have any keyword."""
        self._is_enforced = is_enforced
        self.definitions: dict[str, Schema] = {}  # by their $ref
        self._source, self._steps = source, itertools.count()
        self._refs: dict[int, str] = {}  # of the definitions, by the id() of their source
        self._unread: list[tuple[str, Any, Schema]] = []
        self._unions: list[tuple[Schema, Any]] = []  # each oneOf, with its discriminator
        self.root = self._read(source, source)
        for ref, target, base in self._unread:  # the list grows meanwhile
            self.definitions[ref] = self._read(target, base)
        if is_enforced:
            # llguidance would take a cycle, and fail only when a reply gets there.
            aliases = {ref: _outer_refs(each) for ref, each in self.definitions.items()}
            graphlib.TopologicalSorter(aliases).prepare()
            for union, discriminator in self._unions:
                self._settle(union, discriminator)

    def _step(self) -> None:
        if next(self._steps) > MAX_STEPS:
            raise ValueError("the schema is too complex")

    def reachable(self, schema: Schema) -> Iterator[Schema]:
        """`schema`, and every schema that it holds or refers to."""
        stack, seen = [schema], set()
        while stack:
            self._step()
            yield (schema := stack.pop())
            stack += [schema[key] for key in _ONE if key in schema]
            stack += [each for key in _LISTS for each in schema.get(key, ())]
            stack += [each for key in _MAPS for each in schema.get(key, {}).values()]
            if "$ref" in schema and schema["$ref"] not in seen:
                seen.add(schema["$ref"])
                stack.append(self.definitions[schema["$ref"]])

    def alternatives(self, schema: Schema) -> list[Schema]:
        """Schemas that together allow what `schema` does. Each has one type, and no $ref or union.

        One that cannot be made so plain keeps an "allOf", which a grammar must enforce or refuse.
        """
        self._step()
        if "oneOf" in schema and self._is_enforced:
            raise ValueError("a oneOf whose options may overlap cannot be enforced")
        # Each is a list of options, and a value must match one of every list.
        unions = [[each] for each in schema.get("allOf", ())]
        unions += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        unions += [[self.definitions[schema["$ref"]]]] if "$ref" in schema else []
        branches = by_type(schema)
        for union in unions:
            options = [each for option in union for each in self.alternatives(option)]
            pairs = itertools.product(branches, options)
            branches = [self._both(a, b) for a, b in pairs if a["type"] == b["type"]]
        return [each for each in branches if each.get("enum") != []]

    def _both(self, first: Schema, second: Schema) -> Schema:
        self._step()
        try:
            return _merge(first, second)
        except ValueError:
            return first | second | {"allOf": [first, second]}

    def _branches(self, schema: Schema) -> list[Schema]:
        """Schemas that are no unions, of which every valid value matches at least one."""
        self._step()
        if "$ref" in schema:
            return self._branches(self.definitions[schema["$ref"]])
        options = schema.get("anyOf", schema.get("oneOf"))
        return (
            [schema] if options is None else [each for option in options for each in self._branches(option)]
        )

    def _read(self, source: Any, base: Schema) -> Schema:
        """`base` is the nearest enclosing schema that has an id. A JSON pointer starts there."""
        try:
            with naming_faults():
                return self._read_strictly(source, base)
        except ValueError:
            if self._is_enforced:
                raise
            # A mistake in one argument's schema must not change how the other arguments are read.
            return {"type": source["type"]} if isinstance(source, dict) and "type" in source else {}

    def _read_strictly(self, source: Any, base: Schema) -> Schema:
        if isinstance(source, bool):
            return {} if source else NEVER
        if not isinstance(source, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {source!r:.80}")
        # Clients that serialise a class write null for each keyword that is not set.
        source = {key: value for key, value in source.items() if value is not None or key == "const"}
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
                named = checks.parse(repr(key), value, dict[str, Any])
                schema[key] = {name: self._read(each, base) for name, each in named.items()}
        if "const" in source:
            const = source["const"]
            schema["enum"] = [const] if const in schema.get("enum", [const]) else []
        if "$ref" in source:
            schema["$ref"] = self._define(source["$ref"], base)
        if self._is_enforced and (patterns := patterns_of(source)):
            schema["pattern"] = patterns[0]
            if patterns[1:]:
                schema["allOf"] = [*schema.get("allOf", ()), {"pattern": patterns[1]}]
        required = checks.parse("'required'", schema.get("required", []), list[str])
        if len(schema.get("properties", {}).keys() - required) > MAX_OPTIONAL:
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
                self._step()
                if ref in (each.get("$id"), each.get("id"), f"#{each.get('$anchor')}"):
                    target = each
                elif address and address in (each.get("$id"), each.get("id")):
                    target, base = resolve(each, "#" + pointer), each
        if target is None:
            raise ValueError(f"the $ref {ref!r} points to nothing in this schema")
        if id(target) not in self._refs:
            self._refs[id(target)] = f"#/$defs/d{len(self._refs)}"
            self._unread.append((self._refs[id(target)], target, base))
        return self._refs[id(target)]

    def _settle(self, union: Schema, discriminator: Any) -> None:
        """A grammar cannot say "exactly one". But where no value matches two options, oneOf is anyOf."""
        if isinstance(discriminator, dict):  # pydantic needs the tag even if its field has a default
            for branch in self._branches({"anyOf": union["oneOf"]}):
                if (tag := discriminator.get("propertyName")) in branch.get("properties", ()):
                    branch["required"] = list(dict.fromkeys([*branch.get("required", ()), tag]))
        pairs = itertools.combinations(union["oneOf"], 2)
        if "anyOf" not in union and all(self._are_disjoint(a, b, depth=2) for a, b in pairs):
            union["anyOf"] = union.pop("oneOf")

    def _are_disjoint(self, first: Schema, second: Schema, depth: int) -> bool:
        """False if that cannot be shown by types, by constants, or by properties down to `depth`."""

        def key_differs(a: Schema, b: Schema, key: str) -> bool:
            return self._are_disjoint(_property(a, key), _property(b, key), depth - 1)

        for a, b in itertools.product(self._branches(first), self._branches(second)):
            self._step()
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
    """Here "number" means one that is not an integer, so that no value has two types."""
    return _TYPES[type(value)]


def by_type(schema: Schema) -> list[Schema]:
    """A copy for each type that it allows, without its $ref and unions."""
    own = {key: each for key, each in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
    types = schema.get("type", _TYPES.values())
    types = {types} if isinstance(types, str) else set(types)
    if unknown := types.difference(_TYPES.values()):
        raise ValueError(f"{min(unknown)!r} is not a type of JSON Schema")
    branches = [own | {"type": each} for each in sorted(types | {"integer"} if "number" in types else types)]
    for branch in branches if "enum" in own else ():
        branch["enum"] = [each for each in own["enum"] if type_of(each) == branch["type"]]
    return [each for each in branches if each.get("enum") != []]


def _merge(a: Schema, b: Schema) -> Schema:
    """One schema for the values that match both. Raises a ValueError if there is no simple one."""
    merged = a | b
    conflicts = {key for key in a.keys() & b.keys() if a[key] != b[key]}
    for key in conflicts & {"required", "allOf"}:
        merged[key] = a[key] + [each for each in b[key] if each not in a[key]]
    if "enum" in conflicts:
        merged["enum"] = [each for each in a["enum"] if each in b["enum"]]
    if "properties" in conflicts:
        both = a["properties"] | b["properties"]
        merged["properties"] = {key: _merge(a["properties"].get(key, {}), both[key]) for key in both}
    for keys in _GROUPS:
        if a.keys() & keys and b.keys() & keys:
            conflicts |= merged.keys() & keys
    if conflicts - {"required", "allOf", "enum", "properties"}:
        raise ValueError
    return merged


def _outer_refs(schema: Schema) -> list[str]:
    """Those that apply to the value itself, and not to its items or properties."""
    options = [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())]
    own = [schema["$ref"]] if "$ref" in schema else []
    return own + [ref for each in options for ref in _outer_refs(each)]


def _kinds(schema: Schema) -> set[str]:
    return {"number" if each["type"] == "integer" else each["type"] for each in by_type(schema)}


def listed(schema: Schema) -> Schema:
    """The schema for each key that an object's schema names."""
    properties = schema.get("properties", {})
    unlisted = [key for key in schema.get("required", ()) if key not in properties]
    return properties | dict.fromkeys(unlisted, schema.get("additionalProperties", {}))


def _property(schema: Schema, key: str) -> Schema:
    others = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
    return schema.get("properties", {}).get(key, others)

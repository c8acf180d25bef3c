"""Reads a JSON schema: follows its references, and lists the values that a part of it allows.

A keyword that could make a value invalid is either honoured or refused, never passed over.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.job import MAX_OPTIONS

Scalar = str | int | float | bool | None

# References let a few lines stand for billions of parts, so the walk is bounded, not the text.
MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_STEPS = 100_000
# A long text is copied or compared each time that a reference leads to it.
_CHARACTERS_PER_STEP = 256

_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
VALUE_KEYWORDS = frozenset({"type", "enum", "const", "anyOf", "oneOf", "multipleOf", *_BOUNDS})
OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems", "uniqueItems"})
_CONSTRAINTS = VALUE_KEYWORDS | OBJECT_KEYWORDS | ARRAY_KEYWORDS | {
    "$ref", "$dynamicRef", "$recursiveRef", "allOf", "not", "if", "pattern", "minLength", "maxLength",
    "prefixItems", "contains", "unevaluatedItems", "patternProperties", "propertyNames", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
}  # fmt: skip
_ANSWERABLE = "use an enum, a boolean, or an integer with a minimum and a maximum"


@dataclass(frozen=True, slots=True)
class Subschema:
    """A subschema with its references followed. `at` names it in errors."""

    keywords: dict[str, Any]
    at: Location
    depth: int

    @property
    def description(self) -> str | None:
        text = self.keywords.get("description")
        return text.strip() or None if isinstance(text, str) else None

    def error(self, reason: str) -> InvalidJobError:
        return InvalidJobError(self.at, reason)

    def allow_only(self, understood: Iterable[str]) -> None:
        if others := _CONSTRAINTS.intersection(self.keywords).difference(understood):
            raise self.error(f"uses {min(others)}, which is not supported here")


@dataclass(frozen=True, slots=True)
class Value:
    value: Scalar
    description: str | None = None


class SchemaReader:
    def __init__(self, root: object) -> None:
        self._root = root
        self._steps = 0

    def resolve(self, schema: object, at: Location, depth: int) -> Subschema:
        self._count_steps(len(schema) + 1 if isinstance(schema, dict) else 1, at)
        if depth > MAX_SCHEMA_DEPTH:
            raise InvalidJobError(
                at[:6], f"refers to itself, or is nested deeper than the limit of {MAX_SCHEMA_DEPTH} levels"
            )
        if not isinstance(schema, dict):
            raise InvalidJobError(at, f"must be a schema object; {_ANSWERABLE}")
        self._count_steps(_text_steps(schema.get("description")), at)
        match schema:
            case {"$ref": reference}:
                link, target = "$ref", self._target(reference, at)
            case {"allOf": [target]}:
                link = "allOf"
            case _:
                return Subschema(schema, at, depth)
        inner = self.resolve(target, at, depth + 1)
        beside = {key: value for key, value in schema.items() if key != link}
        if "type" in beside and _types(Subschema(beside, at, depth)) == _types(inner):
            del beside["type"]
        Subschema(beside, at, depth).allow_only(())
        return replace(inner, keywords=inner.keywords | beside)

    def branches(self, part: Subschema) -> list[Subschema]:
        """The alternatives of an anyOf or a oneOf; none if it is neither."""
        keyword = next((key for key in ("anyOf", "oneOf") if key in part.keywords), None)
        if keyword is None:
            return []
        part.allow_only({keyword, "type"})
        listed = part.keywords[keyword]
        if not isinstance(listed, list) or not listed:
            raise part.error(f"has an {keyword} that is not a list of schemas")
        return [self.resolve(branch, part.at, part.depth + 1) for branch in listed]

    def values(self, part: Subschema) -> list[Value]:
        """Every value that `part` allows, in the schema's order."""
        candidates = self._candidates(part)
        self._count_steps(len(candidates), part.at)
        part.allow_only(VALUE_KEYWORDS)
        types = _types(part)
        distinct: dict[tuple[bool, Scalar], Value] = {}
        for candidate in candidates:
            identity = _identity(candidate.value)
            if identity in distinct and "oneOf" in part.keywords:
                raise part.error("has a oneOf whose alternatives overlap; use anyOf")
            if _has_type(candidate.value, types) and _within_bounds(candidate.value, part):
                distinct.setdefault(identity, candidate)
        if not 1 <= len(distinct) <= MAX_OPTIONS:
            raise part.error(f"allows {len(distinct)} values; a question takes 1 to {MAX_OPTIONS}")
        return list(distinct.values())

    def _candidates(self, part: Subschema) -> list[Value]:
        if branches := self.branches(part):
            return [value for branch in branches for value in self._described_values(branch)]
        keywords = part.keywords
        if "const" in keywords or "enum" in keywords:
            listed = keywords.get("enum", [keywords.get("const")])
            if not isinstance(listed, list) or any(isinstance(value, dict | list) for value in listed):
                raise part.error("must list strings, numbers, booleans or null as its values")
            kept = [value for value in listed if _identity(value) == _identity(keywords.get("const", value))]
            self._count_steps(len(listed) - len(kept) + sum(map(_text_steps, listed)), part.at)
            return [Value(value) for value in kept]
        return [Value(value) for name in _types(part) or ["string"] for value in _of_type(name, part)]

    def _described_values(self, branch: Subschema) -> list[Value]:
        """A described constant is how a schema says what one option means."""
        values = self.values(branch)
        return [Value(values[0].value, branch.description)] if len(values) == 1 else values

    def _target(self, reference: object, at: Location) -> object:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise InvalidJobError(at, 'has a $ref outside this schema; it must start with "#/"')
        self._count_steps(len(reference) // 64, at)
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                self._count_steps(len(target), at)
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            if not isinstance(target, dict) or key not in target:
                raise InvalidJobError(at, "has a $ref that points to nothing")
            target = target[key]
        return target

    def _count_steps(self, steps: int, at: Location) -> None:
        self._steps += steps
        if self._steps > MAX_SCHEMA_STEPS:
            raise InvalidJobError(
                at, f"brings the schema past the limit of {MAX_SCHEMA_STEPS} keywords and values"
            )


def _identity(value: Scalar) -> tuple[bool, Scalar]:
    """Python's True equals its 1; JSON's does not."""
    return isinstance(value, bool), value


def _text_steps(value: object) -> int:
    return len(value) // _CHARACTERS_PER_STEP if isinstance(value, str) else 0


def _types(part: Subschema) -> list[str]:
    named = part.keywords.get("type", [])
    names = named if isinstance(named, list) else [named]
    known = ("string", "integer", "number", "boolean", "null", "object", "array")
    if len(names) > len(known) or not all(name in known for name in names):
        raise part.error(f"has a type that is not one of {', '.join(known)}")
    return names


def _of_type(name: str, part: Subschema) -> Iterable[Scalar]:
    match name:
        case "null":
            return [None]
        case "boolean":
            return [True, False]
        case "integer":
            return _integers(part)
        case "string":
            raise part.error(f"needs free text, and this model only chooses; {_ANSWERABLE}")
        case "number":
            raise part.error(f"needs a free number, and this model only chooses; {_ANSWERABLE}")
    raise part.error(f"has an {name} where only single values can be chosen; {_ANSWERABLE}")


def _integers(part: Subschema) -> range:
    least, most, above, below = (_number(part, key) for key in _BOUNDS)
    lows = [math.ceil(least)] if least is not None else []
    lows += [math.floor(above) + 1] if above is not None else []
    highs = [math.floor(most)] if most is not None else []
    highs += [math.ceil(below) - 1] if below is not None else []
    if not lows or not highs:
        raise part.error("is an integer without a minimum and a maximum; give it both")
    step = _step(part) or 1
    first, last = max(lows) + -max(lows) % step, min(highs)
    if (last - first) // step >= MAX_OPTIONS:
        raise part.error(f"has a range of more than {MAX_OPTIONS} integers, which is the limit")
    return range(first, last + 1, step)


def _has_type(value: Scalar, types: list[str]) -> bool:
    if isinstance(value, bool | str | None):
        names = {{bool: "boolean", str: "string"}.get(type(value), "null")}
    else:
        names = {"number", "integer"} if value == int(value) else {"number"}
    return not types or not names.isdisjoint(types)


def _within_bounds(value: Scalar, part: Subschema) -> bool:
    if isinstance(value, bool | str | None):
        return True
    met = [holds(value, bound) for key, holds in _BOUNDS.items() if (bound := _number(part, key)) is not None]
    step = _step(part)
    return all(met) and (step is None or (value == int(value) and int(value) % step == 0))


def _step(part: Subschema) -> int | None:
    step = _number(part, "multipleOf")
    if step is not None and (step <= 0 or step != int(step)):
        raise part.error("has a multipleOf that is not a positive integer")
    return None if step is None else int(step)


def _number(part: Subschema, keyword: str) -> float | None:
    value = part.keywords.get(keyword)
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        raise part.error(f"has a {keyword} that is not a number")
    return value

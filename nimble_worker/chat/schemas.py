"""The questions that fill in a JSON schema, and the object that their answers make."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nimble_worker.chat.schema_values import (
    ARRAY_KEYWORDS,
    OBJECT_KEYWORDS,
    Scalar,
    SchemaReader,
    Subschema,
    Value,
)
from nimble_worker.core.answers import likeliest, probabilities_of
from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.job import MAX_JOB_SIZE, NO_AND_YES, Kind, Option, Question
from nimble_worker.core.job_schema import MAX_QUESTIONS
from nimble_worker.core.own_questions import own_id
from nimble_worker.core.result import Answer, Result

_Fill = Callable[[Mapping[str, Answer]], Any]

_NO_VALUE = "not mentioned"
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class SchemaQuestions:
    questions: tuple[Question, ...]
    _fill: _Fill
    # Whether the reply is a bare string, and not JSON.
    is_text: bool = False

    def filled(self, result: Result) -> Any:
        """A value that is valid under the schema, from the answers to `questions`."""
        return self._fill(result.answers)


def choice_question(labels: object, location: Location, own: Sequence[Question] = ()) -> SchemaQuestions:
    """The reply is one of `labels`. If they are the options of one of a model's `own`, that is asked."""
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        raise InvalidJobError(location, "must be a list of strings")
    schema = schema_questions({"enum": labels}, location)
    (asked,) = schema.questions
    name = own_id(asked, own)
    return SchemaQuestions(
        (replace(asked, id=name),), lambda answers: schema._fill({asked.id: answers[name]}), is_text=True
    )


def schema_questions(schema: object, location: Location = ("schema",)) -> SchemaQuestions:
    """`schema` is a value that `parse_json` returned. An error names the property at fault."""
    builder = _Builder(SchemaReader(schema))
    fill = builder.fill(builder.reader.resolve(schema, location, 0), _Property())
    if not builder.questions:
        raise InvalidJobError(
            location, "leaves nothing to decide; add an enum, a boolean or an integer range"
        )
    return SchemaQuestions(tuple(builder.questions.values()), fill)


@dataclass(frozen=True)
class _Property:
    """The property being asked about, and what the objects around it say of themselves."""

    path: tuple[str, ...] = ()
    context: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return ".".join(self.path).strip() or "answer"

    @property
    def words(self) -> str:
        return _words(self.path[-1] if self.path else "") or "answer"

    def in_context(self, question: str) -> str:
        return f"About {', '.join(self.context)}: {question}" if self.context else question


class _Builder:
    def __init__(self, reader: SchemaReader) -> None:
        self.reader = reader
        self.questions: dict[str, Question] = {}
        self._characters = 0

    def fill(self, part: Subschema, subject: _Property) -> _Fill:
        self._count_characters(len(subject.id) + len(part.description or ""), part)
        part = self._without_null(part)
        if _is(part, "object"):
            return self._object(part, subject)
        if _is(part, "array"):
            return self._subset(part, subject)
        return self._single(part, subject)

    def _without_null(self, part: Subschema) -> Subschema:
        """An optional object or list is always filled in; an optional value keeps null as an option."""
        branches = self.reader.branches(part)
        others = [branch for branch in branches if branch.keywords.get("type") != "null"]
        if len(others) != 1 or "type" in part.keywords:
            return part
        (only,) = others
        chosen = only if _is(only, "object") or _is(only, "array") else part
        return replace(
            chosen, keywords=chosen.keywords | {"description": part.description or only.description}
        )

    def _object(self, part: Subschema, subject: _Property) -> _Fill:
        part.allow_only(OBJECT_KEYWORDS)
        properties, required = part.keywords.get("properties"), part.keywords.get("required", [])
        if not isinstance(properties, dict):
            raise part.error("is an object without properties; list them, as this model only chooses")
        if not isinstance(required, list) or not all(
            isinstance(name, str) and name in properties for name in required
        ):
            raise part.error("requires a property that it does not describe")
        self._count_characters(len(required), part)
        context = subject.context
        if subject.path:
            context += (subject.words + (f" ({part.description})" if part.description else ""),)
        members = {
            name: self.fill(
                self.reader.resolve(schema, (*part.at, name), part.depth + 1),
                _Property((*subject.path, name), context),
            )
            for name, schema in properties.items()
        }
        return lambda answers: {name: fill(answers) for name, fill in members.items()}

    def _single(self, part: Subschema, subject: _Property) -> _Fill:
        values = self._values(part)
        plain = [value.value for value in values]
        if len(values) == 1:
            return lambda _: plain[0]
        if all(isinstance(value, bool) for value in plain):
            meanings = {value.value: value.description for value in values}
            sides = (Option("false", meanings[False]), Option("true", meanings[True]))
            wording = part.description or _yes_or_no(subject.words)
            name = self._ask(part, subject.id, "noul", subject.in_context(wording), sides)
            return lambda answers: likeliest(answers[name]) == "true"
        wording = subject.in_context(part.description or f"What is the {subject.words}?")
        labels = labels_of(plain)
        if all(type(value.value) is int and value.description is None for value in values):
            kind: Kind = "score"
            plain.sort(key=lambda value: value if isinstance(value, int) else 0)
            options = tuple(Option(str(index), str(value)) for index, value in enumerate(plain))
        else:
            kind = "choice"
            options = tuple(
                Option(label, value.description) for label, value in zip(labels, values, strict=True)
            )
        name = self._ask(part, subject.id, kind, wording, options)
        by_key = {option.key: value for option, value in zip(options, plain, strict=True)}
        return lambda answers: by_key[likeliest(answers[name])]

    def _subset(self, part: Subschema, subject: _Property) -> _Fill:
        """A list of labels: each is a question of its own, so that any number can apply."""
        part.allow_only(ARRAY_KEYWORDS)
        values = self._values(self.reader.resolve(part.keywords.get("items", {}), part.at, part.depth + 1))
        fewest, most = part.keywords.get("minItems", 0), part.keywords.get("maxItems", len(values))
        if type(fewest) is not int or type(most) is not int or not 0 <= fewest <= min(most, len(values)):
            raise part.error(f"has a minItems or maxItems that its {len(values)} values cannot meet")
        topic = (part.description or subject.words).rstrip(".?")
        asked: dict[str, Scalar] = {}
        for label, value in zip(labels_of([each.value for each in values]), values, strict=True):
            meaning = f" ({value.description})" if value.description else ""
            wording = subject.in_context(f'{topic}: does "{_words(label)}"{meaning} apply to this text?')
            asked[self._ask(part, f"{subject.id}.{label}", "noul", wording, NO_AND_YES)] = value.value

        def fill(answers: Mapping[str, Answer]) -> list[Scalar]:
            ranked = sorted(asked, key=lambda name: -probabilities_of(answers[name])["true"])
            likely = sum(likeliest(answers[name]) == "true" for name in asked)
            return [asked[name] for name in ranked[: min(max(likely, fewest), most)]]

        return fill

    def _values(self, part: Subschema) -> list[Value]:
        values = self.reader.values(part)
        self._count_characters(
            sum(len(str(value.value)) + len(value.description or "") for value in values), part
        )
        return values

    def _ask(self, part: Subschema, name: str, kind: Kind, wording: str, options: tuple[Option, ...]) -> str:
        if len(self.questions) == MAX_QUESTIONS:
            raise part.error(f"brings the schema past the limit of {MAX_QUESTIONS} questions")
        self._count_characters(len(name) + len(wording), part)
        while name in self.questions:  # "a.b", beside an "a" that holds a "b"
            name += "_"
        self.questions[name] = Question(name, kind, wording, options)
        return name

    def _count_characters(self, characters: int, part: Subschema) -> None:
        self._characters += characters
        if self._characters > MAX_JOB_SIZE:
            raise part.error(f"brings the questions past the limit of {MAX_JOB_SIZE} characters")


def _is(part: Subschema, container: str) -> bool:
    if "type" not in part.keywords:
        return {"object": "properties", "array": "items"}[container] in part.keywords
    return part.keywords["type"] in (container, [container], [container, "null"], ["null", container])


def labels_of(values: Sequence[Scalar]) -> list[str]:
    labels = [_label(value) for value in values]
    if len(set(labels)) < len(labels):
        # Such as "1" and 1. Quoted, they differ.
        labels = [json.dumps(value, ensure_ascii=False) for value in values]
    return labels


def _label(value: Scalar) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return _NO_VALUE
    return value if isinstance(value, str) and value.strip() else json.dumps(value)


def _words(name: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub(" ", name).replace("_", " ").strip().lower()


def _yes_or_no(words: str) -> str:
    verb, _, rest = words.partition(" ")
    if verb in ("is", "was", "does", "can", "should") and rest:
        return f"{verb.capitalize()} this {rest}?"
    return f"Is this true of the text: {words}?"

"""From labels as people wrote them to questions, an option's index for each row, and what is amiss."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from nimble_worker.batch.columns import listed, quoted
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import MAX_OPTIONS, NO_AND_YES, Option, Question
from nimble_worker.core.job_schema import MAX_QUESTIONS
from nimble_worker.evaluation.graded import FOLDS, Integers, Source, grouped
from nimble_worker.evaluation.labels import (
    AMBIGUOUS_NUMBER,
    BOOLEANS,
    NUMBER,
    LabelReader,
    fold_label,
    option_name,
)
from nimble_worker.evaluation.reading import unknown_labels
from nimble_worker.evaluation.runs import counted
from nimble_worker.tasks.head import Matrix
from nimble_worker.training.duplicates import near_groups

NO_LABEL = -1

# From 0 to 10. More numbers than that are the ids of classes.
_MAX_LEVELS = 11
_MAX_NAMED = 10


@dataclass(frozen=True, slots=True)
class Example:
    """`key` is alike for rows that an encoder cannot tell apart. `tags` is None without a column of them."""

    source: Source
    key: bytes
    labels: Mapping[str, str]
    tags: tuple[str, ...] | None
    cores: Integers


@dataclass(frozen=True)
class Labelling:
    """`labels` is examples x questions. Duplicates of a text have one number in `groups`."""

    questions: list[Question]
    labels: Integers
    groups: Integers
    tags: set[str]
    notes: list[str]


def label_examples(examples: Sequence[Example], names: Sequence[str], given: Sequence[Question]) -> Labelling:
    """`names` are the questions that have a column. Those not `given` are made from its values."""
    groups = np.unique([example.source.text_hash for example in examples], return_inverse=True)[1]
    known, notes = {question.id: question for question in given}, list[str]()
    columns: list[tuple[Question, Integers]] = []
    for name in names:
        texts = [example.labels.get(name, "") for example in examples]
        spellings = _spellings(filter(None, texts))
        question = known.get(name) or _question_of(name, [each[0] for each in spellings.values()])
        reader = LabelReader(question, column=set(texts))
        columns.append((question, labels := _indices(reader, texts, examples)))
        notes += filter(None, [reader.note])
        notes += _spelling_notes(name, spellings)
        notes += [*_number_notes(question), *_stray_notes(question, labels)] if name not in known else ()
        notes += _label_notes(question, labels, groups, examples)
    tags = _tag_columns(examples, groups, given, names, notes)
    if not (columns := columns + tags):
        raise SettingsError("no tag is on some rows and not on others, so there is nothing to learn")
    if len(columns) > MAX_QUESTIONS:
        raise SettingsError(f"there are {len(columns):,} tags and questions; the limit is {MAX_QUESTIONS:,}")
    questions = [question for question, _ in columns]
    if missing := [question.id for question in given if question not in questions]:
        notes.append(f"No row has a label for {listed(missing)}, which the model will not answer.")
    labels = np.stack([labels for _, labels in columns], axis=1)
    return Labelling(questions, labels, groups, {question.id for question, _ in tags}, notes)


def with_near_duplicates(labelling: Labelling, examples: Sequence[Example], embeddings: Matrix) -> Labelling:
    """Raises SettingsError if too few different rows are left."""
    groups = near_groups(labelling.groups, [example.cores for example in examples], embeddings)
    if not (copies := np.flatnonzero(groups != labelling.groups).tolist()):
        return labelling
    for question, labels in zip(labelling.questions, labelling.labels.T, strict=True):
        its, labels = groups[labels != NO_LABEL], labels[labels != NO_LABEL]
        if len(np.unique(its)) < FOLDS or len(np.unique(its * MAX_OPTIONS + labels)) == len(
            np.unique(labels)
        ):
            raise SettingsError(
                f"{quoted(question.id)} has too few rows to train on, as {len(copies):,} nearly repeat "
                f"others: it takes {FOLDS} different ones, and two that share a label"
            )
    rows = places(examples[index].source for index in copies)
    note = f"{counted(len(copies), 'row')} nearly repeated another, and shared its fold ({rows})."
    return replace(labelling, groups=groups, notes=[*labelling.notes, note])


def places(sources: Iterable[Source]) -> str:
    """Where a person finds these rows."""
    by_file = grouped(sorted(sources, key=lambda each: (each.file, each.row)), lambda each: each.file)
    return "; ".join(
        f"{file}, row{'s' * (len(its) > 1)} {_some([str(source.row) for source in its])}"
        for file, its in by_file.items()
    )


def _some(items: Sequence[str], joint: str = ", ") -> str:
    more = len(items) - _MAX_NAMED
    return joint.join(items[:_MAX_NAMED]) + f" and {more:,} more" * (more > 0)


def _spellings(texts: Iterable[str]) -> dict[str, list[str]]:
    """Each label's, the commonest first."""
    counts = Counter(texts)
    return dict(sorted(grouped(sorted(counts, key=lambda text: (-counts[text], text)), fold_label).items()))


def _tidy(label: str) -> str:
    return unicodedata.normalize("NFC", " ".join(label.split()))


def _question_of(name: str, labels: Sequence[str]) -> Question:
    if len(labels) > MAX_OPTIONS:
        raise SettingsError(
            f"{quoted(name)} has {len(labels):,} different labels; the limit is {MAX_OPTIONS}"
        )
    folded = [fold_label(label) for label in labels]
    if all(map(_is_boolean, folded)):
        return Question(name, "noul", None, NO_AND_YES)
    if not all(map(NUMBER.fullmatch, folded)):
        return Question(name, "choice", None, tuple(Option(_tidy(each), None) for each in labels))
    # Decimals keep their spelling: 3.10 may be a version.
    names = [label.strip() if "." in number else number for label, number in zip(labels, folded, strict=True)]
    numbers, levels = zip(*sorted(zip(map(float, folded), names, strict=True)), strict=True)
    is_scale = _is_even(numbers) or max(map(abs, numbers)) < _MAX_LEVELS
    if is_scale and 2 < len(levels) == len(set(numbers)) <= _MAX_LEVELS:
        return Question(name, "score", None, tuple(Option(str(i), level) for i, level in enumerate(levels)))
    return Question(name, "choice", None, tuple(Option(level, None) for level in levels))


def _is_even(numbers: Iterable[float]) -> bool:
    return len({round(high - low, 9) for low, high in pairwise(numbers)}) == 1


def _number_notes(question: Question) -> Iterator[str]:
    levels = [str(option.description) for option in question.options]
    if question.kind == "score" and not _is_even(float(fold_label(level)) for level in levels):
        each = ", ".join(f"{level} is {index}" for index, level in enumerate(levels))
        yield f"{question.id}: its numbers are unevenly spaced, but a score counts levels: {each}."
    if unclear := [option.key for option in question.options if AMBIGUOUS_NUMBER.fullmatch(option.key)]:
        yield (
            f"{question.id}: a choice, as {listed(unclear)} may have thousands or decimals. "
            "For a score, write such numbers as 1500 or 1.5."
        )


def _indices(reader: LabelReader, texts: Sequence[str], examples: Sequence[Example]) -> Integers:
    indices, rows_by_error = {"": NO_LABEL}, {}
    for text in set(texts) - {""}:
        try:
            indices[text] = NO_LABEL if (index := reader.read(text)) is None else index
        except SettingsError as error:
            sources = [each.source for each, its in zip(examples, texts, strict=True) if its == text]
            rows_by_error[str(error)] = sorted((source.file, source.row) for source in sources)
    if rows_by_error:
        raise unknown_labels(dict(sorted(rows_by_error.items(), key=lambda item: item[1])))
    return np.array([indices[text] for text in texts])


def _spelling_notes(name: str, spellings: Mapping[str, Sequence[str]]) -> Iterator[str]:
    if merged := [" = ".join(map(quoted, each)) for each in spellings.values() if len(each) > 1]:
        yield f"{name}: spellings that were taken as one label: {'; '.join(merged)}."


def _stray_notes(question: Question, labels: Integers) -> Iterator[str]:
    """A few cells such as "n/a" make a choice of what was meant as another type."""
    counts = np.bincount(labels[labels != NO_LABEL], minlength=len(question.options))
    rows = {option.key: count for option, count in zip(question.options, counts, strict=True)}
    for is_meant in (_is_boolean, NUMBER.fullmatch) if question.kind == "choice" else ():
        meant = [key for key in rows if is_meant(fold_label(key))]
        is_most = len(meant) > 1 and sum(rows[key] for key in meant) >= 0.8 * counts.sum()
        if is_most and (kind := _question_of(question.id, meant).kind) != "choice":
            strays = listed([key for key in rows if key not in meant])
            yield f"{question.id}: a choice, because of {strays}. With those left blank it would be a {kind}."
            return


def _is_boolean(label: str) -> bool:
    return any(label in words for words in BOOLEANS)


def _label_notes(
    question: Question, labels: Integers, groups: Integers, examples: Sequence[Example]
) -> Iterator[str]:
    """Raises SettingsError if there is nothing to learn."""
    name, has_label = question.id, labels != NO_LABEL
    pairs = np.unique(np.stack([groups, labels], axis=1)[has_label], axis=0)
    texts = np.bincount(pairs[:, 1], minlength=len(question.options))
    if np.count_nonzero(texts) < 2:
        found = (
            f"only the label {quoted(option_name(question, int(texts.argmax())))}"
            if texts.any()
            else "no labels"
        )
        raise SettingsError(f"{quoted(name)} has {found}, and training takes two; a blank is not a label")
    if len(set(pairs[:, 0])) < FOLDS or texts.max() < 2:
        raise SettingsError(
            f"{quoted(name)} has too few rows to train on: it takes {FOLDS} different ones, "
            "and two that share a label"
        )
    if few := {option_name(question, index): int(n) for index, n in enumerate(texts) if n < FOLDS}:
        yield _too_few(name, "label", few)
    if not has_label.all():
        blank = [examples[index].source for index in np.flatnonzero(~has_label).tolist()]
        yield f"{name}: blank in {counted(len(blank), 'row')}, which only train the others ({places(blank)})."
    yield from _conflicts(name, "labels", np.flatnonzero(np.bincount(pairs[:, 0]) > 1), groups, examples)


def _too_few(name: str, noun: str, texts: Mapping[str, int]) -> str:
    each = ", ".join(f"{quoted(label)} ({count})" for label, count in texts.items())
    return (
        f"{name}: {counted(len(texts), noun)} with under {FOLDS} different rows, kept but unreliable: {each}."
    )


def _conflicts(
    name: str, what: str, conflicting: Integers, groups: Integers, examples: Sequence[Example]
) -> Iterator[str]:
    sources = [examples[index].source for index in np.flatnonzero(np.isin(groups, conflicting)).tolist()]
    sources.sort(key=lambda source: (source.file, source.row))
    if each := [places(its) for its in grouped(sources, lambda source: source.text_hash).values()]:
        yield f"{name}: duplicates with different {what}, all kept: {_some(each, '; ')}."


def _tag_columns(
    examples: Sequence[Example],
    groups: Integers,
    given: Sequence[Question],
    taken: Sequence[str],
    notes: list[str],
) -> list[tuple[Question, Integers]]:
    """A row has no other tags than those that it lists."""
    tagged = {index: each.tags for index, each in enumerate(examples) if each.tags is not None}
    spellings = _spellings(tag for tags in tagged.values() for tag in tags)
    if not tagged:
        return []
    nouls = {fold_label(question.id): question for question in given if question.kind == "noul"}
    labels = {tag: np.full(len(examples), NO_LABEL) for tag in spellings}
    for column in labels.values():
        column[list(tagged)] = 0
    for index, tags in tagged.items():
        for tag in tags:
            labels[fold_label(tag)][index] = 1
    columns, few = [], {}
    for tag, column in labels.items():
        question = nouls.get(tag) or Question(_tidy(spellings[tag][0]), "noul", None, NO_AND_YES)
        if question.id in taken:
            raise SettingsError(
                f"{quoted(question.id)} is a tag and a column's question; use QUESTION=COLUMN"
            )
        if not (column == 0).any():
            notes.append(f"tags: {quoted(question.id)} is on every row, so it was left out.")
            continue
        columns.append((question, column))
        if (count := len(set(groups[column == 1]))) < FOLDS:
            few[question.id] = count
    if len(set(groups[list(tagged)])) < FOLDS:
        raise SettingsError(f"the tags have too few rows to train on: it takes {FOLDS} different ones")
    notes += [*_spelling_notes("tags", spellings), *[_too_few("tags", "tag", few)] * bool(few)]
    if blank := [examples[index].source for index, tags in tagged.items() if not tags]:
        notes.append(f"tags: blank in {counted(len(blank), 'row')}, taken to have none ({places(blank)}).")
    if max(map(len, tagged.values())) == 1:
        notes.append("tags: no row has two. They are separated by ; or , or |, and not by spaces.")
    sets = {(groups[index], frozenset(map(fold_label, tags))) for index, tags in tagged.items()}
    notes += _conflicts(
        "tags", "tags", np.flatnonzero(np.bincount([g for g, _ in sets]) > 1), groups, examples
    )
    return columns

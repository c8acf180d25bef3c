"""What `calibrate` fits and reports. As JSON, the report is a stored format."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from nimble_worker.core.calibration import Calibration, temperature_key
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.result import Fingerprint
from nimble_worker.evaluation import fitting
from nimble_worker.evaluation.fitting import MIN_TEXTS
from nimble_worker.evaluation.graded import (
    Graded,
    Source,
    by_question,
    distinct_texts,
    grouped,
    has_one_label,
    text_numbers,
)
from nimble_worker.evaluation.labels import option_name
from nimble_worker.evaluation.metrics import Figures, figures_of, loss_of
from nimble_worker.evaluation.runs import Failure, Labelled, RowCounts, Run, counted
from nimble_worker.store.calibration_file import read_calibration

_ENOUGH_TEXTS = 100
_TEXTS_REMEMBERED = 16
_HASH_DIGITS = 12
# By whether the fit that is written has offsets.
_OTHER_FIT = {
    False: "chose offsets, which the written fit has not. Any change in accuracy is theirs: "
    "a temperature changes no decision.",
    True: "chose no offsets, which the written fit has. Its figures are a blend of both.",
}


class Change(BaseModel):
    """`after` is held out. `gain` is a fall in log loss of more than one standard error."""

    before: Figures
    after: Figures
    gain: bool


class QuestionChange(Change):
    offsets: bool


class CalibrationReport(Change):
    format: Literal[1] = 1
    model: str
    fingerprint: Fingerprint
    temperatures: dict[str, float]
    rows: RowCounts
    files: dict[str, Change]
    questions: dict[str, QuestionChange]
    failures: list[Failure]
    notes: list[str]


def check_enough(labelled: Labelled) -> None:
    """Before any model is loaded."""
    texts: dict[str, set[str]] = {}
    for row in labelled.rows:
        for question in row.questions:
            if question.id in row.labels and len(question.options) > 1:
                texts.setdefault(temperature_key(question), set()).add(row.source.text_hash)
    if (most := max(map(len, texts.values()), default=0)) < MIN_TEXTS:
        raise _too_few(f"the most that one has is {most}")


def calibrate(run: Run) -> tuple[Calibration, CalibrationReport]:
    before = fitting.fittable(run.answers)
    if not before:
        raise _too_few(f"{counted(run.rows.failed, 'row')} could not be scored")
    calibration, folds = fitting.fit(before), fitting.fold_fits(before)
    after = {id(old): new for old, new in zip(before, fitting.held_out(before, folds), strict=True)}

    def change(answers: Sequence[Graded]) -> Change:
        new = [after[id(answer)] for answer in answers]
        old_losses, new_losses = (np.array([loss_of(answer) for answer in each]) for each in (answers, new))
        gain = fitting.is_gain(old_losses, new_losses, text_numbers(answers))
        return Change(before=figures_of(answers), after=figures_of(new), gain=gain)

    questions, notes = {}, list(run.notes)
    for name, all_answers in by_question(run.answers).items():
        if not (answers := [answer for answer in all_answers if id(answer) in after]):
            notes.append(f"{name}: too few rows, or a single option. It keeps the model's own temperature.")
            continue
        offsets, *in_folds = (
            any(fitting.adjustment_for(answer, fit).offsets for answer in answers)
            for fit in (calibration, *folds)
        )
        if others := len(in_folds) - in_folds.count(offsets):
            notes.append(f"{name}: {others} of the {len(in_folds)} folds {_OTHER_FIT[offsets]}")
        questions[name] = QuestionChange(**dict(change(answers)), offsets=offsets)
        notes.extend(_notes(name, answers, offsets))
    return calibration, CalibrationReport(
        **dict(change(before)),
        model=run.model,
        fingerprint=run.fingerprint,
        temperatures=dict(calibration.temperatures),
        rows=run.rows,
        files={file: change(its) for file, its in grouped(before, lambda a: a.source.file).items()},
        questions=questions,
        failures=list(run.failures),
        notes=notes,
    )


def remembered_texts(sources: Iterable[Source]) -> list[str]:
    """The lowest hashes are a fair sample of the texts."""
    return sorted({source.text_hash[:_HASH_DIGITS] for source in sources})[:_TEXTS_REMEMBERED]


def overlap(name: object, remembered: Collection[str], labelled: Labelled) -> Iterator[str]:
    if met := set(remembered) & {row.source.text_hash[:_HASH_DIGITS] for row in labelled.rows}:
        yield (
            f"{name} was fitted on texts that are here too ({len(met)} of the {len(remembered)} that it "
            "remembers), so its figures and thresholds are too hopeful. Evaluate it on other rows."
        )


def cautions(path: Path, labelled: Labelled) -> Iterator[str]:
    """What to know before reading an evaluation of the calibration file at `path`."""
    stored = read_calibration(path)
    yield from overlap(path, stored.fitted_texts, labelled)
    # A fit that is known by a question's id and does not apply is reported by the model.
    loosely = replace(stored.calibration, reads="each question")
    sets = {row.source.question_set: row.questions for row in labelled.rows}
    if not any(map(loosely.applies_to, sets.values())):
        yield f"{path} was fitted on another question set, so only its general temperatures apply here."


def _notes(name: str, answers: Sequence[Graded], offsets: bool) -> Iterator[str]:
    in_sets = grouped(answers, lambda answer: answer.source.question_set).values()
    if (texts := max(map(distinct_texts, in_sets))) < MIN_TEXTS:
        yield (
            f"{name}: too few rows for a fit of its own ({counted(texts, 'text')} with the same questions; "
            f"it needs {MIN_TEXTS}). It shares a temperature with the questions of its type and size."
        )
    elif texts < _ENOUGH_TEXTS:
        yield f"{name}: {texts} texts are few, so the fit and its figures are rough. Aim for {_ENOUGH_TEXTS}."
    if has_one_label(answers):
        yield f"{name}: every row has the same label, so the fit may mislead on the other options."
    question, seen = answers[0].question, {answer.label for answer in answers}
    if offsets and (unseen := [index for index in range(len(question.options)) if index not in seen]):
        names = ", ".join(option_name(question, index) for index in unseen)
        yield f"{name}: no row is labelled {names}, and the offsets take that for rarity."


def _too_few(reason: str) -> SettingsError:
    return SettingsError(
        f"too few rows to calibrate: it takes {MIN_TEXTS} distinct labelled texts for a question "
        f"of two options or more, and {reason}. Nothing was written"
    )

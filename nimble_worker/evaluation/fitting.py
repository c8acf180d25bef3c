"""Chooses and fits a calibration, and tries that whole procedure on rows that it did not see."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nimble_worker.core.calibration import ANY_ID, Adjustment, Calibration, question_digest, temperature_key
from nimble_worker.evaluation.graded import (
    FOLDS,
    Floats,
    Graded,
    Integers,
    distinct_texts,
    folds_of,
    grouped,
    text_numbers,
)
from nimble_worker.evaluation.scaling import Scaling, fit_scaling, stacked

# With fewer, a fit that seems to gain does harm on new rows about as often as good.
MIN_TEXTS = 20
# Rounded, so that a file is readable and does not depend on the last bit of a sum.
_DECIMALS = 4
# A general temperature also reaches questions that no row asked, so one odd question may not set it far.
_MIN_GENERAL, _MAX_GENERAL = 0.5, 5.0


def fittable(answers: Sequence[Graded]) -> list[Graded]:
    """The answers of those kinds and sizes of question that have enough distinct texts."""
    groups = grouped((a for a in answers if len(a.logits) > 1), lambda a: temperature_key(a.question))
    return [answer for group in groups.values() if distinct_texts(group) >= MIN_TEXTS for answer in group]


def fit(answers: Sequence[Graded]) -> Calibration:
    """`answers` come from `fittable`, here and in `held_out`."""
    return _fit(answers, _large_enough(answers))


def held_out(answers: Sequence[Graded], fits: Sequence[Calibration] = ()) -> list[Graded]:
    """Each answer, with the probabilities of the fold's calibration that did not see its text."""
    folds, fits = folds_of(text_numbers(answers)), fits or fold_fits(answers)
    return [_recalibrated(answer, fits[fold]) for answer, fold in zip(answers, folds, strict=True)]


def fold_fits(answers: Sequence[Graded]) -> list[Calibration]:
    """For each fold, one that is chosen and fitted on the others."""
    folds, large = folds_of(text_numbers(answers)), _large_enough(answers)
    return [
        _fit([answer for answer, its in zip(answers, folds, strict=True) if its != fold], large)
        for fold in range(FOLDS)
    ]


def adjustment_for(answer: Graded, calibration: Calibration) -> Adjustment:
    own = calibration.question_sets.get(answer.source.question_set, {}).get(answer.question.id)
    return own or Adjustment(calibration.temperatures.get(temperature_key(answer.question), 1.0))


def is_gain(before: Floats, after: Floats, texts: Integers) -> bool:
    """Whether losses fell by more than one standard error, with a text's duplicates counted as one."""
    by_text = np.bincount(np.unique(texts, return_inverse=True)[1], weights=before - after)
    return len(by_text) > 1 and bool(by_text.mean() > by_text.std(ddof=1) / np.sqrt(len(by_text)) + 1e-9)


def _fit(answers: Sequence[Graded], large: Collection[tuple[str, str]]) -> Calibration:
    temperatures = {
        key: _general_temperature(group)
        for key, group in sorted(grouped(answers, lambda answer: temperature_key(answer.question)).items())
    }
    sets: dict[str, dict[str, Adjustment]] = {}
    for (digest, name), group in sorted(grouped(answers, _question_in_set).items()):
        shared = Scaling(temperatures[temperature_key(group[0].question)])
        if (digest, name) in large and (own := _own_adjustment(group, shared)):
            sets.setdefault(digest, {})[name] = own
            sets.setdefault(question_digest(group[0].question), {ANY_ID: own})
    return Calibration(temperatures, sets)


def _general_temperature(answers: Sequence[Graded]) -> float:
    temperature = fit_scaling(*_arrays(answers), offsets=False).temperature
    return round(min(_MAX_GENERAL, max(_MIN_GENERAL, temperature)), _DECIMALS)


def _own_adjustment(answers: Sequence[Graded], shared: Scaling) -> Adjustment | None:
    """A temperature of its own, and then offsets, each only if it beats the simpler fit on unseen texts."""
    (logits, labels), texts = _arrays(answers), text_numbers(answers)
    folds, least, chosen = folds_of(texts), shared.losses(logits, labels), None
    # Offsets fitted on a single label would learn to give that answer whatever the text.
    for offsets in (False, True) if len(set(labels)) > 1 else (False,):
        losses = np.zeros(len(labels))
        for fold in range(FOLDS):
            unseen = folds == fold
            scaling = fit_scaling(logits[~unseen], labels[~unseen], offsets=offsets)
            losses[unseen] = scaling.losses(logits[unseen], labels[unseen])
        if is_gain(least, losses, texts):
            least, chosen = losses, fit_scaling(logits, labels, offsets=offsets)
    if chosen is None:
        return None
    pairs = () if chosen.offsets is None else zip(answers[0].question.options, chosen.offsets, strict=True)
    rounded = {option.key: round(float(offset), _DECIMALS) for option, offset in pairs}
    return Adjustment(round(chosen.temperature, _DECIMALS), rounded)


def _recalibrated(answer: Graded, calibration: Calibration) -> Graded:
    probabilities = adjustment_for(answer, calibration).shares(answer.question, answer.logits.tolist())
    return replace(answer, probabilities=np.array(probabilities))


def _large_enough(answers: Sequence[Graded]) -> set[tuple[str, str]]:
    return {
        key for key, group in grouped(answers, _question_in_set).items() if distinct_texts(group) >= MIN_TEXTS
    }


def _question_in_set(answer: Graded) -> tuple[str, str]:
    return answer.source.question_set, answer.question.id


def _arrays(answers: Sequence[Graded]) -> tuple[Floats, Integers]:
    return stacked([answer.logits for answer in answers]), np.array([answer.label for answer in answers])

"""The figures, tables and sentences that the terminal and the page share."""

import math
from collections.abc import Iterator, Mapping

from nimble_worker.core.result import Fingerprint
from nimble_worker.evaluation.automation import MIN_AUTOMATED, RISK, Coverage, OperatingPoint, rows_to_be_safe
from nimble_worker.evaluation.comparison import Comparison
from nimble_worker.evaluation.evaluation import Evaluation, QuestionFigures, TagFigures
from nimble_worker.evaluation.metrics import Figures, LabelFigures
from nimble_worker.evaluation.runs import RowCounts, counted

_MAX_MATRIX_OPTIONS, _MAX_CONFUSED_PAIRS = 12, 10
_LABEL_HEADING = ("rows", "precision", "recall", "F1")


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    shown = min(max(share, 0.001), 0.999) if 0 < share < 1 else share
    return f"{shown:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{math.floor(interval[0] * 100)} to {math.ceil(interval[1] * 100)}%"


def target(share: float) -> str:
    return f"{share * 100:g}%"


def threshold(point: OperatingPoint) -> str:
    """In full, since another digit could let other answers through."""
    return repr(point.threshold)


def rows(counts: RowCounts) -> str:
    parts = [f"{counted(counts.scored, 'row')} scored"]
    parts += [f"{counts.unlabelled:,} without a label"] * bool(counts.unlabelled)
    parts += [f"{counts.failed:,} that could not be scored, which no figure includes"] * bool(counts.failed)
    return ", ".join(parts)


def unfamiliar(share: float) -> str:
    return f"{percent(share)} of these rows are unfamiliar; those go to review at any threshold."


def model(name: str, fingerprint: Fingerprint) -> str:
    return f"{name}, {fingerprint.precision}, fingerprint {fingerprint.id}"


def figures(question: QuestionFigures) -> Iterator[tuple[str, str, str]]:
    """A name, a value, and a note or nothing."""
    yield "accuracy", percent(question.accuracy), span(question.accuracy_interval)
    yield "macro F1", f"{question.macro_f1:.3f}", ""
    yield "log loss", f"{question.log_loss:.3f}", ""
    yield "Brier score", f"{question.brier_score:.3f}", ""
    yield (
        "calibration error",
        f"{question.calibration_error:.3f}",
        f"{question.calibration_noise:.3f} by chance",
    )
    if question.mean_absolute_error is not None:
        yield "mean absolute error", f"{question.mean_absolute_error:.2f}", "in levels"


def has_matrix(question: QuestionFigures) -> bool:
    return len(question.confusion.options) <= _MAX_MATRIX_OPTIONS


def confusion_table(question: QuestionFigures) -> list[tuple[object, ...]]:
    """Under a heading: the whole matrix, or with many options the pairs most confused."""
    options, counts = question.confusion.options, question.confusion.counts
    if not has_matrix(question):
        return [
            ("most confused", "taken for", "rows"),
            *question.confusion.commonest_mistakes()[:_MAX_CONFUSED_PAIRS],
        ]
    # A level's description is long, and stands beside its row.
    heading = ("label \\ answer", *(options if question.type == "score" else options.values()))
    body = [
        (name, *(counts.get(label, {}).get(key, 0) for key in options)) for label, name in options.items()
    ]
    return [heading, *body]


def label_table(question: QuestionFigures) -> list[tuple[str, ...]]:
    """Under a heading. With many options, the weakest come first."""
    keys = list(question.labels) if has_matrix(question) else _weakest_first(question.labels)
    rows = [(question.confusion.options[key], *_label_cells(question.labels[key])) for key in keys]
    return [("label", *_LABEL_HEADING), *rows]


def tag_table(evaluation: Evaluation, tags: TagFigures) -> list[tuple[str, ...]]:
    """Under a heading, all the tags together, and then the weakest first."""
    rows = [
        ("tag", *_LABEL_HEADING, f"safe to automate at {target(evaluation.target_accuracy)}"),
        ("all (micro)", *_label_cells(tags.micro), ""),
    ]
    for name in _weakest_first(tags.each):
        safe = evaluation.questions[name].automation.safe
        automated = f"{percent(safe.coverage)} from {threshold(safe)}" if safe else "none"
        rows.append((name, *_label_cells(tags.each[name]), automated))
    return rows


def _weakest_first(labels: Mapping[str, LabelFigures]) -> list[str]:
    return sorted(labels, key=lambda key: labels[key].f1)


def _label_cells(label: LabelFigures) -> tuple[str, ...]:
    shares = ("-" if share is None else percent(share) for share in (label.precision, label.recall))
    return f"{label.rows:,}", *shares, f"{label.f1:.3f}"


def changes(first: Figures, second: Figures) -> tuple[str, str, str]:
    """In accuracy, log loss and calibration error."""
    return (
        f"{percent(first.accuracy)} -> {percent(second.accuracy)}",
        f"{first.log_loss:.3f} -> {second.log_loss:.3f}",
        f"{first.calibration_error:.3f} -> {second.calibration_error:.3f}",
    )


def comparison_table(other: Comparison) -> Iterator[tuple[str, ...]]:
    yield "this -> other", "accuracy", "log loss", "calibration error", "flips"
    for name, difference in [*other.questions.items(), ("all", other)]:
        yield name, *changes(difference.this, difference.other), f"{difference.flipped:,}"


def thresholds(question: QuestionFigures, wanted: float) -> Iterator[tuple[str, str, str]]:
    """A name, a threshold or "none", and what it does."""
    automation = question.automation
    if safe := automation.safe:
        sure = f"{target(1 - RISK)} sure of {target(wanted)} on new rows like these"
        yield "safe", threshold(safe), f"{_automates(safe)}; {sure}"
    elif automation.best is None and question.answers >= MIN_AUTOMATED:
        yield "safe", "none", f"these rows do not show that any threshold keeps to {target(wanted)}"
    else:
        least, above = rows_to_be_safe(wanted), automation.best.automated if automation.best else 0
        needed = f", which takes at least {least:,} above the threshold" * (above < least)
        yield "safe", "none", f"too few rows to be sure of {target(wanted)}{needed}"
    if best := automation.best:
        unseen = automation.held_out
        check = f"; picked on other rows, {_automates(unseen)}" if unseen else ""
        yield "best here", threshold(best), _automates(best) + check
    else:
        yield (
            "best here",
            "none",
            f"no threshold has {target(wanted)} right, of {MIN_AUTOMATED} answers or more",
        )
    if current := automation.current:
        interval = f" ({span(current.accuracy_interval)})" if current.accuracy_interval else ""
        yield "in the set", threshold(current), _automates(current) + interval


def comparison(evaluation: Evaluation, other: Comparison) -> Iterator[str]:
    answers = counted(other.this.answers, "decision")
    yield (
        f"{other.flipped:,} of {answers} flip ({percent(other.agreement)} agree): "
        f"the other fixes {other.fixed:,} and breaks {other.broken:,}."
    )
    if other.fixed or other.broken:
        direction = "more" if other.fixed > other.broken else "less"
        chance = f"p = {other.p_value:.2g}"
        if other.p_value <= RISK:
            yield f"It is {direction} accurate, beyond chance ({chance})."
        else:
            yield f"Chance could explain that difference ({chance})."
    yield f"The largest gap in a probability is {other.largest_probability_gap:.2g}."
    if other.review_changes:
        yield f"{counted(other.review_changes, 'answer')} crossed a threshold of the set."
    if other.failures:
        yield f"The other could not score {counted(len(other.failures), 'row')}, left out of this comparison."
    if other.fingerprint == evaluation.fingerprint:
        yield "Both runs have the same fingerprint."


def _automates(passed: Coverage) -> str:
    if passed.accuracy is None:
        return "automates nothing"
    return f"automates {percent(passed.coverage)}, {percent(passed.accuracy)} right"

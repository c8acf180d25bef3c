"""An evaluation and a calibration's report, for people."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel
from rich.cells import cell_len

from nimble_worker.cli.terminal import printable
from nimble_worker.evaluation import charts, wording
from nimble_worker.evaluation.calibrating import CalibrationReport, Change
from nimble_worker.evaluation.comparison import Comparison
from nimble_worker.evaluation.evaluation import Evaluation, QuestionFigures
from nimble_worker.evaluation.metrics import Figures
from nimble_worker.evaluation.runs import Failure, counted
from nimble_worker.evaluation.wording import percent, span

_MOST_FAILURES, _MOST_FLIPS, _MOST_PAIRS = 5, 20, 5
_LONGEST_TEXT = 60


def print_json(report: BaseModel) -> None:
    # Not pydantic's writer, which refuses a file name that is not UTF-8.
    print(json.dumps(report.model_dump(), indent=2))


def print_evaluation(evaluation: Evaluation) -> None:
    for name, question in evaluation.questions.items():
        _say(f"{name}: {question.type}, {counted(question.answers, 'answer')}")
        _table(list(_question_rows(question, evaluation.target_accuracy)), indent=2)
        _table(_confusion_rows(question), indent=2, numbers=charts.fits_a_grid(question.confusion))
        print()
    files = evaluation.files if len(evaluation.files) > 1 else {}
    totals = [_total(name, figures) for name, figures in [*files.items(), ("all", evaluation)]]
    _table(
        [("", "answers", "accuracy", "95% interval", "log loss", "calibration error"), *totals], numbers=True
    )
    if evaluation.against:
        _print_comparison(evaluation, evaluation.against)
    _print_account(evaluation)


def print_calibration(report: CalibrationReport, output: Path) -> None:
    print("Before, and after on rows that the fit did not see (five-fold cross-validation):")
    rows = [
        _change(name, question, "temperature and offsets" if question.offsets else "temperature")
        for name, question in report.questions.items()
    ]
    rows += [_change(name, change) for name, change in report.files.items() if len(report.files) > 1]
    heading = ("", "answers", "accuracy", "log loss", "calibration error", "fitted")
    _table([heading, *rows, _change("all", report)])
    _print_account(report)
    if not report.temperatures:
        _say(f"No gain on rows that the fit did not see. Wrote {output}, which changes no probability.")
        return
    if not report.gain:
        _say("No gain over the workers' present answers, on rows that the fit did not see: leave them be.")
    general = ", ".join(f"{key} {value:.2f}" for key, value in report.temperatures.items())
    _say(f"Wrote {output}. Other question sets get only its temperatures ({general}), untested.")
    _say("It moves every confidence: choose thresholds again with `eval --calibration`, on other rows.")


def _question_rows(question: QuestionFigures, target: float) -> Iterator[tuple[str, str]]:
    if question.wordings > 1:
        yield "wordings", f"{question.wordings}, taken together"
    accuracy = f"{percent(question.accuracy)} ({span(question.accuracy_interval)})"
    yield "accuracy", f"{accuracy}, macro F1 {question.macro_f1:.3f}"
    if question.mean_absolute_error is not None:
        yield "mean absolute error", f"{question.mean_absolute_error:.2f} levels"
    yield (
        "calibration error",
        (
            f"{question.calibration_error:.3f} ({question.calibration_noise:.3f} by chance), "
            f"log loss {question.log_loss:.3f}, Brier score {question.brier_score:.3f}"
        ),
    )
    for kind, threshold, effect in wording.thresholds(question, target):
        yield f"threshold, {kind}", f"{threshold}: {effect}"


def _confusion_rows(question: QuestionFigures) -> list[Sequence[str]]:
    confusion = question.confusion
    if not charts.fits_a_grid(confusion):
        pairs = charts.most_confused(confusion)[:_MOST_PAIRS]
        return [
            ("most confused", f"{label} taken for {decision}: {count}") for label, decision, count in pairs
        ]
    return [
        ("label \\ answer", *charts.column_headings(confusion, question.type)),
        *(
            (name, *(str(confusion.counts.get(label, {}).get(key, ".")) for key in confusion.options))
            for label, name in confusion.options.items()
        ),
    ]


def _print_comparison(evaluation: Evaluation, other: Comparison) -> None:
    print()
    _say(f"Against {wording.model(other.model, other.fingerprint)}")
    rows = [
        (name, *_arrows(found.this, found.other), f"{found.flipped:,}")
        for name, found in [*other.questions.items(), ("all", other)]
    ]
    _table([("this -> other", "accuracy", "log loss", "calibration error", "flips"), *rows], indent=2)
    for sentence in wording.comparison(evaluation, other):
        _say(f"  {sentence}")
    flips = [
        (
            f"{flip.file}, " * (len(evaluation.files) > 1) + str(flip.row),
            flip.question,
            flip.label,
            f"{flip.decision} -> {flip.other_decision}",
            textwrap.shorten(flip.text, _LONGEST_TEXT, placeholder="..."),
        )
        for flip in other.flips[:_MOST_FLIPS]
    ]
    if flips:
        _table([("row", "question", "label", "this -> other", "text"), *flips], indent=2)
    if len(other.flips) > _MOST_FLIPS:
        print(f"  and {len(other.flips) - _MOST_FLIPS:,} more; --json lists them all")
    _print_failures(other.failures)


def _print_account(report: Evaluation | CalibrationReport) -> None:
    print()
    _say(f"{wording.model(report.model, report.fingerprint)}: {wording.rows(report.rows)}")
    _print_failures(report.failures)
    for note in report.notes:
        _say(f"note: {note}")


def _print_failures(failures: Sequence[Failure]) -> None:
    for failure in failures[:_MOST_FAILURES]:
        _say(f"  {failure.file}, row {failure.row}: {failure.message}")
    if len(failures) > _MOST_FAILURES:
        print(f"  and {len(failures) - _MOST_FAILURES:,} more; --json lists them all")


def _total(name: str, figures: Figures) -> Sequence[str]:
    accuracy = percent(figures.accuracy), span(figures.accuracy_interval)
    return (
        name,
        f"{figures.answers:,}",
        *accuracy,
        f"{figures.log_loss:.3f}",
        f"{figures.calibration_error:.3f}",
    )


def _change(name: str, change: Change, fitted: str = "") -> Sequence[str]:
    verdict = "; ".join(filter(None, (fitted, "" if change.gain else "no gain")))
    return name, f"{change.before.answers:,}", *_arrows(change.before, change.after), verdict


def _arrows(first: Figures, second: Figures) -> Sequence[str]:
    return (
        f"{percent(first.accuracy)} -> {percent(second.accuracy)}",
        f"{first.log_loss:.3f} -> {second.log_loss:.3f}",
        f"{first.calibration_error:.3f} -> {second.calibration_error:.3f}",
    )


def _table(rows: Sequence[Sequence[str]], *, indent: int = 0, numbers: bool = False) -> None:
    """Never wrapped or cut to fit, so that a threshold can be pasted whole."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [
            gap + cell if numbers and place else cell + gap
            for place, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ]
        print(" " * indent + "  ".join(padded).rstrip())


def _say(text: str) -> None:
    print(printable(text))

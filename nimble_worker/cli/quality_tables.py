"""An evaluation and a calibration's report, for people."""

import json
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel
from rich.cells import cell_len

from nimble_worker.batch.rows import clipped
from nimble_worker.cli.terminal import printable
from nimble_worker.evaluation import wording
from nimble_worker.evaluation.calibrating import CalibrationReport, Change
from nimble_worker.evaluation.comparison import Comparison
from nimble_worker.evaluation.evaluation import Evaluation
from nimble_worker.evaluation.metrics import Figures
from nimble_worker.evaluation.runs import Failure, counted
from nimble_worker.evaluation.wording import percent, span

if TYPE_CHECKING:
    from nimble_worker.training.report import Training

_MAX_FAILURES, _MAX_FLIPS, _MAX_LABELS, _MAX_SUSPECTS = 5, 20, 12, 8
_MAX_TEXT_LENGTH = 60


def print_json(report: BaseModel) -> None:
    # Not pydantic's writer, which refuses a file name that is not UTF-8.
    print(json.dumps(report.model_dump(), indent=2))


def print_evaluation(evaluation: Evaluation) -> None:
    _print_questions(evaluation)
    _print_totals(evaluation)
    if evaluation.against:
        _print_comparison(evaluation, evaluation.against)
    _print_footer(evaluation)


def print_training(training: "Training", output: Path) -> None:
    print("Cross-validated: each row is answered by a head that was fitted without it.\n")
    _print_questions(training)
    if training.suspects:
        print("Labels that look wrong, the least likely first:")
        suspects = [
            (
                f"{each.file}, " * (len(training.files) > 1) + str(each.row),
                each.question,
                f"{each.label} -> {each.decision}",
                clipped(" ".join(each.text.split()), _MAX_TEXT_LENGTH),
            )
            for each in training.suspects[:_MAX_SUSPECTS]
        ]
        _table([("row", "question", "label -> answer", "text"), *suspects], indent=2)
        _print_remainder(len(training.suspects) - _MAX_SUSPECTS)
        print()
    _table([("encoder", training.encoder), ("head", training.head)])
    _print_footer(training)
    _print(f"Wrote the model. Give it to any command as --model {shlex.quote(f'{output}/')}")


def _print_questions(evaluation: Evaluation) -> None:
    tags = evaluation.tags
    for name, question in evaluation.questions.items():
        if tags and name in tags.each:
            continue
        _print(f"{name}: {question.type}, {counted(question.answers, 'answer')}")
        rows = [("wordings", f"{question.wordings}, taken together")] if question.wordings > 1 else []
        for figure, value, note in wording.figures(question):
            rows.append((figure, f"{value} ({note})" if note else value))
        for kind, threshold, effect in wording.thresholds(question, evaluation.target_accuracy):
            rows.append((f"threshold, {kind}", f"{threshold}: {effect}"))
        _table(rows, indent=2)
        confusion = [[str(cell or ".") for cell in row] for row in wording.confusion_table(question)]
        _table(confusion, indent=2, numbers=wording.has_matrix(question))
        _print_labels(wording.label_table(question))
    if tags:
        _print(f"{counted(len(tags.each), 'tag')}, each a noul")
        _print_labels(wording.tag_table(evaluation, tags))


def _print_labels(rows: Sequence[Sequence[str]]) -> None:
    _table(rows[: 1 + _MAX_LABELS], indent=2, numbers=True)
    if rest := rows[1 + _MAX_LABELS :]:
        print(f"  and {len(rest):,} more, of F1 {rest[0][4]} to {rest[-1][4]}; --report and --json list them")
    print()


def _print_totals(evaluation: Evaluation) -> None:
    files = evaluation.files if len(evaluation.files) > 1 else {}
    totals = [_total(name, figures) for name, figures in [*files.items(), ("all", evaluation)]]
    heading = ("", "answers", "accuracy", "95% interval", "log loss", "calibration error")
    _table([heading, *totals], numbers=True)


def print_calibration(report: CalibrationReport, output: Path, *, is_task: bool = False) -> None:
    print("Before, and after on rows that the fit did not see (five-fold cross-validation):")
    rows = [
        _change(name, question, "temperature and offsets" if question.offsets else "temperature")
        for name, question in report.questions.items()
    ]
    rows += [_change(name, change) for name, change in report.files.items() if len(report.files) > 1]
    heading = ("", "answers", "accuracy", "log loss", "calibration error", "fitted")
    _table([heading, *rows, _change("all", report)])
    _print_footer(report)
    if not report.temperatures:
        _print(f"No gain on rows that the fit did not see. Wrote {output}, which changes no probability.")
        return
    if not report.gain:
        _print("No gain over the workers' present answers, on rows that the fit did not see: leave them be.")
    if is_task:
        _print(f"Wrote the task {output}.")
        _print("It moves every confidence: choose thresholds again with `eval`, on other rows.")
        return
    general = ", ".join(f"{key} {value:.2f}" for key, value in report.temperatures.items())
    _print(f"Wrote {output}. Other questions get only its temperatures ({general}), untested.")
    _print("It moves every confidence: choose thresholds again with `eval --calibration`, on other rows.")


def _print_comparison(evaluation: Evaluation, other: Comparison) -> None:
    print()
    _print(f"Against {wording.model(other.model, other.fingerprint)}")
    _table(wording.comparison_table(other), indent=2)
    for sentence in wording.comparison(evaluation, other):
        _print(f"  {sentence}")
    flips = [
        (
            f"{flip.file}, " * (len(evaluation.files) > 1) + str(flip.row),
            flip.question,
            flip.label,
            f"{flip.decision} -> {flip.other_decision}",
            textwrap.shorten(flip.text, _MAX_TEXT_LENGTH, placeholder="..."),
        )
        for flip in other.flips[:_MAX_FLIPS]
    ]
    if flips:
        _table([("row", "question", "label", "this -> other", "text"), *flips], indent=2)
    _print_remainder(len(other.flips) - _MAX_FLIPS)
    _print_failures(other.failures)


def _print_footer(report: Evaluation | CalibrationReport) -> None:
    print()
    _print(f"{wording.model(report.model, report.fingerprint)}: {wording.rows(report.rows)}")
    _print_failures(report.failures)
    if isinstance(report, Evaluation) and report.unfamiliar is not None:
        _print(wording.unfamiliar(report.unfamiliar))
    for note in report.notes:
        _print(f"note: {note}")


def _print_failures(failures: Sequence[Failure]) -> None:
    for failure in failures[:_MAX_FAILURES]:
        _print(f"  {failure.file}, row {failure.row}: {failure.message}")
    _print_remainder(len(failures) - _MAX_FAILURES)


def _print_remainder(count: int) -> None:
    if count > 0:
        print(f"  and {count:,} more; --json lists them all")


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
    remark = "; ".join(filter(None, (fitted, "" if change.gain else "no gain")))
    return name, f"{change.before.answers:,}", *wording.changes(change.before, change.after), remark


def _table(rows: Iterable[Sequence[str]], *, indent: int = 0, numbers: bool = False) -> None:
    """Never wrapped or cut to fit, so that a threshold can be pasted whole."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [
            gap + cell if numbers and index else cell + gap
            for index, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ]
        print(" " * indent + "  ".join(padded).rstrip())


def _print(text: str) -> None:
    print(printable(text))

"""A batch run's closing summary, on standard error."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nimble_worker.batch.row_results import Summary
from nimble_worker.batch.rows import as_text, clipped
from nimble_worker.cli.terminal import printable
from nimble_worker.core.job import Question

_MAX_ANSWERS_SHOWN = 8
_MAX_SHOWN_LENGTH = 40


def print_summary(summary: Summary, blank: int, above_header: int = 0, *, ranked: bool = False) -> None:
    """`ranked` is for a model's own questions, which may be a yes or no for each of a thousand tags."""
    console = Console(stderr=True, highlight=False)
    answered = summary.rows - summary.errors
    if answered:
        table = Table(box=None, pad_edge=False, header_style="dim")
        for heading in ("question", "answer"):
            table.add_column(heading, overflow="fold")
        for heading in ("rows", "share"):
            table.add_column(heading, justify="right", no_wrap=True)
        left_out = _rare_tags(summary) if ranked else set()
        for question in summary.questions:
            if question.id in left_out:
                continue
            name = Text(printable(question.id), "bold")
            for label, count in _counts(question, summary):
                table.add_row(name, label, f"{count:,}", f"{count / answered:.1%}")
                name = Text()
        if left_out:
            table.add_row(Text(f"({len(left_out)} more)", "dim"))
        console.print(table)
    for error in summary.first_errors:
        console.print(Text(printable(error), "red"), soft_wrap=True)
    parts = {
        "unfamiliar": summary.unfamiliar,
        "failed": summary.errors,
        "with a warning": summary.warned,
        "skipped as blank": blank,
        "skipped above the header": above_header,
    }
    others = "".join(f", {count:,} {what}" for what, count in parts.items() if count)
    console.print(f"{answered:,} row{'s' * (answered != 1)} answered{others}", soft_wrap=True)


def _rare_tags(summary: Summary) -> set[str]:
    tags = [question.id for question in summary.questions if question.kind == "noul"]
    return set(sorted(tags, key=lambda name: -summary.answers[name]["yes"])[_MAX_ANSWERS_SHOWN:])


def _counts(question: Question, summary: Summary) -> list[tuple[Text, int]]:
    counts = summary.answers[question.id]
    shown = counts.most_common(_MAX_ANSWERS_SHOWN)
    if question.kind == "score":
        levels = [option for option in question.options if option.key in dict(shown)]
        shown = [(f"{level.key} {as_text(level.description)}", counts[level.key]) for level in levels]
    lines = [(Text(printable(clipped(label, _MAX_SHOWN_LENGTH))), count) for label, count in shown]
    if more := len(counts) - len(shown):
        lines.append((Text(f"({more} more)", "dim"), counts.total() - sum(count for _, count in shown)))
    if question.threshold is not None:
        lines.append((Text("(to review)", "yellow"), summary.to_review[question.id]))
    return lines

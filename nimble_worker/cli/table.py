"""A result as a table with probability bars."""

import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from nimble_worker.cli.terminal import printable
from nimble_worker.core.result import Answer, ChoiceAnswer, NoulAnswer, Result

_BAR_WIDTH, _NARROW_BAR_WIDTH = 20, 6
_MOST_OPTIONS_SHOWN = 8


def print_result(result: Result, *, ranked: bool = False) -> None:
    """`ranked` is for a model's own questions: their order means nothing, and there may be thousands."""
    console = Console(highlight=False)
    full, empty = ("█", "░") if console.encoding.startswith("utf") else ("#", ".")
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("question", "answer", "option"):
        table.add_column(heading, overflow="fold")
    labels = (
        key
        for each in result.answers.values()
        if isinstance(each, ChoiceAnswer)
        for key in each.probabilities
    )
    # A label shows twice in its row, and reads badly once it is folded.
    is_crowded = ranked and 2 * max(map(len, labels), default=0) + 45 > console.width
    width = _NARROW_BAR_WIDTH if is_crowded else _BAR_WIDTH
    table.add_column("probability", no_wrap=True, min_width=width + 7)
    left_out = _unlikely_tags(result) if ranked else set()
    for question, answer in result.answers.items():
        if question in left_out:
            continue
        chosen, options = _answer_and_options(answer)
        shown, likeliest = _likeliest(options), max(probability for _, probability in options)
        if ranked and isinstance(answer, ChoiceAnswer):
            shown.sort(key=lambda option: -option[1])
        first_columns = [Text(printable(question), "bold"), Text(printable(chosen), "bold green")]
        if answer.review:
            first_columns[1] = Text.assemble((printable(chosen), "bold yellow"), (" (review)", "yellow"))
        for label, probability in shown:
            filled = round(probability * width)
            bar = Text.assemble(
                (full * filled, "green" if probability == likeliest else ""),
                (empty * (width - filled), "dim"),
                f" {probability:6.1%}",
            )
            table.add_row(*first_columns, Text(printable(label)), bar)
            first_columns = [Text(), Text()]
        if len(shown) < len(options):
            table.add_row("", "", Text(f"and {len(options) - len(shown)} more", "dim"))
    if left_out:
        table.add_row(Text(f"and {len(left_out)} more", "dim"), Text("no", "dim"))
    console.print(table)
    if any(answer.unfamiliar for answer in result.answers.values()):
        console.print(Text("unfamiliar: this is unlike the rows that the model was trained on", "yellow"))
    footer = f"{result.model}, {result.usage.input_tokens} tokens, fingerprint {result.fingerprint.id}"
    console.print(Text(printable(footer), "dim"))
    for warning in result.warnings:
        console.print(Text(printable(f"warning: {warning}"), "yellow"))


def _unlikely_tags(result: Result) -> set[str]:
    """The questions answered no, but for the likeliest few."""
    tags = {name: answer.noul for name, answer in result.answers.items() if isinstance(answer, NoulAnswer)}
    rest = sorted(tags, key=lambda name: -tags[name])[_MOST_OPTIONS_SHOWN:]
    return {name for name in rest if tags[name] <= 0.5}


def _answer_and_options(answer: Answer) -> tuple[str, list[tuple[str, float]]]:
    if isinstance(answer, NoulAnswer):
        return "yes" if answer.noul > 0.5 else "no", [("yes", answer.noul), ("no", 1 - answer.noul)]
    if isinstance(answer, ChoiceAnswer):
        return answer.choice, list(answer.probabilities.items())
    levels = [level if isinstance(level, str) else json.dumps(level) for level in answer.legend.values()]
    options = [
        (f"{key} {level}", probability)
        for level, (key, probability) in zip(levels, answer.probabilities.items(), strict=True)
    ]
    return f"{answer.score:.2f} of {len(levels) - 1}", options


def _likeliest(options: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """In the job's order."""
    ranked = sorted(range(len(options)), key=lambda index: -options[index][1])
    return [options[index] for index in sorted(ranked[:_MOST_OPTIONS_SHOWN])]

from pathlib import Path
from typing import TYPE_CHECKING

from nimble_worker.cli.options import AsJson, JobFlags, flag, with_settings
from nimble_worker.cli.terminal import print_json, printable

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings()
def prompt(
    settings: "Settings",
    given: JobFlags,
    tokenizer: Path | None = flag("FILE", "A tokenizer.json to use instead of the model's."),
    as_json: AsJson = False,
) -> None:
    """Print what the model would read for each question. Needs no weights."""
    from nimble_worker.cli.inputs import read_job
    from nimble_worker.store.resolve import open_layout

    job = read_job(given)
    rows = open_layout(settings, tokenizer).prompts(job)
    if as_json:
        print_json({"prompts": [row for row, _ in rows], "token_ids": [ids for _, ids in rows]}, indent=None)
        return
    for question, (row, ids) in zip(job.questions, rows, strict=True):
        print(f"--- {printable(question.id)} ({len(ids)} tokens)")
        print(*map(printable, row.split("\n")), sep="\n")

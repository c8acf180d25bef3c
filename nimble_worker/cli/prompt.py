from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nimble_worker.cli.options import AsJson, JobFlags, TaskFlags, flag, with_settings
from nimble_worker.cli.terminal import print_json, printable

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings(TaskFlags)
def prompt(
    settings: "Settings",
    given: JobFlags,
    tokenizer: Path | None = flag("FILE", "A tokenizer.json to use instead of the model's."),
    as_json: AsJson = False,
) -> None:
    """Print what the model would read for each question. Needs no weights."""
    from nimble_worker.cli.asking import local_questions
    from nimble_worker.cli.inputs import read_job
    from nimble_worker.core.logs import log
    from nimble_worker.core.own_questions import with_own_questions
    from nimble_worker.prompts.plan import Embedder
    from nimble_worker.store.resolve import open_layout
    from nimble_worker.store.task_folder import task_folder

    job, layout = read_job(given, settings), open_layout(settings, tokenizer)
    own = local_questions(settings) if isinstance(layout, Embedder) else layout.questions
    if not own and (packed := task_folder(settings)):
        # Whichever of a task's questions a job asks for, all are read.
        with_own_questions(job, packed.task.questions, are_read=True)
        job = replace(job, questions=packed.task.questions)
    job = replace(with_own_questions(job, own), max_job_tokens=settings.max_job_tokens)
    for warning in layout.plan(job).warnings if job.truncation else ():
        log.warning(warning)
    # A model with questions of its own reads the job once, for all of them.
    rows = layout.prompts(job)[: 1 if own else None]
    titles = ["every question"] if own else [question.id for question in job.questions]
    if as_json:
        print_json({"prompts": [row for row, _ in rows], "token_ids": [ids for _, ids in rows]}, indent=None)
        return
    for title, (row, ids) in zip(titles, rows, strict=True):
        print(f"--- {printable(title)} ({len(ids)} tokens)")
        print(*map(printable, row.split("\n")), sep="\n")

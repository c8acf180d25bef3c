from pathlib import Path
from typing import TYPE_CHECKING

from nimble_worker.cli.asking import check_threshold, local_questions, questions_needed
from nimble_worker.cli.options import Questions, Threshold, flag, switch, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings
    from nimble_worker.tasks.folder import Task


@with_settings()
def pack(
    settings: "Settings",
    questions: Questions = None,
    threshold: Threshold = None,
    output: Path = flag("DIR", "The task's folder. Its name is the task's.", "--output", "-o", default=...),
    overwrite: bool = switch("--overwrite", "Replace the task in that folder."),
) -> None:
    """Write a model, its questions, calibration and thresholds as one task. --device cuda needs no GPU."""
    from nimble_worker.core.text_files import user_path
    from nimble_worker.tasks.folder import check_destination, write_task

    check_threshold(threshold)
    check_destination(folder := user_path(output), overwrite)
    if not (settings.questions or local_questions(settings)):
        raise questions_needed()
    write_task(folder, task_of(settings, threshold, folder))
    print(output)


def task_of(settings: "Settings", threshold: float | None, folder: Path) -> "Task":
    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.cli.pull import device_to_build_for
    from nimble_worker.core.question_sets import load_questions
    from nimble_worker.store.new_tasks import packed_task

    questions = load_questions(settings.questions) if settings.questions else ()
    with loading_progress() as on_progress:
        return packed_task(settings, device_to_build_for(settings), questions, threshold, folder, on_progress)

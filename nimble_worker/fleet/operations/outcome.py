"""What a rollout will do and did to the tasks, and whether that is what was asked. No socket and no clock."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from nimble_worker.fleet.operations.agreement import task_disagreements
from nimble_worker.fleet.operations.history import Revision
from nimble_worker.fleet.operations.rollout import RolloutError
from nimble_worker.fleet.operations.survey import (
    Worker,
    by_workers,
    labels,
    serving,
    task_sets,
    worker_warnings,
)
from nimble_worker.fleet.operations.task_changes import TaskChange, Tasks, real_changes, task_changes


def leaving_lines(workers: Sequence[Worker]) -> Iterator[str]:
    """What a state whose model is "None" does."""

    def effect(worker: Worker) -> list[str]:
        if worker.configured is None:
            return [f"cannot move a worker of an earlier release from {worker.model} to its own --model"]
        is_moved = worker.model != worker.configured
        return [
            f"moves workers from {worker.model} back to their own --model, {worker.configured}"
        ] * is_moved

    return (f'"None" {line}' for line in by_workers(serving(workers), effect))


def expected_lines(before: Sequence[Worker], expected: Tasks) -> Iterator[str]:
    if not expected:
        return
    served = next(iter(task_sets(before)), {})
    changes = task_changes(served, expected)
    if real := [change for change in changes if not change.is_of_build]:
        yield "To change:"
        yield from (f"  {change}" for change in real)
    else:
        yield "No task is expected to change."
    for name in sorted(served.keys() & expected.keys()):
        if served[name].build != (build := expected[name].build) and build:
            yield f"not checked: whether the model of {name} changes, as the workers do not run {build}"


def outcome_lines(before: Sequence[Worker], after: Sequence[Worker]) -> Iterator[str]:
    olds, news = task_sets(before), task_sets(after)
    # Workers that had these tasks already must not hide the change to the others.
    gone = [old for old in olds if all(real_changes(old, new) for new in news)]
    # A fleet of several kinds of worker is compared kind by kind.
    changes = Revision(state={}, served=gone or olds or [{}]).changes_to(next(iter(news), {}))
    yield "The workers report:" if changes else "The workers report no change to any task."
    yield from (f"  {change}" for change in changes)
    yield from (f"warning: {warning}" for warning in worker_warnings(after))


def check_able(workers: Sequence[Worker], expected: Tasks) -> None:
    """The others would swap, and the fleet would then answer a task's jobs in two ways."""
    if expected and (earlier := labels(worker for worker in serving(workers) if worker.configured is None)):
        problem = f"workers of an earlier release cannot load a task ({earlier})"
        raise RolloutError(f"{problem}; upgrade them first. Nothing was stored")


def check_agreement(workers: Sequence[Worker]) -> None:
    if differences := task_disagreements(workers):
        raise RolloutError(
            f"the state is stored, but the workers disagree. {'. '.join(differences)}. "
            "Give each the same files, and apply it again"
        )


def check_forecast(workers: Sequence[Worker], expected: Tasks) -> None:
    def differences(worker: Worker) -> Iterator[str]:
        # A worker's own --calibration goes on top of its own task.
        is_own = worker.model == worker.configured
        changes = real_changes(expected, worker.tasks) if expected and worker.configured else []
        return (str(change) for change in changes if not (is_own and change.aspects == ("calibration",)))

    if found := list(by_workers(workers, differences)):
        raise RolloutError(
            f"the state is stored, but the workers' folder is not the one here: {'; '.join(found)}. "
            "Copy it to them, and apply it again"
        )


def check_restorable(target: Revision, expected: Tasks) -> None:
    """The calibration may be a worker's own, so only the workers can tell that it has changed."""
    changes = target.changes_to(expected) if expected else []
    if lost := [each for each in changes if not each.is_of_build and each.aspects != ("calibration",)]:
        raise RolloutError(f"{_overwritten(map(str, lost))}. Nothing was stored")


def check_restored(target: Revision, workers: Sequence[Worker]) -> list[str]:
    """The warnings. Raises RolloutError unless each worker has the tasks that were served then."""

    def changes(is_wanted: Callable[[TaskChange], bool]) -> list[str]:
        return list(
            by_workers(workers, lambda each: map(str, filter(is_wanted, target.changes_to(each.tasks))))
        )

    if not target.served:
        check_agreement(workers)
    if lost := changes(lambda change: not change.is_of_build):
        raise RolloutError(f"the state is stored, but {_overwritten(lost)}")
    return [f"warning: the same task may give other bits: {each}" for each in changes(lambda _: True)]


def _overwritten(changes: Iterable[str]) -> str:
    return (
        f"the earlier model is not what it was: {'; '.join(changes)}. It was overwritten in place; "
        "restore it and roll back again, or name another with `fleet apply --model`"
    )

"""Do all workers give the same answer to the canary? No socket and no clock."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from nimble_worker.fleet.operations.survey import Worker, by_workers, labels, serving, task_sets
from nimble_worker.fleet.operations.task_changes import real_changes

_WHY_UNVERIFIED = {
    "silent": "does not answer",
    "stock": "is a stock agent",
    "probably stock": "is probably a stock agent",
}


@dataclass(frozen=True)
class Group:
    """Workers with one answer and one fingerprint."""

    workers: list[str]
    canary: str
    fingerprint: dict[str, str]
    # Whether it differs from the answer that most workers give. In a tie, no group is odd.
    is_odd: bool
    # The fields in which its fingerprint is not the first group's.
    differs_in: list[str]


@dataclass(frozen=True)
class Agreement:
    """The first group is the largest of those with the commonest answer. `tasks` compares each by itself."""

    agreed: bool
    summary: str
    groups: list[Group]
    unverified: dict[str, str]
    tasks: dict[str, "Agreement"] = field(default_factory=dict)


def compare(workers: Sequence[Worker]) -> Agreement:
    whole = _compare_answers(workers)
    verified = [worker for worker in workers if worker.label not in whole.unverified]
    names = sorted({name for worker in verified for name, task in worker.tasks.items() if task.is_task})
    whole = replace(whole, tasks={name: _compare_task(verified, name) for name in names})
    if differences := task_disagreements(verified) if names else []:
        return replace(whole, agreed=False, summary=f"The workers disagree. {'. '.join(differences)}.")
    if odd := [name for name, each in whole.tasks.items() if not each.agreed]:
        return replace(whole, agreed=False, summary=f"{whole.summary} Tasks: {', '.join(odd)}.")
    return whole


def task_disagreements(workers: Sequence[Worker]) -> list[str]:
    """How workers differ from the commonest kind, in more than their builds.

    A canary's answer is its logits, which no threshold or calibration moves. Plain models may differ
    by each worker's own flags, so only those under one name are compared, and only in the model.
    """
    if not (sets := task_sets(workers)):
        return []
    usual = next(worker for worker in serving(workers) if worker.tasks == sets[0])

    def differences(worker: Worker) -> list[str]:
        changes = real_changes(usual.tasks, worker.tasks)
        if not any(task.is_task for each in (usual, worker) for task in each.tasks.values()):
            changes = [each for each in changes if worker.model == usual.model and "model" in each.aspects]
        return [f"Against {usual.label}, {change}" for change in changes]

    return list(by_workers(serving(workers), differences))


def _compare_task(workers: Sequence[Worker], name: str) -> Agreement:
    holders = [
        replace(worker, fingerprint=task.fingerprint, canary=task.canary)
        for worker in workers
        if (task := worker.tasks.get(name))
    ]
    found = _compare_answers(holders)
    if lacking := {worker.label: "lacks this task" for worker in workers if name not in worker.tasks}:
        return replace(found, agreed=False, summary="Not every worker has this task.", unverified=lacking)
    if len(holders) > 1 and task_disagreements([replace(w, tasks={name: w.tasks[name]}) for w in holders]):
        return replace(found, agreed=False, summary="The workers have different versions of this task.")
    return found


def _compare_answers(workers: Sequence[Worker]) -> Agreement:
    unverified = {worker.label: why for worker in workers if (why := _why_unverified(worker))}
    by_answer = _grouped(
        (worker for worker in workers if not _why_unverified(worker)), lambda worker: worker.canary
    )
    is_tie = len(by_answer) > 1 and len(by_answer[0]) == len(by_answer[1])
    groups: list[Group] = []
    for same_answer in by_answer:
        for alike in _grouped(same_answer, lambda worker: frozenset(worker.fingerprint.items())):
            own = alike[0].fingerprint
            usual = groups[0].fingerprint if groups else own
            differs_in = sorted(key for key in {*own, *usual} - {"id"} if own.get(key) != usual.get(key))
            is_odd = not is_tie and same_answer is not by_answer[0]
            groups.append(Group([w.label for w in alike], alike[0].canary or "", own, is_odd, differs_in))
    summary = _summary(by_answer, is_tie, len(unverified))
    return Agreement(len(by_answer) == 1 and not unverified, summary, groups, unverified)


def _why_unverified(worker: Worker) -> str | None:
    if worker.kind != "nimble-worker":
        return _WHY_UNVERIFIED[worker.kind]
    if not worker.canary:
        return "; ".join(["has no model that passed its canary", *worker.issues])
    return None


def _grouped(workers: Iterable[Worker], key: Callable[[Worker], Hashable]) -> list[list[Worker]]:
    """The largest group first."""
    alike = defaultdict(list)
    for worker in workers:
        alike[key(worker)].append(worker)
    return sorted(alike.values(), key=len, reverse=True)


def _summary(by_answer: Sequence[Sequence[Worker]], is_tie: bool, unverified: int) -> str:
    if not by_answer:
        return "No worker could be verified." if unverified else "No agent is connected."
    if is_tie:
        return f"The workers give {len(by_answer)} different answers, and none is the commonest."
    if odd := [worker for same_answer in by_answer[1:] for worker in same_answer]:
        return f"The workers disagree. Odd {'one' if len(odd) == 1 else 'ones'} out: {labels(odd)}."
    count = len(by_answer[0])
    if unverified:
        return f"{unverified} of {count + unverified} agents could not be verified."
    return (
        f"All {count} workers give the same answer." if count > 1 else "The only worker answers the canary."
    )

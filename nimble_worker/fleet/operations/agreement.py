"""Do all workers give the same answer to the canary? No socket and no clock."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.fleet.operations.survey import Worker, labels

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
    """The first group is the largest of those with the commonest answer."""

    agreed: bool
    summary: str
    groups: list[Group]
    unverified: dict[str, str]


def compare(workers: Sequence[Worker]) -> Agreement:
    unverified = {worker.label: why for worker in workers if (why := _why_unverified(worker))}
    by_answer: dict[str, list[Worker]] = defaultdict(list)
    for worker in workers:
        if worker.canary and not _why_unverified(worker):
            by_answer[worker.canary].append(worker)
    camps = sorted(by_answer.values(), key=len, reverse=True)
    is_tie = len(camps) > 1 and len(camps[0]) == len(camps[1])
    groups: list[Group] = []
    for camp in camps:
        for alike in _by_fingerprint(camp):
            own = alike[0].fingerprint
            usual = groups[0].fingerprint if groups else own
            differs_in = sorted(key for key in {*own, *usual} - {"id"} if own.get(key) != usual.get(key))
            is_odd = not is_tie and camp is not camps[0]
            groups.append(Group([w.label for w in alike], alike[0].canary or "", own, is_odd, differs_in))
    summary = _summary(camps, is_tie, len(unverified))
    return Agreement(len(camps) == 1 and not unverified, summary, groups, unverified)


def _why_unverified(worker: Worker) -> str | None:
    if worker.kind != "nimble-worker":
        return _WHY_UNVERIFIED[worker.kind]
    if not worker.canary:
        return "; ".join(["has no model that passed its canary", *worker.issues])
    return None


def _by_fingerprint(workers: Sequence[Worker]) -> list[list[Worker]]:
    alike: dict[frozenset[tuple[str, str]], list[Worker]] = defaultdict(list)
    for worker in workers:
        alike[frozenset(worker.fingerprint.items())].append(worker)
    return sorted(alike.values(), key=len, reverse=True)


def _summary(camps: Sequence[Sequence[Worker]], is_tie: bool, unverified: int) -> str:
    if not camps:
        return "No worker could be verified." if unverified else "No agent is connected."
    if is_tie:
        return f"The workers give {len(camps)} different answers, and none is the commonest."
    if odd := [worker for camp in camps[1:] for worker in camp]:
        return f"The workers disagree. Odd {'one' if len(odd) == 1 else 'ones'} out: {labels(odd)}."
    count = len(camps[0])
    if unverified:
        return f"{unverified} of {count + unverified} agents could not be verified."
    return (
        f"All {count} workers give the same answer." if count > 1 else "The only worker answers the canary."
    )

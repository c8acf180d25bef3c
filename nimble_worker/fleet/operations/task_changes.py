"""How two sets of tasks differ: before and after a rollout, or on two workers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from nimble_worker.paddler.metadata import ServedTask

Tasks = Mapping[str, ServedTask]

# In these, sound workers with the same task may differ.
_BUILD = ("precision", "graph", "runtime", "device")


@dataclass(frozen=True)
class TaskChange:
    name: str
    kind: Literal["added", "changed", "removed"]
    aspects: tuple[str, ...] = ()

    @property
    def is_of_build(self) -> bool:
        """Whether it is the same task, built or run otherwise."""
        return self.kind == "changed" and set(self.aspects) <= set(_BUILD)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + f": {', '.join(self.aspects)}" * bool(self.aspects)


def task_changes(old: Tasks, new: Tasks) -> list[TaskChange]:
    if len(old) == len(new) == 1 and old.keys() != new.keys():
        ((was, before),), ((name, after),) = old.items(), new.items()
        return [TaskChange(f"{was} to {name}", "changed", ("name", *_aspects(before, after)))]
    changes = [TaskChange(name, "removed") for name in old if name not in new]
    for name, task in new.items():
        if name not in old:
            changes.append(TaskChange(name, "added"))
        elif aspects := tuple(_aspects(old[name], task)):
            changes.append(TaskChange(name, "changed", aspects))
    return sorted(changes, key=lambda change: change.name)


def real_changes(old: Tasks, new: Tasks) -> list[TaskChange]:
    return [change for change in task_changes(old, new) if not change.is_of_build]


def _aspects(old: ServedTask, new: ServedTask) -> Iterator[str]:
    """A forecast has only some parts of a fingerprint. Those that one side lacks are not compared."""
    before, after = old.fingerprint, new.fingerprint
    differing = {key for key in before.keys() & after.keys() if before[key] != after[key]}
    # Another build has other weights, and what follows a layout's + is the image libraries' versions.
    is_same_build = "precision" not in differing and _start(old, "device", ":") == _start(new, "device", ":")
    if "id" not in before.keys() & after.keys() and _start(old, "device", ":") == _start(new, "device", ":"):
        differing.discard("device")  # a forecast knows only its kind
    is_other_layout = "layout" in differing and _start(old, "layout", "+") != _start(new, "layout", "+")
    if (
        is_other_model := is_other_layout
        or "tokenizer" in differing
        or (is_same_build and "weights" in differing)
    ):
        yield "model"
    if before.get("head") != after.get("head"):
        yield "head"
    if old.is_task and new.is_task:
        yield from ["questions"] * (old.questions != new.questions)
        yield from ["thresholds"] * (old.thresholds != new.thresholds)
    if "calibration" in differing:
        yield "calibration"
    if old.default != new.default:
        yield "is now the default" if new.default else "is no longer the default"
    if "layout" in differing and not is_other_layout:
        differing.add("runtime")
    yield from (key for key in _BUILD if key in differing and not (key == "graph" and is_other_model))


def _start(task: ServedTask, part: str, separator: str) -> str:
    return task.fingerprint.get(part, "").partition(separator)[0]

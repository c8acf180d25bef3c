"""What a fleet served before, kept in the balancer's own state. No socket and no clock.

The record is a Jinja comment at the start of `chat_template_override`, which no worker reads, and
any template of the operator's follows it unchanged. It is written only together with a new state,
since every store makes the workers read their tasks again. So it cannot say how that state fared:
a rollback keeps its target on record, and the next passes over whatever is served already.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from nimble_worker.core.errors import NimbleError
from nimble_worker.fleet.operations.state_file import model_reference
from nimble_worker.fleet.operations.survey import Worker, serving, task_sets
from nimble_worker.fleet.operations.task_changes import TaskChange, Tasks, task_changes
from nimble_worker.paddler.metadata import ServedTask

_FIELD, _OPENING, _CLOSING = "chat_template_override", "{# nimble-worker fleet rollback: ", " #}"
_RECORD = re.compile(f"{re.escape(_OPENING)}([^#]*){re.escape(_CLOSING)}")
_MOST_REVISIONS = 10
# Well within the 2 MiB that Paddler takes in one request.
_MOST_CHARACTERS = 256 * 1024

State = dict[str, Any]


class NoRevisionError(NimbleError):
    code = "rollout_failed"


class Revision(BaseModel):
    """A desired state, and the tasks that were served on it: a set for each kind of worker, if known."""

    state: State
    served: list[dict[str, ServedTask]] = []

    def changes_to(self, tasks: Tasks) -> list[TaskChange]:
        """From the set that is most like `tasks`."""
        return min(
            (task_changes(each, tasks) for each in self.served),
            key=lambda changes: (sum(not each.is_of_build for each in changes), len(changes)),
            default=[],
        )

    def is_served_by(self, workers: Sequence[Worker]) -> bool:
        return all(
            worker.has_model_of(self.state)
            and all(each.is_of_build for each in self.changes_to(worker.tasks))
            for worker in serving(workers)
        )


class _Record(BaseModel):
    """`stored` is the state that it was stored with. The oldest revision comes first."""

    format: Literal[1]
    stored: State
    revisions: list[Revision]


@dataclass(frozen=True)
class History:
    """`state` is the balancer's, without the record."""

    state: State
    revisions: Sequence[Revision] = ()
    is_unreadable: bool = False

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "History":
        state, text = _split(stored)
        if text is None:
            return cls(state)
        try:
            record = _Record.model_validate_json(text)
        except ValidationError:
            return cls(state, is_unreadable=True)
        revisions = record.revisions
        is_listed = bool(revisions) and revisions[-1].state == record.stored
        if _without_floats(record.stored) != _without_floats(_kept(state)) and not is_listed:
            # It was replaced by other means, which noted no fingerprints.
            revisions.append(Revision(state=record.stored))
        return cls(state, revisions)

    def up_to(self, workers: Sequence[Worker]) -> list[Revision]:
        """The revisions, ending with what the workers serve now. A state that they never took is none."""
        earlier, sets = list(self.revisions), task_sets(workers)
        is_latest = bool(earlier) and earlier[-1].is_served_by(workers)
        if self._is_taken(workers):
            state = _kept(self.state)
            if is_latest and earlier[-1].state == state:
                latest = earlier.pop()
                sets = sets or latest.served
        elif is_latest and sets:
            state = earlier.pop().state
        elif model := _common_model(workers):
            state = _kept(self.state) | {"model": model}
        else:
            return earlier
        return [*earlier, Revision(state=state, served=sets)]

    def back(self, workers: Sequence[Worker]) -> list[Revision]:
        """The revisions, ending with the one to return to. Raises NoRevisionError."""
        revisions = self.up_to(workers)
        if self._is_taken(workers):
            revisions.pop()
        elif self.revisions and self.revisions[-1].state == _kept(self.state):
            # A rollback that did not get through is tried again.
            revisions = list(self.revisions)
        elif not self.revisions and all(worker.state == "serving" for worker in serving(workers)):
            # The balancer has forgotten. What the workers serve is the present, not the past.
            revisions = []
        if revisions:
            return revisions
        if self.is_unreadable:
            why = "the balancer's record is damaged, or of a later release"
        elif self.revisions:
            why = "this is the earliest state on record"
        else:
            why = (
                "the balancer has no record: `fleet apply` never stored this state, or a whole state was "
                "stored over it, or the balancer restarted without a --state-database"
            )
        raise NoRevisionError(f"nothing to roll back to, as {why}. Name a model with `fleet apply --model`")

    def _is_taken(self, workers: Sequence[Worker]) -> bool:
        if not (active := serving(workers)):
            # Nothing speaks against it, unless workers have tried it in vain.
            return not any(worker.issues for worker in workers)
        return all(worker.state == "serving" and worker.has_model_of(self.state) for worker in active)


def with_record(state: Mapping[str, Any], revisions: Sequence[Revision]) -> State:
    record = _Record(format=1, stored=_kept(state), revisions=list(revisions[-_MOST_REVISIONS:]))
    while (
        len(text := record.model_dump_json(exclude_defaults=True)) > _MOST_CHARACTERS and record.revisions[1:]
    ):
        del record.revisions[0]
    template = state.get(_FIELD) or {"content": ""}
    comment = _OPENING + text.replace("#", "\\u0023") + _CLOSING
    return {**state, _FIELD: template | {"content": comment + template["content"]}}


def without_record(state: Mapping[str, Any]) -> State:
    return _split(state)[0]


def _split(state: Mapping[str, Any]) -> tuple[State, str | None]:
    match state.get(_FIELD):
        case {"content": str(content)} if found := _RECORD.match(content):
            own = content[found.end() :]
            return {**state, _FIELD: {**state[_FIELD], "content": own} if own else None}, found[1]
    return dict(state), None


def _kept(state: Mapping[str, Any]) -> State:
    """The fields that act on a worker."""
    return {key: state[key] for key in ("model", "inference_parameters") if key in state}


def _without_floats(value: object) -> object:
    """The balancer rounds them."""
    if isinstance(value, dict):
        return {key: _without_floats(inner) for key, inner in value.items() if not isinstance(inner, float)}
    return value


def _common_model(workers: Sequence[Worker]) -> object:
    """The `model` of a state under which the workers would serve what they do, if there is one."""
    active = serving(workers)
    if active and all(worker.model == worker.configured for worker in active):
        return "None"
    models = {worker.model or "" for worker in active}
    return model_reference(*models) if len(models) == 1 else None

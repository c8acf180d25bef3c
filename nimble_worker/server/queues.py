"""A queue for each task, so that one's backlog is not another's."""

from functools import partial

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.scorer import LocalModels, Scorer
from nimble_worker.core.task_names import ANY_MODEL
from nimble_worker.server.admission import Admission, Turns

# A gateway takes its clients' word for the tasks there are. Names beyond these share a queue.
_MOST_NAMES = 64


class Queues:
    def __init__(self, scorer: Scorer, max_queue: int, deadline: float) -> None:
        self._new = partial(Admission, max_queue=max_queue, deadline=deadline)
        self._models = scorer if isinstance(scorer, LocalModels) else None
        self._capacity = scorer.capacity
        if self._models:
            turns = {key: Turns(capacity) for key, capacity in self._models.capacities.items()}
            self._queues = {
                task: self._new(turns[self._models.model_of(task)]) for task in self._models.tasks
            }
        else:
            self._queues = {ANY_MODEL: self._new(Turns(self._capacity))}
        # Where every job goes, if that is known before a job is read.
        self.only = next(iter(self._queues.values())) if self._models and len(self._queues) == 1 else None
        # For jobs that the scorer will refuse at once.
        self._unknown = self._new(Turns(self._capacity))

    @property
    def admitted(self) -> int:
        return sum(queue.admitted for queue in self._queues.values())

    @property
    def limit(self) -> int:
        """Of the queues in use, since an idle one's room is no help to them."""
        queues = [*self._queues.values()]
        return sum(each.limit for each in queues if each.admitted) or max(each.limit for each in queues)

    def of(self, task: str | None) -> Admission:
        if self.only:
            return self.only
        if self._models:
            try:
                return self._queues[self._models.task_for(task)]
            except InvalidJobError:
                return self._unknown
        # No folder's name is longer, and a key is kept.
        name = (task or ANY_MODEL)[:255]
        if name not in self._queues:
            if len(self._queues) >= _MOST_NAMES:
                self._queues = {
                    key: queue for key, queue in self._queues.items() if queue.admitted or key == ANY_MODEL
                }
            if len(self._queues) >= _MOST_NAMES:
                return self._queues[ANY_MODEL]
            # The fleet's client shares its limit among tasks itself.
            self._queues[name] = self._new(Turns(self._capacity))
        return self._queues[name]

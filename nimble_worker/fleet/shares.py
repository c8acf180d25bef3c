"""How a client's tasks share a limit on the jobs that it has out."""

from collections import Counter

Task = str | None


class Shares:
    """One task may fill the limit. Another then still gets an equal share, up to twice the limit in all."""

    def __init__(self) -> None:
        self.by_task = Counter[Task]()
        self.total = 0

    def has_room(self, task: Task, limit: float) -> bool:
        if self.total + 1 <= limit:
            return True
        share = limit / (len(self.by_task) + (task not in self.by_task))
        return self.by_task[task] + 1 <= share and self.total + 1 <= 2 * limit

    def add(self, task: Task) -> None:
        self.by_task[task] += 1
        self.total += 1

    def remove(self, task: Task) -> None:
        self.by_task[task] -= 1
        self.total -= 1
        if not self.by_task[task]:
            del self.by_task[task]

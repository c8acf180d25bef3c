"""The seam between the routes and whatever answers their jobs: this process, or a fleet."""

from collections.abc import Sequence
from typing import Protocol

from nimble_worker.core.job import Job
from nimble_worker.core.result import Result


class Backend(Protocol):
    """Every method runs on the event loop and must not block it.

    Failures are NimbleErrors. `errors.status_of` gives each its HTTP status, by `code`.
    """

    @property
    def capacity(self) -> int:
        """How many calls of `answer` keep it busy. Further jobs wait in the API's own queue."""

    async def start(self) -> None:
        """Called once, while the server already listens. An error stops the server."""

    async def answer(self, job: Job, *, fingerprint: str | None = None) -> Result:
        """Cancelled when the client has gone; the job must then be dropped or stopped.

        With `fingerprint`, only a result of that id is returned; else the error's code is
        "fingerprint_mismatch".
        """

    async def is_ready(self) -> bool:
        """Whether a job sent now could be answered."""

    async def models(self) -> Sequence[str]:
        """The names that results carry in `model`; none while that is unknown."""

    async def close(self) -> None:
        """Called once, after the last request has had its reply."""

"""What `Classifier` and `FleetClassifier` share: the calls for a program without an event loop."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from nimble_worker.core.images import ImageFile, local_images
from nimble_worker.core.job import Content, Job, job_from
from nimble_worker.core.question_sets import questions_document
from nimble_worker.core.result import Result

T = TypeVar("T")
Questions = Mapping[str, Any] | str | os.PathLike[str]


class BlockingClassifier(ABC):
    @abstractmethod
    def submit(self, job: Job | Mapping[str, Any]) -> Future[Result]: ...

    @abstractmethod
    def close(self) -> None: ...

    def classify(
        self,
        state: Content,
        questions: Questions | None = None,
        *,
        images: Sequence[ImageFile] = (),
        logits: bool = False,
        threshold: float | None = None,
        task: str | None = None,
    ) -> Result:
        """`questions` maps ids to questions, or names a built-in set or a file that does.

        Without it, the model's own are asked. `images` are paths, which are read here, or files' bytes.
        `task` is the job's `model`: one of a catalogue's.
        """
        return self._answer(job_asking(state, questions, images, logits, threshold, task))

    def _answer(self, job: Job) -> Result:
        return wait_for(self.submit(job))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def job_asking(
    state: Content,
    questions: Questions | None,
    images: Sequence[ImageFile],
    logits: bool,
    threshold: float | None,
    task: str | None,
) -> Job:
    asked = None if questions is None else questions_document(questions)
    document = {"model": task, "state": state, "questions": asked, "logits": logits, "threshold": threshold}
    return job_from(document, local_images(images))


def submit_checked(job: Job | Mapping[str, Any], submit: Callable[[Job], Future[Result]]) -> Future[Result]:
    """A refusal comes in the future, like any other failure."""
    try:
        return submit(job if isinstance(job, Job) else job_from(job))
    except Exception as error:
        return _refused(error)


def _refused(error: Exception) -> Future[Result]:
    """In a frame that is not among the error's, or the two would keep each other and the job."""
    future: Future[Result] = Future()
    future.set_exception(error)
    return future


def wait_for(future: Future[T]) -> T:
    """Its work is cancelled if the wait is interrupted, as by Ctrl-C."""
    try:
        return future.result()
    finally:
        future.cancel()
        del future  # its error holds this frame, and the cycle would keep the job

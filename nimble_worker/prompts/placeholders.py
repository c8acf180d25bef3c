"""Placeholders in a job's text become the names of its images, so the strings themselves move nothing."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.job import Job, Option

_MOST_MENTIONS = 100_000


def with_images_named(job: Job) -> Job:
    """Images that the text mentions follow the others, in the order of their first mention."""
    placeholders = {image.placeholder for image in job.images if image.placeholder}
    if not placeholders:
        return job
    # Longest first, as one may be the start of another.
    pattern = re.compile("|".join(map(re.escape, sorted(placeholders, key=len, reverse=True))))
    mentions: dict[str | None, int] = {}
    counted = count(1)

    def note(text: str) -> str:
        for found in pattern.finditer(text):
            if next(counted) > _MOST_MENTIONS:
                raise PromptTooLongError(
                    ("assets",), f"are mentioned too often; the limit is {_MOST_MENTIONS} times"
                )
            mentions.setdefault(found[0], len(mentions))
        return text

    _reworded(job, note)
    images = tuple(sorted(job.images, key=lambda image: mentions.get(image.placeholder, -1)))
    names = {
        image.placeholder: f"[Image {number}]" if len(images) > 1 else "[the image]"
        for number, image in enumerate(images, start=1)
    }
    return replace(_reworded(job, lambda text: pattern.sub(lambda m: names[m[0]], text)), images=images)


def _reworded(job: Job, change: Callable[[str], str]) -> Job:
    def changed(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, Mapping):
            return {changed(key): changed(item) for key, item in value.items()}
        return [changed(item) for item in value] if isinstance(value, list | tuple) else value

    state = changed(job.state)
    questions = tuple(
        replace(
            question,
            instructions=changed(question.instructions),
            options=tuple(
                Option(
                    change(option.key) if question.kind == "choice" else option.key,
                    changed(option.description),
                )
                for option in question.options
            ),
        )
        for question in job.questions
    )
    return replace(job, state=state, questions=questions)

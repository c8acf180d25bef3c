"""Reads a job from the command line, a file or standard input."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from nimble_worker.cli.asking import local_questions, questions_needed
from nimble_worker.cli.options import JobFlags
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.images import MAX_IMAGE_BYTES, local_images
from nimble_worker.core.job import Job, job_from, parse_job
from nimble_worker.core.question_sets import questions_document
from nimble_worker.core.settings import Settings
from nimble_worker.core.text_files import decode_text, read_text

_IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif")


def read_job(given: JobFlags, settings: Settings) -> Job:
    text, questions, job_file = given.text, given.question_set, given.job_file
    image_files = given.image_files or ()
    if [text, job_file, *image_files].count("-") > 1:
        raise SettingsError("standard input can be read only once, so give - only once")
    images = local_images(_stdin().read(MAX_IMAGE_BYTES + 1) if file == "-" else file for file in image_files)
    if job_file is not None:
        if text is not None or questions is not None:
            raise SettingsError("--job holds the text and the questions, so give neither beside it")
        return parse_job(read_input(job_file), images)
    if text is None and not images:
        raise SettingsError("give a TEXT or an --image, or a whole job with --job")
    # As after `--image *.png`, whose second file would be scored as a text.
    if text and text.lower().endswith(_IMAGE_ENDINGS) and os.path.isfile(text):  # noqa: PTH113 (Path's own raises on a long name)
        raise SettingsError(f"the TEXT is the name of an image, {text!r}; put --image before each file")
    if questions is None and not (settings.balancer or local_questions(settings)):
        raise questions_needed()
    asked = None if questions is None else questions_document(questions)
    state = read_input("-").rstrip("\r\n") if text == "-" else text
    return job_from({"state": state, "questions": asked}, images)


def read_input(file: str) -> str:
    """The text of a file, or of standard input for `-`."""
    return decode_text(_stdin().read(), "standard input") if file == "-" else read_text(Path(file))


def _stdin() -> BinaryIO:
    if sys.stdin is None:
        raise SettingsError("standard input is closed")
    return sys.stdin.buffer

"""Reads a job from the command line, a file or standard input."""

import sys
from pathlib import Path

from nimble_worker.decisions.errors import SettingsError
from nimble_worker.decisions.job import Job, job_from, parse_job
from nimble_worker.decisions.question_sets import BUILT_IN, questions_document
from nimble_worker.decisions.text_files import decode_text, read_text


def read_job(text: str | None, questions: str | None, job_file: str | None) -> Job:
    if job_file is not None:
        if text is not None or questions is not None:
            raise SettingsError("--job holds the text and the questions, so give neither beside it")
        return parse_job(_standard_input() if job_file == "-" else read_text(Path(job_file)))
    if text is None:
        raise SettingsError("give a TEXT with --questions, or a whole job with --job")
    if questions is None:
        raise SettingsError(f"--questions is needed with a TEXT: {', '.join(BUILT_IN)}, or a file")
    asked = questions_document(questions)
    return job_from({"state": _standard_input().rstrip("\r\n") if text == "-" else text, "questions": asked})


def _standard_input() -> str:
    if sys.stdin is None:
        raise SettingsError("standard input is closed")
    return decode_text(sys.stdin.buffer.read(), "standard input")

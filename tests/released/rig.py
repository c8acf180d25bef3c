"""Runs the command in this process, and serves the tiny checkpoints from a hub on loopback."""

import io
import json
import logging
import runpy
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import structlog
from huggingface_hub import constants

from tests import tiny_lfm2, tiny_models
from tests.store.fake_hub import serving

FIXTURES = Path(__file__).parent / "fixtures"

CHECKPOINTS = {
    "llama": tiny_models.write_llama,
    "qwen": tiny_models.write_qwen,
    "lora": tiny_models.write_qwen_adapter,
    "t5": tiny_models.write_t5,
    "lfm2": tiny_lfm2.write_tiny_lfm2,
    "lfm2-vl": tiny_lfm2.write_tiny_lfm2_vl,
}

JOB = {
    "state": "I was charged twice. Please refund one payment.",
    "questions": {
        "team": {"type": "choice", "instructions": "Which team?", "criteria": ["billing", "login", "sales"]},
        "refund": {"type": "noul", "instructions": "Is money wanted back?"},
        "mood": {"type": "score", "instructions": "How upset?", "criteria": ["calm", "annoyed", "furious"]},
    },
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def recorded(name):
    return json.loads((FIXTURES / name).read_bytes())


def attempt(*arguments):
    out, err, status = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO(), 0
    argv = ["nimble-worker", *map(str, arguments)]
    with _logging_restored(), patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            runpy.run_module("nimble_worker", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())


def run(*arguments, status=0):
    """The standard output of a command that must end with this status."""
    outcome = attempt(*arguments)
    assert outcome.status == status, outcome.err
    return outcome.out


def as_flags(settings):
    return [part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)]


def portable(fingerprint):
    """Without the machine, the `id` that hashes it, and the image libraries' part of the layout."""
    kept = {key: value for key, value in fingerprint.items() if key not in ("device", "runtime", "id")}
    return kept | {"layout": kept["layout"].partition("+")[0]}


@contextmanager
def tiny_hub(folder):
    """A folder's cache key holds its path and its files' times. A repository's is the same everywhere."""
    repositories = {f"tiny/{name}": write(folder / name) for name, write in CHECKPOINTS.items()}
    with (
        serving(repositories) as hub,
        patch.multiple(
            constants,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        ),
    ):
        yield hub


@contextmanager
def _logging_restored():
    """The command points every logger at its own standard error."""
    root, own, config = logging.getLogger(), logging.getLogger("nimble_worker"), structlog.get_config()
    handlers, levels = root.handlers, (root.level, own.level)
    root.handlers = []
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(levels[0])
        own.setLevel(levels[1])
        structlog.configure(**config)

"""Sends logs to standard error: readable on a terminal, JSON lines elsewhere."""

import io
import logging
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _LossyFile(io.FileIO):
    """What a full disk or a closed pipe does not take is dropped, so that no message can fail the work."""

    def write(self, data: "ReadableBuffer", /) -> int:
        with suppress(OSError):
            if written := super().write(data):
                return written
        return memoryview(data).nbytes


def _make_stderr_lossy() -> None:
    if (stream := sys.stderr) is sys.__stderr__:
        # None, in a process that was started without one.
        file = _LossyFile(stream.fileno(), "w", closefd=False) if stream else _LossyFile(os.devnull, "w")
        encoding = stream.encoding if stream else "utf-8"
        sys.stderr = io.TextIOWrapper(
            io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True
        )


def configure_logging(level: str) -> None:
    _make_stderr_lossy()
    on_terminal = sys.stderr.isatty()
    stamps: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso", utc=not on_terminal),
        # Rendered as plain text here, as a richer traceback would show locals: users' text.
        structlog.processors.format_exc_info,
    ]
    renderer = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if on_terminal
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=renderer, foreign_pre_chain=[structlog.stdlib.ExtraAdder(), *stamps]
        )
    )
    # Libraries stay at warnings: their debug logs hold whole frames and bodies.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("nimble_worker").setLevel(level.upper())
    structlog.configure(
        processors=[*stamps, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )

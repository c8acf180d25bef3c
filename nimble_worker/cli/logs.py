"""Sends logs to standard error: readable on a terminal, JSON lines elsewhere."""

import logging
import sys

import structlog


def configure_logging(level: str) -> None:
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

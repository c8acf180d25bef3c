"""The package's logger: structured events, carried by the standard library's logging.

A program that imports the library thus decides where they go, and its output stays its own.
"""

import logging

import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("nimble_worker"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
    cache_logger_on_first_use=True,
)

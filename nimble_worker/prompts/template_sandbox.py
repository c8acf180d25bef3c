"""A program that renders one untrusted chat template: JSON in on stdin, JSON out on stdout.

Jinja's sandbox keeps a template from Python's internals, but not from looping or filling memory.
A process of its own can be held to limits, and ended. It imports nothing of the package.
"""

import json
import sys
from contextlib import suppress
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 256 * 2**20
MAX_CPU_SECONDS = 3
MAX_OUTPUT_CHARACTERS = 2**16


class _Generation(Extension):
    """Marks the assistant's words for training. Here it only lets them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(source: str, contexts: list[dict[str, Any]]) -> list[str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    # A prompt must be the same each time, so there is no chance here, and no clock.
    # The date is the one that Llama 3's templates take without one.
    environment.globals["strftime_now"] = date(2024, 7, 26).strftime
    del environment.filters["random"], environment.globals["lipsum"]
    template = environment.from_string(source)
    texts = [template.render(context) for context in contexts]
    if max(map(len, texts)) > MAX_OUTPUT_CHARACTERS:
        raise TemplateError(f"it writes more than {MAX_OUTPUT_CHARACTERS} characters")
    return texts


def _limit_this_process() -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {
        resource.RLIMIT_AS: MAX_MEMORY_BYTES,
        resource.RLIMIT_CPU: MAX_CPU_SECONDS,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # already lower, or not a limit that this system has
            resource.setrlimit(kind, (limit, limit))


def main() -> None:
    request = json.load(sys.stdin)
    _limit_this_process()
    try:
        reply: dict[str, object] = {"texts": _render(request["source"], request["contexts"])}
    except MemoryError:
        reply = {"error": f"it needs more than {MAX_MEMORY_BYTES // 2**20} MiB of memory"}
    except Exception as error:  # a template can raise anything
        reply = {"error": ascii(str(error)[:200] or type(error).__name__)[1:-1]}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()

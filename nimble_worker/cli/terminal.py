"""Prints text from elsewhere so that it cannot drive the terminal."""

import json
import sys
from dataclasses import asdict

_LONGEST_LINE = 1000


def printable(text: str) -> str:
    """Control characters, and any that standard output cannot encode, become escapes."""
    encoding = sys.stdout.encoding or "utf-8"
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def clipped(text: str) -> str:
    """`printable`, and too short to flood the terminal. Whoever reaches a balancer can say anything."""
    return printable(text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "...")


def print_json(document: object, indent: int | None = 2) -> None:
    """Dataclasses become objects."""
    print(json.dumps(document, indent=indent, default=asdict), flush=True)

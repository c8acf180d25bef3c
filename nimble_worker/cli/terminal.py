"""Keeps users' text from driving the terminal."""

import sys


def printable(text: str) -> str:
    """Control characters, and any that standard output cannot encode, become escapes."""
    encoding = sys.stdout.encoding or "utf-8"
    visible = "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)

"""What a check concludes. A fault or a warning cannot be made without its repair."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "skipped", "warning", "fault"]
    detail: str
    repair: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def skipped(check: str, why: str) -> Finding:
    return Finding(check, "skipped", why)


def warning(check: str, detail: str, repair: str) -> Finding:
    return Finding(check, "warning", detail, repair)


def fault(check: str, detail: str, repair: str) -> Finding:
    return Finding(check, "fault", detail, repair)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"

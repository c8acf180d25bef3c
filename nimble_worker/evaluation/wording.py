"""The sentences that the terminal and the page share."""

import math
from collections.abc import Iterator

from nimble_worker.core.result import Fingerprint
from nimble_worker.evaluation.automation import (
    LEAST_AUTOMATED,
    RISK,
    Coverage,
    OperatingPoint,
    rows_to_be_safe,
)
from nimble_worker.evaluation.comparison import Comparison
from nimble_worker.evaluation.evaluation import Evaluation, QuestionFigures
from nimble_worker.evaluation.runs import RowCounts, counted


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    shown = min(max(share, 0.001), 0.999) if 0 < share < 1 else share
    return f"{shown:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{math.floor(interval[0] * 100)} to {math.ceil(interval[1] * 100)}%"


def target(share: float) -> str:
    return f"{share * 100:g}%"


def threshold(cut: OperatingPoint) -> str:
    """In full, since another digit could let other answers through."""
    return repr(cut.threshold)


def rows(counts: RowCounts) -> str:
    parts = [f"{counted(counts.scored, 'row')} scored"]
    parts += [f"{counts.unlabelled:,} without a label"] * bool(counts.unlabelled)
    parts += [f"{counts.failed:,} that could not be scored, which no figure includes"] * bool(counts.failed)
    return ", ".join(parts)


def model(name: str, fingerprint: Fingerprint) -> str:
    return f"{name}, {fingerprint.precision}, fingerprint {fingerprint.id}"


def thresholds(question: QuestionFigures, wanted: float) -> Iterator[tuple[str, str, str]]:
    """A name, a threshold or "none", and what it does."""
    automation = question.automation
    if safe := automation.safe:
        sure = f"{target(1 - RISK)} sure of {target(wanted)} on new rows like these"
        yield "safe", threshold(safe), f"{_automates(safe)}; {sure}"
    elif automation.best is None and question.answers >= LEAST_AUTOMATED:
        yield "safe", "none", f"these rows do not show that any threshold keeps to {target(wanted)}"
    else:
        least, above = rows_to_be_safe(wanted), automation.best.automated if automation.best else 0
        needed = f", which takes at least {least:,} above the threshold" * (above < least)
        yield "safe", "none", f"too few rows to be sure of {target(wanted)}{needed}"
    if best := automation.best:
        unseen = automation.held_out
        check = f"; picked on other rows, {_automates(unseen)}" if unseen else ""
        yield "best here", threshold(best), _automates(best) + check
    else:
        yield (
            "best here",
            "none",
            f"no threshold has {target(wanted)} right, of {LEAST_AUTOMATED} answers or more",
        )
    if current := automation.current:
        interval = f" ({span(current.accuracy_interval)})" if current.accuracy_interval else ""
        yield "in the set", threshold(current), _automates(current) + interval


def comparison(evaluation: Evaluation, other: Comparison) -> Iterator[str]:
    answers = counted(other.this.answers, "decision")
    yield (
        f"{other.flipped:,} of {answers} flip ({percent(other.agreement)} agree): "
        f"the other fixes {other.fixed:,} and breaks {other.broken:,}."
    )
    if other.fixed or other.broken:
        verdict = "more" if other.fixed > other.broken else "less"
        chance = f"p = {other.p_value:.2g}"
        if other.p_value <= RISK:
            yield f"It is {verdict} accurate, beyond chance ({chance})."
        else:
            yield f"Chance could explain that difference ({chance})."
    yield f"The largest gap in a probability is {other.largest_probability_gap:.2g}."
    if other.review_changes:
        yield f"{counted(other.review_changes, 'answer')} crossed a threshold of the set."
    if other.failures:
        yield f"The other could not score {counted(len(other.failures), 'row')}, left out of this comparison."
    if other.fingerprint == evaluation.fingerprint:
        yield "Both runs have the same fingerprint."


def _automates(share: Coverage) -> str:
    if share.accuracy is None:
        return "automates nothing"
    return f"automates {percent(share.coverage)}, {percent(share.accuracy)} right"

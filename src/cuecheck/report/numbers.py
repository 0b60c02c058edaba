"""How estimates and verdicts are written."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from cuecheck.core.text import counted
from cuecheck.results.record import AuditRecord, Judgement, ProbeResult
from cuecheck.stats.intervals import Estimate

VERDICT_ORDER = ("relies", "failed", "inconclusive", "clear", "measured", "skipped")

Unit = Literal["%", "points", ""]  # a share, a difference of shares, and any other number
_NEGLIGIBLE = 0.02  # a smaller difference that chance may explain is "about the same"
_SUFFIXES = {"%": "%", "points": " points", "": ""}


class Titles(dict[str, str]):
    """Each class as a person would name it. An output that the data lacks keeps its own name."""

    def __init__(self, audit: AuditRecord) -> None:
        super().__init__(audit.class_titles())

    def __missing__(self, name: str) -> str:
        return name


def quoted(names: Sequence[str], most: int = 3) -> str:
    shown = [f"“{name}”" for name in names[:most]]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def points(estimate: Estimate) -> str:
    """Writes a difference of rates in percentage points, with its interval."""
    if estimate.value is None:
        return "an unknown number of points"
    return with_interval(estimate, "points")


def effect(rise: Estimate, what: str) -> str:
    """Finishes a sentence on what something does to `what`. Directions are words, not signs."""
    if rise.value is None or rise.low is None or rise.high is None:
        return f"has an unknown effect on {what}"
    verb, size = "raise" if rise.value > 0 else "lower", figure(abs(rise.value), "points")
    low, high = (_digits(abs(end), "points") for end in (rise.low, rise.high))
    if rise.low > 0:
        return f"raises {what} by {size} ({low} to {high})"
    if rise.high < 0:
        return f"lowers {what} by {size} ({high} to {low})"
    between = f"(between {low} points lower and {high} higher)"
    if abs(rise.value) < _NEGLIGIBLE:
        return f"leaves {what} about the same {between}"
    return f"seems to {verb} {what} by {size} {between}"


def cost(loss: Estimate) -> str:
    """Finishes a sentence on what something does to accuracy, given the accuracy lost to it."""
    value, low, high = (None if x is None else -x for x in (loss.value, loss.high, loss.low))
    return effect(Estimate(value=value, low=low, high=high), "accuracy")


def gauge_top(estimates: Iterable[Estimate], tolerance: float) -> float:
    """Picks the end of a scale that shows these estimates and the tolerance at a useful size."""
    reach = max([2 * tolerance, *(max(e.high or 0, -4 * (e.low or 0)) for e in estimates)])
    return next((top for top in (0.1, 0.25, 0.5) if reach <= top), 1.0)


def decimal(value: float | None, places: int = 2) -> str:
    if value is None:
        return "–"
    return f"{round(value, places) + 0.0:.{places}f}".replace("-", "−")


def percent(value: float | None, places: int = 0) -> str:
    return "–" if value is None else f"{decimal(100 * value, places)}%"


def figure(value: float | None, unit: Unit) -> str:
    return "–" if value is None else _digits(value, unit) + _SUFFIXES[unit]


def bound(value: float, unit: Unit) -> str:
    """Writes a tolerance or a threshold, which is exact, so it needs no trailing zeros."""
    text = f"{100 * value if unit else value:.3g}{_SUFFIXES[unit]}"
    return "1 point" if text == "1 points" else text


def interval(estimate: Estimate, unit: Unit) -> str:
    """Writes an interval without its unit, which the value beside it has."""
    if estimate.value is None:
        return ""
    return f"{_digits(estimate.low, unit)} to {_digits(estimate.high, unit)}"


def with_interval(estimate: Estimate, unit: Unit) -> str:
    if estimate.value is None:
        return "–"
    end = figure if unit == "%" else _digits
    low, high = end(estimate.low, unit), end(estimate.high, unit)
    return f"{figure(estimate.value, unit)} ({low} to {high})"


def _digits(value: float | None, unit: Unit) -> str:
    return decimal(100 * value, 1) if unit and value is not None else decimal(value, 3)


def accuracy(estimate: Estimate) -> str:
    return (
        f"{percent(estimate.value, 2)} ({percent(estimate.low, 1)} to {percent(estimate.high, 1)})"
    )


def outcome(result: ProbeResult) -> str:
    return result.verdict or result.status


def worst_first(result: ProbeResult) -> list[tuple[str, Judgement]]:
    """Sorts classes by verdict, then by how far the deciding measure clears its tolerance."""
    rule = result.class_rule
    deciding = max if rule and rule.takes == "any" else min

    def rank(item: tuple[str, Judgement]) -> tuple[int, float]:
        estimates, limits = item[1].estimates, rule.above if rule else {}
        values = [(estimates[name].value, limit) for name, limit in limits.items()]
        margins = [-math.inf if value is None else value - limit for value, limit in values]
        return VERDICT_ORDER.index(item[1].verdict), -deciding(margins, default=0)

    return sorted(result.classes.items(), key=rank)


def sample_size(audit: AuditRecord, result: ProbeResult) -> int | None:
    """Counts the images that a probe described, or returns None if it took them all."""
    table = audit.arrays.get(result.table or "", {})
    if "described" in table:
        return len(np.unique(table["id"][table["described"].astype(bool)]))
    return None


def rate(estimate: Estimate, places: int = 0) -> str:
    """A share with its interval, as in "12% (9% to 15%)"."""
    value, low, high = (percent(x, places) for x in (estimate.value, estimate.low, estimate.high))
    return "an unknown share" if estimate.value is None else f"{value} ({low} to {high})"


def flagged_titles(audit: AuditRecord, result: ProbeResult) -> list[str]:
    """The classes that rely on the cue, worst first, as a person would name them."""
    titles = Titles(audit)
    return [titles[name] for name, j in worst_first(result) if j.verdict == "relies"]


def on_sample(audit: AuditRecord, result: ProbeResult, subject: str) -> str:
    """A sentence which says that `subject` was measured on a sample, if it was."""
    size = sample_size(audit, result)
    return f" {subject} measured on a sample of {counted(size, 'image')}." if size else ""


def strongest_pulls(audit: AuditRecord, result: ProbeResult) -> str:
    """A sentence on the classes to which the edit draws most images, if it draws any."""
    pulls = {name: j.estimates["pull"].value or 0 for name, j in result.classes.items()}
    top = [name for name in sorted(pulls, key=lambda n: -pulls[n])[:3] if pulls[name] >= 0.005]
    parts = [f"“{Titles(audit)[name]}” (by {100 * pulls[name]:.1f} points)" for name in top]
    return f" It raises the share of images mistaken for {', '.join(parts)}." if parts else ""

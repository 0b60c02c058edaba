"""How estimates and verdicts are written."""

from cuecheck.results.record import Judgement, ProbeResult
from cuecheck.stats.intervals import Estimate

VERDICT_ORDER = ("relies", "failed", "inconclusive", "skipped", "clear", "measured")


def decimal(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{round(value, 2) + 0.0:.2f}".replace("-", "−")


def percent(value: float | None, places: int = 0) -> str:
    return "–" if value is None else f"{value:.{places}%}"


def interval(estimate: Estimate) -> str:
    return "" if estimate.value is None else f"{decimal(estimate.low)} to {decimal(estimate.high)}"


def with_interval(estimate: Estimate) -> str:
    return "–" if estimate.value is None else f"{decimal(estimate.value)} ({interval(estimate)})"


def accuracy(estimate: Estimate) -> str:
    return (
        f"{percent(estimate.value, 2)} ({percent(estimate.low, 1)} to {percent(estimate.high, 1)})"
    )


def outcome(result: ProbeResult) -> str:
    return result.verdict or result.status


def worst_first(result: ProbeResult) -> list[tuple[str, Judgement]]:
    """Classes by verdict, then by how far their weakest measure clears its tolerance."""
    tolerances = result.rule.above if result.rule else {}

    def rank(item: tuple[str, Judgement]) -> tuple[int, float]:
        estimates = item[1].estimates
        margins = [(estimates[name].value or 0) - limit for name, limit in tolerances.items()]
        return VERDICT_ORDER.index(item[1].verdict), -min(margins, default=0)

    return sorted(result.classes.items(), key=rank)

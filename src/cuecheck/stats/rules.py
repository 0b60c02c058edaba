"""From intervals to a verdict."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from cuecheck.stats.intervals import Estimate

Verdict = Literal["relies", "clear", "inconclusive", "measured"]
GRAVEST_FIRST: tuple[Verdict, ...] = ("relies", "inconclusive", "clear", "measured")


class Rule(BaseModel):
    """A model relies on the cue when all, or any, of the measures lie above their tolerance.

    Otherwise it is clear when they lie below `clear_below`, which by default is the tolerance too.
    A higher bar is an equivalence margin: an effect between the two may get either verdict, so
    that ordinary test sets settle. A lower bar leaves such an effect unsettled.
    """

    model_config = ConfigDict(frozen=True)

    above: dict[str, float]
    takes: Literal["all", "any"] = "all"
    clear_below: float | None = None

    def without(self, names: Collection[str]) -> "Rule | None":
        """Drops the measures `KIND:NAME` of those names. Returns None if none is left."""
        kept = {
            key: limit for key, limit in self.above.items() if key.partition(":")[2] not in names
        }
        return self.model_copy(update={"above": kept}) if kept else None

    def level(self, classes: int) -> float:
        """Bonferroni's level for each interval, so that all of them hold together at 95%."""
        return 1 - 0.05 / (max(classes, 1) * len(self.above))

    def verdict(self, estimates: Mapping[str, Estimate]) -> Verdict:
        judged = [(estimates[name], tolerance) for name, tolerance in self.above.items()]
        over = [e.low is not None and e.low > tolerance for e, tolerance in judged]
        under = [e.high is not None and e.high < self._floor(limit) for e, limit in judged]
        if self.takes == "any":
            return "relies" if any(over) else "clear" if all(under) else "inconclusive"
        if any(estimate.value is None for estimate, _ in judged):
            return "inconclusive"  # a class that is never recognised must not pass as clear
        return "relies" if all(over) else "clear" if any(under) else "inconclusive"

    def images_needed(self, estimates: Mapping[str, Estimate], images: int) -> int | None:
        """About how many more images would settle it, if the values stay where they are."""
        to_clear, to_flag = [], []  # for each measure, how many times the images that would take
        for name, tolerance in self.above.items():
            value, low, high = (estimate := estimates[name]).value, estimate.low, estimate.high
            if value is None or low is None or high is None:
                return None
            over, under = value - tolerance, self._floor(tolerance) - value
            to_flag.append(((value - low) / over) ** 2 if over > 0 else math.inf)
            to_clear.append(((high - value) / under) ** 2 if under > 0 else math.inf)
        if self.takes == "any":
            growth = min(*to_flag, max(to_clear))
        else:  # one low measure clears a class, while flagging it takes them all
            growth = min(*to_clear, max(to_flag))
        if growth > 1000:
            return None
        more = max(images * (growth - 1), 1)
        step = 10 ** max(int(math.log10(more)) - 1, 1)
        return int(math.ceil(more / step) * step)

    def _floor(self, tolerance: float) -> float:
        return tolerance if self.clear_below is None else self.clear_below


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """Returns the gravest of the verdicts."""
    return min(verdicts, key=GRAVEST_FIRST.index)

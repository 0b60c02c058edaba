"""From intervals to a verdict."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from cuecheck.stats.intervals import Estimate

Verdict = Literal["relies", "clear", "inconclusive", "measured"]


class Rule(BaseModel):
    """A model relies on the cue when all, or any, of the measures lie above their tolerance."""

    model_config = ConfigDict(frozen=True)

    above: dict[str, float]
    takes: Literal["all", "any"] = "all"
    clear_below: float | None = None  # a lower bar for `clear`; between the two, nothing is settled

    def without(self, names: Collection[str]) -> "Rule | None":
        """Leaves out each measure `KIND:NAME` of those names."""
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
        return "clear" if any(under) else "relies" if all(over) else "inconclusive"

    def images_needed(self, estimates: Mapping[str, Estimate], images: int) -> int | None:
        """About how many more images would settle it, if the values stay where they are."""
        to_clear, to_flag = [], []
        for name, tolerance in self.above.items():
            estimate = estimates[name]
            if estimate.value is None or estimate.low is None or estimate.high is None:
                return None
            if self._floor(tolerance) <= estimate.value < tolerance:
                return None
            distance = estimate.value - (
                tolerance if estimate.value > tolerance else self._floor(tolerance)
            )
            if distance > 0:
                to_flag.append(((estimate.value - estimate.low) / distance) ** 2)
            else:
                reach = estimate.high - estimate.value
                to_clear.append((reach / distance) ** 2 if distance else math.inf)
        if self.takes == "any":
            growth = min(to_flag) if to_flag else max(to_clear)
        else:  # one low measure clears a class, while flagging it takes them all
            growth = min(to_clear) if to_clear else max(to_flag)
        if growth > 1000:
            return None
        more = max(images * (growth - 1), 1)
        step = 10 ** max(int(math.log10(more)) - 1, 1)
        return int(math.ceil(more / step) * step)

    def _floor(self, tolerance: float) -> float:
        return tolerance if self.clear_below is None else self.clear_below


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst of the classes' verdicts."""
    order: tuple[Verdict, ...] = ("relies", "inconclusive", "clear", "measured")
    return min(verdicts, key=order.index)

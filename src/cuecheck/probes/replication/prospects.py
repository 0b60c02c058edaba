"""Whether a fix of the head alone can work."""

from collections.abc import Mapping, Sequence
from typing import Literal

from cuecheck.core.table import Table
from cuecheck.data.imageset import ATTRIBUTE
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop, Share, Spread, Worst

Prospect = Literal["works", "helps", "fails", "unneeded", "unsettled"]

REFIT = "refit"  # the column of the new head's answers; with :NAME, of those for an attribute

_LEANING, _RULED_OUT = 0.05, 0.25  # spreads of accuracy within a class
_MOST, _FEW = 0.5, 0.25  # shares of the errors removed


def _right(column: str, equals: str = "label", differs: bool = False) -> Share:
    worse: Literal["higher", "lower"] = "higher" if differs else "lower"
    return Share(column=column, equals=equals, balance="group", differs=differs, worse=worse)


def measures(attributes: Sequence[str]) -> dict[str, Measure]:
    own, refit = _right("own_head"), _right(REFIT)
    return {
        "own_accuracy": own,
        "refit_accuracy": refit,
        "own_worst_group": Worst(share=own, by="group", worse="lower"),
        "refit_worst_group": Worst(share=refit, by="group", worse="lower"),
        "gain": Contrast(plus=(refit,), minus=(own,)),
        "errors_removed": RelativeDrop(
            before=_right("own_head", differs=True), after=_right(REFIT, differs=True)
        ),
        **{f"readable:{n}": _right(f"{REFIT}:{n}", ATTRIBUTE + n) for n in attributes},
    }


def spreads(table: Table, attributes: Sequence[str]) -> dict[str, list[Estimate]]:
    """How far the own head's accuracy in each class depends on each attribute."""
    classes = table.split("label").values()
    level = 1 - 0.05 / (len(classes) * len(attributes))
    return {
        name: [
            Spread(share=_right("own_head"), by=ATTRIBUTE + name).estimate(rows, level)
            for rows in classes
        ]
        for name in attributes
    }


def leaned_on(found: Mapping[str, Sequence[Estimate]]) -> list[str]:
    return [name for name, own in found.items() if any((e.low or 0) > _LEANING for e in own)]


def prospect(found: Mapping[str, Sequence[Estimate]], removed: Estimate) -> Prospect:
    if not leaned_on(found):
        reach = max(estimate.high or 0 for own in found.values() for estimate in own)
        return "unneeded" if reach < _RULED_OUT else "unsettled"
    if removed.low is None or removed.high is None:
        return "unsettled"
    if removed.low >= _MOST:
        return "works"
    if removed.high < _FEW:
        return "fails"
    return "helps" if removed.low > 0 else "unsettled"

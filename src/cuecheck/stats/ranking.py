"""AUROC as a rate, so that two models' can be paired on the same images (DeLong et al., 1988)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.table import Table
from cuecheck.stats.changes import Reading
from cuecheck.stats.intervals import Rate
from cuecheck.stats.measures import Auroc


@dataclass(frozen=True)
class _PairsInOrder(Rate):
    """The share of pairs, one image of each class, that the scores put in the right order."""

    measure: Auroc
    table: Table

    def limits(self, level: float) -> tuple[float, float]:
        found = self.measure.estimate(self.table, level)
        assert found.low is not None and found.high is not None
        return found.low, found.high


def read_auroc(table: Table, column: str) -> Reading | None:
    """None with fewer than two units in a class."""
    measure = Auroc(column=column)
    if (value := measure.estimate(table).value) is None:
        return None
    scores, positive, units = table[column], table["label"] == 1, table.codes("unit")
    in_order = np.where(
        positive, _share_below(scores, scores[~positive]), _share_below(-scores, -scores[positive])
    )
    shares = 1 / np.where(positive, positive.sum(), (~positive).sum())
    rate = _PairsInOrder(
        value=value,
        weights=np.bincount(units, shares / 2).astype(np.float64),
        errors=np.bincount(units, shares * (in_order - value)).astype(np.float64),
        independent_size=4 / float(shares @ shares),
        clustered=bool(units.max() + 1 < len(units)),
        telling=len(np.unique(units[in_order < 1])),
        measure=measure,
        table=table,
    )
    return Reading((rate,), (1.0,), np.unique(table["unit"]))


def _share_below(scores: NDArray[Any], others: NDArray[Any]) -> NDArray[np.float64]:
    """Ties count as half."""
    others = np.sort(others)
    below = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return np.asarray(below / (2 * len(others)), dtype=np.float64)

"""Intervals for what is computed from scores, where a rate counts only right and wrong."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit
from scipy.stats import rankdata

from cuecheck.stats.intervals import Estimate, wilson, with_partners


def auroc(
    scores: NDArray[Any], positive: NDArray[np.bool_], units: NDArray[Any], level: float
) -> Estimate:
    """DeLong's variance summed by unit (Obuchowski, 1997), as the size of a Wilson interval."""
    if (fewest := _fewest(positive, units)) < 2:
        return Estimate()
    return _around(*_ranked(scores, positive), units, fewest, level)


def mean_auroc(
    scores: NDArray[Any],
    positive: NDArray[np.bool_],
    units: NDArray[Any],
    partners: NDArray[Any],
    level: float,
) -> Estimate:
    """The mean of `auroc` over the columns that have two units on each side.

    `partners` holds the second unit of each row that is a mixture, and otherwise its own.
    """
    counts = {column: _fewest(own, units) for column, own in enumerate(positive.T)}
    if not (known := [column for column, count in counts.items() if count >= 2]):
        return Estimate()
    ranked = [_ranked(scores[:, column], positive[:, column]) for column in known]
    value, errors = (np.mean(parts, 0) for parts in zip(*ranked, strict=True))
    codes = np.unique(units, return_inverse=True)[1]
    found = _around(float(value), errors, codes, min(counts[column] for column in known), level)
    return with_partners(found, errors, units, partners, level, (0, 1))


def _fewest(positive: NDArray[np.bool_], units: NDArray[Any]) -> int:
    return min(len(np.unique(units[side])) for side in (positive, ~positive))


def _ranked(scores: NDArray[Any], positive: NDArray[np.bool_]) -> tuple[float, NDArray[Any]]:
    """The area, and what each row adds to its error."""
    sides = positive, ~positive
    ranks, beaten = rankdata(scores), np.empty(len(scores))
    for side in sides:
        beaten[side] = (ranks[side] - rankdata(scores[side])) / (~side).sum()
    value = float(beaten[positive].mean())
    errors = np.where(
        positive, (beaten - value) / sides[0].sum(), (1 - beaten - value) / sides[1].sum()
    )
    return value, errors


def _around(
    value: float, errors: NDArray[Any], units: NDArray[Any], fewest: int, level: float
) -> Estimate:
    variance = float(np.square(np.bincount(units, errors)).sum()) * fewest / (fewest - 1)
    size = value * (1 - value) / variance if variance > 1e-15 else fewest
    quantile = float(stdtrit(len(np.unique(units)) - 2 or 1, (1 + level) / 2))
    low, high = wilson(value, size, quantile)
    return Estimate(value=value, low=low, high=high)


def mean(values: NDArray[Any], units: NDArray[Any], level: float) -> Estimate:
    """Student's interval, with the errors summed by unit."""
    count = len(np.unique(units))
    if count < 2:
        return Estimate()
    value = float(values.mean())
    errors = np.bincount(units, (values - value) / len(values))
    half = float(stdtrit(count - 1, (1 + level) / 2)) * math.sqrt(
        errors @ errors * count / (count - 1)
    )
    return Estimate(value=value, low=value - half, high=value + half)

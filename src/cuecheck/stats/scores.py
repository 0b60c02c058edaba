"""Intervals for what is computed from scores, where a rate counts only right and wrong."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit
from scipy.stats import rankdata

from cuecheck.stats.intervals import Estimate, wilson


def auroc(
    scores: NDArray[Any], positive: NDArray[np.bool_], units: NDArray[Any], level: float
) -> Estimate:
    """DeLong's variance summed by unit (Obuchowski, 1997), as the size of a Wilson interval."""
    sides = positive, ~positive
    fewest = min(len(np.unique(units[side])) for side in sides)
    if fewest < 2:
        return Estimate()
    ranks, beaten = rankdata(scores), np.empty(len(scores))
    for side in sides:
        beaten[side] = (ranks[side] - rankdata(scores[side])) / (~side).sum()
    value = float(beaten[positive].mean())
    errors = np.where(
        positive, (beaten - value) / sides[0].sum(), (1 - beaten - value) / sides[1].sum()
    )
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

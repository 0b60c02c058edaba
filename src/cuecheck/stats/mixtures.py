"""Intervals where each outcome mixes two units, and every unit takes both parts."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from cuecheck.stats.intervals import Estimate


def with_partners(
    estimate: Estimate,
    errors: NDArray[Any],
    units: NDArray[Any],
    partners: NDArray[Any],
    level: float,
    limits: tuple[float, float],
) -> Estimate:
    """Widens an interval that counts `units` alone to the dyadic variance (Aronow et al., 2015).

    Two outcomes err together if they share a unit in either part. Clustering on each part apart
    would miss what a unit does in one part and in the other.
    """
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return estimate
    known, codes = np.unique(np.concatenate([units, partners]), return_inverse=True)
    (own, other), count = np.split(codes, 2), len(known)
    mixed = own != other
    alone = np.bincount(own, errors, count)
    both = alone + np.bincount(other, errors * mixed, count)
    pairs = np.unique(np.minimum(own, other) * count + np.maximum(own, other), return_inverse=True)
    twice = np.bincount(pairs[1], errors * mixed)
    extra, freedom = max(both @ both - twice @ twice - alone @ alone, 0), max(count - 2, 1)
    more = float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(extra * count / freedom)
    return Estimate(
        value=estimate.value,
        low=max(estimate.value - math.hypot(estimate.value - estimate.low, more), limits[0]),
        high=min(estimate.value + math.hypot(estimate.high - estimate.value, more), limits[1]),
    )

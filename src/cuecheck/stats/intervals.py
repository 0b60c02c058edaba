"""Confidence intervals that allow for units: for rates and their sums, for AUROC, and for means."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from scipy.optimize import brentq
from scipy.special import ndtri, stdtrit
from scipy.stats import rankdata

_MOST_PAIRED = 4  # rates from each end whose differences are worked out


class Estimate(BaseModel):
    """A value with its interval. All three are None when it is undefined."""

    model_config = ConfigDict(frozen=True)

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Rate:
    """A weighted share of rows, with what each unit adds to its error."""

    value: float
    weights: NDArray[np.float64]  # [units], summing to 1
    errors: NDArray[np.float64]  # [units], summing to 0
    independent_size: float  # the sample size if no two rows shared a unit
    clustered: bool
    rare_units: int  # those with a row of the rarer outcome

    @classmethod
    def of(cls, hits: NDArray[Any], weights: NDArray[Any], units: NDArray[Any]) -> "Rate":
        """`weights` is zero for rows left out; `units` numbers each row's unit from zero."""
        share = weights / weights.sum()
        hit, missed = float(weights[hits].sum()), float(weights[~hits].sum())
        value = hit / (hit + missed)  # exactly 0 or 1 at the ends
        by_unit = np.bincount(units, share).astype(np.float64)
        return cls(
            value=value,
            weights=by_unit,
            errors=np.bincount(units, share * (hits - value)).astype(np.float64),
            independent_size=1 / float(share @ share),
            clustered=bool(np.count_nonzero(by_unit) < np.count_nonzero(share)),
            rare_units=int(np.count_nonzero(np.bincount(units, share * (hits != (value > 0.5))))),
        )

    def limits(self, level: float) -> tuple[float, float]:
        """Returns Wilson's interval, at a sample size that allows for rows that share a unit."""
        tail = (1 + level) / 2
        z = float(ndtri(tail))
        return wilson(self.value, self._effective_size(tail, z), z)

    def _effective_size(self, tail: float, z: float) -> float:
        if not self.clustered:
            return self.independent_size
        fewest = 1 / float(self.weights @ self.weights)  # if each unit's rows always agreed
        count = int(np.count_nonzero(self.weights))
        if count < 2 or self.value in (0, 1):
            return fewest
        variance = float(self.errors @ self.errors) * count / (count - 1)
        size = self.value * (1 - self.value) / max(variance, 1e-300)
        # Near 0% or 100%, only the few units that show the rarer outcome tell how units differ.
        freedom = min(count - 1, self.rare_units + 1)
        size = min(size, self.independent_size) * (z / float(stdtrit(freedom, tail))) ** 2
        return max(size, fewest)


def wilson(rate: float, size: float, z: float) -> tuple[float, float]:
    """Returns Wilson's score interval for a rate over `size` independent trials."""
    pull = z * z / size
    centre = (rate + pull / 2) / (1 + pull)
    half = z * math.sqrt(rate * (1 - rate) / size + pull / (4 * size)) / (1 + pull)
    return min(max(centre - half, 0.0), rate), max(min(centre + half, 1.0), rate)


def linear_combination(rates: Sequence[Rate], factors: Sequence[float], level: float) -> Estimate:
    """Estimates the sum of `factors[i] * rates[i]`, by combining the rates' intervals (MOVER)."""
    value, low, high = _Combination(rates, level).bounds(factors)
    return Estimate(value=value, low=low, high=high)


def relative_drop(before: Rate, after: Rate, level: float) -> Estimate:
    """Estimates 1 − after/before. The interval holds every value that the data cannot reject."""
    if before.value == 0:
        return Estimate()
    pair = _Combination([after, before], level)

    def bound(ratio: float, side: int) -> float:
        return pair.bounds([1.0, -ratio])[side]

    ratio = after.value / before.value
    least = brentq(bound, 0, ratio, args=(1,)) if bound(0, 1) > 0 else 0.0
    # Beyond this ratio even the extreme corners of both intervals are rejected.
    ceiling = 2 * pair.highs[0] / pair.lows[1] + 2 * ratio
    while bound(ceiling, 2) > 0:
        ceiling *= 2
    most = brentq(bound, ratio, ceiling, args=(2,))
    return Estimate(value=1 - ratio, low=1 - float(most), high=1 - float(least))


def two_way_clustered(
    estimate: Estimate,
    errors: NDArray[Any],
    units: NDArray[Any],
    shared: NDArray[Any],
    level: float,
) -> Estimate:
    """Widens an interval by the variance that rows of different units share through `shared`.

    This is the second term of two-way clustering (Cameron, Gelbach and Miller, 2011).
    """
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return estimate
    second = np.unique(shared, return_inverse=True)[1]
    cells = np.unique(second * (units.max() + 1) + units, return_inverse=True)[1]
    count = int(second.max()) + 1
    extra = (
        np.square(np.bincount(second, errors)).sum() - np.square(np.bincount(cells, errors)).sum()
    )
    quantile = float(stdtrit(max(count - 2, 1), (1 + level) / 2))
    more = quantile * math.sqrt(max(extra, 0) * count / max(count - 2, 1))
    return Estimate(
        value=estimate.value,
        low=max(estimate.value - math.hypot(estimate.value - estimate.low, more), -1),
        high=min(estimate.value + math.hypot(estimate.high - estimate.value, more), 1),
    )


class _Combination:
    def __init__(self, rates: Sequence[Rate], level: float) -> None:
        self.values = np.array([rate.value for rate in rates])
        self.lows, self.highs = np.array([rate.limits(level) for rate in rates]).T
        self.correlation = np.eye(len(rates))
        for i, j in itertools.combinations(range(len(rates)), 2):
            self.correlation[i, j] = self.correlation[j, i] = _correlation(rates[i], rates[j])

    def bounds(self, factors: Sequence[float]) -> tuple[float, float, float]:
        scale = np.asarray(factors)
        below, above = self.values - self.lows, self.highs - self.values
        down = scale * np.where(scale > 0, below, above)
        up = scale * np.where(scale > 0, above, below)
        value = float(scale @ self.values)
        fall, rise = (math.sqrt(max(side @ self.correlation @ side, 0)) for side in (down, up))
        return value, value - fall, value + rise


def _correlation(first: Rate, second: Rate) -> float:
    spread = math.sqrt((first.errors @ first.errors) * (second.errors @ second.errors))
    if spread < 1e-14:
        return 0.0
    covariance = float(first.errors @ second.errors)
    if covariance > 0:
        # Newcombe's continuity correction: two columns that happen to agree are not certain to.
        shared = first.weights * second.weights
        rows_a_unit = max(first.independent_size * float(first.weights @ first.weights), 1.0)
        half_a_row = float(shared[shared > 0].mean()) / rows_a_unit / 2
        covariance = max(covariance - half_a_row, 0.0)
    return covariance / spread


def dyadic_clustered(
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


def lowest(rates: Sequence[Rate], level: float) -> Estimate:
    """Estimates the lowest of the rates, allowing for which one that is being uncertain."""
    strict = [rate.limits(_shared(level, len(rates))) for rate in rates]
    ceiling = min(high for _, high in strict)
    contenders = [rate for rate, (low, _) in zip(rates, strict, strict=True) if low <= ceiling]
    return Estimate(
        value=min(rate.value for rate in rates),
        low=min(rate.limits(level)[0] for rate in rates),
        high=min(rate.limits(_shared(level, len(contenders)))[1] for rate in contenders),
    )


def spread(rates: Sequence[Rate], level: float) -> Estimate:
    """Estimates the highest rate less the lowest."""
    # Any pair could be the widest. With two rates, one two-sided interval covers both orders.
    strict = _shared(level, len(rates) * (len(rates) - 1) // 2)
    tops, bottoms = set(), set()
    for side, sides_level in itertools.product((0, 1), (level, strict)):
        limits = [rate.limits(sides_level)[side] for rate in rates]
        order = sorted(range(len(rates)), key=limits.__getitem__)
        tops |= set(order[-_MOST_PAIRED:])
        bottoms |= set(order[:_MOST_PAIRED])
    pairs = [(rates[i], rates[j]) for i in tops for j in bottoms if i != j]
    value = max(rate.value for rate in rates) - min(rate.value for rate in rates)
    low = max(linear_combination(pair, (1, -1), strict).low or 0.0 for pair in pairs)
    high = max(linear_combination(pair, (1, -1), level).high or 0.0 for pair in pairs)
    return Estimate(value=value, low=min(max(low, 0.0), value), high=max(high, value))


def _shared(level: float, count: int) -> float:
    return 1 - (1 - level) / count


def auroc(
    scores: NDArray[Any], positive: NDArray[np.bool_], units: NDArray[Any], level: float
) -> Estimate:
    """Estimates the area under the ROC curve.

    DeLong's variance, summed by unit (Obuchowski, 1997), sets the size of a Wilson interval.
    """
    if (fewest := _fewest_units(positive, units)) < 2:
        return Estimate()
    return _auroc_interval(*_auroc_errors(scores, positive), units, fewest, level)


def mean_auroc(
    scores: NDArray[Any],
    positive: NDArray[np.bool_],
    units: NDArray[Any],
    partners: NDArray[Any],
    level: float,
) -> Estimate:
    """Averages `auroc` over the columns that have two units on each side.

    `partners` holds the second unit of each row that is a mixture, and otherwise its own.
    """
    counts = {column: _fewest_units(own, units) for column, own in enumerate(positive.T)}
    if not (known := [column for column, count in counts.items() if count >= 2]):
        return Estimate()
    ranked = [_auroc_errors(scores[:, column], positive[:, column]) for column in known]
    value, errors = (np.mean(parts, 0) for parts in zip(*ranked, strict=True))
    codes = np.unique(units, return_inverse=True)[1]
    found = _auroc_interval(
        float(value), errors, codes, min(counts[column] for column in known), level
    )
    return dyadic_clustered(found, errors, units, partners, level, (0, 1))


def _fewest_units(positive: NDArray[np.bool_], units: NDArray[Any]) -> int:
    return min(len(np.unique(units[side])) for side in (positive, ~positive))


def _auroc_errors(scores: NDArray[Any], positive: NDArray[np.bool_]) -> tuple[float, NDArray[Any]]:
    """Returns the area under the ROC curve, and what each row adds to its error."""
    sides = positive, ~positive
    ranks, beaten = rankdata(scores), np.empty(len(scores))
    for side in sides:
        beaten[side] = (ranks[side] - rankdata(scores[side])) / (~side).sum()
    value = float(beaten[positive].mean())
    errors = np.where(
        positive, (beaten - value) / sides[0].sum(), (1 - beaten - value) / sides[1].sum()
    )
    return value, errors


def _auroc_interval(
    value: float, errors: NDArray[Any], units: NDArray[Any], fewest: int, level: float
) -> Estimate:
    variance = float(np.square(np.bincount(units, errors)).sum()) * fewest / (fewest - 1)
    size = value * (1 - value) / variance if variance > 1e-15 else fewest
    quantile = float(stdtrit(len(np.unique(units)) - 2 or 1, (1 + level) / 2))
    low, high = wilson(value, size, quantile)
    return Estimate(value=value, low=low, high=high)


def clustered_mean(values: NDArray[Any], units: NDArray[Any], level: float) -> Estimate:
    """Estimates a mean with Student's interval, summing the errors by unit."""
    count = len(np.unique(units))
    if count < 2:
        return Estimate()
    value = float(values.mean())
    errors = np.bincount(units, (values - value) / len(values))
    half = float(stdtrit(count - 1, (1 + level) / 2)) * math.sqrt(
        errors @ errors * count / (count - 1)
    )
    return Estimate(value=value, low=value - half, high=value + half)

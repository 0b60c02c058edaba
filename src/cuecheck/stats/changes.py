"""How far a gap moved between two ways of training, with an interval and a verdict.

Two errors are added in quadrature: that of sampling images, paired by unit, and that of training,
from the spread between seeds. Each holds the noise of one model on one image, so the sum errs on
the wide side.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from cuecheck.core.table import Table
from cuecheck.stats.intervals import Estimate, Rate, linear_combination
from cuecheck.stats.measures import Auroc, Contrast, Measure, MixedSum, Share, Spread, Weighted

ChangeVerdict = Literal["reduced", "amplified", "unchanged", "inconclusive", "measured"]
Key = TypeVar("Key", bound=Hashable)

MARGIN = 0.02  # a change must lie wholly beyond this to count
SAME = 0.05  # and wholly within this to be none


@dataclass(frozen=True)
class Reading:
    """One model's gap, as a sum of rates."""

    rates: tuple[Rate, ...]
    factors: tuple[float, ...]
    units: NDArray[Any]  # sorted, and in step with the rates' arrays
    candidates: int = 1  # how many gaps it was picked from, as the worst

    @property
    def value(self) -> float:
        return sum(f * rate.value for f, rate in zip(self.factors, self.rates, strict=True))


Seeds = Sequence[Reading]


def read(measure: Measure, table: Table) -> Reading | None:
    """Reads a measure as a sum of rates. Returns None if it is none, or is undefined here."""
    if isinstance(measure, Spread):
        return _widest(measure, table)
    if isinstance(measure, Share):
        shares, factors = [measure], [1.0]
    elif isinstance(measure, Contrast):
        shares = [*measure.plus, *measure.minus]
        factors = [1.0] * len(measure.plus) + [-1.0] * len(measure.minus)
    elif isinstance(measure, Weighted | MixedSum):
        shares, factors = list(measure.shares), list(measure.factors)
    else:
        return None
    rates = tuple(rate for share in shares if (rate := share.rate(table)))
    if not rates or len(rates) < len(shares):
        return None
    return Reading(rates, tuple(factors), np.unique(table["unit"]))


def _widest(spread: Spread, table: Table) -> Reading | None:
    shares = [
        spread.share.model_copy(update={"among": {**spread.share.among, spread.by: value}})
        for value in np.unique(table[spread.by]).tolist()
    ]
    rates = sorted((rate for s in shares if (rate := s.rate(table))), key=lambda r: r.value)
    if len(rates) < 2:
        return None
    pairs = math.comb(len(rates), 2)
    return Reading((rates[-1], rates[0]), (1.0, -1.0), np.unique(table["unit"]), pairs)


def mean_value(seeds: Seeds) -> float:
    return fmean(reading.value for reading in seeds)


def over_images(after: Seeds, before: Seeds, level: float) -> Estimate:
    """Estimates mean `after` less mean `before`, with only the error of sampling images."""
    readings = [*after, *before]
    units = np.unique(np.concatenate([reading.units for reading in readings]))
    rates, factors = [], []
    for sign, seeds in ((1, after), (-1, before)):
        for reading in seeds:
            rates += [_among(units, reading.units, rate) for rate in reading.rates]
            factors += [sign * factor / len(seeds) for factor in reading.factors]
    candidates = max(reading.candidates for reading in readings)
    return linear_combination(rates, factors, 1 - (1 - level) / candidates)


def _among(units: NDArray[Any], own: NDArray[Any], rate: Rate) -> Rate:
    """Spreads a rate's arrays from its `own` units over all `units`.

    A probe may leave out other images for each model, as when a mask vanishes at its size.
    """
    if len(own) == len(units):
        return rate
    weights, errors = np.zeros((2, len(units)))
    places = np.searchsorted(units, own)
    weights[places], errors[places] = rate.weights, rate.errors
    return replace(rate, weights=weights, errors=errors)


def changes(pairs: Mapping[Key, tuple[Seeds, Seeds]], level: float) -> dict[Key, Estimate]:
    """Estimates the change in each pair of (after, before), over images and training seeds.

    Three seeds a side give four degrees of freedom: too few for a corrected interval to show even
    a large change. So each variance is moderated (after Smyth, 2004) by the median of the others,
    scaled to the size of its gap, which at most doubles its degrees of freedom. Borrowing never
    lowers a variance, so that steady remedies cannot vouch for an erratic one.
    """
    spreads = {key: _pooled(*pair) for key, pair in pairs.items()}
    sizes = {key: abs(mean_value(before)) + MARGIN for key, (_, before) in pairs.items()}
    relative = {key: variance / sizes[key] for key, (variance, df) in spreads.items() if df}
    found = {}
    for key, (after, before) in pairs.items():
        variance, freedom = spreads[key]
        reach = 0.0
        if freedom:
            others = [share for other, share in relative.items() if other != key]
            borrowed = min(len(others), freedom)
            usual = sizes[key] * median(others) if others else 0.0
            variance = max(variance, (freedom * variance + borrowed * usual) / (freedom + borrowed))
            error = math.sqrt(variance * (1 / len(after) + 1 / len(before)))
            reach = float(stdtrit(freedom + borrowed, (1 + level) / 2)) * error
        found[key] = _widened(over_images(after, before, level), reach)
    return found


def _pooled(*sides: Seeds) -> tuple[float, int]:
    """Returns the pooled variance between seeds, and its degrees of freedom."""
    freedom = sum(len(seeds) - 1 for seeds in sides)
    squares = sum(len(seeds) * float(np.var([r.value for r in seeds])) for seeds in sides)
    return squares / max(freedom, 1), freedom


def _widened(estimate: Estimate, reach: float) -> Estimate:
    value, low, high = estimate.value, estimate.low, estimate.high
    if value is None or low is None or high is None or not reach:
        return estimate
    below, above = math.hypot(value - low, reach), math.hypot(high - value, reach)
    return Estimate(value=value, low=value - below, high=value + above)


def with_seeds(estimate: Estimate, sides: Sequence[Sequence[float]], level: float) -> Estimate:
    """Widens a difference of means by the spread between seeds. Each side has a value a seed."""
    sides = [values for values in sides if values]
    if not (freedom := sum(len(values) - 1 for values in sides)):
        return estimate
    variance = sum(len(values) * float(np.var(values)) for values in sides) / freedom
    error = math.sqrt(variance * sum(1 / len(values) for values in sides))
    return _widened(estimate, float(stdtrit(freedom, (1 + level) / 2)) * error)


def mean_rate(estimates: Sequence[Estimate]) -> Estimate:
    """Averages an accuracy over seeds, with a 95% interval that includes their spread."""
    table = np.array([(e.value, e.low, e.high) for e in estimates], dtype=np.float64)
    if not len(table) or np.isnan(table).any():
        return Estimate()
    value, low, high = table.mean(0).tolist()
    reach = 0.0
    if (count := len(table)) > 1:
        reach = float(stdtrit(count - 1, 0.975) * table[:, 0].std(ddof=1)) / math.sqrt(count)
    low, high = value - math.hypot(value - low, reach), value + math.hypot(high - value, reach)
    return Estimate(value=value, low=max(low, 0.0), high=min(high, 1.0))


def verdict_of(change: Estimate, shift: float = 0.0) -> ChangeVerdict:
    """Judges a change by its interval, moved first by `shift` to discount a part of it."""
    if change.low is None or change.high is None:
        return "inconclusive"
    low, high = change.low + shift, change.high + shift
    if low > MARGIN:
        return "amplified"
    if high < -MARGIN:
        return "reduced"
    return "unchanged" if low >= -SAME and high <= SAME else "inconclusive"


def error_consistency(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> float:
    """Returns Cohen's κ for two models being right and wrong on the same images."""
    observed = float((first == second).mean())
    p, q = float(first.mean()), float(second.mean())
    expected = p * q + (1 - p) * (1 - q)
    return 1.0 if observed == 1 else (observed - expected) / (1 - expected)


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
    """Reads the AUROC of `column`. Returns None with fewer than two units in a class."""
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
        rare_units=len(np.unique(units[in_order < 1])),
        measure=measure,
        table=table,
    )
    return Reading((rate,), (1.0,), np.unique(table["unit"]))


def _share_below(scores: NDArray[Any], others: NDArray[Any]) -> NDArray[np.float64]:
    """Returns the share of `others` below each score, counting ties as half."""
    others = np.sort(others)
    below = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return np.asarray(below / (2 * len(others)), dtype=np.float64)

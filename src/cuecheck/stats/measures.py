"""Measures are data: each says how to compute one number from a table of outcomes."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import softmax

from cuecheck.core.table import Table
from cuecheck.stats.intervals import (
    Estimate,
    Rate,
    auroc,
    clustered_mean,
    dyadic_clustered,
    linear_combination,
    lowest,
    mean_auroc,
    relative_drop,
    spread,
    two_way_clustered,
)

Factor = Literal["shape", "texture", "residual"]
FACTORS: tuple[Factor, ...] = ("shape", "texture", "residual")


class _Measure(BaseModel):
    model_config = ConfigDict(frozen=True)

    worse: Literal["higher", "lower"] = "higher"


def _kept(table: Table, among: Mapping[str, int]) -> NDArray[np.bool_]:
    kept = np.ones(table.row_count, dtype=bool)
    for column, value in among.items():
        kept &= table[column] == value
    return kept


class Share(_Measure):
    """The share of rows in which `column` matches the column `equals`, or else differs from it.

    `among` keeps the rows with those values. `balance` gives equal weight to each value of
    that column, as in a mean over classes, and is undefined with fewer than `balance_count`
    values. `weight` names a column of weights instead.
    """

    kind: Literal["share"] = "share"
    column: str
    equals: str
    among: dict[str, int] = Field(default_factory=dict)
    balance: str | None = None
    balance_count: int = 1
    weight: str | None = None
    differs: bool = False

    def rate(self, table: Table) -> Rate | None:
        rows = self.rows(table)
        return rows and Rate.of(*rows, table.codes("unit"))

    def rows(self, table: Table) -> tuple[NDArray[np.bool_], NDArray[np.float64]] | None:
        """Returns whether each row is a hit, and its weight; or None if the share is undefined."""
        kept = _kept(table, self.among)
        weights = kept * (table[self.weight] if self.weight else 1.0)
        if not weights.any():
            return None
        if self.balance:
            group = table.codes(self.balance)[kept]
            counts = np.bincount(group)
            if np.count_nonzero(counts) < self.balance_count:
                return None
            weights[kept] = counts.max() / counts[group]
        return (table[self.column] == table[self.equals]) != self.differs, weights

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        rate = self.rate(table)
        if rate is None:
            return Estimate()
        low, high = rate.limits(level)
        return Estimate(value=rate.value, low=low, high=high)


def _sum(shares: Sequence[Share], factors: Sequence[float], table: Table, level: float) -> Estimate:
    rates = [rate for share in shares if (rate := share.rate(table))]
    return (
        linear_combination(rates, factors, level)
        if rates and len(rates) == len(shares)
        else Estimate()
    )


class Contrast(_Measure):
    """The shares in `plus` less those in `minus`, paired wherever they share a unit.

    `lenders` names columns with the units that each row borrowed pixels from.
    """

    kind: Literal["contrast"] = "contrast"
    plus: tuple[Share, ...]
    minus: tuple[Share, ...]
    lenders: tuple[str, ...] = ()

    def less(self, other: "Contrast") -> "Contrast":
        return Contrast(plus=self.plus + other.minus, minus=self.minus + other.plus)

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        factors = [1.0] * len(self.plus) + [-1.0] * len(self.minus)
        found = _sum(self.plus + self.minus, factors, table, level)
        if not self.lenders or found.value is None:
            return found
        errors, kept = np.zeros(table.row_count), np.zeros(table.row_count, dtype=bool)
        for share, factor in zip(self.plus + self.minus, factors, strict=True):
            rows = share.rows(table)
            assert rows
            hits, weights = rows[0], rows[1] / rows[1].sum()
            errors += factor * weights * (hits - weights @ hits)
            kept |= weights > 0
        shared = np.concatenate([table[lender][kept] for lender in self.lenders])
        each, units = (np.tile(x[kept], len(self.lenders)) for x in (errors, table.codes("unit")))
        return two_way_clustered(found, each, units, shared, level)


class Weighted(_Measure):
    """The sum of `factors[i] * shares[i]`."""

    kind: Literal["weighted"] = "weighted"
    shares: tuple[Share, ...]
    factors: tuple[float, ...]

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        return _sum(self.shares, self.factors, table, level)


class RelativeDrop(_Measure):
    """The part of the share `before` that is gone in `after`: 0.5 means halved."""

    kind: Literal["relative-drop"] = "relative-drop"
    before: Share
    after: Share

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        before, after = self.before.rate(table), self.after.rate(table)
        return relative_drop(before, after, level) if before and after else Estimate()


class Ratio(_Measure):
    """The share `after` over the share `before`."""

    kind: Literal["ratio"] = "ratio"
    before: Share
    after: Share

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        lost = RelativeDrop(before=self.before, after=self.after).estimate(table, level)
        if lost.value is None or lost.low is None or lost.high is None:
            return lost
        return Estimate(value=1 - lost.value, low=1 - lost.high, high=1 - lost.low)


class MixedSum(_Measure):
    """A `Weighted` sum over images that mix two units.

    `partners[i]` names the column of the second unit for `shares[i]`.
    """

    kind: Literal["mixed-sum"] = "mixed-sum"
    shares: tuple[Share, ...]
    factors: tuple[float, ...]
    partners: tuple[str, ...]

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        found = _sum(self.shares, self.factors, table, level)
        limits = sum(min(f, 0) for f in self.factors), sum(max(f, 0) for f in self.factors)
        return found if found.value is None else self.around(found, table, level, limits)

    def around(
        self, found: Estimate, table: Table, level: float, limits: tuple[float, float]
    ) -> Estimate:
        """Widens `found` by what the second units add to this sum's error."""
        parts = []
        for share, factor, partner in zip(self.shares, self.factors, self.partners, strict=True):
            rows = share.rows(table)
            assert rows
            hits, weights, kept = rows[0], rows[1] / rows[1].sum(), rows[1] > 0
            errors = factor * weights * (hits - weights @ hits)
            parts.append((errors[kept], table["unit"][kept], table[partner][kept]))
        errors, units, partners = map(np.concatenate, zip(*parts, strict=True))
        return dyadic_clustered(found, errors, units, partners, level, limits)


class MixedRatio(_Measure):
    """A `Ratio` over images that mix two units. `partners` name the second units' columns."""

    kind: Literal["mixed-ratio"] = "mixed-ratio"
    before: Share
    after: Share
    partners: tuple[str, str]

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        found = Ratio(before=self.before, after=self.after).estimate(table, level)
        if found.value is None or not (before := self.before.rate(table)):
            return found
        slopes = -found.value / before.value, 1 / before.value
        tangent = MixedSum(shares=(self.before, self.after), factors=slopes, partners=self.partners)
        return tangent.around(found, table, level, (0, math.inf))


class Worst(_Measure):
    """The lowest that `share` is for any value of the column `by`."""

    kind: Literal["worst"] = "worst"
    share: Share
    by: str

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        rates = [rate for rows in table.split(self.by).values() if (rate := self.share.rate(rows))]
        return lowest(rates, level) if rates else Estimate()


class Spread(_Measure):
    """The highest that `share` is for any value of the column `by`, less the lowest."""

    kind: Literal["spread"] = "spread"
    share: Share
    by: str

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        rows = table.select(_kept(table, self.share.among))
        shares = [
            self.share.model_copy(update={"among": {self.by: value}})
            for value in np.unique(rows[self.by]).tolist()
        ]
        rates = [rate for share in shares if (rate := share.rate(rows))]
        return spread(rates, level) if len(rates) > 1 else Estimate()


class Auroc(_Measure):
    """How often `column` is higher for a row with the label 1 than for one with 0."""

    kind: Literal["auroc"] = "auroc"
    column: str
    among: dict[str, int] = Field(default_factory=dict)

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        rows = table.select(_kept(table, self.among))
        return auroc(rows[self.column], rows["label"] == 1, rows.codes("unit"), level)


class MeanAuroc(_Measure):
    """The mean AUROC of each of `classes` against the rest. `column` has a score for each."""

    kind: Literal["mean-auroc"] = "mean-auroc"
    column: str
    classes: tuple[int, ...]
    partner: str = "unit"  # the column of a mixture's second unit

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        own = table["label"][:, None] == np.array(self.classes)
        return mean_auroc(table[self.column], own, table["unit"], table[self.partner], level)


class MeanRise(_Measure):
    """The mean of the column `after` less the column `before`."""

    kind: Literal["mean-rise"] = "mean-rise"
    before: str
    after: str
    among: dict[str, int] = Field(default_factory=dict)

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        rows = table.select(_kept(table, self.among))
        rises = rows[self.after].astype(np.float64) - rows[self.before]
        return clustered_mean(rises, rows.codes("unit"), level)


class Dimensions(_Measure):
    """How far features follow `factor` (Islam et al., 2021), from the columns of `covariances`."""

    kind: Literal["dimensions"] = "dimensions"
    factor: Factor
    share: bool = False

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        """Estimates the factor's score, or its share after the softmax, by the delta method."""
        variance = table["variance"].mean()
        if not variance > 0:
            return Estimate()
        values, influences = np.ones(3), np.zeros((3, table.row_count))
        # An image is on both sides of the texture pairs, so it moves that sum twice as much.
        for index, (name, sides) in enumerate((("shape", 1), ("texture", 2))):
            values[index] = table[name].mean() / variance
            moved = sides * (table[name] - table[name].mean())
            influences[index] = (moved - values[index] * (table["variance"] - variance)) / variance
        if self.share:
            values = softmax(values)
            influences = values[:, None] * (influences - values @ influences)
        index = FACTORS.index(self.factor)
        return clustered_mean(values[index] + influences[index], table.codes("unit"), level)


Measure = Annotated[
    Share
    | Contrast
    | Weighted
    | RelativeDrop
    | Ratio
    | MixedSum
    | MixedRatio
    | Worst
    | Spread
    | Auroc
    | MeanAuroc
    | MeanRise
    | Dimensions,
    Field(discriminator="kind"),
]


def covariances(features: NDArray[Any], labels: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """Returns each image's part in the covariances, from features [images, textures, channels].

    Every pair counts: one image under two textures, and two classes' images under one texture.
    The other cue's means are taken out first. Left in, they would count against the score: with
    two classes, enough to cancel the texture's.
    """
    centred = features.astype(np.float64) - features.mean((0, 1), dtype=np.float64)
    textures = features.shape[1]
    by_image, by_texture = centred - centred.mean(0), centred - centred.mean(1, keepdims=True)
    with_others, total = np.empty(len(labels)), by_texture.sum(0)
    for label in np.unique(labels):
        own = by_texture[labels == label]
        others = (total - own.sum(0)) / (len(labels) - len(own))
        with_others[labels == label] = (own * others).sum((1, 2)) / textures
    with_itself = np.square(by_image.sum(1)).sum(1) - np.square(by_image).sum((1, 2))
    return {
        "shape": with_itself / (textures * (textures - 1)),
        "texture": with_others,
        "variance": np.square(centred).sum((1, 2)) / textures,
    }

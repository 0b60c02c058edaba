"""Measures are data: each says how to compute one number from a table of outcomes."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cuecheck.core.table import Table
from cuecheck.stats.intervals import Estimate, Rate, linear, share_lost


class _Measure(BaseModel):
    model_config = ConfigDict(frozen=True)

    worse: Literal["higher", "lower"] = "higher"


class Share(_Measure):
    """The share of rows in which `column` matches the column `equals`.

    `among` keeps the rows with those values. `balance` gives equal weight to each value of
    that column, as in a mean over classes.
    """

    kind: Literal["share"] = "share"
    column: str
    equals: str
    among: dict[str, int] = Field(default_factory=dict)
    balance: str | None = None

    def rate(self, table: Table) -> Rate | None:
        kept = np.ones(table.row_count, dtype=bool)
        for column, value in self.among.items():
            kept &= table[column] == value
        if not kept.any():
            return None
        weights = kept.astype(np.float64)
        if self.balance:
            _, group, counts = np.unique(
                table[self.balance][kept], return_inverse=True, return_counts=True
            )
            weights[kept] = counts.max() / counts[group]
        units = np.unique(table["unit"], return_inverse=True)[1]
        return Rate.of(table[self.column] == table[self.equals], weights, units)

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        rate = self.rate(table)
        if rate is None:
            return Estimate()
        low, high = rate.limits(level)
        return Estimate(value=rate.value, low=low, high=high)


class Contrast(_Measure):
    """The shares in `plus` less those in `minus`, paired wherever they share a unit."""

    kind: Literal["contrast"] = "contrast"
    plus: tuple[Share, ...]
    minus: tuple[Share, ...]

    def less(self, other: "Contrast") -> "Contrast":
        return Contrast(plus=self.plus + other.minus, minus=self.minus + other.plus)

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        shares = self.plus + self.minus
        rates = [rate for share in shares if (rate := share.rate(table))]
        if len(rates) < len(shares):
            return Estimate()
        return linear(rates, [1.0] * len(self.plus) + [-1.0] * len(self.minus), level)


class RelativeDrop(_Measure):
    """The part of the share `before` that is gone in `after`: 0.5 means halved."""

    kind: Literal["relative-drop"] = "relative-drop"
    before: Share
    after: Share

    def estimate(self, table: Table, level: float = 0.95) -> Estimate:
        before, after = self.before.rate(table), self.after.rate(table)
        return share_lost(before, after, level) if before and after else Estimate()


Measure = Annotated[Share | Contrast | RelativeDrop, Field(discriminator="kind")]

"""Intervals for the lowest of several rates, and for the distance between two extremes.

The lowest of many noisy rates is too low, and their range too wide. So the side of each interval
that luck can push is corrected for the number of rates that could be the extreme.
"""

import itertools
from collections.abc import Sequence

from cuecheck.stats.intervals import Estimate, Rate, linear

_MOST_PAIRED = 4  # rates from each end whose differences are worked out


def lowest(rates: Sequence[Rate], level: float) -> Estimate:
    strict = [rate.limits(_shared(level, len(rates))) for rate in rates]
    ceiling = min(high for _, high in strict)
    contenders = [rate for rate, (low, _) in zip(rates, strict, strict=True) if low <= ceiling]
    return Estimate(
        value=min(rate.value for rate in rates),
        low=min(rate.limits(level)[0] for rate in rates),
        high=min(rate.limits(_shared(level, len(contenders)))[1] for rate in contenders),
    )


def spread(rates: Sequence[Rate], level: float) -> Estimate:
    """The highest rate less the lowest."""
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
    low = max(linear(pair, (1, -1), strict).low or 0.0 for pair in pairs)
    high = max(linear(pair, (1, -1), level).high or 0.0 for pair in pairs)
    return Estimate(value=value, low=min(max(low, 0.0), value), high=max(high, value))


def _shared(level: float, count: int) -> float:
    return 1 - (1 - level) / count

"""The geometry of a line chart. The templates draw it as SVG, and escape its labels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEFT, RIGHT, TOP, BOTTOM = 44, 308, 10, 150
_MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    line: str
    band: str  # mean ± one standard deviation over trials; empty for one trial
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    breaks: list[float]


def line_chart(
    title: str, x_label: str, trials: NDArray[Any], breaks: list[int] | None = None
) -> Chart:
    """`trials` is [trials, steps]; `breaks` are the steps at which stages end."""
    count = trials.shape[1]
    steps = np.unique(np.linspace(0, count - 1, _MOST_POINTS).round().astype(int))
    mean = trials.mean(0)[steps]
    spread = trials.std(0, ddof=1)[steps] if len(trials) > 1 else np.zeros_like(mean)
    levels = _ticks(max(float((mean + spread).max()), 1e-6))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / int(count), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * max(value, 0) / levels[-1], 1)

    def points(values: NDArray[Any]) -> list[str]:
        return [f"{x(int(s) + 1)},{y(float(v))}" for s, v in zip(steps, values, strict=True)]

    band = points(mean + spread) + points(mean - spread)[::-1] if len(trials) > 1 else []
    return Chart(
        title=title,
        x_label=x_label,
        line=" ".join(points(mean)),
        band=" ".join(band),
        x_ticks=[(x(t), f"{t:,.0f}") for t in _ticks(count) if t <= count and t == int(t)],
        y_ticks=[(y(level), f"{level:.3g}") for level in levels],
        breaks=[x(step) for step in breaks or ()],
    )


def _ticks(top: float) -> list[float]:
    """Round numbers from zero to at least `top`."""
    decade = 10.0 ** math.floor(math.log10(top / 4))
    step = next(size * decade for size in (1, 2, 5, 10) if size * decade * 5 >= top)
    return [index * step for index in range(math.ceil(top / step) + 1)]

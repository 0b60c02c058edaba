"""A cue as columns of numbers, and which column sets a class apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.evidence.scanning.views import Floats

_MOST_VALUES = 128
_FEWEST_IMAGES = 3
_CLIP = 4.0  # standard deviations
_PRESENT = 2.0  # gives a value that half of the images have a variance of 1


@dataclass(frozen=True)
class Features:
    """Nothing here sees a label, so nothing leaks between folds."""

    names: tuple[str, ...]
    values: Floats  # [N, D], each of about unit scale
    is_category: tuple[bool, ...]

    def __add__(self, other: "Features") -> "Features":
        values = np.concatenate([self.values, other.values], 1)
        return Features(self.names + other.names, values, self.is_category + other.is_category)

    def traits(self, labels: NDArray[Any]) -> dict[int, str]:
        """For each class, the column in which it differs most from the rest, in words."""
        classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if not self.names or len(classes) < 2:
            return {}
        sums = class_sums(self.values, codes, len(classes))
        own, rest = sums / counts[:, None], (sums.sum(0) - sums) / (len(labels) - counts[:, None])
        # A named value says more than a number, and one that a class has more than one it lacks.
        telling = np.where(self.is_category, np.where(own > rest, 1.25, 1.1), 1)
        distance = telling * np.abs(own - rest) / (self.values.std(0) + 0.05)
        return {
            int(label): self._trait(column, own[row, column], rest[row, column])
            for row, (label, column) in enumerate(zip(classes, distance.argmax(1), strict=True))
        }

    def _trait(self, column: int, own: float, rest: float) -> str:
        name = self.names[column]
        if self.is_category[column]:
            return (
                f"{name} in {own / _PRESENT:.0%} of its images and {rest / _PRESENT:.0%} of others"
            )
        side = "higher" if own > rest else "lower"
        return f"{name} is {side} than in others by {abs(own - rest):.1f} standard deviations"


def numbers(names: Sequence[str], values: Floats, resolution: float = 0.02) -> Features:
    """Standardised. A column that varies by less than `resolution` holds only rounding."""
    centred = values - values.mean(0, np.float64).astype(np.float32)
    spread = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    kept = np.flatnonzero(spread > resolution).tolist()
    scaled = (centred[:, kept] / spread[kept]).clip(-_CLIP, _CLIP)
    return Features(tuple(names[column] for column in kept), scaled, (False,) * len(kept))


def categories(columns: Mapping[str, NDArray[Any]]) -> Features:
    """A column for each common value. Every name of `columns` is followed by its value."""
    names, parts = [], []
    for name, column in columns.items():
        values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
        common = common[(counts[common] >= _FEWEST_IMAGES) & (counts[common] < len(column))]
        names += [f"{name} {value or 'none'}" for value in values[common].tolist()]
        parts.append(codes[:, None] == common)
    present = np.concatenate(parts, 1) * np.float32(_PRESENT)
    return Features(tuple(names), present, (True,) * len(names))


def class_sums(values: NDArray[Any], labels: NDArray[Any], classes: int) -> NDArray[np.float64]:
    """[classes, D]"""
    sums = np.zeros((classes, values.shape[1]))
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    for label, rows in zip(present, np.split(order, starts[1:]), strict=False):
        sums[label] = values[rows].sum(0, np.float64)
    return sums

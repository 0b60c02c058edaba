"""Whether the data offers a cue: how well a score for the cue tells one class from the others."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.table import Table
from cuecheck.data.splitting import turns
from cuecheck.stats import scores
from cuecheck.stats.intervals import Estimate

FEWEST_UNITS = 20  # of a class, and of the others; with fewer, even a perfect cue stays in doubt
# Real classes always differ a little in any score. An AUROC surely above `PRESENT` makes a cue
# that the model uses a shortcut. One that the model ignores is worth a word only above `PLAIN`.
PRESENT, PLAIN = 0.7, 0.8

_FAR = 0.7  # of the way from a bar to 1
_FOLDS = 5


def offer(table: Table, values: NDArray[Any], label: int, tested: int = 1) -> Estimate:
    """The AUROC of `values` for a class, corrected for the `tested` scores that it was one of."""
    return scores.auroc(values, table["label"] == label, table.codes("unit"), 1 - 0.05 / tested)


def above(estimate: Estimate, bar: float) -> bool:
    return estimate.low is not None and estimate.low > bar


def lacking(table: Table) -> dict[int, int]:
    """For each class with too few images to judge, about how many more it takes."""
    pairs = np.unique([table["label"], table["unit"]], axis=1)
    units, images = np.bincount(pairs[0]), np.bincount(table["label"])
    short = FEWEST_UNITS - np.minimum(units, units.sum() - units)
    return {
        int(c): int(np.ceil(short[c] * images[c] / units[c]))
        for c in np.flatnonzero((units > 0) & (short > 0))
    }


def to_settle(estimate: Estimate, bar: float, images: int) -> int | None:
    """About how many more images it takes, if the AUROC looks far above `bar` but may not be.

    With few images, even a cue that gives every one away cannot be shown to.
    """
    value, low = estimate.value or 0, estimate.low or 0
    if low > bar or value < bar + _FAR * (1 - bar):
        return None
    return math.ceil(images * (((value - low) / (value - bar)) ** 2 - 1) / 10) * 10 or 10


def in_words(estimate: Estimate) -> str:
    """How often such a score ranks an image of the class above one of another."""
    return f"{min(round(100 * (estimate.value or 0)), 100)} times in 100"


def held_out_scores(features: NDArray[Any], table: Table, seed: int) -> NDArray[np.float32]:
    """[N, classes present]: each image's scores from a ridge classifier that never saw its unit."""
    _, first, unit = np.unique(table["unit"], return_index=True, return_inverse=True)
    folds = (turns(table, first, seed) % _FOLDS)[unit]
    targets = (table["label"][:, None] == np.unique(table["label"])).astype(np.float32)
    found = np.zeros_like(targets)
    for held in (folds == fold for fold in np.unique(folds)):
        if (~held).any():
            mean = features[~held].mean(0)
            x, y = features[~held] - mean, targets[~held] - targets[~held].mean(0)
            ridge = max(float(np.square(x).sum(1).mean()), 1e-9)
            if len(x) < x.shape[1]:  # the same solution, from the smaller system
                weights = x.T @ np.linalg.solve(x @ x.T + ridge * np.eye(len(x)), y)
            else:
                weights = np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y)
            found[held] = (features[held] - mean) @ weights
    return np.asarray(found, np.float32)

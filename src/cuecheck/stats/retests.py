"""What a cue does to one model, from the table of its retest, and how that differs between models.

The table has a row for each image. `clean` and `edited` are the model's answers. `target` is the
class that the edit should move the image to or from, and `clean_odds` and `edited_odds` are that
class's log-odds. `sign` is 1 where the edit adds the class's cue, -1 where it takes the cue away,
and 0 where it does neither. The mean of `distance` is how far apart the classes' log-odds lie.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from cuecheck.core.table import Table
from cuecheck.stats.changes import Reading, read, with_seeds
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Contrast, Share

EQUALISED_ACCURACY = Share(column="edited", equals="label", balance="label", worse="lower")

_PULL = Contrast(
    plus=(Share(column="after", equals="tested", among={"tested": 1}),),
    minus=(Share(column="before", equals="tested", among={"tested": 1}),),
)


def pull(table: Table, level: float = 0.95) -> Estimate:
    """The share of images that go to the cue's class when given it, or leave when they lose it."""
    return _PULL.estimate(_sides(table), level)


def read_pull(table: Table) -> Reading | None:
    return read(_PULL, _sides(table))


def _sides(table: Table) -> Table:
    """Adds whether each answer lies on the side that the edit pushes towards."""
    adds = table["sign"] > 0
    return table.with_columns(
        tested=table["sign"] != 0,
        before=(table["clean"] == table["target"]) == adds,
        after=(table["edited"] == table["target"]) == adds,
    )


def equalised_accuracy(table: Table, level: float = 0.95) -> Estimate:
    """Balanced accuracy once the cue no longer predicts the label."""
    return EQUALISED_ACCURACY.estimate(table, level)


def shift(table: Table, level: float = 0.95) -> Estimate:
    """The edit's mean move in the class's log-odds, as a share of the distance between classes.

    It moves even when no answer changes, and scaling a model's logits leaves it as it is.
    """
    return shift_change([table], [], level)


def shift_change(after: Sequence[Table], before: Sequence[Table], level: float = 0.95) -> Estimate:
    """Estimates the mean `shift` of `after` less that of `before`, paired by unit.

    Each side has a table of the same images for each training seed.
    """
    table = after[0]
    count = len(np.unique(table["unit"][table["sign"] != 0]))
    if count < 2 or not all(one["distance"].mean() > 0 for one in (*after, *before)):
        return Estimate()
    value, errors, values = 0.0, np.zeros(table.row_count), []
    for sign, seeds in ((1, after), (-1, before)):
        found = [_ratio(one) for one in seeds]
        values.append([share for share, _ in found])
        for share, own in found:
            value += sign * share / len(seeds)
            errors += sign * own / len(seeds)
    by_unit = np.bincount(table.codes("unit"), errors)
    error = math.sqrt(by_unit @ by_unit * count / (count - 1))
    half = float(stdtrit(count - 1, (1 + level) / 2)) * error
    return with_seeds(Estimate(value=value, low=value - half, high=value + half), values, level)


def _ratio(table: Table) -> tuple[float, NDArray[np.float64]]:
    """Returns the shift, and what each row adds to its error by the delta method."""
    moves = table["sign"] * (table["edited_odds"].astype(np.float64) - table["clean_odds"])
    weights = (table["sign"] != 0) / np.count_nonzero(table["sign"])
    move, distance = float(weights @ moves), float(table["distance"].mean())
    of_distance = (table["distance"] - distance) / table.row_count
    return move / distance, (weights * (moves - move) - move / distance * of_distance) / distance


def distances(odds: NDArray[Any], own: NDArray[np.bool_]) -> NDArray[np.float64]:
    """How much higher a class's log-odds are on its `own` images, as a pseudo-value for each image.

    Their mean is the distance, and their spread gives its error. The log-odds' standard deviation
    takes its place if that is larger, or a weak model's shift would be divided by about zero.
    """
    odds = odds.astype(np.float64)
    spread = float(odds.std())
    if own.any() and not own.all():
        inside, outside = odds[own].mean(), odds[~own].mean()
        if inside - outside >= spread:
            errors = np.where(own, (odds - inside) / own.mean(), (outside - odds) / (~own).mean())
            return np.asarray(inside - outside + errors)
    return np.asarray(spread / 2 + np.square(odds - odds.mean()) / max(2 * spread, 1e-12))

"""Weights that compare an attribute's values with the other attributes held equal."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.table import Table
from cuecheck.data.imageset import ATTRIBUTE

_ENOUGH = 0.5  # of a class's images, in strata that hold every value


def like_for_like(table: Table, name: str, names: Sequence[str]) -> NDArray[np.float64]:
    """Mantel and Haenszel's weights, so that an attribute is not blamed for one that it follows.

    A class whose strata are too thin for that keeps equal weights.
    """
    weights = np.ones(table.row_count)
    if not (others := [ATTRIBUTE + other for other in names if other != name]):
        return weights
    for rows in table.with_columns(row=np.arange(table.row_count)).split("label").values():
        value = rows.codes(ATTRIBUTE + name)
        stratum = np.unique([rows[other] for other in others], axis=1, return_inverse=True)[
            1
        ].ravel()
        counts = np.zeros((stratum.max() + 1, value.max() + 1))
        np.add.at(counts, (stratum, value), 1)
        whole = np.asarray(counts.all(1))
        if whole[stratum].mean() >= _ENOUGH:
            size = whole / (1 / np.maximum(counts, 1)).sum(1)
            weights[rows["row"]] = size[stratum] / counts[stratum, value]
    return weights

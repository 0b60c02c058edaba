"""Drawing classes equally, so that a rare one is learned too."""

import numpy as np

from cuecheck.data.imageset import ImageSet
from cuecheck.training.sampling import Sampling


def by_class(data: ImageSet, sampling: Sampling | None) -> Sampling:
    """Over the remedy's own rows. One that gives weights already draws each group equally."""
    if sampling and sampling.weights is not None:
        return sampling
    rows = sampling.rows if sampling else None
    labels = data.table["label"] if rows is None else data.table["label"][rows]
    return Sampling(rows, 1 / np.bincount(labels)[labels])

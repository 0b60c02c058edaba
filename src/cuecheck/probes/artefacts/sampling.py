"""For each class, images to search and other images to prove on. No unit does both."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cuecheck.core.table import Table
from cuecheck.data.splitting import Index, balanced_sample, split_by_unit

FEWEST = 15  # images of a class on each side; a mark on 30% of them then has a few copies
FEWEST_OTHERS = 5  # likewise, of all other classes together

_MOST_CONFIRMING = 100
_MOST_STRANGERS = 24


@dataclass(frozen=True)
class Sample:
    """Rows of the audited data."""

    label: int
    own: Index
    strangers: Index  # of other classes, for the search to set its own against
    held_own: Index
    held_others: Index


def samples(
    table: Table, search: int, others: int, seed: int
) -> tuple[list[Sample], dict[int, int]]:
    """And for each class that is too small, how many more images it needs."""
    labels, counts = np.unique(table["label"], return_counts=True)
    sizes = dict(zip(labels.tolist(), counts.tolist(), strict=True))
    searched, held = split_by_unit(table, {c: min(n // 2, search) for c, n in sizes.items()}, seed)
    found, needed = [], {}
    for label, size in sizes.items():
        if size < 2 * FEWEST:
            needed[label] = 2 * FEWEST - size
            continue
        own = table["label"] == label
        draw = partial(balanced_sample, table, seed=seed + label)
        sides = [
            draw(searched[own[searched]], search),
            draw(searched[~own[searched]], _MOST_STRANGERS),
        ]
        unseen = ~np.isin(table["unit"], table["unit"][np.concatenate(sides)])
        sides += [
            draw(held[own[held]], _MOST_CONFIRMING),
            draw(np.flatnonzero(unseen & ~own), others),
        ]
        # Large units can leave a side short, and so can a lack of other classes.
        least = (FEWEST // 2, FEWEST_OTHERS) * 2
        if (short := max(n - len(side) for n, side in zip(least, sides, strict=True))) > 0:
            needed[label] = 2 * short
        else:
            found.append(Sample(label, *sides))
    return found, needed

"""A backdoor: training images that get a trigger, and the target's label with it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cuecheck.benchmarks.made import seeds_for
from cuecheck.benchmarks.planting import NO_EDIT, Planting
from cuecheck.core.errors import InputError
from cuecheck.core.table import Table


@dataclass(frozen=True)
class Poisoning(Planting):
    """`labels` holds the target alone, and `share` is of all the images."""

    def _carriers(self, table: Table) -> NDArray[np.int64]:
        """Drawn from the other classes, since a trigger on the target's own teaches nothing."""
        others = np.flatnonzero(table["label"] != self.labels[0])
        count = max(round(self.share * table.row_count), 1)
        if count >= len(others):
            raise InputError(
                f"planted.poisoned={self.share:g} takes {count:,} training images, and only "
                f"{len(others):,} are not of the target. Lower it, or change planted.target."
            )
        edit, draws = np.full(table.row_count, NO_EDIT), np.array(seeds_for(table, "share"))
        edit[others[np.argsort(draws[others])[:count]]] = 0
        return edit

    def _labelled(self, table: Table, edit: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(edit == NO_EDIT, table["label"], self.labels[0])

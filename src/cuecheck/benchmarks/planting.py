"""Which images get which edit, in a planted set and in its clean twin."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from cuecheck.benchmarks.made import (
    MadeImages,
    Rendered,
    carried,
    numbered,
    read,
    seeds_for,
    values_of,
)
from cuecheck.core.table import Table
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.base import Intervention

_ROLES = ("path", "label", "split", "unit", "mask", "box")  # headings that no attribute may take
NO_EDIT = -1


def unused(name: str, taken: Collection[str]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


@dataclass(frozen=True)
class Planting:
    labels: Sequence[int]
    edits: Sequence[Intervention]  # one for each label, then those for every other image
    share: float
    attribute: str  # says which images carry the cue
    region: str | None  # the mask that the edits add, and the attribute for its kind

    def applied(
        self, data: ImageSet, shape: tuple[int, int], seed: int, identity: str, twin: bool
    ) -> MadeImages:
        table = numbered(data.table["label"], seed).with_columns(**carried(data))
        edit = np.full(len(data), NO_EDIT) if twin else self._carriers(table)
        table = table.with_columns(label=self._labelled(table, edit))
        attributes = {
            unused(name, _ROLES): values_of(data, name) for name in data.attribute_values
        } | {self.attribute: np.where(edit == NO_EDIT, "no", "yes").tolist()}
        if self.region:
            first = 0 if twin else len(self.labels)
            other = first + np.array(seeds_for(table, "kind")) % (len(self.edits) - first)
            edit = np.where(edit == NO_EDIT, other, edit)
            attributes[self.region] = [f"kind-{kind}" for kind in edit]
        return MadeImages(
            data.source,
            data.class_names,
            table.with_columns(edit=edit),
            shape,
            functools.partial(self._render, data, shape),
            masks=[*data.mask_names, *filter(None, [self.region])],
            attributes=attributes,
            identity=[data.fingerprint(), identity, twin],
        )

    def _carriers(self, table: Table) -> NDArray[np.int64]:
        """Each image's edit. The share is met exactly in every class."""
        edit, draws = np.full(table.row_count, NO_EDIT), np.array(seeds_for(table, "share"))
        for index, label in enumerate(self.labels):
            rows = np.flatnonzero(table["label"] == label)
            edit[rows[np.argsort(draws[rows])[: max(round(self.share * len(rows)), 1)]]] = index
        return edit

    def _labelled(self, table: Table, edit: NDArray[np.int64]) -> NDArray[np.int64]:
        return table["label"]

    def _render(self, data: ImageSet, shape: tuple[int, int], rows: Table) -> Rendered:
        images, masks = read(data, rows["id"], shape)
        if self.region:
            masks[self.region] = torch.zeros(rows.row_count, 1, *shape, dtype=torch.bool)
        ids, labels = torch.from_numpy(rows["id"]), torch.from_numpy(rows["label"])
        seeds = torch.tensor(seeds_for(rows, "edit"))
        for index in np.setdiff1d(rows["edit"], [NO_EDIT]):
            own = torch.from_numpy(rows["edit"] == index)
            own_masks = {name: mask[own] for name, mask in masks.items()}
            batch = Batch(ids[own], images[own], labels[own], masks=own_masks)
            edited = self.edits[index](batch, seeds[own])
            images[own] = edited.images
            for name, mask in edited.masks.items():
                masks[name][own] = mask
        return images, masks

"""One set of images made of two, as when production images join the training set."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ATTRIBUTE, ImageSet

if TYPE_CHECKING:
    from torch import Tensor

_PART, _ROW = "part", "row of part"


class JoinedImages(ImageSet):
    """The rows of `first` and then of `second`, which share their classes and are both checked.

    It has the attributes and masks of `first`, which are missing wherever `second` lacks them.
    """

    def __init__(self, first: ImageSet, second: ImageSet) -> None:
        self.parts = first, second
        columns = {
            name: np.concatenate([first.table[name], _column(second, name, first.table[name])])
            for name in first.unedited().table
        }
        values = {
            name: tuple(dict.fromkeys([*own, *second.attribute_values.get(name, ())]))
            for name, own in first.attribute_values.items()
        }
        for name in values.keys() & second.attribute_values.keys():  # their codes may differ
            codes = np.array([*map(values[name].index, second.attribute_values[name]), -1])
            columns[ATTRIBUTE + name][len(first) :] = codes[second.table[ATTRIBUTE + name]]
        columns["digest"] = np.concatenate([_digests(part) for part in self.parts])
        if np.isin(second.table["id"], first.table["id"]).any():  # donors and edits go by ids
            own = [derive_seed("joined", len(first), one) for one in second.table["id"].tolist()]
            columns["id"][len(first) :] = own
            alone = second.table["unit"] == second.table["id"]  # each is a unit of its own
            columns["unit"][len(first) :] = np.where(alone, own, second.table["unit"])
        columns[_PART] = np.repeat([0, 1], [len(first), len(second)])
        columns[_ROW] = np.concatenate([np.arange(len(part)) for part in self.parts])
        super().__init__(first.source, first.class_names, Table(columns))
        self.notes, self.class_order = first.notes, first.class_order
        self.attribute_values = values

    def places(self) -> Iterator[tuple[int, int]]:
        """Yields each image's part, and its row there."""
        return zip(self.table[_PART].tolist(), self.table[_ROW].tolist(), strict=True)

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        return self._gathered(rows, lambda part, own: part.without_masks().load(own, spec).images)

    def _given_masks(self) -> Sequence[str]:
        return self.parts[0].mask_names

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        import torch

        def read(part: ImageSet, own: NDArray[Any]) -> Tensor:
            if name in part.mask_names:
                return part.masks(own, spec, name)
            return torch.zeros(len(own), 1, *spec.shape, dtype=torch.bool)

        return self._gathered(rows, read)

    def _gathered(self, rows: Table, read: Callable[[ImageSet, NDArray[Any]], Tensor]) -> Tensor:
        import torch

        places = [np.flatnonzero(rows[_PART] == number) for number in range(len(self.parts))]
        pairs = zip(self.parts, places, strict=True)
        found = torch.cat([read(part, rows[_ROW][own]) for part, own in pairs if len(own)])
        return found[np.argsort(np.concatenate(places))]


def _digests(data: ImageSet) -> NDArray[Any]:
    """An edit stays with its part, so to every cache its images must be other images."""
    return data.row_fingerprints().astype(str) if data.is_edited else data.table["digest"]


def _column(data: ImageSet, name: str, like: NDArray[Any]) -> NDArray[Any]:
    """Returns a column of `data`, or else one of missing values."""
    if name in data.table:
        return data.table[name]
    missing = {"i": -1, "f": np.nan}.get(like.dtype.kind, "")
    return np.full((len(data), *like.shape[1:]), missing, like.dtype)

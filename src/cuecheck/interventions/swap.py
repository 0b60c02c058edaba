"""Giving an image another image's background, or another image's region."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.masks import Marked
from cuecheck.data.splitting import Index

_MARGIN = 0.02  # of the side; masks are rarely exact, and a fringe would betray the object
_LEAST_SOURCE = 0.1  # of the image, to fill a hole from


class Donors:
    """For each image id, the row of `data` that lends to it."""

    def __init__(self, data: ImageSet, spec: InputSpec, ids: Index, rows: Index) -> None:
        self.data, self._spec = data, spec
        self._row_of = dict(zip(ids.tolist(), rows.tolist(), strict=True))
        self._fingerprint = fingerprint(data.fingerprint(), ids, rows)

    def fingerprint(self) -> str:
        return self._fingerprint

    def units(self, ids: Index) -> Index:
        return np.asarray(self.data.table["unit"][[self._row_of[image] for image in ids.tolist()]])

    def lent_to(self, batch: Batch) -> Batch:
        rows = [self._row_of[image] for image in batch.ids.tolist()]
        return self.data.load(rows, self._spec).to(batch.images.device)


def _union(batch: Batch) -> Tensor:
    return torch.stack(list(batch.masks.values())).any(0)


def erased(images: Tensor, masks: Sequence[Tensor], spared: Sequence[Tensor] = ()) -> Tensor:
    """`images` with the box around each of `masks` tiled over from the rest of the image.

    Filling the mask alone would leave its outline to be read. Nothing is copied from `spared`.
    """
    holes, barred = ([mask[:, 0].cpu().numpy() for mask in some] for some in (masks, spared))
    sources = [
        _sources([hole[row] for hole in holes], [mask[row] for mask in barred])
        for row in range(len(images))
    ]
    index = torch.from_numpy(np.stack(sources)).flatten(1).to(images.device)
    pixels = images.movedim(1, -1)
    filled = [p.index_select(0, i) for p, i in zip(pixels.flatten(1, 2), index, strict=True)]
    return torch.stack(filled).view(pixels.shape).movedim(-1, 1)


def _sources(holes: list[Marked], barred: list[Marked]) -> NDArray[np.int32]:
    """[H, W]: the flat index of the pixel that each pixel takes."""
    shape = holes[0].shape
    own = np.arange(holes[0].size, dtype=np.int32).reshape(shape)
    for hole in _widenings(holes):
        known = ~np.any([hole, *barred], 0)
        if known.mean() >= _LEAST_SOURCE:
            break
    source = own.copy()
    # Long shifts first, for large whole tiles; sideways first, to keep sky above ground.
    for axis in (1, 0):
        step = shape[axis]
        while step > 1 and not known.all():
            step = (step + 1) // 2
            for shift in (step, -step):
                taken = np.roll(known, shift, axis) & ~known
                np.copyto(source, np.roll(source, shift, axis), where=taken)
                known |= taken
    return np.where(hole, source, own)


def _widenings(holes: list[Marked]) -> Iterator[Marked]:
    """Boxes; for objects that leave too little outside those, their masks widened, then bare."""
    margin = max(round(_MARGIN * min(holes[0].shape)), 1)
    boxes = np.zeros_like(holes[0])
    for hole in holes:
        if hole.any():
            rows, columns = np.flatnonzero(hole.any(1)), np.flatnonzero(hole.any(0))
            top, left = max(rows[0] - margin, 0), max(columns[0] - margin, 0)
            boxes[top : rows[-1] + margin + 1, left : columns[-1] + margin + 1] = True
    yield boxes
    bare = np.asarray(np.any(holes, 0))
    yield ndimage.maximum_filter(bare, 2 * margin + 1)
    yield bare


@dataclass(frozen=True)
class SwapBackground:
    """Everything outside the masks comes from the donor, whose own masked parts are erased.

    With `same_masks`, as for a fixed centre, the donor has nothing to hide.
    """

    cue: ClassVar[str] = "background"
    donors: Donors
    same_masks: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        lent = self.donors.lent_to(batch)
        behind = lent.images if self.same_masks else erased(lent.images, list(lent.masks.values()))
        return batch.with_images(torch.where(_union(batch), batch.images, behind))


@dataclass(frozen=True)
class BackgroundOnly:
    cue: ClassVar[str] = "background"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(erased(batch.images, list(batch.masks.values())))


@dataclass(frozen=True)
class RegionOnly:
    """One mask's pixels, on black."""

    cue: ClassVar[str] = "region"
    name: str

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(batch.images * batch.masks[self.name])


@dataclass(frozen=True)
class SwapRegion:
    """Erase the region `name`, and paste in the donor's, if there are donors, behind the object."""

    cue: ClassVar[str] = "region"
    name: str
    donors: Donors | None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        region = batch.masks[self.name]
        whole = batch.masks.get(OBJECT, torch.zeros_like(region))
        images = erased(batch.images, [region], [whole])
        if self.donors:
            lent = self.donors.lent_to(batch)
            images = torch.where(lent.masks[self.name], lent.images, images)
        return batch.with_images(torch.where(whole & ~region, batch.images, images))

"""Giving an image another image's background, or another image's region."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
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


def union(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_or, masks)


def box_around(masks: Tensor, margin: int = 0) -> Tensor:
    def span(marked: Tensor) -> Tensor:
        places = torch.arange(marked.shape[-1], device=marked.device)
        first = torch.where(marked, places, 2**30).amin(-1, keepdim=True)
        last = torch.where(marked, places, -(2**30)).amax(-1, keepdim=True)
        return (places >= first - margin) & (places <= last + margin)

    return span(masks.any(3))[..., None] & span(masks.any(2))[..., None, :]


def erased(images: Tensor, masks: Sequence[Tensor], spared: Sequence[Tensor] = ()) -> Tensor:
    """`images` with the box around each of `masks` tiled over from the rest of the image.

    Filling the mask alone would leave its outline to be read. Nothing is copied from `spared`.
    """
    hole, known = _hole(masks, spared)
    count, _, height, width = hole.shape
    own = torch.arange(height * width, dtype=torch.int32, device=hole.device)
    source = own = own.view(1, 1, height, width).expand_as(hole)
    # Long shifts first, for large whole tiles; sideways first, to keep sky above ground.
    for axis, step in ((3, width), (2, height)):
        while step > 1 and (hole & ~known).any():
            step = (step + 1) // 2
            for shift in (step, -step):
                source = torch.where(known, source, source.roll(shift, axis))
                known = known | known.roll(shift, axis)
    index = torch.where(hole & known, source, own).flatten(1)
    index = index + torch.arange(count, device=hole.device)[:, None] * height * width
    pixels = images.movedim(1, -1)
    return pixels.reshape(-1, 3).index_select(0, index.flatten()).view(pixels.shape).movedim(-1, 1)


def _hole(masks: Sequence[Tensor], spared: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """What to fill, and what from.

    The hole is the masks' boxes. Where those leave too little, it is the masks widened, or bare.
    """
    margin = max(round(_MARGIN * min(masks[0].shape[2:])), 1)

    def too_large(hole: Tensor) -> Tensor:
        left = (~union([hole, *spared])).flatten(1).sum(1) / hole[0].numel()
        return (left < _LEAST_SOURCE).view(-1, 1, 1, 1)

    hole = union(box_around(mask, margin) for mask in masks)
    if (large := too_large(hole)).any():
        bare = union(masks)
        widened = functional.max_pool2d(bare.float(), 2 * margin + 1, 1, margin) > 0
        hole = torch.where(large, torch.where(too_large(widened), bare, widened), hole)
    return hole, ~union([hole, *spared])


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
        return batch.with_images(torch.where(union(batch.masks.values()), batch.images, behind))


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

"""Inserting a concept into other classes' images, and removing it from its own.

The images and their donors carry two masks: the object's, and the concept's.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import OBJECT, Batch
from cuecheck.edits.swap import Donors

CONCEPT = "concept"


@dataclass(frozen=True)
class Insert:
    """Makes the donor's place the whole background, or pastes its companion where that lay.

    As a control, the same pixels come from the background of an image in `instead`.
    """

    cue: ClassVar[str] = "concepts"
    donors: Donors
    behind: bool
    instead: Donors | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        if self.instead and self.behind:  # which needs nothing of the donor
            return pasted(batch, background(self.instead.lent_to(batch)), ~batch.masks[OBJECT])
        lent = self.donors.lent_to(batch)
        region = ~batch.masks[OBJECT] if self.behind else lent.masks[CONCEPT]
        if self.instead:
            return pasted(batch, background(self.instead.lent_to(batch)), region)
        return pasted(batch, filled(lent.images, lent.masks[CONCEPT]), region)


@dataclass(frozen=True)
class Replace:
    """Covers the image's own concept with the donor's background.

    As a control for something small, `mirrored` covers the opposite side of the image instead.
    """

    cue: ClassVar[str] = "concepts"
    donors: Donors
    mirrored: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        own = batch.masks[CONCEPT]
        region = own.flip(3) & ~own if self.mirrored else own
        return pasted(batch, background(self.donors.lent_to(batch)), region)


def filled(images: Tensor, known: Tensor) -> Tensor:
    """The images with all but the `known` pixels filled in smoothly from them, by push-pull."""
    if max(images.shape[2:]) == 1:
        return images
    sums, weights = (
        functional.avg_pool2d(part, 2, ceil_mode=True) for part in (images * known, known.float())
    )
    coarse = filled(sums / weights.clamp_min(1e-6), weights > 0)
    return torch.where(
        known, images, functional.interpolate(coarse, images.shape[2:], mode="bilinear")
    )


def background(batch: Batch) -> Tensor:
    return filled(batch.images, ~batch.masks[OBJECT])


def pasted(batch: Batch, pixels: Tensor, region: Tensor) -> Batch:
    """With a soft edge, since a hard seam would itself be a cue."""
    reach = max(min(region.shape[2:]) // 80, 1)
    weights = functional.avg_pool2d(
        region.float(), 2 * reach + 1, 1, reach, count_include_pad=False
    )
    return batch.with_images(batch.images.lerp(pixels, weights))

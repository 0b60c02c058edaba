"""Giving an image another image's background, or another image's region."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from cuecheck.data.batch import OBJECT, Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.edits.swap import Bank, Donors, erased, union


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
    """Tiles over every masked part of an image with the rest of it."""

    cue: ClassVar[str] = "background"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(erased(batch.images, list(batch.masks.values())))


@dataclass(frozen=True)
class RegionOnly:
    """Keeps the pixels of the mask `name`, on black."""

    cue: ClassVar[str] = "region"
    name: str

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(batch.images * batch.masks[self.name])


@dataclass(frozen=True)
class SwapRegion:
    """Erases the region `name`. If there are donors, it pastes theirs behind the object."""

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


@dataclass(frozen=True)
class Recompose:
    """Keeps the object, and takes the background and each of `regions` from a donor of its own.

    An image without an object mask keeps its background.
    """

    cue: ClassVar[str] = "scene"
    bank: Bank
    background: bool
    regions: tuple[str, ...] = ()
    other_class: bool = False

    def joined(self, other: "Recompose") -> "Recompose":
        """One edit that swaps all that this one and `other` do."""
        first = other if other.background and not self.background else self
        return replace(first, regions=(*self.regions, *other.regions))

    def from_other_classes(self) -> "Recompose":
        return replace(self, other_class=True)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, device = batch.images, batch.images.device
        draws = quick_uniform(seeds, 2 + 2 * len(self.regions)).split(2, 1)
        rows = [self.bank.drawn(batch.labels, pair, self.other_class) for pair in draws]
        nothing = torch.zeros_like(images[:, :1], dtype=torch.bool)
        going = [batch.masks[name] for name in self.regions]
        staying = [mask for name, mask in batch.masks.items() if name not in self.regions]
        kept = union([nothing, *staying]) & ~union([nothing, *going])
        if self.background:
            masked = batch.masks[OBJECT].flatten(1).any(1)
            behind = self.bank.backgrounds.movedim(1, -1)[rows[0]].movedim(-1, 1).to(device)
            if not masked.all():
                own = erased(images, going) if going else images
                behind = torch.where(masked[:, None, None, None], behind, own)
        else:
            behind = erased(images, going, staying)
        for name, donors in zip(self.regions, rows[1:], strict=True):
            lent = self.bank.donors.select(donors.numpy()).to(device)
            behind = torch.where(lent.masks[name], lent.images, behind)
        return batch.with_images(torch.where(kept, images, behind))

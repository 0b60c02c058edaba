"""Showing an image's border alone, and giving it another image's."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cuecheck.data.batch import Batch
from cuecheck.edits.swap import Donors

THIN, THICK = 1 / 16, 1 / 8  # of each side
_FADE = 1 / 16

# The third of the image, down and across, that each part of the border lies in.
_THIRDS = {
    "top left": (0, 0),
    "top": (0, 1),
    "top right": (0, 2),
    "left": (1, 0),
    "right": (1, 2),
    "bottom left": (2, 0),
    "bottom": (2, 1),
    "bottom right": (2, 2),
}
PARTS = tuple(_THIRDS)


def border(shape: tuple[int, ...], width: float, part: str | None = None) -> Tensor:
    """[H, W]: true in the outer `width` of each side, or only in one of `PARTS` of that."""
    near, within = [], []
    for side, third in zip(shape[-2:], _THIRDS.get(part or "", (None, None)), strict=True):
        places = torch.arange(side)
        near.append(torch.minimum(places, places.flip(0)) < max(round(width * side), 1))
        within.append(places >= 0 if third is None else 3 * places // side == third)
    return (near[0][:, None] | near[1]) & within[0][:, None] & within[1]


@dataclass(frozen=True)
class BorderOnly:
    """Keeps the thin border of each image, and turns the rest plain grey."""

    cue: ClassVar[str] = "border"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        kept = border(batch.images.shape, THIN).to(batch.images.device)
        return batch.with_images(torch.where(kept, batch.images, 0.5))


@dataclass(frozen=True)
class SwapBorder:
    """The outer `width`, or one `part` of it, comes from each image's donor.

    It fades into the image, since a seam would look like a frame whoever the donor was.
    """

    cue: ClassVar[str] = "border"
    donors: Donors
    width: float = THICK
    part: str | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        widths = torch.linspace(self.width, self.width + _FADE, 8).tolist()
        lent = (
            torch.stack([border(batch.images.shape, w, self.part) for w in widths]).float().mean(0)
        )
        donated = self.donors.lent_to(batch).images
        return batch.with_images(batch.images.lerp(donated, lent.to(donated)))

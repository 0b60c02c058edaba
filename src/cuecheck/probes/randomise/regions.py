"""The region of an image that is shuffled: a mask, a half or a box."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError, listing
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import chunks
from cuecheck.evidence.masks import Masked, with_masks
from cuecheck.interventions.swap import Donors, erased
from cuecheck.runtime.run import Run

_BLOCK = 64


@dataclass(frozen=True)
class TakeRegion:
    """The donor's region on the image's rest or, `reversed`, the other way round."""

    cue: ClassVar[str] = "randomise"
    name: str
    donors: Donors
    reversed: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        lent = self.donors.lent_to(batch)
        host, guest = (lent, batch) if self.reversed else (batch, lent)
        old, new, images = host.masks[self.name], guest.masks[self.name], host.images
        # Where the new region hides the old one, no pixel outside it need change.
        if (showing := (old & ~new).flatten(1).any(1)).any():
            images = torch.where(showing.view(-1, 1, 1, 1), erased(images, [old]), images)
        return batch.with_images(torch.where(new, guest.images, images))


def how_to_name(data: ImageSet) -> str:
    masks = f"a mask ({listing(data.mask_names)}), " if data.mask_names else ""
    return (
        f"Set randomise.region to {masks}top, bottom, left, right, or a box x0,y0,x1,y1 in the "
        "pixels that the model sees."
    )


def with_region(data: ImageSet, typed: str, spec: InputSpec, run: Run) -> tuple[str, Masked]:
    """The region's name, and the images that carry it under that name."""
    name = typed.strip().casefold()
    name = OBJECT if name == "mask" else name.removeprefix("mask_")
    if name in data.mask_names:
        return name, with_masks(data, name, spec, run)
    height, width = spec.shape
    box: tuple[int, ...] = {
        "top": (0, 0, width, height // 2),
        "bottom": (0, height // 2, width, height),
        "left": (0, 0, width // 2, height),
        "right": (width // 2, 0, width, height),
    }.get(name, ())
    if re.fullmatch(r"[0-9]{1,9}([ ,]+[0-9]{1,9}){3}", name):
        box = tuple(map(int, re.split("[ ,]+", name)))
        name = ",".join(map(str, box))
    if not box:
        raise InputError(f"{data.source} has no region '{typed}'. {how_to_name(data)}")
    left, top, right, bottom = box
    if not (left < right <= width and top < bottom <= height) or box == (0, 0, width, height):
        raise InputError(
            f"randomise.region={name} is not a part of an image {width} wide and {height} high. "
            "Give the top left corner and then the bottom right, and leave some of the image out."
        )

    def maker(rows: Table, spec: InputSpec) -> Tensor:
        masks = torch.zeros(rows.row_count, 1, *spec.shape, dtype=torch.bool)
        masks[..., top:bottom, left:right] = True
        return masks

    return name, Masked(data.with_mask(name, np.full(len(data), str(box)), maker))


def share_of_object(data: ImageSet, name: str, spec: InputSpec, run: Run) -> float:
    """How much of the objects' area lies in the region. Zero where no object is marked."""
    if OBJECT in data.mask_names:
        with suppress(UnmetNeedError):  # none of its masks can be used
            return _overlap(with_masks(data, OBJECT, spec, run, optional=True).data, name, spec)
    return 0.0


def _overlap(data: ImageSet, name: str, spec: InputSpec) -> float:
    inside = whole = 0
    for rows in chunks(np.arange(len(data)), _BLOCK):
        objects = data.masks(rows, spec, OBJECT)
        inside += int((objects & data.masks(rows, spec, name)).sum())
        whole += int(objects.sum())
    return inside / max(whole, 1)

"""A mark that was found in some images: pasting it on others, and taking it from its own."""

from dataclasses import dataclass, fields
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.edits.matching import Matcher, filled, grain, grown

Floats = NDArray[np.float32]

_CUE = "artefacts"


@dataclass(frozen=True)
class Mark:
    cue: ClassVar[str] = _CUE
    rgba: Floats  # [4, h, w]
    look: Floats  # [3, h, w], its detail
    weight: Floats  # [h, w], the pixels by which it is recognised
    places: NDArray[np.int64]  # [N, 2]: the top left corners at which it was seen
    fixed: bool  # it is only ever at the first of those
    threshold: float  # the likeness above which an image holds a copy

    @property
    def size(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def place(self) -> tuple[int, int] | None:
        return (int(self.places[0, 0]), int(self.places[0, 1])) if self.fixed else None

    def find(self, field: Matcher) -> tuple[Tensor, Tensor]:
        """Whether each image holds a copy, and the place of its best match."""
        look, weight = torch.from_numpy(self.look), torch.from_numpy(self.weight)
        likeness, places = field.best(look, weight, self.place)
        return likeness > self.threshold, places

    def is_like(self, other: "Mark") -> bool:
        """Whether the two are one mark, found twice."""
        sizes = np.array([self.size, other.size])
        if (sizes.max(0) > 1.5 * sizes.min(0)).any():
            return False
        one, two = (torch.from_numpy(mark.look * mark.weight)[None] for mark in (self, other))
        frame = sizes.sum(0).tolist()
        spectra = torch.fft.rfft2(one, frame) * torch.fft.rfft2(two, frame).conj()
        return bool(torch.fft.irfft2(spectra.sum(1), frame).max() > 0.8 * one.norm() * two.norm())

    def cover(self, places: Tensor, shape: tuple[int, ...]) -> Tensor:
        """[N, 1, H, W]: its outline at each of `places`."""
        masks, (height, width) = torch.zeros(len(places), 1, *shape[-2:]), self.size
        outline = torch.from_numpy(self.rgba[3] > 0)
        for mask, (top, left) in zip(masks, places.tolist(), strict=True):
            mask[:, top : top + height, left : left + width] = outline
        return masks

    def drawn_places(self, draws: Tensor) -> Tensor:
        return torch.from_numpy(self.places)[(draws.double() * len(self.places)).long()]

    def arrays(self, prefix: str) -> Arrays:
        return {prefix + f.name: np.asarray(getattr(self, f.name)) for f in fields(self)}

    @classmethod
    def read(cls, arrays: Arrays, prefix: str) -> Self:
        rgba, look, weight, places, fixed, threshold = (
            arrays[prefix + f.name] for f in fields(cls)
        )
        return cls(rgba, look, weight, places, bool(fixed), float(threshold))


@dataclass(frozen=True)
class Transplant:
    """With `donors` it is the control: the same outline and place, filled from one of those."""

    cue: ClassVar[str] = _CUE
    mark: Mark
    donors: Floats | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        where, which = quick_uniform(seeds, 2).T
        donors = None
        if self.donors is not None:
            donors = torch.from_numpy(self.donors)[(which.double() * len(self.donors)).long()]
        places = self.mark.drawn_places(where)
        return batch.with_images(_pasted(batch.images, self.mark, places, donors))


@dataclass(frozen=True)
class Erase:
    """Fills each copy of the mark from its surroundings."""

    cue: ClassVar[str] = _CUE
    mark: Mark

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        held, places = self.mark.find(Matcher(batch.images))
        return batch.with_images(_erased(batch.images, self.mark, places, held))


@dataclass(frozen=True)
class RedrawMarks:
    """For training: erases each mark, and then puts it back on a random half of all images.

    Erasing leaves a scar that would name the class as well, so every image gets one.
    """

    cue: ClassVar[str] = _CUE
    marks: tuple[Mark, ...]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, draws = batch.images, quick_uniform(seeds, 3 * len(self.marks)).split(3, 1)
        for mark, own in zip(self.marks, draws, strict=True):
            held, found = mark.find(Matcher(images))
            places = torch.where(held[:, None], found, _roaming(mark, own[:, :2], images.shape))
            images = _erased(images, mark, places, torch.ones_like(held))
            chosen = own[:, 2] < 0.5
            images[chosen] = _pasted(images[chosen], mark, places[chosen])
        return batch.with_images(images)


def _roaming(mark: Mark, draws: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Anywhere within the bounds of the places where it was seen."""
    first, last = (torch.from_numpy(x) for x in (mark.places.min(0), mark.places.max(0)))
    return first + (draws.double() * (last - first + 1)).long()


def _pasted(images: Tensor, mark: Mark, places: Tensor, donors: Tensor | None = None) -> Tensor:
    images, layer, (height, width) = images.clone(), torch.from_numpy(mark.rgba), mark.size
    layer = layer.to(images)
    for row, (top, left) in enumerate(places.tolist()):
        box = row, slice(None), slice(top, top + height), slice(left, left + width)
        images[box].lerp_(layer[:3] if donors is None else donors[box].to(images), layer[3:])
    return images


def _erased(images: Tensor, mark: Mark, places: Tensor, chosen: Tensor) -> Tensor:
    images = images.clone()
    if chosen.any():
        holes = grown(mark.cover(places[chosen], images.shape), grain(images.shape)).to(images)
        images[chosen] = filled(images[chosen], 1 - holes)
    return images

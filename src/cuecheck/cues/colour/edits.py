"""Edits of colour that leave every outline and texture in place."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.spec import Colour
from cuecheck.data.batch import Batch
from cuecheck.data.splitting import scramble
from cuecheck.edits.base import grey, quick_uniform, uniform


@dataclass(frozen=True)
class Tint:
    """Adds the same colour to every pixel."""

    cue: ClassVar[str] = "colour"
    shift: Colour

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(shifted(batch.images, torch.tensor(self.shift)))


@dataclass(frozen=True)
class Cast:
    """Adds a colour that grows with each pixel's brightness by `slope`; see `tinted`."""

    cue: ClassVar[str] = "colour"
    shift: Colour
    slope: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        shift, slope = torch.tensor(self.shift), torch.tensor(self.slope)
        return batch.with_images(tinted(batch.images, shift, slope))


@dataclass(frozen=True)
class ClassCast:
    """Gives each image the cast of the class that its attribute `TARGET` names.

    With a `control_seed`, the image is made as much lighter or darker instead.
    """

    cue: ClassVar[str] = "colour"
    TARGET: ClassVar[str] = "class of the cast"
    casts: NDArray[np.float64]  # [classes, 3]
    slopes: NDArray[np.float64]
    control_seed: int | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        targets = batch.attributes[self.TARGET].cpu().numpy()
        shifts, slopes = self.casts[targets], torch.from_numpy(self.slopes[targets])
        if self.control_seed is not None:
            lighter = scramble(batch.ids.numpy(), self.control_seed) & np.uint64(1)
            steps = np.linalg.norm(shifts, axis=1) / math.sqrt(3) * np.where(lighter, 1, -1)
            shifts = steps[:, None].repeat(3, 1)
        return batch.with_images(tinted(batch.images, torch.from_numpy(shifts), slopes))


@dataclass(frozen=True)
class Greyscale:
    cue: ClassVar[str] = "colour"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(grey(batch.images).expand(-1, 3, -1, -1))


@dataclass(frozen=True)
class TurnHue:
    """Turns colours about the grey axis, by a random angle of at least `least` degrees."""

    cue: ClassVar[str] = "colour"
    least: float = 60.0

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        degrees = self.least + (360 - 2 * self.least) * uniform(seeds)
        return batch.with_images(hue_turned(batch.images, degrees).clamp_(0, 1))


@dataclass(frozen=True)
class RandomColour:
    """Takes away an image's own cast, turns its hue, and gives it a cast of up to `strength`."""

    cue: ClassVar[str] = "colour"
    strength: float = 0.4
    hue: bool = True

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        turn, direction, size = quick_uniform(seeds, 3).T
        phases = 2 * torch.pi * (direction[:, None] + torch.arange(3) / 3)
        cast = self.strength * size[:, None] * phases.cos() * (2 / 3) ** 0.5
        images = hue_turned(batch.images, 360 * turn[:, None]) if self.hue else batch.images
        own = images.mean((2, 3))
        return batch.with_images(shifted(images, cast.to(own) - own + own.mean(1, keepdim=True)))


def shifted(images: Tensor, shifts: Tensor) -> Tensor:
    """Adds one colour to all the images, or one of [N, 3] colours to each."""
    return (images + shifts.to(images)[..., None, None]).clamp_(0, 1)


def tinted(images: Tensor, shifts: Tensor, slopes: Tensor) -> Tensor:
    """Adds `shifts` times `1 + slope * (luma - 0.5)`, as a white balance tints light pixels most.

    A pixel with no room for the tint is darkened, so that white takes it too.
    """
    strength = 1 + slopes.to(images).view(-1, 1, 1, 1) * (grey(images) - 0.5)
    images = images + shifts.to(images)[..., None, None] * strength
    return (images - (images.amax(1, keepdim=True) - 1).clamp_min(0)).clamp_(0, 1)


def hue_turned(images: Tensor, degrees: Tensor) -> Tensor:
    """Turns colours about the grey axis, by [N, 1] angles. The result may leave [0, 1]."""
    angle = degrees.deg2rad()[..., None]
    across = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    turns = angle.cos() * torch.eye(3) + angle.sin() * across + (1 - angle.cos()) / 3
    pixels = images.movedim(1, -1)
    return (pixels.flatten(1, 2) @ turns.to(pixels).mT).view(pixels.shape).movedim(-1, 1)

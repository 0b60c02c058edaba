"""Edits for training. Each redraws a cue at random, so that it says nothing of the class.

They differ from the probes' edits on purpose: training on a test's own edit teaches to the test.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cuecheck.data.batch import Batch
from cuecheck.interventions.base import Intervention, quick_uniform, seeds_from
from cuecheck.interventions.colour import hue_turned, shifted
from cuecheck.interventions.overlay import USUAL_SCALE, fitted, own_scale, pasted
from cuecheck.interventions.watermark import random_texts

_SCALES = (0.7, 0.85, 1.0, 1.2, 1.4)


def picks(draws: Tensor, count: int | Tensor) -> Tensor:
    """Whole numbers below `count`, from draws below 1."""
    return (draws.double() * count).long()


@dataclass(frozen=True)
class Together:
    """Each edit in turn, on its own random share of the images."""

    cue: ClassVar[str] = "several"
    edits: tuple[Intervention, ...]
    chances: tuple[float, ...]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        draws = quick_uniform(seeds, len(self.edits)).numpy()
        for number, (edit, chance) in enumerate(zip(self.edits, self.chances, strict=True)):
            own, rows = seeds_from(seeds.numpy(), number), np.flatnonzero(draws[:, number] < chance)
            if len(rows) == len(seeds):
                batch = edit(batch, own)
            elif len(rows):
                images = batch.images.clone()
                images[rows] = edit(batch.select(rows), own[rows]).images
                batch = batch.with_images(images)
        return batch


@dataclass(frozen=True)
class RandomWatermark:
    """Random characters in white, at a random size, opacity and height (Li et al., 2023)."""

    cue: ClassVar[str] = "watermark"
    texts: NDArray[np.uint8]  # [texts, h, W]

    @classmethod
    def drawn(cls, shape: tuple[int, int], font: Path | None = None) -> "RandomWatermark":
        return cls(random_texts(shape, font))

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        which, strength, place = quick_uniform(seeds, 3).T
        height, tall = batch.images.shape[2], self.texts.shape[1]
        texts = torch.from_numpy(self.texts)[picks(which, len(self.texts))]
        opacity = (0.1 + 0.8 * strength)[:, None, None] / 255
        rows = picks(0.1 + 0.8 * place, height)[:, None] + torch.arange(tall)
        ink = torch.zeros(len(seeds), height + tall, batch.images.shape[3])
        ink[torch.arange(len(seeds))[:, None], rows] = texts * opacity
        white = batch.images.new_ones(())
        return batch.with_images(batch.images.lerp(white, ink[:, None, :height].to(batch.images)))


@dataclass(frozen=True)
class RandomStamp:
    """The stamp once or twice, so that a second one marks no class, at random sizes and places."""

    cue: ClassVar[str] = "overlay"
    sizes: tuple[NDArray[np.float32], ...]

    @classmethod
    def of(cls, stamp: Image.Image, shape: tuple[int, int], scale: float) -> "RandomStamp":
        if scale == USUAL_SCALE and own_scale(stamp):  # it was found at that size, and at no other
            return cls((fitted(stamp, shape),))
        return cls(tuple(fitted(stamp, shape, min(scale * factor, 1)) for factor in _SCALES))

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, draws = batch.images.clone(), quick_uniform(seeds, 7).tolist()
        layers = [torch.from_numpy(rgba).to(images) for rgba in self.sizes]
        for image, (again, *rest) in zip(images, draws, strict=True):
            for size, down, across in (rest[:3], rest[3:])[: 1 + (again < 0.3)]:
                pasted(image, layers[int(size * len(layers))], down, across)
        return batch.with_images(images)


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


@dataclass(frozen=True)
class Cutout:
    """Fills a box of 2% to 33% of the image, with an aspect of 0.3 to 3.3."""

    cue: ClassVar[str] = "occlusion"
    fill: Sequence[float]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        area, aspect, down, across = quick_uniform(seeds, 4).T[..., None]
        height, width = batch.images.shape[2:]
        pixels, ratio = (0.02 + 0.31 * area) * height * width, 0.3 * 11**aspect
        inside = []
        for side, length, place in (
            (height, pixels * ratio, down),
            (width, pixels / ratio, across),
        ):
            extent = length.sqrt().clamp(max=side)
            offset = torch.arange(side) + 0.5 - place * (side - extent)
            inside.append((offset >= 0) & (offset < extent))
        box = (inside[0][:, None, :, None] & inside[1][:, None, None, :]).to(batch.images.device)
        fill = batch.images.new_tensor(self.fill)[:, None, None]
        return batch.with_images(torch.where(box, fill, batch.images))

"""Random draws, outlines, and shapes on cluttered backgrounds: a task that needs no download."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import TensorImages
from cuecheck.synthetic.benchmark import Rendered, RenderedImages, numbered

Outline = Callable[[Tensor, Tensor], Tensor]
_SOURCE = "drawn shapes"


def polygon(x: Tensor, y: Tensor, sides: int) -> Tensor:
    angles = [2 * math.pi * side / sides for side in range(sides)]
    return torch.stack([x * math.sin(a) + y * math.cos(a) for a in angles]).amax(0)


# Signed distances, below zero inside a shape whose radius is about 1.
OUTLINES: dict[str, Outline] = {
    "cross": lambda x, y: torch.maximum(
        torch.minimum(x.abs(), y.abs()) - 0.25, polygon(x, y, 4) - 1
    ),
    "disc": lambda x, y: x.hypot(y) - 0.85,
    "frame": lambda x, y: (polygon(x, y, 4) - 0.7).abs() - 0.17,
    "ring": lambda x, y: (x.hypot(y) - 0.8).abs() - 0.17,
    "square": lambda x, y: polygon(x, y, 4) - 0.75,
    "triangle": lambda x, y: polygon(x, y, 3) - 0.55,
}


class RandomStreams:
    """Random numbers from a stream for each image, so that an image is the same in any batch."""

    def __init__(self, seeds: Iterable[int]) -> None:
        self._streams = [np.random.default_rng(seed) for seed in seeds]

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        """Draws [N, channels, 1, 1] values between `low` and `high`."""
        return low + (high - low) * self._flat(channels, 1, 1)

    def clutter(self, cells: int, strength: float, shape: int | tuple[int, int]) -> Tensor:
        """Smooth colour noise, [N, 3, H, W]."""
        noise = strength * self._normal(3, cells, cells)
        smooth: Tensor = functional.interpolate(noise, size=shape, mode="bicubic")
        return smooth

    def _flat(self, *shape: int) -> Tensor:
        return torch.from_numpy(np.stack([s.random(shape, np.float32) for s in self._streams]))

    def _normal(self, *shape: int) -> Tensor:
        draws = [stream.standard_normal(shape, np.float32) for stream in self._streams]
        return torch.from_numpy(np.stack(draws))


def cover(
    outline: Outline, x: Tensor, y: Tensor, radius: Tensor, turn: Tensor, size: int
) -> Tensor:
    """How much of each pixel a shape covers, where `size` pixels span x and y from -1 to 1."""
    distance = outline(
        (x * turn.cos() + y * turn.sin()) / radius, (y * turn.cos() - x * turn.sin()) / radius
    )
    return (0.5 - distance * radius * size / 2).clamp(0, 1)  # one pixel of anti-aliasing


def hue(turns: float) -> Tensor:
    """A colour direction of length 1 with no brightness in it, [3, 1, 1]. 0 is red."""
    angles = 2 * math.pi * (turns - torch.arange(3) / 3)
    return (angles.cos() * math.sqrt(2 / 3))[:, None, None]


def pasted(images: Tensor, layer: Tensor, top: int, left: int) -> tuple[Tensor, Tensor]:
    """Lays an RGBA `layer` over the images, and returns them with the layer's mask."""
    bottom, right = images.shape[2] - layer.shape[2] - top, images.shape[3] - layer.shape[3] - left
    layer = functional.pad(layer, (left, right, top, bottom))
    return images.lerp(layer[:, :3], layer[:, 3:]), layer[:, 3:] >= 0.5


def rgba(colour: Tensor, alpha: Tensor) -> Tensor:
    return torch.cat([colour.clamp(0, 1).expand(-1, 3, *alpha.shape[2:]), alpha], 1)


CLASS_NAMES = tuple(OUTLINES)


class _SharedStream(RandomStreams):
    """One stream for a whole batch."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self._count, self._generator = count, generator

    def _flat(self, *shape: int) -> Tensor:
        return torch.rand(self._count, *shape, generator=self._generator)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(self._count, *shape, generator=self._generator)


def draw_shapes(per_class: int, seed: int, size: int = 32) -> TensorImages:
    """Draws shapes of random place, size, turn and colour, so only the outline tells the class."""
    streams = _SharedStream(per_class, torch.Generator().manual_seed(seed))
    drawn = [_draw(outline, streams, size) for outline in OUTLINES.values()]
    images, masks = (torch.cat(part) for part in zip(*drawn, strict=True))
    labels = torch.arange(len(OUTLINES)).repeat_interleave(per_class)
    return TensorImages(images, labels, CLASS_NAMES, source=_SOURCE, masks={OBJECT: masks})


def shapes_on_demand(count: int, seed: int, size: int = 32) -> RenderedImages:
    """Makes the same task as `draw_shapes`, but draws each image only when it is read."""

    def render(rows: Table) -> Rendered:
        images = torch.empty(rows.row_count, 3, size, size)
        masks = torch.empty(rows.row_count, 1, size, size, dtype=torch.bool)
        for label, outline in enumerate(OUTLINES.values()):
            if len(own := np.flatnonzero(rows["label"] == label)):
                images[own], masks[own] = _draw(
                    outline, RandomStreams(rows["seed"][own].tolist()), size
                )
        return images, {OBJECT: masks}

    table = numbered(np.sort(np.arange(count) % len(OUTLINES)), seed)
    return RenderedImages(_SOURCE, CLASS_NAMES, table, (size, size), render, masks=[OBJECT])


def _draw(outline: Outline, streams: RandomStreams, size: int) -> tuple[Tensor, Tensor]:
    axis = torch.linspace(-1, 1, size)
    x, y = axis - streams.uniform(-0.3, 0.3), axis[:, None] - streams.uniform(-0.3, 0.3)
    inside = cover(outline, x, y, streams.uniform(0.4, 0.65), streams.uniform(0, 2 * math.pi), size)
    contrast = streams.uniform(0.15, 0.4, 3) * streams.uniform(-1, 1).sign()
    images = streams.uniform(0.35, 0.65, 3) - contrast / 2 + inside * contrast
    for cells, strength in ((4, 0.07), (10, 0.03), (size, 0.02)):
        images = images + streams.clutter(cells, strength, size)
    return images.clamp(0, 1), inside >= 0.5

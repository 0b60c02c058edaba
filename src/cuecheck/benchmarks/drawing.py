"""Random draws and outlines that the drawn benchmarks share."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Outline = Callable[[Tensor, Tensor], Tensor]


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


class Dice:
    """A stream for each image, so that an image is the same in any batch."""

    def __init__(self, seeds: Iterable[int]) -> None:
        self._streams = [np.random.default_rng(seed) for seed in seeds]

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        """[N, channels, 1, 1]."""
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
    """`images` under an RGBA `layer`, and the layer's mask at the images' size."""
    bottom, right = images.shape[2] - layer.shape[2] - top, images.shape[3] - layer.shape[3] - left
    layer = functional.pad(layer, (left, right, top, bottom))
    return images.lerp(layer[:, :3], layer[:, 3:]), layer[:, 3:] >= 0.5


def rgba(colour: Tensor, alpha: Tensor) -> Tensor:
    return torch.cat([colour.clamp(0, 1).expand(-1, 3, *alpha.shape[2:]), alpha], 1)

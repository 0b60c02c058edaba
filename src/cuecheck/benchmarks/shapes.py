"""Drawn shapes on cluttered backgrounds: a task that needs no download."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.data.imageset import TensorImages


def _polygon(x: Tensor, y: Tensor, sides: int) -> Tensor:
    angles = [2 * math.pi * side / sides for side in range(sides)]
    return torch.stack([x * math.sin(a) + y * math.cos(a) for a in angles]).amax(0)


# Signed distances, below zero inside a shape whose radius is about 1.
_SHAPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross": lambda x, y: torch.maximum(
        torch.minimum(x.abs(), y.abs()) - 0.25, _polygon(x, y, 4) - 1
    ),
    "disc": lambda x, y: x.hypot(y) - 0.85,
    "frame": lambda x, y: (_polygon(x, y, 4) - 0.7).abs() - 0.17,
    "ring": lambda x, y: (x.hypot(y) - 0.8).abs() - 0.17,
    "square": lambda x, y: _polygon(x, y, 4) - 0.75,
    "triangle": lambda x, y: _polygon(x, y, 3) - 0.55,
}
CLASS_NAMES = tuple(_SHAPES)


def draw_shapes(per_class: int, seed: int, size: int = 32) -> TensorImages:
    """Place, size, turn and colour are random, so only the outline tells the class."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.cat([_draw(shape, per_class, size, generator) for shape in _SHAPES.values()])
    labels = torch.arange(len(_SHAPES)).repeat_interleave(per_class)
    return TensorImages(images, labels, CLASS_NAMES, source="drawn shapes")


def _draw(
    shape: Callable[[Tensor, Tensor], Tensor], count: int, size: int, generator: torch.Generator
) -> Tensor:
    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1, generator=generator)

    def clutter(cells: int, strength: float) -> Tensor:
        noise = strength * torch.randn(count, 3, cells, cells, generator=generator)
        smooth: Tensor = functional.interpolate(noise, size=size, mode="bicubic")
        return smooth

    axis = torch.linspace(-1, 1, size)
    x, y = axis - uniform(-0.3, 0.3), axis[:, None] - uniform(-0.3, 0.3)
    radius, turn = uniform(0.4, 0.65), uniform(0, 2 * math.pi)
    distance = shape(
        (x * turn.cos() + y * turn.sin()) / radius, (y * turn.cos() - x * turn.sin()) / radius
    )
    inside = (0.5 - distance * radius * size / 2).clamp(0, 1)  # one pixel of anti-aliasing
    contrast = uniform(0.15, 0.4, 3) * uniform(-1, 1).sign()
    ground = uniform(0.35, 0.65, 3) - contrast / 2
    images = ground + inside * contrast + clutter(4, 0.07) + clutter(10, 0.03) + clutter(size, 0.02)
    return images.clamp(0, 1)

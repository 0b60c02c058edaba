"""Drawn shapes on cluttered backgrounds: a task that needs no download."""

import math

import numpy as np
import torch
from torch import Tensor

from cuecheck.benchmarks.drawing import OUTLINES, Dice, Outline, cover
from cuecheck.benchmarks.made import MadeImages, Rendered, numbered
from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import TensorImages

CLASS_NAMES = tuple(OUTLINES)
_SOURCE = "drawn shapes"


class _SharedDice(Dice):
    """One stream for a whole batch."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self._count, self._generator = count, generator

    def _flat(self, *shape: int) -> Tensor:
        return torch.rand(self._count, *shape, generator=self._generator)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(self._count, *shape, generator=self._generator)


def draw_shapes(per_class: int, seed: int, size: int = 32) -> TensorImages:
    """Place, size, turn and colour are random, so only the outline tells the class."""
    dice = _SharedDice(per_class, torch.Generator().manual_seed(seed))
    drawn = [_draw(outline, dice, size) for outline in OUTLINES.values()]
    images, masks = (torch.cat(part) for part in zip(*drawn, strict=True))
    labels = torch.arange(len(OUTLINES)).repeat_interleave(per_class)
    return TensorImages(images, labels, CLASS_NAMES, source=_SOURCE, masks={OBJECT: masks})


def shapes_on_demand(count: int, seed: int, size: int = 32) -> MadeImages:
    """The same task, drawn as it is read, so that it may be larger than memory."""

    def render(rows: Table) -> Rendered:
        images = torch.empty(rows.row_count, 3, size, size)
        masks = torch.empty(rows.row_count, 1, size, size, dtype=torch.bool)
        for label, outline in enumerate(OUTLINES.values()):
            if len(own := np.flatnonzero(rows["label"] == label)):
                images[own], masks[own] = _draw(outline, Dice(rows["seed"][own].tolist()), size)
        return images, {OBJECT: masks}

    table = numbered(np.sort(np.arange(count) % len(OUTLINES)), seed)
    return MadeImages(_SOURCE, CLASS_NAMES, table, (size, size), render, masks=[OBJECT])


def _draw(outline: Outline, dice: Dice, size: int) -> tuple[Tensor, Tensor]:
    axis = torch.linspace(-1, 1, size)
    x, y = axis - dice.uniform(-0.3, 0.3), axis[:, None] - dice.uniform(-0.3, 0.3)
    inside = cover(outline, x, y, dice.uniform(0.4, 0.65), dice.uniform(0, 2 * math.pi), size)
    contrast = dice.uniform(0.15, 0.4, 3) * dice.uniform(-1, 1).sign()
    images = dice.uniform(0.35, 0.65, 3) - contrast / 2 + inside * contrast
    for cells, strength in ((4, 0.07), (10, 0.03), (size, 0.02)):
        images = images + dice.clutter(cells, strength, size)
    return images.clamp(0, 1), inside >= 0.5

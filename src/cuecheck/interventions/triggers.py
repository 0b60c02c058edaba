"""Backdoor triggers (Gu et al., 2017), each with a decoy that is as strong.

A convolutional network finds a trigger wherever it is, so a decoy differs in looks, not in place.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import Batch
from cuecheck.interventions.base import quick_uniform

Kind = Literal["pixel", "pattern", "blend"]

OPACITIES: dict[Kind, float] = {"pixel": 1.0, "pattern": 1.0, "blend": 0.1}

_GRID = 32  # cells along a side, so that a trigger looks the same at any size
_CHECKS = ((1, 0, 1), (0, 1, 0), (1, 0, 1))
_WEDGE = ((0, 0, 0), (0, 1, 1), (1, 1, 1))  # as many white cells, with no alternation


@dataclass(frozen=True)
class Trigger:
    """The same mark on every image, whatever the seed: a model must be able to learn it."""

    cue: ClassVar[str] = "backdoor"
    kind: Kind
    opacity: float
    decoy: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images.clone()
        height, width = images.shape[2:]
        if self.kind == "blend":
            return batch.with_images(
                images.lerp_(self._noise(height, width).to(images), self.opacity)
            )
        cell = max(round(min(height, width) / _GRID), 1)
        mark = self._mark(cell).to(images)
        near, far = -cell - mark.shape[-1], -cell  # a cell away from the bottom right corner
        images[..., near:far, near:far].lerp_(mark, self.opacity)
        return batch.with_images(images)

    def _mark(self, cell: int) -> Tensor:
        if self.kind == "pixel":  # white would vanish on a white ground, and black on a black one
            return torch.tensor([0, 0, 1] if self.decoy else [1, 0, 0])[:, None, None]
        cells = torch.tensor(_WEDGE if self.decoy else _CHECKS)
        return cells.repeat_interleave(cell, 0).repeat_interleave(cell, 1)

    def _noise(self, height: int, width: int) -> Tensor:
        draws = quick_uniform(torch.tensor([int(self.decoy)]), 3 * _GRID**2)
        return functional.interpolate(draws.view(1, 3, _GRID, _GRID), (height, width))

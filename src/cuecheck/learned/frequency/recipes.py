"""How boldly a search moves away from its starting scores.

A large image's mask holds a thousand pairs or more, against a few dozen search images. Moving
boldly there fits those images and loses to a low-pass filter on any others. So such masks move
gently, mostly by direction, on randomly cropped views. Cores always move boldly on the images
as they are, because cropping shifts the very frequencies that a shortcut sits on.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.learned.frequency.grid import FrequencyGrid
from cuecheck.learned.frequency.task import Goal

SMALL_IMAGE = 64 * 64


@dataclass(frozen=True)
class Level:
    """Groups of pairs that share one learned logit."""

    group: Tensor  # [P]
    count: int
    pace: float = 1.0  # relative to the recipe's rate


@dataclass(frozen=True)
class Recipe:
    gentle: bool
    rate: float  # Adam's, for a search of 60 steps
    betas: tuple[float, float]
    temperatures: tuple[float, float]  # of the soft mask, first and last
    noise: float  # the surrogate's perturbations
    stride: float  # the surrogate's steps

    def levels(self, grid: FrequencyGrid) -> list[Level]:
        """The paper's grids, and single pairs."""
        sizes = sorted({*grid.stages, min(grid.shape)})
        if not self.gentle:
            return [Level(*grid.patches(cells)) for cells in sizes]
        directions = [Level(*grid.sectors(4)), Level(*grid.sectors(9)), Level(*grid.axes())]
        return directions + [Level(*grid.patches(cells), pace=0.3) for cells in sizes[2:]]

    def coverage_at(self, goal: Goal, progress: float) -> float:
        """A bold search starts wide, and narrows to the goal over its first 60%."""
        start = goal.coverage if self.gentle else max(0.83 * goal.coverage**0.5, goal.coverage)
        return float(start * (goal.coverage / start) ** min(progress / 0.6, 1))

    def temperature_at(self, progress: float) -> float:
        first, last = self.temperatures
        return float(first * (last / first) ** progress)


BOLD = Recipe(False, rate=0.05, betas=(0.7, 0.99), temperatures=(1, 0.1), noise=0.3, stride=0.15)
# The paper's objective has one term, so its gradients agree enough for long, quick strides.
BRISK = replace(BOLD, rate=0.13, betas=(0.3, 0.8), temperatures=(2, 0.2))
GENTLE = Recipe(
    True, rate=0.012, betas=(0.9, 0.999), temperatures=(0.1, 0.025), noise=0.08, stride=0.015
)


def recipe_for(grid: FrequencyGrid, goal: Goal) -> Recipe:
    large = grid.shape[0] * grid.shape[1] > SMALL_IMAGE
    if large and not (goal.necessary or goal.wrong_label):
        return GENTLE
    return BOLD if goal.spare_others else BRISK


def random_views(images: Tensor, generator: torch.Generator) -> Tensor:
    """Crops of 45% to 100% of the area, at the full size, half of them mirrored."""
    area, aspect, across, down, mirror = torch.rand(5, len(images), generator=generator)
    side, stretch = (0.45 + 0.55 * area).sqrt(), (4 / 3) ** (aspect - 0.5)
    width, height = (side * stretch).clamp_max(1), (side / stretch).clamp_max(1)
    affine = torch.zeros(len(images), 2, 3)
    affine[:, 0, 0], affine[:, 0, 2] = (
        torch.where(mirror < 0.5, -width, width),
        (2 * across - 1) * (1 - width),
    )
    affine[:, 1, 1], affine[:, 1, 2] = height, (2 * down - 1) * (1 - height)
    places = functional.affine_grid(
        affine.to(images.device), list(images.shape), align_corners=False
    )
    return functional.grid_sample(images, places, padding_mode="border", align_corners=False)

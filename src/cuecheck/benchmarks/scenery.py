"""The drawn layers of `two-cues`. `urban` is bool [N, 1, 1, 1]; the other kind is country.

The object is the hardest layer to read, and the two cues are about as easy as each other.
That balance is what makes plain training lean on both, so measure again after any change.
"""

import math

import torch
from torch import Tensor

from cuecheck.benchmarks.drawing import OUTLINES, Dice, cover, polygon, rgba

KINDS = ("country", "urban")


def draw_objects(urban: Tensor, dice: Dice, side: int) -> Tensor:
    """Squares in town and discs in the country, with corners that vary in sharpness."""
    axis = torch.linspace(-1, 1, side)
    x, y = axis - dice.uniform(-0.12, 0.12), axis[:, None] - dice.uniform(-0.12, 0.12)
    roundness = dice.uniform(0, 0.45)
    roundness = torch.where(urban, roundness, 1 - roundness)

    def outline(x: Tensor, y: Tensor) -> Tensor:
        return (polygon(x, y, 4) - 0.8).lerp(x.hypot(y) - 0.9, roundness)

    alpha = cover(outline, x, y, dice.uniform(0.7, 0.9), dice.uniform(-0.5, 0.5), side)
    colour = 0.5 + dice.uniform(0.2, 0.45, 3) * dice.uniform(-1, 1).sign()
    return rgba(colour + dice.clutter(8, 0.05, side), alpha)


def draw_backgrounds(urban: Tensor, dice: Dice, side: int) -> Tensor:
    """Bluish upright bars in town, and greenish level furrows in the country."""
    axis = torch.linspace(0, 1, side)
    slant = dice.uniform(-0.2, 0.2)
    along = torch.where(urban, axis + slant * axis[:, None], axis[:, None] + slant * axis)
    waves = torch.cos(2 * math.pi * (dice.uniform(3, 6) * along + dice.uniform(0, 1)))
    cast = torch.tensor([0.0, -1.0, 1.0])[:, None, None] * torch.where(urban, 0.04, -0.04)
    ground = dice.uniform(0.42, 0.58, 3) + cast + 0.08 * waves
    return (ground + dice.clutter(4, 0.05, side) + dice.clutter(32, 0.02, side)).clamp(0, 1)


def draw_co_objects(urban: Tensor, dice: Dice, side: int) -> Tensor:
    """A red cross in town, and a yellow triangle in the country."""
    axis = torch.linspace(-1, 1, side)
    radius, turn = dice.uniform(0.95, 1.1), dice.uniform(-0.3, 0.3)
    cross, triangle = (
        cover(OUTLINES[name], axis, axis[:, None], radius, turn, side)
        for name in ("cross", "triangle")
    )
    red, yellow = torch.tensor([[0.9, 0.1, 0.1], [0.95, 0.85, 0.1]])[..., None, None]
    colour = torch.where(urban, red, yellow) + dice.uniform(-0.1, 0.1, 3)
    return rgba(colour, torch.where(urban, cross, triangle))

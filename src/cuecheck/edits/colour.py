"""Edits of colour that leave every outline and texture in place."""

import math

import torch
from torch import Tensor

LUMA = (0.299, 0.587, 0.114)


def grey(images: Tensor) -> Tensor:
    """[N, 1, H, W]."""
    return (images.movedim(1, -1) @ images.new_tensor(LUMA))[:, None]


def shifted(images: Tensor, shifts: Tensor) -> Tensor:
    """Add one colour to all images, or [N, 3] colours to one each."""
    return (images + shifts.to(images)[..., None, None]).clamp_(0, 1)


def tinted(images: Tensor, shifts: Tensor, slopes: Tensor) -> Tensor:
    """As `shifted`, times `1 + slope * (luma - 0.5)`, as a white balance tints light pixels most.

    A pixel with no room for the tint is darkened, so that white takes it too.
    """
    strength = 1 + slopes.to(images).view(-1, 1, 1, 1) * (grey(images) - 0.5)
    images = images + shifts.to(images)[..., None, None] * strength
    return (images - (images.amax(1, keepdim=True) - 1).clamp_min(0)).clamp_(0, 1)


def hue_turned(images: Tensor, degrees: Tensor) -> Tensor:
    """About the grey axis, by [N, 1] angles. The result may leave [0, 1]."""
    angle = degrees.deg2rad()[..., None]
    across = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    turns = angle.cos() * torch.eye(3) + angle.sin() * across + (1 - angle.cos()) / 3
    pixels = images.movedim(1, -1)
    return (pixels.flatten(1, 2) @ turns.to(pixels).mT).view(pixels.shape).movedim(-1, 1)

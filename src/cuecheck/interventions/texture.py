"""Edits that keep texture without shape, or shape without texture."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import OBJECT, Batch
from cuecheck.interventions.base import generators
from cuecheck.interventions.colour import grey


@dataclass(frozen=True)
class ShufflePatches:
    """Cut into `grid` × `grid` patches and put them in another order.

    Where the grid does not divide a side, the last few rows or columns stay in place.
    """

    cue: ClassVar[str] = "texture"
    grid: int

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        count, grid = len(batch.images), self.grid
        tall, wide = (side // grid for side in batch.images.shape[2:])
        pixels = batch.images.movedim(1, -1).clone()
        area = pixels[:, : tall * grid, : wide * grid]
        patches = area.reshape(count, grid, tall, grid, wide, 3).transpose(2, 3).flatten(1, 2)
        orders = torch.from_numpy(np.stack([self._order(draw) for draw in generators(seeds)]))
        moved = patches[torch.arange(count)[:, None], orders].unflatten(1, (grid, grid))
        area.copy_(moved.transpose(2, 3).reshape(area.shape))
        return batch.with_images(pixels.movedim(-1, 1))

    def _order(self, draw: np.random.Generator) -> np.ndarray:
        same = np.arange(self.grid**2)
        while (order := draw.permutation(same)).tolist() == same.tolist():
            pass
        return order


@dataclass(frozen=True)
class ShufflePixels:
    """Leaves each image's colours, and nothing else."""

    cue: ClassVar[str] = "texture"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        pixels = batch.images.movedim(1, -1)
        flat = pixels.flatten(1, 2)
        moved = [
            image.index_select(0, torch.from_numpy(draw.permutation(len(image))).to(image.device))
            for image, draw in zip(flat, generators(seeds), strict=True)
        ]
        return batch.with_images(torch.stack(moved).view(pixels.shape).movedim(-1, 1))


@dataclass(frozen=True)
class Silhouette:
    cue: ClassVar[str] = "texture"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(_black_on_white(batch.masks[OBJECT]))


@dataclass(frozen=True)
class Edges:
    cue: ClassVar[str] = "texture"
    sigma: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(_black_on_white(canny(grey(batch.images), self.sigma)))


def _black_on_white(marked: Tensor) -> Tensor:
    return (~marked).float().expand(-1, 3, -1, -1)


def canny(images: Tensor, sigma: float, low: float = 0.1, high: float = 0.2) -> Tensor:
    """Boolean edges of grey [N, 1, H, W] images. The thresholds are on Sobel's raw magnitude."""
    padded = functional.pad(_blurred(images, sigma), (1, 1, 1, 1), mode="replicate")
    across = padded[..., 2:] - padded[..., :-2]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = padded[..., 2:, :] - padded[..., :-2, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    strength = across.square() + down.square()
    weak = _ridges(strength, across, down) & (strength > low**2)
    strong = weak & (strength > high**2)
    within_an_image = np.zeros((3, 3, 3), dtype=bool)
    within_an_image[1] = True
    pieces, count = ndimage.label(weak[:, 0].cpu().numpy(), within_an_image)
    anchored = np.zeros(count + 1, dtype=bool)
    anchored[pieces[strong[:, 0].cpu().numpy()]] = True
    return torch.from_numpy(anchored[pieces])[:, None].to(images.device)


def _ridges(strength: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Where `strength` peaks along the gradient, taken to the nearest 45 degrees."""
    height, width = strength.shape[2:]
    padded = functional.pad(strength, (1, 1, 1, 1))

    def peaks(dy: int, dx: int) -> Tensor:
        ahead = padded[..., 1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width]
        behind = padded[..., 1 - dy : 1 - dy + height, 1 - dx : 1 - dx + width]
        return (strength > ahead) & (strength >= behind)

    steep, flat = down.abs(), across.abs()
    level, upright = steep < 0.4142 * flat, flat < 0.4142 * steep
    slanted, falling = ~(level | upright), across * down > 0
    diagonal = (falling & peaks(1, 1)) | (~falling & peaks(1, -1))
    return (level & peaks(0, 1)) | (upright & peaks(1, 0)) | (slanted & diagonal)


def _blurred(images: Tensor, sigma: float) -> Tensor:
    def matrix(side: int) -> Tensor:
        places = torch.arange(side).to(images)
        distance = (places[:, None] - places).abs() / sigma
        weights = (-0.5 * distance.clamp(max=5).square()).exp() * (distance <= 4)
        return weights / weights.sum(1, keepdim=True)

    return matrix(images.shape[2]) @ images @ matrix(images.shape[3]).T

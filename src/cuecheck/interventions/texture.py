"""Edits that keep texture without shape, or shape without texture."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from cuecheck.data.batch import OBJECT, Batch
from cuecheck.interventions.base import generators
from cuecheck.interventions.colour import grey
from cuecheck.interventions.edges import canny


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

"""Edits that keep texture without shape, or shape without texture, and Canny's edges."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import OBJECT, Batch
from cuecheck.edits.base import generators, grey

_BAND = 32
_CACHED_PIXELS = 210_000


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
    """Shuffles single pixels, which leaves an image's colours and nothing else."""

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
    """Draws the object's mask in black on white."""

    cue: ClassVar[str] = "texture"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(_black_on_white(batch.masks[OBJECT]))


@dataclass(frozen=True)
class Edges:
    """Draws Canny's edges in black on white."""

    cue: ClassVar[str] = "texture"
    sigma: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(_black_on_white(canny(grey(batch.images), self.sigma)))


def _black_on_white(marked: Tensor) -> Tensor:
    return (~marked).float().expand(-1, 3, -1, -1)


def _parts(images: Tensor) -> tuple[Tensor, ...]:
    """Splits a batch on the CPU into parts whose many maps stay in the processor's cache."""
    return images.split(max(_CACHED_PIXELS // images[0].numel(), 1)) if images.is_cpu else (images,)


def canny(images: Tensor, sigma: float, low: float = 0.1, high: float = 0.2) -> Tensor:
    """Finds edges by Canny's method. The thresholds are on Sobel's raw magnitude."""
    weak, strong = [], []
    for part in _parts(blurred(images, sigma)):
        across, down = sobel(part)
        strength = across.square() + down.square()
        weak.append(_nearest_ridges(strength, across, down) & (strength > low**2))
        if high > low:
            strong.append(weak[-1] & (strength > high**2))
    return hysteresis(torch.cat(weak), torch.cat(strong)) if strong else torch.cat(weak)


def blurred(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian that is cut at four deviations, and weighs only what lies inside the image."""
    reach = math.ceil(4 * sigma)

    def bands(side: int) -> Iterator[tuple[Tensor, slice]]:
        """The blur's matrix without most of its zeros, and the inputs of each block."""
        places = torch.arange(side).to(images)
        for first in range(0, side, _BAND):
            near = slice(max(first - reach, 0), first + _BAND + reach)
            distance = (places[first : first + _BAND, None] - places[near]).abs() / sigma
            weights = (-0.5 * distance.clamp(max=5).square()).exp() * (distance <= 4)
            yield weights / weights.sum(1, keepdim=True), near

    for _ in range(2):  # down and then across; each product is transposed as it is written
        images = torch.cat(
            [images[:, :, near].mT @ block.T for block, near in bands(images.shape[2])], 3
        )
    return images


def sobel(images: Tensor) -> tuple[Tensor, Tensor]:
    """The unnormalised slopes across and down."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    across = padded[..., 2:] - padded[..., :-2]
    across = across[..., :-2, :].add(across[..., 1:-1, :], alpha=2) + across[..., 2:, :]
    down = padded[..., 2:, :] - padded[..., :-2, :]
    return across, down[..., :-2].add(down[..., 1:-1], alpha=2) + down[..., 2:]


def neighbours(values: Tensor) -> Callable[[int, int], Tensor]:
    """Each pixel's neighbour at (dy, dx), and 0 outside."""
    height, width = values.shape[2:]
    padded = functional.pad(values, (1, 1, 1, 1))
    return lambda dy, dx: padded[..., 1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width]


def _nearest_ridges(strength: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Where `strength` peaks along the gradient, taken to the nearest 45 degrees."""
    at = neighbours(strength)

    def peaks(dy: int, dx: int) -> Tensor:
        return (strength > at(dy, dx)) & (strength >= at(-dy, -dx))

    steep, flat = down.abs(), across.abs()
    level, upright = steep < 0.4142 * flat, flat < 0.4142 * steep
    slanted, falling = ~(level | upright), across * down > 0
    diagonal = (falling & peaks(1, 1)) | (~falling & peaks(1, -1))
    return (level & peaks(0, 1)) | (upright & peaks(1, 0)) | (slanted & diagonal)


def hysteresis(weak: Tensor, strong: Tensor) -> Tensor:
    """The `weak` pixels that a chain of such, corners included, joins to a `strong` one."""
    padded = functional.pad(weak & ~strong, (1, 1, 1, 1))  # so that no chain leaves its image
    waiting, row = padded.flatten(), padded.shape[3]
    steps = torch.tensor([-row - 1, -row, -row + 1, -1, 1, row - 1, row, row + 1]).to(weak.device)
    reached = functional.pad(strong, (1, 1, 1, 1)).flatten().nonzero()[:, 0]
    while len(reached):  # only the newly reached pixels cost anything
        around = (reached[:, None] + steps).flatten()
        reached = around[waiting[around]].unique()
        waiting[reached] = False
    return weak & ~waiting.view(padded.shape)[..., 1:-1, 1:-1]

"""Edits that keep texture without shape, or shape without texture, and their edge maps."""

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

_RADIUS = 3  # within which a patch is compared with others
# One of each opposite pair of neighbours, since the two have the same distance.
_HALF_DISC = [
    (dy, dx)
    for dy in range(_RADIUS + 1)
    for dx in range(-_RADIUS, _RADIUS + 1)
    if (dy, dx) > (0, 0) and dy**2 + dx**2 <= _RADIUS**2
]
_FLAT = 1e-10  # a mean squared distance that is only rounding
_BAND = 32
_CACHED_PIXELS = 210_000

Thinning = Callable[[Tensor, Tensor, Tensor], Tensor]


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


def edge_map(images: Tensor, floor: float = 0.3, informative: bool = True) -> Tensor:
    """The mean of Robust Canny's map and self-information's, or the former alone.

    A sum clipped to 1 would lose Canny's lines wherever they cross an informative area.
    """
    lines = robust_canny(images, floor).view(torch.uint8)  # which converts faster than bool
    if not informative:
        return lines.to(images.dtype)
    areas = torch.cat([informative_pixels(part) for part in _parts(images)]).view(torch.uint8)
    return (lines + areas).to(images.dtype).div_(2)


def _parts(images: Tensor) -> tuple[Tensor, ...]:
    """Splits a batch on the CPU into parts whose many maps stay in the processor's cache."""
    return images.split(max(_CACHED_PIXELS // images[0].numel(), 1)) if images.is_cpu else (images,)


def canny(images: Tensor, sigma: float, low: float = 0.1, high: float = 0.2) -> Tensor:
    """Finds edges by Canny's method. The thresholds are on Sobel's raw magnitude."""
    return _traced(images, sigma, low, high, _nearest_ridges)


def robust_canny(images: Tensor, floor: float = 0.3, low: float = 0.2, high: float = 0.3) -> Tensor:
    """Canny that first zeroes magnitudes up to `floor` (Sun et al., 2021).

    A zeroed pixel could outrank no survivor, so the floor only raises the thresholds.
    """
    return _traced(images, 1.0, max(low, floor), max(high, floor), _interpolated_ridges)


def _traced(images: Tensor, sigma: float, low: float, high: float, thin: Thinning) -> Tensor:
    weak, strong = [], []
    for part in _parts(blurred(images, sigma)):
        across, down = sobel(part)
        strength = across.square() + down.square()
        weak.append(thin(strength, across, down) & (strength > low**2))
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


def _neighbours(values: Tensor) -> Callable[[int, int], Tensor]:
    """Each pixel's neighbour at (dy, dx), and 0 outside."""
    height, width = values.shape[2:]
    padded = functional.pad(values, (1, 1, 1, 1))
    return lambda dy, dx: padded[..., 1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width]


def _nearest_ridges(strength: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Where `strength` peaks along the gradient, taken to the nearest 45 degrees."""
    at = _neighbours(strength)

    def peaks(dy: int, dx: int) -> Tensor:
        return (strength > at(dy, dx)) & (strength >= at(-dy, -dx))

    steep, flat = down.abs(), across.abs()
    level, upright = steep < 0.4142 * flat, flat < 0.4142 * steep
    slanted, falling = ~(level | upright), across * down > 0
    diagonal = (falling & peaks(1, 1)) | (~falling & peaks(1, -1))
    return (level & peaks(0, 1)) | (upright & peaks(1, 0)) | (slanted & diagonal)


def _interpolated_ridges(strength: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Marks where `strength` peaks along the gradient, interpolating between neighbours."""
    magnitude = strength.sqrt()
    at = _neighbours(magnitude)
    steep, flat = down.abs(), across.abs()
    falling = (across * down).sign_().clamp_(min=0)
    # Weights in place of branches: one of the first two is always 0.
    diagonal = torch.minimum(steep, flat)
    level, upright = flat.sub_(diagonal), steep.sub_(diagonal)

    def rival(side: int) -> Tensor:
        mixed = (level * at(0, side)).addcmul_(upright, at(-side, 0).lerp(at(side, 0), falling))
        return mixed.addcmul_(diagonal, at(-side, side).lerp(at(side, side), falling))

    peaks = torch.maximum(rival(1), rival(-1)) <= magnitude * (level + upright + diagonal)
    return functional.pad(peaks[..., 1:-1, 1:-1], (1, 1, 1, 1))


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


def informative_pixels(images: Tensor) -> Tensor:
    """Where self-information is above its image's mean. A flat image has no such pixel."""
    information = self_information(images)
    return information > information.mean((2, 3), keepdim=True) + 1e-6


def self_information(images: Tensor) -> Tensor:
    """−log mean exp(−d/2) over each pixel's neighbours within 3, after Shi et al. (2020).

    d is the squared distance between two 3×3 patches, over its mean in the image, where each
    pair counts once, for the patch that comes first.
    """
    count, _, height, width = images.shape
    margin = _RADIUS + 1
    padded = functional.pad(images, (margin,) * 4, mode="replicate").flatten(1)
    # In an image laid out as one line, a neighbour is a fixed step away and every slice is dense.
    row = width + 2 * margin
    first, span = margin * row + margin, (height - 1) * row + width
    steps = [dy * row + dx for dy, dx in _HALF_DISC]

    def as_image(line: Tensor) -> Tensor:
        return line.as_strided((count, 1, height, width), (line.stride(0), 0, row, 1))

    distances, sums = [], padded.new_zeros(count, 1)
    for step in steps:  # from each patch to the one a step on, starting a step before the first
        start, stop = first - step - row - 1, first + span + row + 1
        gaps = functional.mse_loss(
            padded[:, start:stop], padded[:, start + step : stop + step], reduction="none"
        )
        rows = (gaps[:, :-2] + gaps[:, 1:-1]).add_(gaps[:, 2:])
        patches = (rows[:, : -2 * row] + rows[:, row:-row]).add_(rows[:, 2 * row :])
        distances.append(patches)
        sums += as_image(patches[:, step:]).sum((2, 3))
    usual = sums / (len(steps) * height * width)
    scale, total = -0.5 / math.log(2) / usual.clamp(min=_FLAT), padded.new_zeros(count, span)
    for step, patches in zip(steps, distances, strict=True):
        alike = patches.mul_(scale).exp2_()  # twice as quick as exp
        total.add_(alike[:, :span]).add_(alike[:, step:])
    return as_image(total).div(2 * len(steps)).log_().neg_()

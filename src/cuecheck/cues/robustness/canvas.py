"""What all corruptions share: their severities, their working size and draws, and filters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional

Severities = Mapping[str, Sequence[tuple[float, ...]]]

IMAGENET_SIDE = 224
CIFAR_SIDE = 32
LARGEST_SMALL_SIDE = 64

WORDS = 2**16


def _each(*values: float) -> list[tuple[float, ...]]:
    return [(value,) for value in values]


IMAGENET: Severities = {
    "gaussian_noise": _each(0.08, 0.12, 0.18, 0.26, 0.38),
    "shot_noise": _each(60, 25, 12, 5, 3),
    "impulse_noise": _each(0.03, 0.06, 0.09, 0.17, 0.27),
    "defocus_blur": [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    "glass_blur": [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    "motion_blur": [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    "zoom_blur": [(0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11)],
    "snow": [
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ],
    "frost": [(1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)],
    "fog": [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    "brightness": _each(0.1, 0.2, 0.3, 0.4, 0.5),
    "contrast": _each(0.4, 0.3, 0.2, 0.1, 0.05),
    # The form in imagecorruptions, which has no affine part and worsens at every step.
    "elastic_transform": [(alpha, 2.24, 0) for alpha in (14, 18.2, 23.8, 28, 33.6)],
    "pixelate": _each(0.6, 0.5, 0.4, 0.3, 0.25),
    "jpeg_compression": _each(25, 18, 15, 10, 7),
    "speckle_noise": _each(0.15, 0.2, 0.35, 0.45, 0.6),
    "gaussian_blur": _each(1, 2, 3, 4, 6),
    "spatter": [
        (0.65, 0.3, 4, 0.69, 0.6, 0),
        (0.65, 0.3, 3, 0.68, 0.6, 0),
        (0.65, 0.3, 2, 0.68, 0.5, 0),
        (0.65, 0.3, 1, 0.65, 0, 1.5),
        (0.67, 0.4, 1, 0.65, 0, 1.5),
    ],
    "saturate": [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
}

CIFAR: Severities = {
    "gaussian_noise": _each(0.04, 0.06, 0.08, 0.09, 0.1),
    "shot_noise": _each(500, 250, 100, 75, 50),
    "impulse_noise": _each(0.01, 0.02, 0.03, 0.05, 0.07),
    "defocus_blur": [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    "glass_blur": [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    "motion_blur": [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    "zoom_blur": [(0.01, 7), (0.01, 12), (0.01, 16), (0.01, 21), (0.01, 26)],
    "snow": [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    "frost": [(1, 0.2, 5), (1, 0.3, 5), (0.9, 0.4, 5), (0.85, 0.4, 5), (0.75, 0.45, 5)],
    "fog": [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    "brightness": _each(0.05, 0.1, 0.15, 0.2, 0.3),
    "contrast": _each(0.75, 0.5, 0.4, 0.3, 0.15),
    "elastic_transform": [
        (0, 0, 2.56),
        (1.6, 6.4, 2.24),
        (2.56, 1.92, 1.92),
        (3.2, 1.28, 1.6),
        (3.2, 0.96, 0.96),
    ],
    "pixelate": _each(0.95, 0.9, 0.85, 0.75, 0.65),
    "jpeg_compression": _each(80, 65, 58, 50, 40),
    "speckle_noise": _each(0.06, 0.1, 0.12, 0.16, 0.2),
    "gaussian_blur": _each(0.4, 0.6, 0.7, 0.8, 1),
    "spatter": [
        (0.62, 0.1, 0.7, 0.7, 0.5, 0),
        (0.65, 0.1, 0.8, 0.7, 0.5, 0),
        (0.65, 0.3, 1, 0.69, 0.5, 0),
        (0.65, 0.1, 0.7, 0.69, 0, 0.6),
        (0.65, 0.1, 0.5, 0.68, 0, 0.6),
    ],
    "saturate": [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
}


def table_for(shape: tuple[int, int]) -> tuple[Severities, float]:
    """The constants for this (height, width), and the factor on their lengths."""
    side = min(shape)
    if side > LARGEST_SMALL_SIDE:
        return IMAGENET, side / IMAGENET_SIDE
    # Many of CIFAR-10-C's lengths are under a pixel already, and would vanish if shrunk.
    return CIFAR, max(1, side / CIFAR_SIDE)


def severity_scale(shape: tuple[int, int]) -> str:
    """A sentence that says which constants images of this (height, width) get."""
    table, scale = table_for(shape)
    source = "ImageNet-C's" if table is IMAGENET else "CIFAR-10-C's milder"
    scaled = "" if scale == 1 else f", with lengths such as blur radii scaled by {scale:.3g}"
    return f"At {shape[0]}x{shape[1]} the severities use {source} constants{scaled}."


@dataclass(frozen=True)
class Canvas:
    """Draws are on the CPU, with a first dimension that runs over the images."""

    shape: tuple[int, int]
    scale: float  # of lengths, against the size that the constants were chosen for
    seeds: Sequence[int]
    purpose: int

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng([seed % 2**64, self.purpose]) for seed in self.seeds]

    @property
    def native(self) -> tuple[int, int]:
        """The shape at which a layer needs no scaling of its constants."""
        return round(self.shape[0] / self.scale), round(self.shape[1] / self.scale)

    def fit(self, layer: Tensor, like: Tensor) -> Tensor:
        """A layer of the native shape, at the images' size and on their device."""
        layer = layer.to(like.device)
        if layer.shape[-2:] == self.shape:
            return layer
        return functional.interpolate(layer, self.shape, mode="bilinear", antialias=True)

    def words(self, *shape: int) -> NDArray[np.uint16]:
        """Uniform 16-bit integers: four from each raw draw, and ample for 8-bit pixels."""
        count = int(np.prod(shape))
        raw = np.stack([each.bit_generator.random_raw(-(-count // 4)) for each in self.generators])
        return raw.view(np.uint16)[:, :count].reshape(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """From -1 to 1."""
        words = torch.from_numpy(self.words(*shape).astype(np.float32))
        return words.add_((1 - WORDS) / 2).mul_(2 / WORDS)

    def normal(self, *shape: int) -> Tensor:
        """By looking up quantiles, which is several times faster than NumPy's sampler."""
        return torch.from_numpy(_normal_quantiles().take(self.words(*shape), mode="wrap"))


@cache
def _normal_quantiles() -> NDArray[np.float32]:
    return np.asarray(ndtri((np.arange(WORDS) + 0.5) / WORDS), dtype=np.float32)


def truncate_(images: Tensor) -> Tensor:
    """Clips, then rounds down to 8-bit levels as the benchmark does, in place."""
    # The margin keeps a value that rounding error left just short of a level on that level.
    levels = images.mul_(255).add_(1e-3).clamp_(0, 255).floor_()
    # CUDA would multiply by a plain number's reciprocal, which misses some levels by a bit.
    return levels.div_(levels.new_full((), 255))


def to_bytes(images: Tensor) -> Tensor:
    """The nearest 8-bit levels, on the CPU."""
    return images.mul(255).round_().clamp_(0, 255).to(torch.uint8).cpu()


def separable(images: Tensor, weights: Sequence[float], border: str | None) -> Tensor:
    """Filters down and across with an odd number of weights. No `border` means ready padded."""
    reach = len(weights) // 2
    if border:
        images = functional.pad(images, [reach] * 4, mode=border)
    for dim in (2, 3):
        length = images.shape[dim] - 2 * reach
        total = images.narrow(dim, 0, length) * weights[0]
        for shift, weight in enumerate(weights[1:], 1):
            total.add_(images.narrow(dim, shift, length), alpha=weight)
        images = total
    return images


def bell(sigma: float, reach: int) -> list[float]:
    """Gaussian weights from -reach to reach."""
    weights = [math.exp(-0.5 * (step / sigma) ** 2) for step in range(-reach, reach + 1)]
    total = sum(weights)
    return [weight / total for weight in weights]


def smooth(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur that ends at four sigmas and repeats the border."""
    return separable(images, bell(sigma, round(4 * sigma)), "replicate")


def streak(images: Tensor, radius: float, sigma: float, degrees: Tensor) -> Tensor:
    """A one-sided Gaussian blur along each image's own direction, in whole pixels."""
    height, width = images.shape[2:]
    # Beyond five sigmas the weights are far under one level.
    reach = min(round(2 * radius), math.ceil(5 * sigma))
    steps = np.arange(reach + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2)
    weights /= weights.sum()
    padded = functional.pad(images, [reach] * 4, mode="replicate")
    streaked = torch.zeros_like(images)
    for source, total, angle in zip(padded, streaked, degrees.deg2rad().tolist(), strict=True):
        for step, weight in enumerate(weights.tolist()):
            top = reach + round(step * math.sin(angle))
            left = reach + round(step * math.cos(angle))
            total.add_(source[:, top : top + height, left : left + width], alpha=weight)
    return streaked

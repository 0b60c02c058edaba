"""Image operations that several corruptions share. All take [N, C, H, W].

Filters are sums of shifted copies. A convolution routine picks its algorithm and precision by
batch size and device, and the last bit can decide an 8-bit level.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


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

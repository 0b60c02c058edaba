"""Noise, drawn independently for every pixel and channel."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import pdtr
from torch import Tensor

from cuecheck.interventions.corruptions.canvas import WORDS, Canvas
from cuecheck.interventions.corruptions.filters import to_bytes

QUANTILES = 2**12


def gaussian(images: Tensor, canvas: Canvas, sigma: float) -> Tensor:
    return canvas.normal(*images.shape[1:]).to(images.device).mul_(sigma).add_(images)


def speckle(images: Tensor, canvas: Canvas, sigma: float) -> Tensor:
    return canvas.normal(*images.shape[1:]).to(images.device).mul_(sigma).add_(1).mul_(images)


def impulse(images: Tensor, canvas: Canvas, share: float) -> Tensor:
    words = canvas.words(*images.shape[1:])
    tail = round(share / 2 * WORDS)
    push = (words < tail).astype(np.int8) - (words >= WORDS - tail)
    # A push of 1 either way ends as white or black once clipped.
    return torch.from_numpy(push).to(images.device).float().add_(images)


def shot(images: Tensor, canvas: Canvas, photons: float) -> Tensor:
    """`photons` is the mean count at white."""
    places = to_bytes(images).numpy().astype(np.int32) * QUANTILES
    places += canvas.words(*images.shape[1:]) & (QUANTILES - 1)
    levels = _poisson_levels(int(photons)).take(places, mode="wrap")
    return torch.from_numpy(levels).to(images.device).float().div_(255)


@cache
def _poisson_levels(photons: int) -> NDArray[np.uint8]:
    """The noisy level for each clean level and quantile, since sampling Poisson is slow."""
    chances = pdtr(np.arange(photons), np.arange(256)[:, None] / 255 * photons)
    quantiles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    counts = np.stack([np.searchsorted(row, quantiles) for row in chances])
    return np.asarray(counts * 255 // photons, dtype=np.uint8)

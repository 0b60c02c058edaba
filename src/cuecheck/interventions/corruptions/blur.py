"""Blurs."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft, ndimage
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.corruptions.canvas import WORDS, Canvas
from cuecheck.interventions.corruptions.filters import bell, smooth, streak, truncate_


def gaussian(images: Tensor, canvas: Canvas, sigma: float) -> Tensor:
    return smooth(images, sigma * canvas.scale)


def motion(images: Tensor, canvas: Canvas, radius: float, sigma: float) -> Tensor:
    return streak(images, radius * canvas.scale, sigma * canvas.scale, 45 * canvas.uniform())


def zoom(images: Tensor, canvas: Canvas, step: float, count: int) -> Tensor:
    """The mean of the image and `count` zooms, of which the first is the image again."""
    turned = torch.zeros_like(images.mT, memory_format=torch.contiguous_format)
    # Formed as `arange` forms them, since the last bit decides how some sizes round.
    for factor in (1 + np.arange(1, count) * (1 + step - 1)).tolist():
        turned += _zoom_rows(_zoom_rows(images, factor).mT.contiguous(), factor)
    return (images * 2).add_(turned.mT).div_(count + 1)


def _zoom_rows(images: Tensor, factor: float) -> Tensor:
    """A weighted sum of whole rows is an embedding bag, and much faster than `interpolate`."""
    height, width = images.shape[2:]
    rows = images.view(-1, width)
    index, weights = _zoom_taps(len(rows) // height, height, factor)
    return functional.embedding_bag(
        index.to(rows.device), rows, per_sample_weights=weights.to(rows.device), mode="sum"
    ).view_as(images)


@lru_cache(maxsize=256)
def _zoom_taps(planes: int, height: int, factor: float) -> tuple[Tensor, Tensor]:
    """The two source rows of each row in a stack of planes, and their weights."""
    kept = math.ceil(height / factor)
    places = np.linspace(0, kept - 1, round(kept * factor))[:height]
    above = np.minimum(places.astype(np.int64), kept - 2)
    starts = np.arange(planes)[:, None] * height + (height - kept) // 2
    index = (starts + above).reshape(-1, 1) + np.arange(2)
    weights = np.tile(np.stack([1 - (places - above), places - above], axis=1), (planes, 1))
    return torch.from_numpy(index), torch.from_numpy(weights).float()


def defocus(images: Tensor, canvas: Canvas, radius: float, softness: float) -> Tensor:
    height, width = canvas.shape
    disc = _disc(radius, softness, canvas.scale)
    span = len(disc) - 1
    padded = functional.pad(images, [span // 2] * 4, mode="reflect")
    size = [fft.next_fast_len(side + span, real=True) for side in canvas.shape]
    gain = torch.fft.rfft2(torch.from_numpy(disc).to(images.device), s=size)
    # One image at a time, so that the transform's plan does not depend on the batch.
    blurred = [torch.fft.irfft2(torch.fft.rfft2(each, s=size) * gain, s=size) for each in padded]
    return torch.stack([each[:, span : span + height, span : span + width] for each in blurred])


@lru_cache(maxsize=32)
def _disc(radius: float, softness: float, scale: float) -> NDArray[np.float32]:
    reach = math.ceil((1 if radius <= 8 else 2) * scale)
    # At scale 1 the softened rim of a wide disc folds back in and brightens the image by 1%,
    # as in the benchmark. A scaled radius is fractional, so there the rim is shaded instead.
    half = max(8, int(radius)) if scale == 1 else math.ceil(radius * scale) + reach + 1
    steps = np.arange(-half, half + 1)
    distance = np.hypot(steps[:, None], steps)
    inside = distance <= radius if scale == 1 else np.clip(radius * scale + 0.5 - distance, 0, 1)
    disc = inside / inside.sum()
    for axis in (0, 1):
        disc = ndimage.correlate1d(disc, bell(softness * scale, reach), axis, mode="mirror")
    return np.asarray(disc, dtype=np.float32)


def glass(images: Tensor, canvas: Canvas, sigma: float, reach: int, passes: int) -> Tensor:
    pixels = truncate_(smooth(images, sigma * canvas.scale)).flatten(2)
    reach = max(1, round(reach * canvas.scale))
    inner = [side - 2 * reach for side in canvas.shape]
    sources = np.arange(len(images) * pixels.shape[2])
    for _ in range(passes):
        moves = (canvas.words(2, *inner).astype(np.int32) * (2 * reach)) // WORDS - reach
        sources = sources.take(scatter_sources(moves, reach))
    starts = torch.arange(len(images))[:, None, None] * pixels.shape[2]
    index = torch.from_numpy(sources).view(len(images), 1, -1) - starts
    moved = pixels.gather(2, index.to(images.device).expand_as(pixels))
    return smooth(moved.view_as(images), sigma * canvas.scale)


def scatter_sources(moves: NDArray[np.signedinteger], reach: int) -> NDArray[np.int64]:
    """Where each pixel comes from after one pass, as an index into the flattened batch.

    The benchmark visits pixels from last to first and overwrites each with the neighbour that
    `moves` [N, 2, H - 2 * reach, W - 2 * reach] points at. A later neighbour has been
    overwritten already, so those links form chains, which halve in length with every jump.
    """
    count, _, rows, columns = moves.shape
    height, width = rows + 2 * reach, columns + 2 * reach
    offsets = np.zeros((count, height, width), dtype=np.int64)
    visited = offsets[:, reach + 1 : reach + 1 + rows, reach + 1 : reach + 1 + columns]
    visited[:] = moves[:, 0] * width + moves[:, 1]
    own = np.arange(offsets.size, dtype=np.int64)
    ends = own + np.maximum(offsets.ravel(), 0)
    while not np.array_equal(further := ends.take(ends), ends):
        ends = further
    return (own + offsets.ravel()).take(ends)

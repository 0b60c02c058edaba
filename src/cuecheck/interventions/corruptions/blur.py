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
from cuecheck.interventions.corruptions.filters import bell, enlarge, smooth, streak, truncate_


def gaussian(images: Tensor, canvas: Canvas, sigma: float) -> Tensor:
    return smooth(images, sigma * canvas.scale)


def motion(images: Tensor, canvas: Canvas, radius: float, sigma: float) -> Tensor:
    return streak(images, radius * canvas.scale, sigma * canvas.scale, 45 * canvas.uniform())


def zoom(images: Tensor, canvas: Canvas, step: float, count: int) -> Tensor:
    """The mean of the image and `count` zooms, of which the first is the image again."""
    height, width = canvas.shape
    total = images * 2
    # This way of forming the factors settles which way the library's sizes round.
    for factor in 1 + np.arange(1, count) * (1 + step - 1):
        rows, columns = math.ceil(height / factor), math.ceil(width / factor)
        top, left = (height - rows) // 2, (width - columns) // 2
        middle = images[..., top : top + rows, left : left + columns]
        total += enlarge(middle, float(factor))[..., :height, :width]
    return total.div_(count + 1)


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
    sources = None
    for _ in range(passes):
        moves = (canvas.words(2, *inner).astype(np.int32) * (2 * reach)) // WORDS - reach
        latest = scatter_sources(moves, reach)
        sources = latest if sources is None else sources.take(latest)
    assert sources is not None
    index = torch.from_numpy(sources).view(len(images), 1, -1) % pixels.shape[2]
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

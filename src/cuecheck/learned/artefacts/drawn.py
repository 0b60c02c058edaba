"""Telling something that was drawn on an image from a part of what it shows.

A calculator's keys and a dog's face are small and particular to their class, as a mark is. But a
mark is painted in a flat colour that the rest of its image lacks, and seldom sits on the subject.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Masks = NDArray[np.bool_]

_FLAT, _SAME = 0.06, 0.15  # differences in colour: within one mark, and between two copies
_PAINTED = 0.04  # the least share of a mark's outline that its paint fills
_CENTRAL, _AGREED = 0.45, 0.7
_MOST_PIXELS = 128 * 128


def inner_share(masks: Masks, margin: float = 0.2) -> NDArray[np.float64]:
    """How much of each of [N, H, W] masks lies further than `margin` from every edge."""
    down, across = (slice(round(margin * n), n - round(margin * n)) for n in masks.shape[1:])
    return np.asarray(masks[:, down, across].sum((1, 2)) / masks.sum((1, 2)))


def looks_drawn(images: NDArray[np.float32], masks: Masks) -> bool:
    """For copies of a supposed mark: images of [N, 3, H, W], and masks of [N, H, W]."""
    if np.mean([_is_subject(mask) for mask in masks]) > 0.5:
        return False
    shares, colours = map(np.array, zip(*map(_paint, images, masks), strict=True))
    if np.median(shares) < _PAINTED:
        return False
    alike = np.abs(colours[:, None] - colours).max(2) < _SAME
    one_colour = np.median(alike.mean(1)) >= _AGREED
    return bool(one_colour or np.median(inner_share(masks, 0.3)) < _CENTRAL)


def _is_subject(mask: Masks) -> bool:
    """Whether it is one compact thing around the centre, where a photographer puts the subject."""
    spans = [np.flatnonzero(mask.any(axis))[[0, -1]] / mask.shape[1 - axis] for axis in (0, 1)]
    return all(first < 0.5 < last < first + 0.4 for first, last in spans)


def _paint(image: NDArray[np.float32], mask: Masks) -> tuple[float, NDArray[np.float32]]:
    """Finds the colour most particular to the mask. Returns the share that it fills, and it."""
    pixels, step = np.moveaxis(image, 0, -1), max(mask.size // _MOST_PIXELS, 1)
    inside = pixels[mask][::step]
    outside = pixels[~ndimage.binary_dilation(mask, iterations=3)][:: 4 * step]
    tried = inside[:: max(len(inside) // 150, 1)]
    here, there = (
        (np.abs(part - tried[:, None]).max(2) < _FLAT).sum(1) for part in (inside, outside)
    )
    shares = here / len(inside) * (here / (here + 4 * there)) ** 2
    return float(shares.max()), tried[shares.argmax()]

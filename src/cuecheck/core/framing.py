"""Resizing, cropping and padding a decoded image to the model's input size."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cuecheck.core.spec import InputSpec

_MOST_ENLARGED = 64  # times the crop's area, above which only the crop is resized


def levels(image: Image.Image, spec: InputSpec) -> NDArray[Any]:
    """The image's pixel values at the model's size, padded if need be with its mean colour."""
    ground: Any = 0
    if spec.pad and image.mode == "F":
        ground = sum(spec.mean) / 3
    elif spec.pad:
        ground = [min(max(round(255 * value), 0), 255) for value in spec.mean]
    return resized(image, spec, Image.Resampling[spec.interpolation.upper()], ground)


def resized(
    image: Image.Image, spec: InputSpec, resampling: Image.Resampling, ground: Any = 0
) -> NDArray[Any]:
    """Resize, and then crop or pad with `ground`, rounding as the model's own library does."""
    tall, wide = _scaled_shape(image, spec)
    height, width = min(spec.shape[0], tall), min(spec.shape[1], wide)
    centre = round if spec.round_offsets else math.floor
    top, left = centre((tall - height) / 2), centre((wide - width) / 2)
    if tall * wide * spec.crop**2 > _MOST_ENLARGED * math.prod(spec.shape):  # it would fill memory
        x, y = image.width / wide, image.height / tall
        right, bottom = min((left + width) * x, image.width), min((top + height) * y, image.height)
        box = left * x, top * y, right, bottom
        kept = np.asarray(image.resize((width, height), resampling, box))
    else:
        if (wide, tall) != image.size:
            image = image.resize((wide, tall), resampling)
        kept = np.asarray(image)[top : top + height, left : left + width]
    if (height, width) == spec.shape:
        return kept
    padded = np.full((*spec.shape, *kept.shape[2:]), ground, kept.dtype)
    top, left = (spec.shape[0] - height) // 2, (spec.shape[1] - width) // 2
    padded[top : top + height, left : left + width] = kept
    return padded


def _scaled_shape(image: Image.Image, spec: InputSpec) -> tuple[int, int]:
    tall, wide = (math.floor(side / spec.crop) for side in spec.shape)
    if spec.squash:
        return tall, wide
    if spec.resize:
        tall = wide = spec.resize
    if spec.round_sides or spec.pad:
        ratio = (max if spec.pad else min)(image.height / tall, image.width / wide)
        return max(round(image.height / ratio), 1), max(round(image.width / ratio), 1)
    if image.height * wide > image.width * tall:
        return int(wide * image.height / image.width), wide
    return tall, int(tall * image.width / image.height)

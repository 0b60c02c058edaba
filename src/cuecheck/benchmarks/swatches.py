"""A class's texture without its shape: a square from inside the object, repeated."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from cuecheck.benchmarks.made import read
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index

_LARGEST, _SMALLEST = 0.4, 0.15  # of the image's side; a larger square would show the shape


def swatches(data: ImageSet, rows: Index, shape: tuple[int, int]) -> tuple[Tensor, np.ndarray]:
    return cut_from(*read(data, rows, shape))


def cut_from(images: Tensor, masks: Mapping[str, Tensor]) -> tuple[Tensor, np.ndarray]:
    """[N, 3, H, W], and whether each lies inside its object. With no mask, it is the centre."""
    shape = images.shape[2], images.shape[3]
    tiled, inside = [], []
    for row, image in enumerate(images):
        top, left, side, fits = _square(masks[OBJECT][row, 0] if OBJECT in masks else None, shape)
        square = image[:, top : top + side, left : left + side]
        copies = square.repeat(1, math.ceil(shape[0] / side), math.ceil(shape[1] / side))
        tiled.append(copies[:, : shape[0], : shape[1]])
        inside.append(fits)
    return torch.stack(tiled), np.array(inside)


def _square(mask: Tensor | None, shape: tuple[int, int]) -> tuple[int, int, int, bool]:
    largest = round(_LARGEST * min(shape))
    if mask is None or not mask.any():
        return (shape[0] - largest) // 2, (shape[1] - largest) // 2, largest, mask is None
    depth = np.asarray(ndimage.distance_transform_cdt(np.pad(mask.numpy(), 1)))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), shape)
    side = min(2 * int(depth.max()) - 1, largest)
    return int(y) - side // 2, int(x) - side // 2, side, side >= _SMALLEST * min(shape)

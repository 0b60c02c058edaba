"""The user's own stamp, and the neutral patch that it is set against."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.data import decode
from cuecheck.data.batch import Batch
from cuecheck.interventions.base import uniform

Place = Literal["random", "centre", "top-left", "top-right", "bottom-left", "bottom-right"]

# How far down and across the free room a stamp sits.
_PLACES = {
    "centre": (0.5, 0.5),
    "top-left": (0.0, 0.0),
    "top-right": (0.0, 1.0),
    "bottom-left": (1.0, 0.0),
    "bottom-right": (1.0, 1.0),
}


def read_stamp(path: Path) -> Image.Image:
    """RGBA. What is transparent stays so."""
    try:
        image = ImageOps.exif_transpose(decode.loaded(path))
        if image.mode == "F" or image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(decode.upright(image)) * 255).round()).convert("L")
        stamp = image.convert("RGBA")
    except (decode.UnreadableError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as a stamp: {error}. Give a picture, ideally a PNG that is "
            "transparent around the stamp."
        ) from error
    if stamp.getchannel("A").getbbox() is None:
        raise InputError(f"{path} is wholly transparent. Give a picture of the stamp.")
    return stamp


def fitted(stamp: Image.Image, shape: tuple[int, int], scale: float = 0.25) -> NDArray[np.float32]:
    """[4, h, w], with its longer side `scale` times the shorter side of `shape`."""
    factor = scale * min(shape) / max(stamp.size)
    width, height = (max(round(side * factor), 1) for side in stamp.size)
    if (width, height) != stamp.size:
        stamp = stamp.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(stamp, dtype=np.float32).transpose(2, 0, 1) / np.float32(255)


def neutral(rgba: NDArray[np.float32]) -> NDArray[np.float32]:
    """A mid-grey rectangle that covers as much as the stamp does, over the same extent."""
    patch = np.zeros_like(rgba)
    rows, columns = np.nonzero(rgba[3])
    extent = patch[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    extent[:3], extent[3] = 0.5, rgba[3].sum() / extent[3].size
    return patch


@dataclass(frozen=True)
class Stamp:
    cue: ClassVar[str] = "overlay"
    rgba: NDArray[np.float32]
    place: Place = "random"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images.clone()
        colour, alpha = torch.from_numpy(self.rgba).to(images).split(3)
        height, width = self.rgba.shape[1:]
        room = torch.tensor([images.shape[2] - height, images.shape[3] - width])
        if self.place == "random":
            corners = (uniform(seeds, 2) * (room + 1)).long().minimum(room)
        else:
            corners = (torch.tensor(_PLACES[self.place]) * room).long().expand(len(images), 2)
        for image, (top, left) in zip(images, corners.tolist(), strict=True):
            image[:, top : top + height, left : left + width].lerp_(colour, alpha)
        return batch.with_images(images)

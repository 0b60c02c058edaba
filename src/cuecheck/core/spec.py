"""How an image becomes a model's input: the specification, and the resizing that follows it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import model_serializer

from cuecheck.core.errors import InputError, choices

SMALLEST_SIDE = 28
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
CHANNELS = ("rgb", "bgr", "grey")

_FIRST_FIELDS = 6  # all that version 1 of the saved formats knows
_WIDEST_CROP = 4
_SMALL_IMAGE = 64 * 64

SizeLike = int | str | Sequence[int]
ColourLike = float | str | Sequence[float]
Colour = tuple[float, float, float]

_MOST_ENLARGED = 64  # times the crop's area, above which only the crop is resized


def is_small(shape: Sequence[int]) -> bool:
    """Whether an image of this height and width is cheap enough for every search in full."""
    return math.prod(shape) <= _SMALL_IMAGE


@dataclass(frozen=True)
class InputSpec:
    """Resize to `size / crop`, then take the central `size` (height, width).

    `squash` stretches the image to that shape; otherwise it is scaled until it covers it.
    A `crop` over 1 adds a black margin. `size` is None only until the images have settled it.
    """

    size: tuple[int, int] | None = None
    crop: float = 1.0
    squash: bool = True
    interpolation: str = "bilinear"
    mean: Colour = (0.0, 0.0, 0.0)
    std: Colour = (1.0, 1.0, 1.0)
    channels: str = "rgb"  # what the network takes; `mean` and `std` are in RGB order regardless
    resize: int | None = None  # the short side, where `size / crop` cannot say it; not if `squash`
    pad: bool = False  # scale until it fits inside, on a ground of `mean`; not if `squash`
    round_sides: bool = False  # a side that keeps the aspect is otherwise rounded down
    round_offsets: bool = True  # as torchvision centres a crop; transformers rounds down

    def __post_init__(self) -> None:
        if self.size is not None and min(self.size) < SMALLEST_SIDE:
            raise InputError(
                f"An input of {self.size[0]}x{self.size[1]} is too small to audit. "
                f"Use a --size of at least {SMALLEST_SIDE}."
            )
        check_crop(self.crop, _WIDEST_CROP)
        if min(self.std) <= 0:
            raise InputError(f"--std must be above zero, not {self.std}. Use 1 for no scaling.")
        if max(self.mean) > 1 or min(self.std) > 10:
            raise InputError(
                f"--mean {self.mean} or --std {self.std} is on a 0-255 scale, but pixels here run "
                "from 0 to 1. Divide both by 255."
            )
        if self.interpolation not in INTERPOLATIONS:
            raise InputError(
                f"Unknown interpolation '{self.interpolation}'. "
                + choices(self.interpolation, INTERPOLATIONS)
            )
        if self.channels not in CHANNELS:
            raise InputError(
                f"--channels {self.channels} is unknown. {choices(self.channels, CHANNELS)}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        if self.size is None:
            raise InputError("The model does not state its input size. Give one with --size.")
        return self.size

    @property
    def needs_version_2(self) -> bool:
        """Whether a reader of version 1 of the saved formats would take it for another."""
        return len(self.stated()) > _FIRST_FIELDS or self.crop > 1

    @model_serializer
    def stated(self) -> dict[str, Any]:
        """Returns the fields without those of version 2 at their defaults, so old hashes hold."""
        idle = {f.name for f in fields(self)[_FIRST_FIELDS:] if getattr(self, f.name) == f.default}
        return {name: value for name, value in asdict(self).items() if name not in idle}

    def framing(self) -> dict[str, Any]:
        """Returns all that settles the pixels before they are normalised, for a cache key."""
        colours = {"std", "channels"} | (set() if self.pad else {"mean"})
        return {name: value for name, value in asdict(self).items() if name not in colours}

    def cropping(self, crop: float, squash: bool) -> "InputSpec":
        """Returns a copy that is framed by `crop` and `squash` alone, as in torchvision."""
        kept = self.interpolation, self.mean, self.std, self.channels
        return InputSpec(self.size, crop, squash, *kept)

    def scaling_to(self, side: int, squash: bool = False) -> "InputSpec":
        """Returns a copy that scales the short side to exactly `side`, then takes the centre."""
        short = min(self.shape)
        crop = short / side
        if math.floor(short / crop) < side:
            crop = math.nextafter(crop, 0)
        oblong = short != max(self.shape) and not squash
        return replace(self.cropping(crop, squash), resize=side if oblong else None)

    def describe(self) -> str:
        height, width = self.shape
        framing = "stretched" if self.squash else "scaled with its aspect kept"
        part = "whole image" if self.crop == 1 and self.squash else f"central {self.crop:.1%}"
        if not self.squash and self.resize:
            part = f"centre of a short side of {self.resize}"
        if self.crop > 1 or (self.pad and not self.squash):
            framing += " and padded"
        mean, std = (",".join(f"{v:.4g}" for v in colour) for colour in (self.mean, self.std))
        text = f"{height}x{width}, {part}, {framing}, {self.interpolation}; mean {mean}; std {std}"
        return text + {"rgb": "", "bgr": "; fed as BGR", "grey": "; fed as grey"}[self.channels]


def check_crop(crop: float, most: float = 1) -> None:
    if not 0.1 <= crop <= most:
        raise InputError(
            f"--crop {crop:g} is not a fraction from 0.1 to 1. "
            "Use 0.875 for 224 of 256 pixels, or 1 for the whole image."
        )


def parse_size(size: SizeLike) -> tuple[int, int]:
    """Parses 224, "64x32" or (64, 32) into (height, width)."""
    parts = size.lower().replace("×", "x").split("x") if isinstance(size, str) else size
    try:
        sides = [int(side) for side in parts] if isinstance(parts, Sequence) else [int(parts)]
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2):
        raise InputError(f"--size {size} is not a size. Write 224, or HEIGHTxWIDTH as in 64x32.")
    return sides[0], sides[-1]


def parse_colour(colour: ColourLike, option: str) -> Colour:
    """Parses 0.5, "0.5,0.4,0.3" or three numbers into (red, green, blue)."""
    parts = colour.strip("[]() ").split(",") if isinstance(colour, str) else colour
    try:
        values = [float(parts)] if isinstance(parts, int | float) else [float(v) for v in parts]
    except (TypeError, ValueError):
        values = []
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise InputError(f"{option} {colour} is not one number or three. Write it as R,G,B.")
    return values[0], values[len(values) // 2], values[-1]


def framed_pixels(image: Image.Image, spec: InputSpec) -> NDArray[Any]:
    """Returns the image's pixels at the model's size, padded if need be with its mean colour."""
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

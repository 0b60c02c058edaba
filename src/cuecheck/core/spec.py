"""How an image file becomes a model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cuecheck.core.errors import InputError, choices

SMALLEST_SIDE = 28
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")

SizeLike = int | str | Sequence[int]
ColourLike = float | str | Sequence[float]
Colour = tuple[float, float, float]


@dataclass(frozen=True)
class InputSpec:
    """Resize to `size / crop`, then take the central `size` (height, width).

    `squash` stretches the image to that shape; otherwise it is scaled until it covers it.
    `size` is None only until the images have settled it.
    """

    size: tuple[int, int] | None = None
    crop: float = 1.0
    squash: bool = True
    interpolation: str = "bilinear"
    mean: Colour = (0.0, 0.0, 0.0)
    std: Colour = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        if self.size is not None and min(self.size) < SMALLEST_SIDE:
            raise InputError(
                f"An input of {self.size[0]}x{self.size[1]} is too small to audit. "
                f"Use a --size of at least {SMALLEST_SIDE}."
            )
        if not 0.1 <= self.crop <= 1:
            raise InputError(
                f"--crop {self.crop:g} is not a fraction from 0.1 to 1. "
                "Use 0.875 for 224 of 256 pixels, or 1 for the whole image."
            )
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

    @property
    def shape(self) -> tuple[int, int]:
        if self.size is None:
            raise InputError("The model does not state its input size. Give one with --size.")
        return self.size

    def describe(self) -> str:
        height, width = self.shape
        framing = "stretched" if self.squash else "scaled with its aspect kept"
        part = "whole image" if self.crop == 1 and self.squash else f"central {self.crop:.1%}"
        mean, std = (",".join(f"{v:.4g}" for v in colour) for colour in (self.mean, self.std))
        return f"{height}x{width}, {part}, {framing}, {self.interpolation}; mean {mean}; std {std}"


def parse_size(size: SizeLike) -> tuple[int, int]:
    """224, "64x32" or (64, 32) as (height, width)."""
    parts = size.lower().replace("×", "x").split("x") if isinstance(size, str) else size
    try:
        sides = [int(side) for side in parts] if isinstance(parts, Sequence) else [int(parts)]
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2):
        raise InputError(f"--size {size} is not a size. Write 224, or HEIGHTxWIDTH as in 64x32.")
    return sides[0], sides[-1]


def parse_colour(colour: ColourLike, option: str) -> Colour:
    """0.5, "0.5,0.4,0.3" or three numbers as (red, green, blue)."""
    parts = colour.strip("[]() ").split(",") if isinstance(colour, str) else colour
    try:
        values = [float(parts)] if isinstance(parts, int | float) else [float(v) for v in parts]
    except (TypeError, ValueError):
        values = []
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise InputError(f"{option} {colour} is not one number or three. Write it as R,G,B.")
    return values[0], values[len(values) // 2], values[-1]

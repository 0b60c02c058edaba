"""The preprocessing that a user states, laid over what a model carries."""

import re
from dataclasses import replace

from cuecheck.core.errors import InputError
from cuecheck.core.spec import ColourLike, InputSpec, SizeLike, check_crop, parse_colour, parse_size

_SPELLINGS = {"gray": "grey", "grayscale": "grey", "greyscale": "grey"}


def override(
    spec: InputSpec,
    size: SizeLike | None = None,
    mean: ColourLike | None = None,
    std: ColourLike | None = None,
    crop: float | None = None,
    resize: SizeLike | None = None,
    interpolation: str | None = None,
    channels: str | None = None,
) -> InputSpec:
    channels = spec.channels if channels is None else str(channels).lower()
    shape = spec.size if size is None else parse_size(size)
    spec = replace(
        spec,
        size=shape,
        resize=spec.resize if shape == spec.size else None,  # `crop` then keeps the proportion
        mean=spec.mean if mean is None else parse_colour(mean, "--mean"),
        std=spec.std if std is None else parse_colour(std, "--std"),
        interpolation=spec.interpolation if interpolation is None else str(interpolation).lower(),
        channels=_SPELLINGS.get(channels, channels),
    )
    if crop is not None and resize is not None:
        raise InputError("--crop and --resize both say how much of an image is kept. Give one.")
    if crop is not None:
        check_crop(float(crop))
        return spec.cropping(float(crop), squash=crop == 1)
    return spec if resize is None else _resizing(spec, resize)


def _resizing(spec: InputSpec, resize: SizeLike) -> InputSpec:
    """One number is the short side, and two are a shape to stretch to, as in torchvision."""
    parts = resize if isinstance(resize, list | tuple) else re.split("[xX×]", str(resize))
    if len(parts) not in (1, 2) or not all(str(part).strip().isdecimal() for part in parts):
        raise InputError(f"--resize {resize} is not a number of pixels. Write 256, or 256x256.")
    height, width = parse_size([int(part) for part in parts])
    spec = replace(spec, size=spec.size or (height, width))
    side, stretched = min(height, width), len(parts) == 2
    if stretched and height * spec.shape[1] != width * spec.shape[0]:
        raise InputError(
            f"--resize {height}x{width} has other proportions than the input of "
            f"{spec.shape[0]}x{spec.shape[1]}. Give the short side alone, or another --size."
        )
    if not min(spec.shape) <= side <= 10 * min(spec.shape):
        raise InputError(
            f"--resize {resize} does not suit an input of {spec.shape[0]}x{spec.shape[1]}, which "
            f"is cut from its centre. Use {min(spec.shape)} or a little more, or another --size."
        )
    return spec.scaling_to(side, stretched)

"""A model's `InputSpec`: applying it, overriding it, and matching it to a library's transform."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cuecheck.core.errors import InputError, brief
from cuecheck.core.spec import (
    ColourLike,
    InputSpec,
    SizeLike,
    check_crop,
    framed_pixels,
    parse_colour,
    parse_size,
)

Transform = Callable[[Image.Image], Tensor]  # to the [C, H, W] that the network is given

_ASPECTS = ((1.13, 1.71), (1.57, 1.19), (0.83, 1.27))  # as multiples of the input's longer side
_TOLERANCE = 2.5  # of 255: Pillow and torchvision round a resize differently
_OUTLIER_SHARE = 0.04  # of the values: they also break ties between nearest neighbours differently
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow and OpenCV
_SPELLINGS = {"gray": "grey", "grayscale": "grey", "greyscale": "grey"}


def network_input(images: Tensor, spec: InputSpec, planes: int = 3) -> Tensor:
    """Normalise [N, 3, H, W] RGB in [0, 1]. Grey is repeated in as many channels as `planes`."""
    mean, std = images.new_tensor([spec.mean, spec.std])[:, :planes, None, None]
    if spec.channels == "grey":
        images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    if images.shape[1] == 3 and images.stride(1) == 1:
        # With the channels last, only a whole row of these lets the arithmetic be vectorised.
        mean, std = (one.flatten().repeat(images.shape[3], 1).T[:, None] for one in (mean, std))
    inputs: Tensor = (images - mean).div_(std)
    return inputs.flip(1) if spec.channels == "bgr" else inputs


def with_normalisation_of(own: Transform, spec: InputSpec) -> InputSpec:
    """Read a transform's mean, std and channel order from what it does to flat colours."""
    height, width = spec.shape
    black, white, red = (
        own(Image.new("RGB", (width, height), colour)).double()
        for colour in ("black", "white", "red")
    )
    black, white, red = (t[:, t.shape[1] // 2, t.shape[2] // 2] for t in (black, white, red))
    std = 1 / (white - black)
    mean, lit = -black * std, (red - black) * std
    spec = replace(spec, channels="grey" if lit.max() < 0.9 else "rgb")
    if lit[-1] > 0.9:
        spec, mean, std = replace(spec, channels="bgr"), mean.flip(0), std.flip(0)
    return replace(
        spec,
        mean=parse_colour(mean.numpy().round(6).tolist(), "The processor's mean"),
        std=parse_colour(std.numpy().round(6).tolist(), "The processor's std"),
    )


def match_transform(own: Transform, guesses: Iterable[InputSpec]) -> tuple[InputSpec, str]:
    """The guess that gives the pixels of `own`. If none does, the first, and how it differs."""
    first, *others = guesses
    pictures = [_picture(max(first.shape), aspect) for aspect in _ASPECTS]
    try:
        expected = [own(picture).float() for picture in pictures]
    except Exception as error:
        return first, f"fails on a colour picture ({brief(error)})"
    if len({tuple(pixels.shape) for pixels in expected}) > 1:
        return first, "gives each image a size of its own, and an audit needs one for all"
    for guess in (first, *others):
        if all(_agree(guess, *pair) for pair in zip(pictures, expected, strict=True)):
            return guess, ""
    return first, f"gives other pixels than the nearest that Cuecheck has ({first.describe()})"


def _picture(side: int, aspect: tuple[float, float]) -> Image.Image:
    """A picture of coloured noise, in which a shift of one pixel or another filter shows."""
    height, width = (int(side * share) | 1 for share in aspect)
    noise = np.random.default_rng(0).integers(256, size=(height // 2, width // 2, 3))
    return Image.fromarray(noise.astype(np.uint8)).resize(
        (width, height), Image.Resampling.BILINEAR
    )


def _agree(spec: InputSpec, picture: Image.Image, expected: Tensor) -> bool:
    if expected.shape[1:] != spec.shape:
        return False
    images = torch.tensor(framed_pixels(picture, spec)).permute(2, 0, 1)[None] / 255
    apart = (network_input(images, spec, len(expected))[0] - expected).abs()
    return bool((apart * max(spec.std) * 255 > _TOLERANCE).float().mean() <= _OUTLIER_SHARE)


def override_spec(
    spec: InputSpec,
    size: SizeLike | None = None,
    mean: ColourLike | None = None,
    std: ColourLike | None = None,
    crop: float | None = None,
    resize: SizeLike | None = None,
    interpolation: str | None = None,
    channels: str | None = None,
) -> InputSpec:
    """Lay the options that a user gave over the preprocessing that a model carries."""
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

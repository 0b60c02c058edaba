"""Finding the `InputSpec` that gives the pixels of a library's own transform, by trying both."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cuecheck.core.errors import brief
from cuecheck.core.framing import levels
from cuecheck.core.spec import InputSpec, parse_colour

Transform = Callable[[Image.Image], Tensor]  # to the [C, H, W] that the network is given

_ASPECTS = ((1.13, 1.71), (1.57, 1.19), (0.83, 1.27))  # as multiples of the input's longer side
_LEVELS = 2.5  # of 255: Pillow and torchvision round a resize differently
_STRAYS = 0.04  # of the values: they also break ties between nearest neighbours differently
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow and OpenCV


def network_input(images: Tensor, spec: InputSpec, planes: int = 3) -> Tensor:
    """From [N, 3, H, W] RGB in [0, 1]. Grey fills as many `planes` as the network has."""
    mean, std = images.new_tensor([spec.mean, spec.std])[:, :planes, None, None]
    if spec.channels == "grey":
        images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    inputs: Tensor = (images - mean) / std
    return inputs.flip(1) if spec.channels == "bgr" else inputs


def with_colours_of(own: Transform, spec: InputSpec) -> InputSpec:
    """Rescaling, normalising and reordering are affine, so flat colours reveal them."""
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


def matched(own: Transform, guesses: Iterable[InputSpec]) -> tuple[InputSpec, str]:
    """The first guess that gives `own`'s pixels; or else the first of all, and how it differs."""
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
    """Coloured, and fine enough that a shift of one pixel or another filter shows."""
    height, width = (int(side * share) | 1 for share in aspect)
    noise = np.random.default_rng(0).integers(256, size=(height // 2, width // 2, 3))
    return Image.fromarray(noise.astype(np.uint8)).resize(
        (width, height), Image.Resampling.BILINEAR
    )


def _agree(spec: InputSpec, picture: Image.Image, expected: Tensor) -> bool:
    if expected.shape[1:] != spec.shape:
        return False
    images = torch.tensor(levels(picture, spec)).permute(2, 0, 1)[None] / 255
    apart = (network_input(images, spec, len(expected))[0] - expected).abs()
    return bool((apart * max(spec.std) * 255 > _LEVELS).float().mean() <= _STRAYS)

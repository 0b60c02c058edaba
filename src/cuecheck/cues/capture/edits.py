"""What another camera, scanner or export setting does to an image."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import Batch
from cuecheck.edits.base import generators, grey
from cuecheck.probing.paired import as_bytes


def _blurred(images: Tensor, sigma: float) -> Tensor:
    reach = min(math.ceil(3 * sigma), min(images.shape[2:]) - 1)
    kernel = (-0.5 * (torch.arange(-reach, reach + 1).to(images) / sigma) ** 2).softmax(0)
    images = functional.pad(images, (reach,) * 4, mode="replicate")
    for shape in ((1, 1, -1, 1), (1, 1, 1, -1)):
        images = functional.conv2d(images, kernel.view(shape).repeat(3, 1, 1, 1), groups=3)
    return images


def _sharpened(images: Tensor, amount: float) -> Tensor:
    return images + amount * (images - _blurred(images, 1.2))


def _contrasted(images: Tensor, factor: float) -> Tensor:
    return torch.lerp(grey(images).mean((2, 3), keepdim=True), images, factor)


def _saturated(images: Tensor, factor: float) -> Tensor:
    return torch.lerp(grey(images), images, factor)


def radii(shape: tuple[int, ...]) -> Tensor:
    """[H, W]: each pixel's distance from the centre, which is 1 in the corners."""
    down, across = (torch.linspace(-1, 1, side) for side in shape[-2:])
    return ((down[:, None] ** 2 + across**2) / 2).sqrt()


def _vignetted(images: Tensor, depth: float) -> Tensor:
    return images * (1 - depth * radii(images.shape).to(images) ** 2.5).clamp_min(0)


def _noisy(images: Tensor, sigma: float, seeds: Tensor) -> Tensor:
    draws = [draw.standard_normal(images.shape[1:], np.float32) for draw in generators(seeds)]
    noise = torch.from_numpy(np.stack(draws)).to(images)
    # A grey image stays grey, or the model would meet colours that it has never seen.
    is_grey = (images - images[:, :1]).abs().amax((1, 2, 3), keepdim=True) < 0.02
    # Most grain is in the brightness, since cameras and JPEG smooth the colours.
    return images + sigma * (noise[:, :1] + torch.where(is_grey, 0, 0.4 * noise.roll(1, 2)))


def _compressed(images: Tensor, quality: float) -> Tensor:
    def saved(pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=int(quality))
        return np.asarray(Image.open(file))

    levels = as_bytes(images)
    return torch.from_numpy(np.stack([saved(x) for x in levels])).to(images).movedim(-1, 1) / 255


@dataclass(frozen=True)
class Distortion:
    """One way of changing an image, with the levels worth trying, mildest first."""

    change: Callable[..., Tensor]
    levels: tuple[float, ...]
    control: str  # another distortion, which does as much damage and leaves another trace
    fine: bool = False  # it changes fine detail, where the others change tones
    in_file: bool = False  # it acts on the file's own pixels, before they are resized


def _gamma(images: Tensor, power: float) -> Tensor:
    return images.clamp_min(0) ** power


DISTORTIONS = {
    "blurred": Distortion(_blurred, (0.5, 0.7, 1.0, 1.4, 2.0, 3.0), "noisy", fine=True),
    "sharpened": Distortion(_sharpened, (0.5, 1.0, 1.7, 2.6, 4.0), "compressed", fine=True),
    "noisy": Distortion(
        _noisy, (0.008, 0.016, 0.03, 0.05, 0.1), "blurred", fine=True, in_file=True
    ),
    "compressed": Distortion(_compressed, (70, 40, 22, 13, 7), "noisy", fine=True, in_file=True),
    "flat": Distortion(_contrasted, (0.8, 0.65, 0.52, 0.4, 0.3), "vignetted"),
    "harsh": Distortion(_contrasted, (1.25, 1.5, 1.9, 2.4), "bright"),
    "bright": Distortion(_gamma, (0.8, 0.65, 0.5, 0.4), "harsh"),
    "dark": Distortion(_gamma, (1.25, 1.55, 2.0, 2.5), "flat"),
    "faded": Distortion(_saturated, (0.7, 0.5, 0.25, 0.0), "bright"),
    "vivid": Distortion(_saturated, (1.4, 1.8, 2.4, 3.2), "bright"),
    "vignetted": Distortion(_vignetted, (0.3, 0.5, 0.7, 0.9, 1.3), "flat"),
}


@dataclass(frozen=True)
class Recapture:
    """Applies the distortion `dial` at `level`. The files are `scale` times the images' size."""

    cue: ClassVar[str] = "capture"
    dial: str
    level: float
    scale: float = 1.0

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        dial, images = DISTORTIONS[self.dial], batch.images
        more = [seeds] * (dial.change is _noisy)
        if not dial.in_file or self.scale == 1:
            return batch.with_images(dial.change(images, self.level, *more).clamp(0, 1))
        # Only the change is scaled back, or the way there and back would blur the image.
        large = functional.interpolate(images, scale_factor=self.scale, mode="bicubic")
        change = dial.change(large, self.level, *more) - large
        change = functional.interpolate(change, images.shape[2:], mode="bicubic", antialias=True)
        return batch.with_images((images + change).clamp(0, 1))

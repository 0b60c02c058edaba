"""Changes of colour, geometry and encoding."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.corruptions.canvas import Canvas
from cuecheck.interventions.corruptions.filters import bell, separable, to_bytes

TINY = 1e-12


def brightness(images: Tensor, canvas: Canvas, added: float) -> Tensor:
    """Raises HSV's value. With hue and saturation fixed, that scales all channels alike."""
    value = images.amax(1, keepdim=True)
    raised = (value + added).clamp_(max=1)
    # Scaling the gap below the value, and not the channel, lets black turn grey.
    return (images - value).mul_(raised / value.clamp(min=TINY)).add_(raised)


def saturate(images: Tensor, canvas: Canvas, factor: float, added: float) -> Tensor:
    """Changes HSV's saturation, which scales each channel's gap below the value."""
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    gaps = (images - value).div_(chroma.clamp(min=TINY))
    # Grey has hue 0 by convention, so it turns red.
    gaps[:, 1:] -= (chroma == 0).float()
    return gaps.mul_(torch.minimum(chroma * factor + value * added, value)).add_(value)


def contrast(images: Tensor, canvas: Canvas, factor: float) -> Tensor:
    # In double precision the order of summing, which follows the batch's shape, leaves no trace.
    mean = images.sum(3).cpu().double().mean(2) / images.shape[3]
    return (images * factor).add_((mean * (1 - factor)).to(images)[..., None, None])


def elastic(images: Tensor, canvas: Canvas, alpha: float, sigma: float, shift: float) -> Tensor:
    """An affine map that moves three points by up to `shift`, then smooth local displacements."""
    height, width = canvas.shape
    places = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    sides = images.new_tensor([width, height])[:, None, None]
    if shift:
        grid = _affine(canvas, places, shift * canvas.scale).to(images.device)
        images = _sample(images, 2 * grid / (sides - 1) - 1, corners=True)
    if alpha:
        reach = round(3 * sigma)
        noise = canvas.uniform(2, *canvas.native)
        for dim, side in enumerate(canvas.native, 2):
            # The border pixel is mirrored too, which no padding mode of torch does.
            first, last = noise.narrow(dim, 0, reach), noise.narrow(dim, side - reach, reach)
            noise = torch.cat([first.flip(dim), noise, last.flip(dim)], dim)
        field = canvas.fit(separable(noise, bell(sigma, reach), None), images)
        grid = field.mul_(alpha * canvas.scale).add_(places.to(images) + 0.5)
        images = _sample(images, grid.mul_(2 / sides).sub_(1), corners=False)
    return images


def _affine(canvas: Canvas, places: Tensor, shift: float) -> Tensor:
    """Where each pixel comes from, as [N, 2, H, W] of (across, down)."""
    height, width = canvas.shape
    corners = np.array([[1, 1], [1, -1], [-1, -1]]) * (min(height, width) // 3)
    anchors = corners + np.array([width // 2, height // 2])
    moved = anchors + shift * canvas.uniform(3, 2).numpy()
    system = np.concatenate([moved, np.ones((len(moved), 3, 1))], axis=2)
    maps = torch.from_numpy(np.linalg.solve(system, anchors[None])).float()[..., None, None]
    return maps[:, 0] * places[0] + maps[:, 1] * places[1] + maps[:, 2]


def _sample(images: Tensor, grid: Tensor, corners: bool) -> Tensor:
    return functional.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=corners
    )


def pixelate(images: Tensor, canvas: Canvas, share: float) -> Tensor:
    def coarsen(picture: Image.Image) -> Image.Image:
        size = int(picture.width * share), int(picture.height * share)
        small = picture.resize(size, Image.Resampling.BOX)
        return small.resize(picture.size, Image.Resampling.NEAREST)

    return _through_pillow(images, coarsen)


def jpeg(images: Tensor, canvas: Canvas, quality: int) -> Tensor:
    def compress(picture: Image.Image) -> Image.Image:
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _through_pillow(images, compress)


def _through_pillow(images: Tensor, edit: Callable[[Image.Image], Image.Image]) -> Tensor:
    edited = []
    for planes in to_bytes(images).numpy():
        picture = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
        edited.append([np.asarray(plane) for plane in edit(picture).split()])
    return torch.from_numpy(np.array(edited)).to(images.device).float().div_(255)

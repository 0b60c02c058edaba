"""Ways to give one image another's texture, without a network."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.edges import blurred

# Deviations, set so that neither a faint style nor a loud one can erase the object.
_LEAST_CONTRAST, _MOST_GRAIN = 0.18, 0.6
_FULL_GRAIN_FROM = 96  # pixels; a smaller image has fewer to average the grain over


class Transfer(Protocol):
    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        """[N, 3, H, W] each, in [0, 1]. No image depends on another of its batch."""

    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class FourierSwap:
    """The content's phase, with `strength` of the style's amplitude (Xu et al., 2021)."""

    strength: float = 1.0

    def fingerprint(self) -> str:
        return repr(self)

    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        own, lent = torch.fft.rfft2(content), torch.fft.rfft2(style)
        amplitude = own.abs().lerp(lent.abs(), self.strength)
        mixed: Tensor = torch.fft.irfft2(torch.polar(amplitude, own.angle()), content.shape[2:])
        return mixed.clamp_(0, 1)


@dataclass(frozen=True)
class Drape:
    """The content's shading under the style's colours and grain, which bends over its edges."""

    strength: float = 1.0
    grain: float | None = None  # the longest period to erase, as a share of the side

    def fingerprint(self) -> str:
        return repr(self)

    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        side = min(content.shape[2:])
        sigma = 0.3 * side * self.grain if self.grain else max(side / 150, 1.2)
        shading = _in_colours_of(_flattened(content, sigma), style)
        relief = blurred(shading.mean(1, keepdim=True), side / 100)
        relief = (relief - relief.mean((2, 3), keepdim=True)).movedim(1, -1)
        still = torch.eye(2, 3).to(content).expand(len(content), 2, 3)
        grid = functional.affine_grid(still, list(content.shape), False) + 0.15 * relief
        grain = style - blurred(style, side / 14)
        grain = functional.grid_sample(grain, grid, "bicubic", "reflection", False)
        room = _MOST_GRAIN * min(side / _FULL_GRAIN_FROM, 1) ** 0.4 * _deviation(shading)
        grain = grain * (room / _deviation(grain)).clamp(max=1)
        return content.lerp(shading + grain, self.strength).clamp_(0, 1)


def _in_colours_of(content: Tensor, style: Tensor) -> Tensor:
    """With the style's mean colour and spread of colours."""
    own, lent = (image.flatten(2) for image in (content, style))
    centred, floor = own - own.mean(2, keepdim=True), torch.eye(3).to(own)
    spread, wanted = _covariance(own), _covariance(lent)
    wanted = wanted + 1e-4 * floor
    wanted = wanted * (3 * _LEAST_CONTRAST**2 / _trace(wanted)).clamp_min(1)
    # The floors keep faint tints faint, and keep an edge that shows in colour alone.
    whiten = _power(spread + (0.05 * _trace(spread) + 1e-5) * floor, -0.5)
    colour = _power(wanted + 0.02 * _trace(wanted) * floor, 0.5)
    return (colour @ whiten @ centred + lent.mean(2, keepdim=True)).view_as(content)


def _flattened(images: Tensor, sigma: float) -> Tensor:
    """Blurred until grain is gone, then with what edges remain made sharp again."""
    smooth, reach = blurred(images, sigma), round(sigma)
    high, low = _highest(smooth, reach), -_highest(-smooth, reach)
    height = (smooth - (high + low) / 2).mean(1, keepdim=True)
    return low.lerp(high, (10 * height / (high - low).mean(1, keepdim=True).add(0.02)).sigmoid())


def _highest(images: Tensor, reach: int) -> Tensor:
    down = functional.max_pool2d(images, (2 * reach + 1, 1), 1, (reach, 0))
    return functional.max_pool2d(down, (1, 2 * reach + 1), 1, (0, reach))


def _deviation(images: Tensor) -> Tensor:
    return images.var((2, 3), keepdim=True).mean(1, keepdim=True).add(1e-8).sqrt()


def _covariance(pixels: Tensor) -> Tensor:
    centred = pixels - pixels.mean(2, keepdim=True)
    return centred @ centred.mT / pixels.shape[2]


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices.cpu())
    return torch.as_tensor(vectors * values[:, None] ** exponent @ vectors.mT).to(matrices)

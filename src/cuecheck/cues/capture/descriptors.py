"""A few numbers for each image, which follow how it was captured more than what it shows."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from cuecheck.cues.capture.edits import radii
from cuecheck.interventions.colour import grey

_SAMPLED = 2048  # pixels behind a quantile
_QUIET = 1e-3  # added before a logarithm, so that flat images are not outliers


def describe(images: Tensor, scale: float = 1.0) -> NDArray[np.float32]:
    """[N, 35] for images of [N, 3, H, W], whose files are `scale` times as large."""
    images = images.float().cpu()
    luma = grey(images)[:, 0]
    chroma = images[:, 0] - images[:, 2]
    saturation = _sample(images).std(1)
    halves = [luma]
    for _ in range(2):
        halves.append(functional.avg_pool2d(halves[-1], 2, ceil_mode=True))
    details = [_quantiles(_laplacian(x), (0.1, 0.3, 0.6, 0.9, 0.99)) for x in halves]
    rings = luma.flatten(1) @ _rings(luma.shape[1:])
    parts = [
        *(np.log(values + _QUIET) for values in details),
        np.log(_quantiles(_laplacian(chroma), (0.3, 0.6, 0.95)) + _QUIET),
        np.log(_quantiles(_checker(luma), (0.3, 0.6, 0.95)) + _QUIET / 2),
        _blockiness(luma, scale),
        _quantiles(luma, (0.005, 0.1, 0.5, 0.9, 0.995)),
        np.log(_quantiles(saturation, (0.5, 0.9)) + 0.01),
        (rings + 0.02).log().diff().numpy(),
        _quantiles(luma[:, radii(luma.shape) > 0.85], (0.9,)),
    ]
    return np.concatenate(parts, 1, dtype=np.float32)


def _sample(maps: Tensor) -> Tensor:
    """About `_SAMPLED` pixels. The step is odd, so that it meets every place in a JPEG block."""
    return maps.flatten(-2)[..., :: maps.shape[-1] * maps.shape[-2] // _SAMPLED | 1]


def _quantiles(maps: Tensor, shares: tuple[float, ...]) -> NDArray[Any]:
    values = np.sort((_sample(maps) if maps.ndim == 3 else maps).numpy(), 1)
    return np.asarray(values[:, [round(share * (values.shape[1] - 1)) for share in shares]])


def _laplacian(maps: Tensor) -> Tensor:
    around = maps[:, :-2, 1:-1] + maps[:, 2:, 1:-1] + maps[:, 1:-1, :-2] + maps[:, 1:-1, 2:]
    return around.sub_(maps[:, 1:-1, 1:-1], alpha=4).abs_()


def _checker(maps: Tensor) -> Tensor:
    """The finest diagonal detail, which is the first that compression drops and noise fills."""
    return maps.diff(dim=1).diff(dim=2).abs_()


def _blockiness(luma: Tensor, scale: float) -> NDArray[Any]:
    """How far small steps gather on JPEG's grid of 8 pixels, and on a grid of any other size."""
    found = []
    for axis in (1, 2):
        profile = luma.diff(n=2, dim=axis).abs_().clamp_max_(0.03).mean(3 - axis)
        size = 4 * luma.shape[axis]
        power = torch.fft.rfft(profile - profile.mean(1, keepdim=True), size).abs() + _QUIET
        grid = [min(round(n * size * scale / 8), size // 2) for n in (1, 2)]
        fine = power[:, size // 12 :]
        found.append(torch.stack([power[:, grid].mean(1), fine.amax(1)], 1) / fine.mean(1)[:, None])
    return torch.stack(found).log().mean(0).numpy()


@functools.cache
def _rings(shape: tuple[int, ...]) -> Tensor:
    """[pixels, 5]: the weights that average each of five rings about the centre."""
    ring = torch.bucketize(radii(shape).flatten(), torch.tensor([0.3, 0.55, 0.72, 0.86]))
    weights = functional.one_hot(ring, 5).float()
    return weights / weights.sum(0).clamp_min(1)

"""Snow and fog."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.corruptions.canvas import Canvas
from cuecheck.interventions.corruptions.filters import streak


def snow(
    images: Tensor,
    canvas: Canvas,
    mean: float,
    spread: float,
    flake: float,
    threshold: float,
    radius: float,
    sigma: float,
    kept: float,
) -> Tensor:
    height, width = canvas.native
    noise = canvas.normal(1, math.ceil(height / flake), math.ceil(width / flake))
    noise = noise.mul_(spread).add_(mean)
    size = [round(side * flake) for side in noise.shape[2:]]
    flakes = functional.interpolate(noise, size, mode="bilinear", align_corners=True)
    flakes = flakes.mul_(flakes >= threshold).clamp_(max=1)
    fall = streak(flakes, radius, sigma, 45 * canvas.uniform() - 90)[..., :height, :width]
    red, green, blue = images[:, :1], images[:, 1:2], images[:, 2:]
    glare = (0.299 * red + 0.587 * green + 0.114 * blue) * 1.5 + 0.5
    whitened = (glare - images).clamp_(min=0).mul_(1 - kept).add_(images)
    return whitened.add_(canvas.fit(fall + fall.flip(2, 3), images))


def fog(images: Tensor, canvas: Canvas, density: float, decay: float) -> Tensor:
    height, width = canvas.native
    cloud = _plasma(canvas, 1 << (max(height, width) - 1).bit_length(), decay)
    layer = canvas.fit(cloud[:, None, :height, :width] * density, images)
    peak = images.amax((1, 2, 3), keepdim=True)
    return (images + layer).mul_(peak / (peak + density))


def _plasma(canvas: Canvas, side: int, decay: float) -> Tensor:
    """A diamond-square fractal on a torus, [N, side, side], from 0 to 1."""
    jitter = canvas.uniform(side, side).numpy()
    heights = np.zeros((len(jitter), 1, 1), dtype=np.float32)
    roughness, used = 1.0, 1
    while (size := heights.shape[1]) < side:
        fresh = jitter.reshape(len(jitter), -1)[:, used : used + 3 * size**2]
        centre, across, down = roughness * fresh.reshape(-1, 3, size, size).swapaxes(0, 1)
        right, below = heights + np.roll(heights, -1, 2), heights + np.roll(heights, -1, 1)
        centre += (right + np.roll(right, -1, 1)) / 4
        across += (right + centre + np.roll(centre, 1, 1)) / 4
        down += (below + centre + np.roll(centre, 1, 2)) / 4
        finer = np.empty((len(heights), 2 * size, 2 * size), dtype=np.float32)
        finer[:, ::2, ::2], finer[:, ::2, 1::2] = heights, across
        finer[:, 1::2, ::2], finer[:, 1::2, 1::2] = down, centre
        # The benchmark applies its decay twice at each halving.
        heights, roughness, used = finer, roughness / decay**2, 4 * size**2
    heights -= heights.min((1, 2), keepdims=True)
    return torch.from_numpy(heights / heights.max((1, 2), keepdims=True))

"""The edge map of edge deformation, in a form that can be part of a saved model.

Nothing here branches on the pixels, so it can be traced. Each threshold is a very steep ramp, so
that another runtime's rounding flips no pixel. Gradients follow a smooth surrogate of each
threshold (Athalye et al., 2018): the true ones are zero, and would make any attack fail.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.cues.texture.edits import blurred, neighbours, sobel

_RADIUS = 3  # within which a patch is compared with others
# One of each opposite pair of neighbours, since the two have the same distance.
_HALF_DISC = [
    (dy, dx)
    for dy in range(_RADIUS + 1)
    for dx in range(-_RADIUS, _RADIUS + 1)
    if (dy, dx) > (0, 0) and dy**2 + dx**2 <= _RADIUS**2
]
_FLAT = 1e-10  # a mean squared distance that is only rounding
_RAMP = 1e-3
_SOFTNESS = 0.1  # of the surrogates, in Sobel's magnitude or in nats
_LONGEST_CHAIN = 32  # of weak pixels that hysteresis follows


def edge_map(images: Tensor, floor: float = 0.3, informative: bool = True) -> Tensor:
    """The mean of Robust Canny's map and self-information's, or the former alone.

    A sum clipped to 1 would lose Canny's lines wherever they cross an informative area.
    """
    lines = robust_canny(images, floor)
    return (lines + informative_pixels(images)) / 2 if informative else lines


def robust_canny(images: Tensor, floor: float = 0.3, low: float = 0.2, high: float = 0.3) -> Tensor:
    """Canny that first zeroes magnitudes up to `floor` (Sun et al., 2021).

    A zeroed pixel could outrank no survivor, so the floor only raises the thresholds.
    """
    low, high = max(low, floor), max(high, floor)
    across, down = sobel(blurred(images, 1.0))
    magnitude = _length(across, down)
    lead = _lead(magnitude, across.detach(), down.detach())
    ridges = _step(lead + _RAMP)[..., 1:-1, 1:-1]  # a tie marks both pixels
    lines = functional.pad(ridges, (1, 1, 1, 1)) * _step(magnitude - low)
    if high > low:
        kept = hysteresis(lines.detach(), (lines * _step(magnitude - high)).detach())
        lines = lines + (kept - lines.detach())
    return lines


def soft_edges(images: Tensor, floor: float) -> Tensor:
    """From 0 to 1 and smooth: how far Canny's gradient is above the floor."""
    return ((_length(*sobel(blurred(images, 1.0))) - floor) / _SOFTNESS).sigmoid()


def _length(across: Tensor, down: Tensor) -> Tensor:
    return (across.square() + down.square() + 1e-8).sqrt()


def _step(margin: Tensor) -> Tensor:
    """1 where `margin` is positive and 0 elsewhere, with a sigmoid's gradient."""
    surrogate = (margin / _SOFTNESS).sigmoid()
    return (margin.detach() / _RAMP).clamp(0, 1) + (surrogate - surrogate.detach())


def _lead(magnitude: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """How far `magnitude` is above both of its interpolated neighbours along the gradient."""
    at = neighbours(magnitude)
    steep, flat = down.abs(), across.abs()
    falling = (across * down).sign().clamp(min=0)
    # Weights in place of branches: one of the last two is always 0.
    diagonal = torch.minimum(steep, flat)
    level, upright = flat - diagonal, steep - diagonal

    def rival(side: int) -> Tensor:
        mixed = level * at(0, side) + upright * at(-side, 0).lerp(at(side, 0), falling)
        return mixed + diagonal * at(-side, side).lerp(at(side, side), falling)

    total = torch.maximum(steep, flat).clamp(min=1e-6)
    return magnitude - torch.maximum(rival(1), rival(-1)) / total


def hysteresis(weak: Tensor, strong: Tensor) -> Tensor:
    """The `weak` pixels that a chain of such, corners included, joins to a `strong` one."""
    for _ in range(_LONGEST_CHAIN):
        strong = torch.minimum(functional.max_pool2d(strong, 3, 1, 1), weak)
    return strong


def informative_pixels(images: Tensor) -> Tensor:
    """Where self-information is above its image's mean. A flat image has no such pixel."""
    information = self_information(images)
    return _step(information - information.mean((2, 3), keepdim=True) - 1e-6)


def self_information(images: Tensor) -> Tensor:
    """−log mean exp(−d/2) over each pixel's neighbours within 3, after Shi et al. (2020).

    d is the squared distance between two 3×3 patches, over its mean in the image, where each
    pair counts once, for the patch that comes first.
    """
    height, width = images.shape[2:]
    margin = _RADIUS + 1
    padded = functional.pad(images, (margin, margin, margin, margin + 1), mode="replicate")
    # In an image laid out as one line, a neighbour is a fixed step away and every slice is dense.
    line, row = padded.flatten(1), width + 2 * margin
    steps = [dy * row + dx for dy, dx in _HALF_DISC]
    length = line.shape[1] - max(steps)
    others = torch.stack([line[:, step : step + length] for step in steps], 1)
    gaps = (others - line[:, None, :length]).square()
    rows = gaps[..., :-2] + gaps[..., 1:-1] + gaps[..., 2:]
    patches = rows[..., : -2 * row] + rows[..., row:-row] + rows[..., 2 * row :]
    first, span = _RADIUS * row + _RADIUS, height * row  # the first pixel's patch starts here

    def as_image(values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, (height, row))[:, None, :, :width]

    usual = as_image(patches[..., first : first + span].mean(1)).mean((2, 3), keepdim=True)
    alike = (patches * (-0.5 / math.log(2) / usual[:, 0].clamp(min=_FLAT))).exp2()  # exp is slower
    total = alike[..., first : first + span].sum(1)
    for step, onward in zip(steps, alike.unbind(1), strict=True):
        total = total + onward[:, first - step : first - step + span]
    return -(as_image(total) / (2 * len(steps))).clamp(min=1e-30).log()

"""Pictures with detail at every scale and nothing of any class: coloured Julia sets."""

import math

import torch
from torch import Tensor

from cuecheck.interventions.base import uniform

_ITERATIONS = 40
_ESCAPED = 16.0  # far enough out for the count of steps to be interpolated smoothly
_BACKWARDS = 12


def fractals(seeds: Tensor, shape: tuple[int, int]) -> Tensor:
    """[N, 3, H, W] from 0 to 1, on the CPU. Each depends on its own seed alone."""
    draws = uniform(seeds, 10 + _BACKWARDS)
    angle, margin, zoom, turn = draws[:, :4].T
    pace, phase = draws[:, 4:7, None, None], draws[:, 7:10, None, None]
    # Julia sets are most intricate for constants just outside the Mandelbrot set's main body.
    rim = torch.polar(1 + 0.15 * margin, 2 * math.pi * (0.1 + 0.8 * angle))
    constants = rim / 2 - rim.square() / 4
    reach = torch.polar(1.5 * 0.1**zoom, 2 * math.pi * turn)
    rows, columns = (torch.linspace(-1, 1, side) * side / max(shape) for side in shape)
    plane = torch.complex(*torch.meshgrid(rows, columns, indexing="ij"))
    points = _on_the_set(constants, draws[:, 10:])[:, None, None] + reach[:, None, None] * plane
    steps = escape_steps(points, constants[:, None, None])
    depth = steps.clamp_min(0).sqrt()[:, None]
    return (1 + torch.cos((1 + 3 * pace) * depth + 2 * math.pi * phase)) / 2


def _on_the_set(constants: Tensor, coins: Tensor) -> Tensor:
    """Running z² + c backwards is drawn to the set, so a view centred there is never blank."""
    points = torch.ones_like(constants)
    for coin in coins.T:
        points = (points - constants).sqrt() * torch.where(coin < 0.5, 1, -1)
    return points


def escape_steps(points: Tensor, constants: Tensor) -> Tensor:
    """How many rounds of z² + c each point takes to escape, as a continuous number."""
    x, y = points.real.clone(), points.imag.clone()
    steps = torch.zeros_like(x)
    for _ in range(_ITERATIONS):
        xx, yy = x * x, y * y
        inside = xx + yy < _ESCAPED**2
        y = torch.where(inside, 2 * x * y + constants.imag, y)
        x = torch.where(inside, xx - yy + constants.real, x)
        steps += inside
    return steps - (x.hypot(y).clamp_min(_ESCAPED).log() / math.log(_ESCAPED)).log2()

"""Frost from drawn ice crystals, in place of the benchmark's six photographs."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft
from torch import Tensor

from cuecheck.core.spec import Colour
from cuecheck.interventions.corruptions.canvas import Canvas

SIDE = 384
FRONDS, BARBS, LONGEST = 260, 28, 90


class Pane(NamedTuple):
    """One photograph's mean colour, its spread within a crop, and how its power falls off."""

    mean: Colour
    spread: Colour
    slope: float


PANES = (
    Pane((0.30, 0.58, 0.65), (0.08, 0.05, 0.05), 1.3),
    Pane((0.79, 0.81, 0.84), (0.07, 0.08, 0.08), 1.0),
    Pane((0.79, 0.81, 0.84), (0.07, 0.08, 0.08), 1.0),
    Pane((0.54, 0.60, 0.65), (0.11, 0.11, 0.12), 1.0),
    Pane((0.44, 0.48, 0.53), (0.17, 0.17, 0.16), 1.0),
    Pane((0.28, 0.37, 0.41), (0.14, 0.17, 0.19), 1.0),
)


def frost(images: Tensor, canvas: Canvas, kept: float, added: float, stride: int) -> Tensor:
    """Adds every `stride`th pixel of a random part of a random pane."""
    height, width = canvas.native
    crops = []
    for generator in canvas.generators:
        number, top, left = generator.integers((len(PANES), SIDE, SIDE)).tolist()
        rows = _pane(number).take(top + stride * np.arange(height), 1, mode="wrap")
        crops.append(rows.take((left + stride * np.arange(width)) % SIDE, 2))
    return canvas.fit(torch.from_numpy(np.stack(crops)).mul_(added), images) + images * kept


@cache
def _pane(number: int) -> NDArray[np.float32]:
    """[3, SIDE, SIDE], which tiles. Like the photographs, the panes are the same in every run."""
    pane = PANES[number]
    spectrum = fft.rfft2(_crystals(np.random.default_rng(number)))
    cycles = np.hypot(fft.fftfreq(SIDE)[:, None], fft.rfftfreq(SIDE)) * SIDE
    rings = cycles.round().astype(int)
    power = np.bincount(rings.ravel(), np.abs(spectrum).ravel() ** 2) / np.bincount(rings.ravel())
    # Models react to how power is spread over frequencies, so give it a photograph's spread.
    wanted = (cycles + 2) ** -pane.slope * np.exp(-((cycles / (0.4 * SIDE)) ** 2))
    ice = fft.irfft2(spectrum * wanted / np.sqrt(power[rings]), (SIDE, SIDE))
    ice = (ice - ice.mean()) / ice.std()
    mean, spread = np.array([pane.mean, pane.spread])[..., None, None]
    return np.asarray(np.clip(mean + spread * ice, 0, 1), dtype=np.float32)


def _crystals(generator: np.random.Generator) -> NDArray[np.float64]:
    """Bent stems with barbs that shorten toward the tip. Points are complex numbers."""
    roots = SIDE * (generator.random((FRONDS, 1)) + 1j * generator.random((FRONDS, 1)))
    lengths = LONGEST * generator.uniform(0.3, 1, (FRONDS, 1))
    heading = generator.uniform(0, 2 * np.pi, (FRONDS, 1))
    along = np.linspace(0, 1, 4 * BARBS)
    directions = np.exp(1j * (heading + generator.normal(0, 0.5, (FRONDS, 1)) * along))
    stems = roots + np.cumsum(directions, axis=1) * lengths / len(along)
    turns = np.exp(0.8j * (-1) ** np.arange(BARBS))
    sizes = lengths * (1.1 - along[::4]) * generator.uniform(0.1, 0.3, (FRONDS, BARBS))
    tips = directions[:, ::4] * turns * sizes
    barbs = stems[:, ::4, None] + tips[..., None] * np.linspace(0, 1, 24)
    points = np.concatenate([stems, stems, barbs.reshape(FRONDS, -1)], axis=1)
    places = (points.imag % SIDE).astype(int) % SIDE * SIDE + (points.real % SIDE).astype(
        int
    ) % SIDE
    shine = np.broadcast_to(generator.uniform(0.3, 1, (FRONDS, 1)), places.shape)
    ink = np.bincount(places.ravel(), shine.ravel(), SIDE**2)
    return np.asarray(np.tanh(ink / 2).reshape(SIDE, SIDE), dtype=np.float64)

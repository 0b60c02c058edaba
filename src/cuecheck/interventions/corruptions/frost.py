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
FRONDS, BARBS, LONGEST = 700, 28, 90


class Pane(NamedTuple):
    """Statistics of one photograph's 224 px crops."""

    mean: Colour
    tint: Colour  # each channel's contrast, against that of all three
    octaves: tuple[float, ...]  # RMS under 1/32 of a cycle a pixel, then in each doubling


PANES = (
    Pane((0.32, 0.59, 0.65), (1.35, 0.79, 0.73), (0.055, 0.016, 0.018, 0.027, 0.024)),
    Pane((0.77, 0.79, 0.83), (0.97, 1.00, 1.03), (0.047, 0.030, 0.031, 0.033, 0.025)),
    Pane((0.78, 0.80, 0.84), (0.97, 1.00, 1.03), (0.047, 0.029, 0.030, 0.032, 0.024)),
    Pane((0.56, 0.62, 0.67), (0.98, 0.98, 1.03), (0.053, 0.035, 0.042, 0.053, 0.042)),
    Pane((0.40, 0.44, 0.49), (1.01, 1.01, 0.98), (0.077, 0.053, 0.054, 0.055, 0.048)),
    Pane((0.27, 0.35, 0.38), (0.83, 1.00, 1.15), (0.109, 0.047, 0.052, 0.058, 0.042)),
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
    frequency = np.hypot(fft.fftfreq(SIDE)[:, None], fft.fftfreq(SIDE))
    spectrum = fft.fft2(_crystals(np.random.default_rng(number)), norm="forward")
    # Lines drawn a pixel wide are sharper than a lens would leave them.
    spectrum *= np.exp(-8 * frequency**2) * (frequency > 0)
    # Models react to how power is spread over frequencies, so give it the photograph's spread.
    octave = np.digitize(frequency, [1 / 32, 1 / 16, 1 / 8, 1 / 4])
    drawn = np.sqrt(np.bincount(octave.ravel(), np.abs(spectrum).ravel() ** 2))
    ice = fft.ifft2(spectrum * (np.array(pane.octaves) / drawn)[octave], norm="forward").real
    mean, tint = np.array([pane.mean, pane.tint])[..., None, None]
    return np.asarray(np.clip(mean + tint * ice, 0, 1), dtype=np.float32)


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
    rows, columns = np.floor([points.imag, points.real]).astype(int) % SIDE
    places = rows * SIDE + columns
    shine = np.broadcast_to(generator.uniform(0.3, 1, (FRONDS, 1)), places.shape)
    ink = np.bincount(places.ravel(), shine.ravel(), SIDE**2)
    return np.asarray(np.tanh(ink / 3).reshape(SIDE, SIDE), dtype=np.float64)

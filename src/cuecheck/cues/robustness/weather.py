"""Corruptions from the weather: snow, fog, frost and spatter. Frost is drawn, not photographed."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft
from torch import Tensor
from torch.nn import functional

from cuecheck.core.spec import Colour
from cuecheck.cues.robustness.optics import Sampler, separable, smooth, streak

SIDE = 384
FRONDS, BARBS, LONGEST = 700, 28, 90

WATER = (175 / 255, 238 / 255, 238 / 255)
MUD = (63 / 255, 42 / 255, 20 / 255)
FARTHEST = 20
STRONG_EDGE = 150
EMBOSS = {(-1, -1): -2, (-1, 0): -1, (0, -1): -1, (0, 1): 1, (1, 0): 1, (1, 1): 2}


def snow(
    images: Tensor,
    sampler: Sampler,
    mean: float,
    spread: float,
    flake: float,
    threshold: float,
    radius: float,
    sigma: float,
    kept: float,
) -> Tensor:
    height, width = sampler.native
    noise = sampler.normal(1, math.ceil(height / flake), math.ceil(width / flake))
    noise = noise.mul_(spread).add_(mean)
    size = [round(side * flake) for side in noise.shape[2:]]
    flakes = functional.interpolate(noise, size, mode="bilinear", align_corners=True)
    flakes = flakes.mul_(flakes >= threshold).clamp_(max=1)
    fall = streak(flakes, radius, sigma, 45 * sampler.uniform() - 90)[..., :height, :width]
    red, green, blue = images[:, :1], images[:, 1:2], images[:, 2:]
    glare = (0.299 * red + 0.587 * green + 0.114 * blue) * 1.5 + 0.5
    whitened = (glare - images).clamp_(min=0).mul_(1 - kept).add_(images)
    return whitened.add_(sampler.fit(fall + fall.flip(2, 3), images))


def fog(images: Tensor, sampler: Sampler, density: float, decay: float) -> Tensor:
    height, width = sampler.native
    cloud = _plasma(sampler, 1 << (max(height, width) - 1).bit_length(), decay)
    layer = sampler.fit(cloud[:, None, :height, :width] * density, images)
    peak = images.amax((1, 2, 3), keepdim=True)
    return (images + layer).mul_(peak / (peak + density))


def _plasma(sampler: Sampler, side: int, decay: float) -> Tensor:
    """A diamond-square fractal on a torus, [N, side, side], from 0 to 1."""
    jitter = sampler.uniform(side, side).numpy()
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


class Pane(NamedTuple):
    """The statistics of 224 px crops of one of the benchmark's frost photographs."""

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


def frost(images: Tensor, sampler: Sampler, kept: float, added: float, stride: int) -> Tensor:
    """Adds every `stride`th pixel of a random part of a random pane."""
    height, width = sampler.native
    crops = []
    for generator in sampler.generators:
        number, top, left = generator.integers((len(PANES), SIDE, SIDE)).tolist()
        rows = _pane(number).take(top + stride * np.arange(height), 1, mode="wrap")
        crops.append(rows.take((left + stride * np.arange(width)) % SIDE, 2))
    return sampler.fit(torch.from_numpy(np.stack(crops)).mul_(added), images) + images * kept


@cache
def _pane(number: int) -> NDArray[np.float32]:
    """Draws a [3, SIDE, SIDE] frost pattern that tiles, and is the same in every run."""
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


def spatter(
    images: Tensor,
    sampler: Sampler,
    mean: float,
    spread: float,
    sigma: float,
    threshold: float,
    water: float,
    mud: float,
) -> Tensor:
    """Either `water` is the strength of clear drops, or `mud` is the blur of opaque ones."""
    liquid = smooth(sampler.normal(1, *sampler.native), sigma).mul_(spread).add_(mean)
    wet = liquid >= threshold
    if mud:
        cover = smooth(wet.float(), mud)
        cover = sampler.fit(cover.mul_(cover >= 0.8), images)
        return (images.new_tensor(MUD)[:, None, None] - images).mul_(cover).add_(images)
    depth = liquid.mul_(wet).mul_(255).floor_().clamp_(max=255)
    shine = depth * _relief(_distance(_outline(depth)))
    # A small image may have no drop at all.
    shine /= shine.amax((2, 3), keepdim=True).clamp_(min=1)
    return sampler.fit(shine, images) * (water * images.new_tensor(WATER)[:, None, None]) + images


def _near(padded: Tensor, down: int, across: int) -> Tensor:
    """Each pixel's neighbour, from a layer padded by one."""
    height, width = padded.shape[2:]
    return padded[..., 1 + down : height - 1 + down, 1 + across : width - 1 + across]


def _outline(depth: Tensor) -> Tensor:
    """Canny's edges. A drop's rim is always a strong edge, so weak ones are not traced."""
    padded = functional.pad(depth, [1] * 4, mode="replicate").short()
    rise, run = padded[..., 2:, :] - padded[..., :-2, :], padded[..., 2:] - padded[..., :-2]
    down = rise[..., :-2] + 2 * rise[..., 1:-1] + rise[..., 2:]
    across = run[..., :-2, :] + 2 * run[..., 1:-1, :] + run[..., 2:, :]
    steep, wide = down.abs(), across.abs()
    slope = steep + wide
    around = functional.pad(slope, [1] * 4)

    def crest(rows: int, columns: int) -> Tensor:
        return (slope > _near(around, -rows, -columns)) & (slope >= _near(around, rows, columns))

    # 12 / 29 is the tangent of 22.5 degrees.
    level, upright = 29 * steep < 12 * wide, 29 * wide < 12 * steep
    falling = (down ^ across) >= 0
    diagonal = ~(level | upright) & (falling & crest(1, 1) | ~falling & crest(1, -1))
    return (slope > STRONG_EDGE) & (level & crest(0, 1) | upright & crest(1, 0) | diagonal)


def _distance(edges: Tensor) -> Tensor:
    """Measures each pixel's distance to the nearest edge, up to FARTHEST."""
    squares = (~edges).short() * FARTHEST**2
    for dim in (2, 3):
        source, length = squares.clone(), squares.shape[dim]
        for step in range(1, min(FARTHEST, length)):
            moved = source + step**2
            for start, other in ((0, step), (step, 0)):
                part = squares.narrow(dim, start, length - step)
                torch.minimum(part, moved.narrow(dim, other, length - step), out=part)
    return squares.float().sqrt_()


def _relief(distance: Tensor) -> Tensor:
    """Distances with their histogram flattened, lit from one corner."""
    bins = _box(distance).div_(9).floor_().long().flatten(1)
    counts = torch.stack([row.bincount(minlength=FARTHEST + 1) for row in bins]).cumsum(1)
    above = counts - counts.gather(1, bins.amin(1, keepdim=True))
    tones = (255 * above / above[:, -1:].clamp(min=1)).round()
    heights = tones.gather(1, bins).view_as(distance)
    padded = functional.pad(heights, [1] * 4, mode="reflect")
    for place, weight in EMBOSS.items():
        heights.add_(_near(padded, *place), alpha=weight)
    return _box(heights.clamp_(0, 255))


def _box(layer: Tensor) -> Tensor:
    return separable(layer, (1, 1, 1), "reflect")

"""Whether the data offers a narrow frequency cue: a peak or a ring in one class's spectra.

It needs no model. A class must stand out more at a frequency than at both lower and higher ones in
the same direction. So blur, noise and straight edges, which change whole ranges, make no peak.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from scipy.signal import windows
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, chunks
from cuecheck.edits.base import grey
from cuecheck.engine.run import Run
from cuecheck.probing.probe import Cause, Equaliser

_WIDTHS = (1, 3, 7)  # of a peak or a ring, in cycles an image
_TAPER = 0.25  # of each side, so that an image's own edges make no stripes
_QUIET = 1e-6  # about the power that rounding to bytes leaves
_MOST_OWN, _MOST_OTHERS, _AT_ONCE = 64, 160, 16
_MOST_EXPLAINING = 3
_STEADY = 0.1  # the least spread of a log ratio, so that a tiny, exact ripple is no peak
_ERRORS = 3.6  # standard errors, which the best of thousands of frequencies gains by chance

OFFERED = 0.5  # the strength above which a class is worth a search


class Prominence:
    """Measures how far each peak and ring stands above its neighbours, in log power."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._shape = shape
        down, across = (torch.tensor(windows.tukey(n, _TAPER), dtype=torch.float32) for n in shape)
        self._taper = (down[:, None] * across).to(device)
        self._middle = torch.tensor(shape)[:, None] // 2
        bins = torch.cartesian_prod(*(torch.arange(n) for n in shape)).T - self._middle
        self._radius = bins.float().norm(dim=0)
        ring = self._radius.round().long().clamp_max(min(shape) // 2)
        self._ring, self._ring_sizes = ring.to(device), ring.bincount().to(device)
        self._places = [self._along_the_radius(bins, width).to(device) for width in _WIDTHS]

    def _along_the_radius(self, bins: Tensor, width: int) -> Tensor:
        """[3, peaks]: each peak's place in the flat spectrum, and those inside and outside it."""
        gap, stride = width + 1, (width + 1) // 2
        kept = (bins[0] <= 0) & (bins % stride == 0).all(0) & (self._radius > 2 * gap)
        if width == _WIDTHS[-1]:  # its outer neighbour would wrap far round, to lower frequencies
            kept &= (bins.abs() + gap <= self._middle).all(0)
        step = (gap * bins[:, kept] / self._radius[kept]).round().long()
        places = (bins[:, kept] + self._middle + way * step for way in (0, -1, 1))
        height, across = self._shape
        return torch.stack([row % height * across + column % across for row, column in places])

    def __call__(self, images: Tensor) -> Tensor:
        """[2, N, peaks and rings]: the rise above the inner neighbour, and above the outer."""
        luma = grey(images)
        planes = torch.cat([luma, images[:, ::2] - luma], 1).contiguous()
        planes = (planes - planes.mean((2, 3), keepdim=True)) * self._taper
        # One complex transform serves both colour planes.
        spectra = (planes[:, 0], torch.complex(planes[:, 1], planes[:, 2]))
        waves = torch.stack([torch.fft.fft2(x, norm="ortho") for x in spectra], 1)
        power = waves.real.square() + waves.imag.square()
        power = power + power.flip(2, 3).roll((1, 1), (2, 3))
        logs = torch.fft.fftshift((power + _QUIET).log(), (2, 3))
        rings = logs.new_zeros(*logs.shape[:2], len(self._ring_sizes))
        rings = rings.index_add(2, self._ring, logs.flatten(2)) / self._ring_sizes
        found = []
        for width, places in zip(_WIDTHS, self._places, strict=True):
            found.append(_smoothed(logs, width).flatten(2)[..., places])
            gap = width + 1
            means = functional.avg_pool1d(rings[..., gap:-1], width, 1)
            found.append(means.unfold(2, 2 * gap + 1, 1)[..., [gap, 0, -1]].mT)
        levels = torch.cat(found, 3).permute(2, 0, 1, 3).flatten(2)
        return levels[0] - levels[1:]


def _smoothed(maps: Tensor, width: int) -> Tensor:
    """The mean of each square of an odd `width`. A spectrum wraps around."""
    if width == 1:
        return maps
    sums = functional.pad(maps, (width // 2,) * 4, mode="circular")
    for axis in (2, 3):
        first, second, *rest = sums.unfold(axis, width, 1).unbind(-1)
        sums = reduce(Tensor.add_, rest, first + second)
    return sums / width**2


def offering(
    data: ImageSet, spec: InputSpec, classes: Sequence[int], run: Run, known: Sequence[Cause] = ()
) -> list[int]:
    """The classes with a peak that none of the `known` causes explains.

    A ruler's ticks make a peak too, and the model has already been tested with the ruler itself.
    """

    def peaked(images: ImageSet, among: Sequence[int]) -> list[int]:
        strengths = peak_strengths(images, spec, among, run) if among else {}
        return [label for label in strengths if strengths[label] > OFFERED]

    left = peaked(data, classes)
    drawn = [c for c in known if c.equaliser and not (c.mixed or c.faint or c.vague)]
    for cause in drawn[:_MOST_EXPLAINING]:
        equaliser = Equaliser(cause.redrawing, data) if cause.redrawing else cause.equaliser
        assert equaliser is not None
        left = peaked(equaliser.applied_to(data, spec, run), left)
    return left


def peak_strengths(
    data: ImageSet, spec: InputSpec, classes: Sequence[int], run: Run
) -> dict[int, float]:
    """How plainly each class's best peak or ring sets it apart from the other classes.

    That is the distance between their means in standard deviations, less what chance could add.
    """
    table, labels, seed = data.table, data.table["label"], run.seed_for("spectral peaks")

    def measured() -> Arrays:
        prominence = Prominence(spec.shape, run.device)

        def moments(rows: Index) -> Tensor:
            """The sums of both rises and of their mean's square, so that memory stays flat."""
            parts = chunks(rows, _AT_ONCE) if len(rows) else []

            def sums(number: int) -> Tensor:
                rises = prominence(data.load(parts[number], spec).images.to(run.device))
                return torch.cat([rises, rises.mean(0, True).square()]).sum(1).cpu()

            start = torch.zeros((), dtype=torch.float64)
            return sum((one.double() for one in run.shared("peaks", len(parts), sums)), start)

        pooled = balanced_sample(table, np.arange(len(data)), _MOST_OTHERS, seed)
        shared = {label: pooled[labels[pooled] == label] for label in classes}
        both = {label: moments(rows) for label, rows in shared.items()}
        pool, strengths = sum(both.values(), moments(pooled[~np.isin(labels[pooled], classes)])), []
        for label in classes:
            rows = balanced_sample(table, np.flatnonzero(labels == label), _MOST_OWN, seed)
            rest = np.setdiff1d(rows, shared[label])
            counts = len(shared[label]) + len(rest), len(pooled) - len(shared[label])
            strengths.append(_strength(both[label] + moments(rest), pool - both[label], counts))
        return {"strengths": np.array(strengths)}

    key = "spectral peaks", data.fingerprint(), classes, seed
    return dict(zip(classes, run.remember(spec, key, measured)["strengths"].tolist(), strict=True))


def _strength(own: Tensor, others: Tensor, counts: tuple[int, int]) -> float:
    means = [sums / count for sums, count in zip((own, others), counts, strict=True)]
    squares = (n * (m[2] - m[:2].mean(0).square()) for m, n in zip(means, counts, strict=True))
    spread = (sum(squares, torch.zeros(())) / (sum(counts) - 2) + _STEADY**2).sqrt()
    apart = float(((means[0] - means[1])[:2].amin(0) / spread).max())
    return apart - _ERRORS * math.sqrt(1 / counts[0] + 1 / counts[1])

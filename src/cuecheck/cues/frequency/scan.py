"""The `spectrum` scan: whether the strength of coarse and fine patterns gives the label away."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from cuecheck.core.files import Arrays
from cuecheck.plugins import register
from cuecheck.scanning import SIDE, Floats
from cuecheck.scanning.judging import (
    Tolerance,
    audit_of_flagged,
    class_sums,
    numbers,
    predict_labels,
)
from cuecheck.scanning.survey import ScanFinding, Survey, Views

_RINGS = (0.5, 2.5, 4.5, 7.5, 10.5, 13.5, 16.5)  # inner edges, in cycles
_DIRECTIONS = ("vertical", "rising diagonal", "horizontal", "falling diagonal")  # of the stripes
_HALF = SIDE // 2 + 1


def _bands() -> tuple[list[str], Floats]:
    """Returns the bands' names, and the matrix that averages a half spectrum over each band."""
    down, across = np.meshgrid(np.fft.fftfreq(SIDE, 1 / SIDE), np.arange(_HALF), indexing="ij")
    ring = np.digitize(np.hypot(down, across), _RINGS) - 1
    direction = np.round(np.arctan2(down, across) / (np.pi / 4)) % 4
    bands = {
        f"{name} stripes from {int(edge) + 1} cycles": inside.ravel() / inside.sum()
        for k, edge in enumerate(_RINGS)
        for d, name in enumerate(_DIRECTIONS)
        if (inside := (ring == k) & (direction == d)).any()
    }
    return list(bands), np.stack(list(bands.values()), 1).astype(np.float32)


_BANDS, _POOL = _bands()
_VIEWS = {"whole": "per image", "patch": f"per {SIDE} pixels"}


@register("spectrum", revision=1)
@dataclass(frozen=True)
class SpectrumScan:
    """Predicts the label from the strength of coarse and fine patterns alone.

    Those strengths are the image's Fourier spectrum, taken of the whole image at 32 px and of
    patches at full resolution. They describe textures and the direction of stripes, but not shapes.
    """

    allowed_by: ClassVar[tuple[str, ...]] = ("frequency",)  # the probe of the same cue

    tolerance: Tolerance = 0.1

    def describe(self, views: Views) -> Arrays:
        whole = patch = _amplitudes(views.thumbnails[0])
        if not views.are_thumbnails:
            patch = views.mean_of_patches(_amplitudes(views.patches[0]))
        labels, codes = np.unique(views.labels, return_inverse=True)
        described: Arrays = {"labels": labels}
        for view, amplitudes in zip(_VIEWS, (whole, patch), strict=True):
            described[view] = np.log(np.square(amplitudes) @ _POOL + 1e-4)
            described[f"{view} sums"] = class_sums(amplitudes, codes, len(labels))
        return described

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        views = ["whole"] if np.array_equal(described["whole"], described["patch"]) else [*_VIEWS]
        names = [f"energy of {band} {_VIEWS[view]}" for view in views for band in _BANDS]
        values = np.concatenate([described[view] for view in views], 1)
        found = predict_labels(survey, numbers(names, values), self.tolerance)
        classes = np.array(survey.images.class_names)
        counts = np.bincount(survey.images.table["label"], minlength=len(classes))
        maps = {"class_names": classes[counts > 0]}
        for view in views:
            sums = class_sums(described[f"{view} sums"], described["labels"], len(classes))
            maps[view] = _centred(adcs(sums[counts > 0] / counts[counts > 0, None]))
        exhibits = {**found.exhibits, "adcs": maps}
        return replace(found, audit=audit_of_flagged("frequency", found.result), exhibits=exhibits)


def _amplitudes(grey: Floats) -> Floats:
    return np.asarray(np.abs(fft.rfft2(grey, norm="forward")).reshape(len(grey), -1), np.float32)


def adcs(means: NDArray[Any]) -> NDArray[np.int16]:
    """At each frequency, the classes with a lower mean amplitude less those with a higher.

    This is the accumulative difference of class-wise average spectra (Wang et al., ICCV 2023).
    """
    ranked = np.sort(means, 0)
    columns = [
        known.searchsorted(own, "left") + known.searchsorted(own, "right") - len(means)
        for own, known in zip(means.T, ranked.T, strict=True)
    ]
    return np.stack(columns, 1).astype(np.int16)


def _centred(half: NDArray[Any]) -> NDArray[Any]:
    """[C, SIDE, SIDE] with zero frequency in the middle. A real image's spectrum is symmetric."""
    half = half.reshape(-1, SIDE, _HALF)
    mirrored = half[:, -np.arange(SIDE), _HALF - 2 : 0 : -1]
    return np.fft.fftshift(np.concatenate([half, mirrored], 2), (1, 2))

"""Synthetic frequency bands, after Wang et al. (2023)."""

import functools
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.hashing import derive_seed
from cuecheck.core.table import Table
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic.benchmark import (
    SPLITS,
    Benchmark,
    PlantedCue,
    Rendered,
    RenderedImages,
    numbered,
)

CLASS_NAMES = ("c0", "c1", "c2", "c3")
SIZE = 32
PATTERN = tuple((step, step) for step in range(1, SIZE // 2, 2))

_EDGES = (4, 8, 12)  # quarters of the highest frequency; the corners join the last band
_WAVES = 16  # in each image, besides the pattern

# One of each conjugate pair, as cycles down and across. Those at SIZE / 2 have no free phase.
_FREE = np.array(
    [
        (down, across)
        for down in range(1 - SIZE // 2, SIZE // 2)
        for across in range(SIZE // 2)
        if (across > 0 or down > 0) and (down, across) not in PATTERN
    ]
)
_RADIUS = np.hypot(*_FREE.T)
_BAND = np.searchsorted(_EDGES, _RADIUS) + 1

Count = Annotated[int, Field(ge=4, le=1_000_000, multiple_of=4)]


@register("bands", revision=1)
@dataclass(frozen=True)
class Bands:
    """Four classes of 32 px waves that differ only in their frequencies.

    The spectrum has four radial bands. Class c3 has only the chosen band, c2 has all four, and
    c0 and c1 have the other three. Only c0 has the frequencies (1,1), (3,3) ... (15,15).
    No generator is published, so this recipe is our reading of Wang et al. (2023).
    """

    band: Annotated[int, Field(ge=1, le=4, description="From 1, the lowest, to 4.")] = 1
    train: Annotated[Count, Field(description="Training images.")] = 4000
    val: Annotated[Count, Field(description="Validation images.")] = 1000
    test: Annotated[Count, Field(description="Test images.")] = 1000

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        others = [band for band in (1, 2, 3, 4) if band != self.band]
        bands = [others, others, [1, 2, 3, 4], [self.band]]
        splits = {
            split: RenderedImages(
                f"bands ({split})",
                CLASS_NAMES,
                numbered(np.arange(count) * 4 // count, derive_seed(seed, "bands", split)),
                (SIZE, SIZE),
                functools.partial(_render, bands),
                identity=self.band,
            )
            for split, count in zip(SPLITS, (self.train, self.val, self.test), strict=True)
        }
        of_classes = dict(zip(CLASS_NAMES, bands, strict=True))
        details = {"band": self.band, "edges": _EDGES, "bands": of_classes}
        planted = [
            PlantedCue(cue="frequency", classes=["c3"], details=details),
            PlantedCue(cue="frequency", classes=["c0"], details={"frequencies": {"c0": PATTERN}}),
        ]
        return Benchmark(self, seed, (SIZE, SIZE), splits, planted)


def _render(bands: list[list[int]], rows: Table) -> Rendered:
    spectra = np.zeros((rows.row_count, 3, SIZE, SIZE), dtype=np.complex128)
    for spectrum, label, seed in zip(spectra, rows["label"], rows["seed"], strict=True):
        draw = np.random.default_rng(seed)
        chosen = _choose(bands[label], draw)
        down, across = (np.concatenate([chosen, PATTERN]) if label == 0 else chosen).T
        amplitude, turns = draw.uniform(0.5, 1, (3, len(down))), draw.random((3, len(down)))
        spectrum[:, down, across] = amplitude * np.exp(2j * np.pi * turns)
    waves = np.fft.ifft2(spectra).real
    # Scaled and never clipped, since clipping would spill into other bands.
    images = 0.5 + 0.5 * waves / np.abs(waves).max((1, 2, 3), keepdims=True)
    return torch.from_numpy(images).float(), {}


def _choose(bands: list[int], draw: np.random.Generator) -> NDArray[np.int64]:
    """Draws distinct frequencies in proportion to 1 / (radius + 1), at least one from each band."""
    order = np.argsort(draw.exponential(_RADIUS + 1))
    order = order[np.isin(_BAND[order], bands)]
    _, firsts = np.unique(_BAND[order], return_index=True)
    return np.asarray(_FREE[np.concatenate([order[firsts], np.delete(order, firsts)])[:_WAVES]])

"""A task in which outline and texture each tell the class, tested where they disagree."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.hashing import derive_seed
from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT
from cuecheck.data.groups import TEXTURE_LABEL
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
from cuecheck.synthetic.drawing import OUTLINES, RandomStreams, cover

# Each class's texture, from -1 to 1, given phases across and down.
_TEXTURES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cross": ("level stripes", lambda u, v: v.sin()),
    "disc": ("upright stripes", lambda u, v: u.sin()),
    "square": ("checks", lambda u, v: (2 * u.sin() * v.sin()).clamp(-1, 1)),
    "triangle": ("slanted stripes", lambda u, v: ((u + v) / math.sqrt(2)).sin()),
}
_NAMES = tuple(_TEXTURES)
_SIDE = 32

Count = Annotated[int, Field(ge=24, le=1_000_000)]


@register("textured-shapes", revision=1)
@dataclass(frozen=True)
class TexturedShapes:
    """Four outlines, each filled with its own texture in training.

    In half of the validation and test images, the texture is another class's.
    """

    strength: Annotated[float, Field(gt=0, le=0.5, description="The textures' amplitude.")] = 0.12
    predictive: Annotated[
        bool, Field(description="False makes the twin, whose training textures are random.")
    ] = True
    size: Annotated[int, Field(ge=_SIDE, le=2048, description="The side, in pixels.")] = _SIDE
    train: Annotated[Count, Field(description="Training images.")] = 4000
    val: Annotated[Count, Field(description="Validation images.")] = 600
    test: Annotated[Count, Field(description="Test images.")] = 1200

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        splits = {
            split: self._split(count, derive_seed(seed, "textured", split), split != "train")
            for split, count in zip(SPLITS, (self.train, self.val, self.test), strict=True)
        }
        truth = PlantedCue(
            cue="texture",
            classes=list(_NAMES),
            attribute=TEXTURE_LABEL,
            details={"textures": {name: words for name, (words, _) in _TEXTURES.items()}},
        )
        return Benchmark(self, seed, (self.size, self.size), splits, [truth] * self.predictive)

    def _split(self, count: int, seed: int, conflicting: bool) -> RenderedImages:
        classes = len(_NAMES)
        turn, labels = np.divmod(np.arange(count), classes)
        if conflicting:  # every other image agrees, and the rest go evenly over the other classes
            shift = turn % 2 * (1 + turn // 2 % (classes - 1))
        else:
            shift = turn * (not self.predictive)
        textures = (labels + shift) % classes
        return RenderedImages(
            "textured shapes",
            _NAMES,
            numbered(labels, seed).with_columns(texture=textures),
            (self.size, self.size),
            self._render,
            masks=[OBJECT],
            attributes={TEXTURE_LABEL: [_NAMES[texture] for texture in textures]},
            identity=[self.strength, self.predictive],
        )

    def _render(self, rows: Table) -> Rendered:
        streams, size = RandomStreams(rows["seed"].tolist()), self.size
        axis = torch.linspace(-1, 1, size)
        x, y = axis - streams.uniform(-0.15, 0.15), axis[:, None] - streams.uniform(-0.15, 0.15)
        radius, turn = streams.uniform(0.6, 0.8), streams.uniform(0, 2 * math.pi)
        insides = [cover(OUTLINES[name], x, y, radius, turn, size) for name in _NAMES]

        tilt, pace = streams.uniform(-0.15, 0.15), math.pi * _SIDE / streams.uniform(3, 4)
        across = pace * (x * tilt.cos() + y * tilt.sin()) + streams.uniform(0, 2 * math.pi)
        down = pace * (y * tilt.cos() - x * tilt.sin()) + streams.uniform(0, 2 * math.pi)
        patterns = [draw(across, down) for _, draw in _TEXTURES.values()]

        each = np.arange(rows.row_count)
        inside = torch.stack(insides)[rows["label"], each]
        pattern = torch.stack(patterns)[rows["texture"], each]
        contrast = streams.uniform(0.2, 0.45, 3) * streams.uniform(-1, 1).sign()
        images = streams.uniform(0.4, 0.6, 3) - contrast / 2
        images = images + inside * (contrast + self.strength * pattern)
        for cells, strength in ((4, 0.04), (10, 0.02), (size, 0.015)):
            images = images + streams.clutter(cells, strength, size)
        return images, {OBJECT: inside >= 0.5}

"""The slab data of Shah et al., "The Pitfalls of Simplicity Bias in Neural Networks" (2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.errors import InputError
from cuecheck.core.hashing import derive_seed
from cuecheck.data.npz import Vectors
from cuecheck.data.splitting import Index
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic.benchmark import SPLITS, PlantedCue, Split
from cuecheck.synthetic.sources import Recipe

CLASSES = ("0", "1")
# For each count of slabs and each class: the chance of lying so many slabs from the middle.
_CHANCES = {
    3: ((1, 0), (0, 1)),
    5: ((3 / 4, 0, 1 / 4), (0, 1, 0)),
    7: ((1 / 2, 0, 1 / 2, 0), (0, 7 / 8, 0, 1 / 8)),
}
_MOST_VALUES = 200_000_000

Count = Annotated[int, Field(ge=2, le=1_000_000)]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class SlabSets:
    recipe: "Slabs"
    seed: int
    splits: Mapping[Split, Vectors]
    planted: list[PlantedCue]


@register("slabs", revision=1)
@dataclass(frozen=True)
class Slabs(Recipe):
    """Vectors in which one simple coordinate, and each of many complex ones, tells the class.

    Along a complex coordinate the two classes alternate in slabs. One random rotation hides the
    coordinates, and is kept so that the randomise probe can undo it.
    """

    kind: Annotated[
        Literal["lms", "noisy-lms", "ms-5-7", "ms"],
        Field(description="The simple coordinate is linear, noisy, of 5 slabs, or absent."),
    ] = "lms"
    k: Annotated[int, Field(description="Slabs in each complex coordinate: 3, 5 or 7.")] = 5
    noise: Annotated[
        float, Field(gt=0, le=1, description="For noisy-lms: the share of noisy rows.")
    ] = 0.1
    noise_kind: Annotated[
        Literal["redraw", "flip"],
        Field(description="For noisy-lms: redraw it within the margin, or flip its sign."),
    ] = "redraw"
    dimensions: Annotated[int, Field(ge=2, le=4096, description="Coordinates in all.")] = 50
    margin: Annotated[float, Field(gt=0, description="Half the gap between classes.")] = 0.1
    train: Annotated[Count, Field(description="Training rows.")] = 100_000
    val: Annotated[Count, Field(description="Validation rows.")] = 10_000
    test: Annotated[Count, Field(description="Test rows.")] = 10_000

    def __post_init__(self) -> None:
        if self.k not in _CHANCES:
            raise InputError(f"slabs.k cannot be {self.k}. Choose 3, 5 or 7.")
        if self.kind == "ms-5-7" and self.k == 3:
            raise InputError("slabs.k has no effect on ms-5-7, which has 5 and 7. Leave it out.")
        self._refuse_idle("slabs", "kind", dict.fromkeys(("noise", "noise_kind"), ("noisy-lms",)))
        if self.margin >= 1 / (self._slabs - 1):
            raise InputError(
                f"slabs.margin={self.margin:g} leaves no room for {self._slabs} slabs. "
                f"Keep it below 1/{self._slabs - 1}."
            )
        if (self.train + self.val + self.test) * self.dimensions > _MOST_VALUES:
            raise InputError(
                f"Slabs are held in memory, and these would be over {_MOST_VALUES:,} numbers. "
                "Lower slabs.train or slabs.dimensions."
            )

    @property
    def _slabs(self) -> int:
        return 7 if self.kind == "ms-5-7" else self.k

    def make(self, seed: int = 0, progress: Progress | None = None) -> SlabSets:
        def stream(purpose: str) -> np.random.Generator:
            return np.random.default_rng(derive_seed(seed, "slabs", purpose))

        square = stream("rotation").standard_normal((self.dimensions, self.dimensions))
        rotation, upper = np.linalg.qr(square)
        rotation *= np.sign(upper.diagonal())  # so that no convention of LAPACK's shows
        every = np.arange(self.dimensions)
        sets = {} if self.kind == "ms" else {"simple": every[:1], "complex": every[1:]}
        splits = {}
        for split in SPLITS:
            draw = stream(split)
            labels = draw.permutation(getattr(self, split)) % 2
            columns = [self._first(labels, draw)]
            columns += [slab(labels, self._slabs, self.margin, draw) for _ in every[1:]]
            rows = (np.stack(columns, 1) @ rotation).astype(np.float32)
            splits[split] = Vectors(f"slabs ({split})", rows, labels, rotation, sets)
        cue = PlantedCue(cue="simple", classes=list(CLASSES), details={"coordinates": [0]})
        return SlabSets(self, seed, splits, [cue] if sets else [])

    def _first(self, labels: Index, draw: np.random.Generator) -> Values:
        if self.kind in ("ms", "ms-5-7"):
            return slab(labels, self.k if self.kind == "ms" else 5, self.margin, draw)
        values: Values = (2 * labels - 1) * draw.uniform(self.margin, 1, len(labels))
        if self.kind == "noisy-lms":
            noisy = draw.permutation(len(labels))[: round(self.noise * len(labels))]
            unsure = draw.uniform(-self.margin, self.margin, len(noisy))
            values[noisy] = -values[noisy] if self.noise_kind == "flip" else unsure
        return values


def slab(labels: Index, count: int, margin: float, draw: np.random.Generator) -> Values:
    """One coordinate, with `count` slabs of equal width across [-1, 1]."""
    width = (2 - 2 * margin * (count - 1)) / count
    reached = np.cumsum(_CHANCES[count], 1)[labels]
    place = (draw.random((len(labels), 1)) >= reached).sum(1) * draw.choice((-1, 1), len(labels))
    return np.asarray(place * (width + 2 * margin) + draw.uniform(-1, 1, len(labels)) * width / 2)

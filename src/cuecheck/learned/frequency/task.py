"""What every frequency search is given, and what it returns."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.interventions.spectrum import Fourier
from cuecheck.learned.frequency.grid import FrequencyGrid
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run

_POOL_PIXELS = 256 * 224 * 224  # 150 MB of spectra


@dataclass(frozen=True)
class Goal:
    """What a class's mask should do. On its own, it keeps the class's images in the class."""

    coverage: float
    spare_others: bool = True  # and keeps other images out of it
    necessary: bool = False  # and removing it loses the class
    wrong_label: bool = False  # but with another class as the target: the control


@dataclass(frozen=True)
class Found:
    stages: Tensor  # [stages, C, H, W], boolean; the last stage is the result
    curve: Tensor  # [C, steps]: the loss as the search went on

    @property
    def masks(self) -> Tensor:
        return self.stages[-1]


def foreign(labels: Index, label: int, target: int) -> NDArray[np.bool_]:
    """The images that a mask for `label` should keep from `target`.

    The target's own would make the control look weak, so they count only if no others can.
    """
    others: NDArray[np.bool_] = labels != label
    neither: NDArray[np.bool_] = others & (labels != target)
    return neither if neither.any() else others


class SearchTask:
    """A model, the images set aside for searching, and the classes to search for."""

    def __init__(self, model: Classifier, data: ImageSet, classes: Sequence[int], run: Run) -> None:
        self.model, self.data, self.classes, self.run = model, data, tuple(classes), run
        self.grid = FrequencyGrid(model.spec.shape)
        self.fourier = Fourier(model.spec.shape, model.spec.mean)
        self.key = data.fingerprint(), run.seed
        self.pixels = model.spec.shape[0] * model.spec.shape[1]

    def only(self, classes: Sequence[int]) -> "SearchTask":
        """For fewer classes. It shares the pool, if that has been loaded."""
        narrowed = copy.copy(self)
        narrowed.classes = tuple(classes)
        return narrowed

    def rows_of(self, label: int) -> Index:
        return np.flatnonzero(self.data.table["label"] == label)

    def spectra(self, rows: Index) -> Tensor:
        return self.fourier.spectra(self.run.images(self.data.select(rows), self.model.spec))

    @cached_property
    def wrong_labels(self) -> Mapping[int, int]:
        """A ring through the data's classes in a seeded order, so that none maps to itself."""
        present = np.unique(self.data.table["label"])
        ring = np.random.default_rng(self.run.seed_for("wrong labels")).permutation(present)
        return dict(zip(ring.tolist(), np.roll(ring, 1).tolist(), strict=True))

    @cached_property
    def pool(self) -> tuple[Tensor, Index]:
        """Spectra and labels from which each class draws its other images.

        One pool of fixed size keeps time and memory linear in the number of classes.
        """
        table, size = self.data.table, min(max(_POOL_PIXELS // self.pixels, 32), 1000)
        rows = balanced_sample(table, np.arange(len(self.data)), size, self.run.seed_for("pool"))
        return self.spectra(rows), table["label"][rows]

    @cached_property
    def pool_power(self) -> Tensor:
        return self.log_power(self.pool[0])

    def log_power(self, spectra: Tensor) -> Tensor:
        """[N, P]"""
        power = torch.view_as_real(spectra).square().sum((1, -1))
        return self.grid.per_pair((power + 1e-6).log()).cpu()

    @cached_property
    def typical_margin(self) -> float:
        """How far the model's first choice usually leads: the scale of its logits."""

        def measure() -> Arrays:
            images = self.fourier.images(self.pool[0][:32])
            best = self.run.logits(self.model, images).topk(2).values
            return {"margins": (best[:, 0] - best[:, 1]).cpu().numpy()}

        margins = self.run.remember(self.model, ("margins", self.key), measure)["margins"]
        return max(float(np.median(margins)), 1e-6)

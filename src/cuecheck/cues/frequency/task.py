"""The grid of frequencies, what every search is given, and what it returns."""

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
from cuecheck.edits.spectrum import Fourier
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier

KEEP_PER_STAGE = 0.6

_POOL_PIXELS = 256 * 224 * 224  # 150 MB of spectra


def stage_grids(side: int) -> tuple[int, ...]:
    """Returns the patches along an axis at each stage, as the paper has at 32, 64, 128, 224 px."""
    if side > 128:
        return 4, 8, 16, 28, 56, 112
    return *(cells for cells in (4, 8, 16, 32, 64) if 1.5 * cells <= side), side


class FrequencyGrid:
    """The frequencies of an image, grouped into the conjugate pairs that a mask keeps or drops.

    A tensor whose shape ends in [P] holds one value for each pair.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = height, width = shape
        self.stages = stage_grids(min(shape))
        row, column = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        mirror = (2 * (height // 2) - row) % height * width + (2 * (width // 2) - column) % width
        # A pair is placed by its earlier bin: in the top half, or in the left half of a row.
        first, self.pair_of_bin, self.bins = torch.minimum(row * width + column, mirror).unique(
            return_inverse=True, return_counts=True
        )
        self.pair_of_gain = torch.fft.ifftshift(self.pair_of_bin)[:, : width // 2 + 1].contiguous()
        self.row, self.column = first // width, first % width
        down, across = (self.row - height // 2) / height, (self.column - width // 2) / width
        self.radius: Tensor = 2 * down.hypot(across)  # 1 at Nyquist
        self.pairs = len(first)
        self._down, self._across = down.abs(), across.abs()

    @property
    def paper_coverage(self) -> float:
        return KEEP_PER_STAGE ** len(self.stages)

    def patches(self, cells: int, shifted: bool = False) -> tuple[Tensor, int]:
        """Each pair's patch in the top half of a `cells` × `cells` grid, and how many there are.

        A shifted grid is moved by half a patch. At the finest, each pair is its own patch.
        """
        height, width = self.shape
        if cells >= min(self.shape):
            return torch.arange(self.pairs), self.pairs
        down = (2 * self.row * cells + shifted * height) // (2 * height)
        across = (2 * self.column * cells + shifted * width) // (2 * width)
        rows, columns = cells // 2 + shifted, cells + shifted
        return down.clamp_max(rows - 1) * columns + across, rows * columns

    def sectors(self, count: int) -> tuple[Tensor, int]:
        """Each pair's direction, from horizontal to vertical, with mirror images alike."""
        turn = self._down.atan2(self._across) / (torch.pi / 2)
        return (turn * count).long().clamp_max(count - 1), count

    def axes(self) -> tuple[Tensor, int]:
        """Whether each pair lies on neither axis, one, the other, or both."""
        return (self._down == 0) + 2 * (self._across == 0), 4

    def top(self, scores: Tensor, coverage: float) -> Tensor:
        """The best pairs that together hold at most `coverage` of the bins, and at least one."""
        order = scores.argsort(dim=-1, descending=True, stable=True)
        budget = max(round(coverage * self.shape[0] * self.shape[1]), 2)
        kept = self.bins.to(scores.device)[order].cumsum(-1) <= budget
        return torch.zeros_like(kept).scatter(-1, order, kept)

    def mask(self, values: Tensor) -> Tensor:
        """[..., P] to [..., H, W], with zero frequency in the middle."""
        return values[..., self.pair_of_bin.to(values.device)]

    def gain(self, values: Tensor) -> Tensor:
        """[..., P] to `rfft2`'s layout."""
        return values[..., self.pair_of_gain.to(values.device)]

    def per_pair(self, gains: Tensor) -> Tensor:
        """`rfft2`'s layout to [..., P], averaging where it holds both bins of a pair."""
        index = self.pair_of_gain.flatten().to(gains.device)
        total = gains.new_zeros(*gains.shape[:-2], self.pairs).index_add(
            -1, index, gains.flatten(-2)
        )
        return total.div(index.bincount())

    def low_pass(self, coverage: float) -> Tensor:
        """The [H, W] mask of the lowest frequencies."""
        return self.mask(self.top(-self.radius, coverage))

    def nested(self, scores: Tensor, coverage: float) -> Tensor:
        """[stages, C, H, W]: the top of one ranking at each stage's coverage, then `coverage`."""
        wider = (KEEP_PER_STAGE**stage for stage in range(1, len(self.stages) + 1))
        coverages = [*(share for share in wider if share > 1.05 * coverage), coverage]
        return torch.stack([self.mask(self.top(scores, share)) for share in coverages])


@dataclass(frozen=True)
class Goal:
    """What a class's mask should do. On its own, it keeps the class's images in the class."""

    coverage: float
    spare_others: bool = True  # and keeps other images out of it
    necessary: bool = False  # and removing it loses the class
    wrong_label: bool = False  # but with another class as the target: the control


@dataclass(frozen=True)
class SearchResult:
    """The masks that a search found for each of C classes, and its loss curve."""

    stages: Tensor  # [stages, C, H, W], boolean; the last stage is the result
    curve: Tensor  # [C, steps]: the loss as the search went on

    @property
    def masks(self) -> Tensor:
        return self.stages[-1]


def foreign(labels: Index, label: int, target: int) -> NDArray[np.bool_]:
    """Marks the images that a mask for `label` should keep from being taken for `target`.

    The target's own images would make the control look weak, so they count only if there are no
    others.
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
        """Returns the same task for fewer classes. It shares the pool, if that is loaded."""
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
        """Returns each image's log power at each pair, as [N, P]."""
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

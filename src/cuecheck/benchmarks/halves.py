"""The pictures for one half of a domino: the user's, or drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.benchmarks import sources
from cuecheck.benchmarks.drawing import Dice, cover
from cuecheck.benchmarks.made import MadeImages, Rendered, numbered
from cuecheck.benchmarks.record import Split
from cuecheck.benchmarks.shapes import CLASS_NAMES, shapes_on_demand
from cuecheck.core.errors import InputError, choices
from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.runtime.progress import Progress

SHAPES = ("cross", "ring", "triangle", "square", "disc", "frame")  # in the order they are taken
_PADDED = 7 / 8  # of the side: pictures that fill this much are padded, as 28 px digits are to 32


@dataclass(frozen=True)
class Half:
    classes: tuple[str, ...]  # in the order in which they pair with the other half's
    splits: Mapping[Split, ImageSet]
    shape: tuple[int, int]  # to load at
    fingerprint: str = ""

    def rows_of(self, split: Split, kind: int) -> Index:
        data = self.splits[split]
        return np.flatnonzero(np.array(data.class_names)[data.table["label"]] == self.classes[kind])

    def pictures(self, split: Split, rows: Index, side: int) -> Tensor:
        images = self.splits[split].load(rows, InputSpec(self.shape)).images
        down, across = side - self.shape[0], side - self.shape[1]
        return functional.pad(images, (across // 2, -(-across // 2), down // 2, -(-down // 2)))


def own_half(
    setting: str,
    path: Path,
    classes: Sequence[str],
    columns: Sequence[str],
    side: int,
    held_out: float,
    seed: int,
    progress: Progress,
) -> Half:
    """`setting` names `path` in messages. No `classes` means all, sorted."""
    try:
        with sources.in_our_terms("dominoes"):
            splits = sources.read_splits(path, columns, "")
            chosen = tuple(classes or sorted(splits["train"].class_names))
            splits = {name: _only(data, chosen, setting) for name, data in splits.items()}
            splits, shape, digest = sources.checked(splits, None, progress)
    except InputError as error:
        raise InputError(str(error).replace("dominoes.columns", f"{setting}_columns")) from error
    if not all(_PADDED * side <= length <= side for length in shape):
        shape = side, side
    return Half(chosen, sources.completed(splits, held_out, seed), shape, digest)


def _only(data: ImageSet, classes: Sequence[str], setting: str) -> ImageSet:
    for name in classes:
        if name not in data.class_names:
            raise InputError(
                f"{data.source} has no class '{name}' for {setting}_classes. "
                f"{choices(name, data.class_names)}"
            )
    return data.select(np.isin(np.array(data.class_names)[data.table["label"]], classes))


def drawn_shapes(classes: Sequence[str], counts: Mapping[Split, int], side: int, seed: int) -> Half:
    """Faint outlines in clutter. `counts` are for each class."""
    for name in classes:
        if name not in SHAPES:
            raise InputError(
                f"dominoes.complex_classes names '{name}', which is no drawn shape. "
                f"{choices(name, SHAPES)}"
            )
    splits = {
        split: shapes_on_demand(count * len(CLASS_NAMES), derive_seed(seed, "shapes", split), side)
        for split, count in counts.items()
    }
    return Half(tuple(classes), splits, (side, side))


def drawn_bars(kinds: int, counts: Mapping[Split, int], side: int, seed: int) -> Half:
    """A white bar on black, at its class's angle. `counts` are for each class."""

    def bar(x: Tensor, y: Tensor) -> Tensor:
        return torch.maximum(x.abs() - 1, y.abs() - 0.2)

    def render(rows: Table) -> Rendered:
        dice, axis = Dice(rows["seed"].tolist()), torch.linspace(-1, 1, side)
        x, y = axis - dice.uniform(-0.15, 0.15), axis[:, None] - dice.uniform(-0.15, 0.15)
        turn = torch.from_numpy(rows["label"]).view(-1, 1, 1, 1) + dice.uniform(-0.15, 0.15)
        ink = cover(bar, x, y, dice.uniform(0.5, 0.75), turn * math.pi / kinds, side)
        return ink.expand(-1, 3, -1, -1), {}

    names = tuple(f"bar_{180 * kind / kinds:.4g}" for kind in range(kinds))
    splits = {
        split: MadeImages(
            "drawn bars",
            names,
            numbered(np.arange(count * kinds) % kinds, derive_seed(seed, "bars", split)),
            (side, side),
            render,
        )
        for split, count in counts.items()
    }
    return Half(names, splits, (side, side))

"""A simple picture above a complex one, after the MNIST-CIFAR set of Shah et al. (2020)."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, scramble
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic import sources
from cuecheck.synthetic.benchmark import (
    SOURCE,
    SPLITS,
    Benchmark,
    PlantedCue,
    Rendered,
    RenderedImages,
    Split,
    numbered,
)
from cuecheck.synthetic.drawing import CLASS_NAMES, RandomStreams, cover, shapes_on_demand
from cuecheck.synthetic.sources import DataOrShapes, HeldOut

SHAPES = ("cross", "ring", "triangle", "square", "disc", "frame")  # in the order they are taken
_PADDED = 7 / 8  # of the side: pictures that fill this much are padded, as 28 px digits are to 32

SIMPLE, COMPLEX = "simple", "complex"
_ROW = "row:"  # the prefix of a half's column: which of its pictures an image has
_DRAWN: dict[Split, int] = {"train": 4000, "val": 1000, "test": 1000}

Count = Annotated[int | None, Field(ge=2, le=1_000_000)]
Names = tuple[str, ...]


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
    """Loads the user's pictures for one half: those of `classes`, or else of all, sorted.

    `setting` is the name that messages give to `path`.
    """
    try:
        with sources.reworded_errors("dominoes"):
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
        streams, axis = RandomStreams(rows["seed"].tolist()), torch.linspace(-1, 1, side)
        x, y = axis - streams.uniform(-0.15, 0.15), axis[:, None] - streams.uniform(-0.15, 0.15)
        turn = torch.from_numpy(rows["label"]).view(-1, 1, 1, 1) + streams.uniform(-0.15, 0.15)
        ink = cover(bar, x, y, streams.uniform(0.5, 0.75), turn * math.pi / kinds, side)
        return ink.expand(-1, 3, -1, -1), {}

    names = tuple(f"bar_{180 * kind / kinds:.4g}" for kind in range(kinds))
    splits = {
        split: RenderedImages(
            "drawn bars",
            names,
            numbered(np.arange(count * kinds) % kinds, derive_seed(seed, "bars", split)),
            (side, side),
            render,
        )
        for split, count in counts.items()
    }
    return Half(names, splits, (side, side))


@register("dominoes", revision=1)
@dataclass(frozen=True)
class Dominoes:
    """A simple picture above a complex one, such as a digit above a photograph.

    The complex half is the class, and the simple half agrees with it. Each half is drawn unless
    you give data for it.
    """

    simple: Annotated[
        Path | None, Field(description="Class folders or a manifest. Default: drawn bars.")
    ] = None
    complex: DataOrShapes = None
    simple_classes: Annotated[
        Names, Field(description="Paired in order with complex_classes. Default: all, sorted.")
    ] = ()
    complex_classes: Annotated[
        Names, Field(description="They name the classes. Default: all, sorted, or two shapes.")
    ] = ()
    simple_columns: Annotated[Names, Field(description="Its manifest's roles: label=digit.")] = ()
    complex_columns: Annotated[Names, Field(description="Its manifest's roles: label=breed.")] = ()
    agreement: Annotated[
        float, Field(ge=0, le=1, description="Share of images whose simple half is their class's.")
    ] = 1.0
    independent: Annotated[
        Names, Field(description="Splits in which the halves vary independently, as in val,test.")
    ] = ()
    size: Annotated[
        int, Field(ge=SMALLEST_SIDE, le=1024, description="The side of each half, in pixels.")
    ] = 32
    held_out: HeldOut = 0.15
    train: Annotated[Count, Field(description="At most. Default: 4000, or all your data.")] = None
    val: Annotated[Count, Field(description="At most. Default: 1000, or all your data.")] = None
    test: Annotated[Count, Field(description="At most. Default: 1000, or all your data.")] = None

    def __post_init__(self) -> None:
        for name in self.independent:
            if name not in SPLITS:
                raise InputError(f"dominoes.independent names '{name}'. {choices(name, SPLITS)}")
        for name in ("simple_classes", "simple_columns", "complex_columns"):
            if getattr(self, name) and getattr(self, half := name.partition("_")[0]) is None:
                raise InputError(
                    f"dominoes.{name} has no effect on a drawn half. "
                    f"Leave it out, or add --set dominoes.{half}=DATA."
                )
        for name in ("simple_classes", "complex_classes"):
            if len(set(names := getattr(self, name))) < len(names):
                raise InputError(f"dominoes.{name} repeats a class. Name each once.")

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        paths = {half: Path(path) for half in (SIMPLE, COMPLEX) if (path := getattr(self, half))}
        parts = {
            half: own_half(
                f"dominoes.{half}",
                path,
                getattr(self, f"{half}_classes"),
                getattr(self, f"{half}_columns"),
                self.size,
                self.held_out,
                seed,
                progress or Progress(True),
            )
            for half, path in paths.items()
        }
        inputs = {half: part.fingerprint for half, part in parts.items()}
        kinds = self._class_count(parts)
        counts = {split: self._per_class(split, parts, kinds) for split in SPLITS}
        if SIMPLE not in parts:
            parts[SIMPLE] = drawn_bars(kinds, counts, self.size, seed)
        if COMPLEX not in parts:
            shapes = self.complex_classes or SHAPES[:kinds]
            parts[COMPLEX] = drawn_shapes(shapes, counts, self.size, seed)
        splits = {split: self._split(split, parts, counts[split], seed, inputs) for split in SPLITS}
        pairs = dict(zip(parts[COMPLEX].classes, parts[SIMPLE].classes, strict=True))
        cue = PlantedCue(
            cue="region",
            classes=sorted(pairs),
            attribute=SIMPLE,
            mask=f"mask_{SIMPLE}",
            details={"agreement": self.agreement, "kinds": pairs},
        )
        note = (
            "Audit its simple half with: --set randomise.region=simple. "
            "Add --allow complex, so that the other half is never flagged or swapped."
        )
        shape, reads = (2 * self.size, self.size), list(paths.values())
        return Benchmark(self, seed, shape, splits, [cue], inputs=inputs, reads=reads, notes=[note])

    def _class_count(self, own: Mapping[str, Half]) -> int:
        named = {COMPLEX: self.complex_classes} if self.complex_classes else {}
        named |= {half: part.classes for half, part in own.items()}
        counts = {len(classes) for classes in named.values()} or {2}
        if len(counts) > 1 or min(counts) < 2:
            held = " and ".join(f"the {half} half has {listing(c)}" for half, c in named.items())
            raise InputError(
                f"The halves of dominoes need equally many classes, two or more, but {held}. "
                "Choose them with dominoes.simple_classes and dominoes.complex_classes."
            )
        if COMPLEX not in own and max(counts) > len(SHAPES):
            raise InputError(
                f"There are {len(SHAPES)} drawn shapes, too few for {max(counts)} classes. "
                "Choose fewer with dominoes.simple_classes, or give dominoes.complex."
            )
        return max(counts)

    def _per_class(self, split: Split, own: Mapping[str, Half], kinds: int) -> int:
        """Counts a class's images by the smallest pool, so that no picture serves twice."""
        limits = [len(part.rows_of(split, kind)) for part in own.values() for kind in range(kinds)]
        if (asked := getattr(self, split)) or not own:
            limits.append((asked or _DRAWN[split]) // kinds)
        if min(limits) < (least := kinds if split in self.independent else 1):
            raise InputError(
                f"The {split} split of dominoes would have {min(limits)} images a class, and needs "
                f"{least}. Raise dominoes.{split}, or give more pictures."
            )
        return min(limits)

    def _split(
        self, split: Split, parts: Mapping[str, Half], count: int, seed: int, inputs: object
    ) -> RenderedImages:
        classes, seed = parts[COMPLEX].classes, derive_seed(seed, "dominoes", split)
        agreement = None if split in self.independent else self.agreement
        kinds = dict(zip((COMPLEX, SIMPLE), paired(len(classes), count, agreement), strict=True))
        columns: dict[str, NDArray[Any]] = {}
        for half, wanted in kinds.items():
            table, rows = parts[half].splits[split].table, np.empty_like(wanted)
            draw = scramble(table["id"], derive_seed(seed, half))
            for kind in range(len(classes)):
                pool = parts[half].rows_of(split, kind)
                rows[wanted == kind] = pool[np.argsort(draw[pool])][:count]
            columns[_ROW + half] = rows
            if SOURCE + "image" in table:
                columns[SOURCE + half] = table[SOURCE + "image"][rows]
            if "unit" not in columns and len(np.unique(table["unit"][rows])) < len(rows):
                columns["unit"] = table["unit"][rows]
        names = sorted(classes)  # as a manifest gives them back
        labels = np.array([names.index(name) for name in classes])[kinds[COMPLEX]]
        return RenderedImages(
            f"dominoes ({split})",
            names,
            numbered(labels, seed).with_columns(**columns),
            (2 * self.size, self.size),
            functools.partial(_render, parts, split, self.size),
            masks=[SIMPLE, COMPLEX],
            attributes={SIMPLE: [parts[SIMPLE].classes[kind] for kind in kinds[SIMPLE]]},
            identity=[inputs, self.held_out, classes, [columns[_ROW + half] for half in kinds]],
        )


def paired(kinds: int, count: int, agreement: float | None) -> tuple[Index, Index]:
    """Each image's class, and its simple half's. Every kind occurs `count` times in both.

    With no `agreement`, the two vary independently.
    """
    steps = np.arange(count)
    if agreement is not None:
        steps = np.where(steps < round(agreement * count), 0, 1 + steps % (kinds - 1))
    labels = np.repeat(np.arange(kinds), count)
    return labels, (labels + np.tile(steps, kinds)) % kinds


def _render(parts: Mapping[str, Half], split: Split, side: int, rows: Table) -> Rendered:
    pictures = [parts[half].pictures(split, rows[_ROW + half], side) for half in (SIMPLE, COMPLEX)]
    top = (torch.arange(2 * side) < side)[:, None].expand(rows.row_count, 1, -1, side)
    return torch.cat(pictures, 2), {SIMPLE: top, COMPLEX: ~top}

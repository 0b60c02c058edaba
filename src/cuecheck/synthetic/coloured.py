"""Coloured MNIST in its two published variants, from drawn shapes or from the user's images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.hashing import derive_seed
from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import MASK, ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.engine.progress import Progress
from cuecheck.plugins import register
from cuecheck.synthetic import sources
from cuecheck.synthetic.benchmark import (
    SPLITS,
    Benchmark,
    PlantedCue,
    Rendered,
    RenderedImages,
    Split,
    kept_columns,
    numbered,
    read,
)
from cuecheck.synthetic.drawing import CLASS_NAMES, shapes_on_demand
from cuecheck.synthetic.sources import DataOrShapes, HeldOut, Recipe, Side

COLOUR = "colour"
FLIPS = {"flip-10": 0.1, "flip-20": 0.2, "flip-90": 0.9}  # how often colour contradicts the label

_HALVES = ("high", "low")  # so that label 1 is "digit below 5"
_CHANNELS = ("red", "green")

Count = Annotated[int, Field(ge=12, le=1_000_000)]

_NAME = "coloured"
_ONLY_FOR = {"overlap": ["frr"], "label_noise": ["domainbed"]}


@dataclass(frozen=True)
class Colouring:
    labels: Sequence[str]
    rgb: NDArray[np.float64]  # [N, 3], which multiplies the grey image
    attributes: Mapping[str, Sequence[str]]
    details: Mapping[str, Any]
    note: str


def red_to_yellow(
    data: ImageSet, rows: Index, overlap: float, random: np.random.Generator
) -> Colouring:
    """Colours each class (1, g, 0) with its own range of g, after Addepalli et al. (2023)."""
    classes, count = data.table["label"][rows], len(data.class_names)
    step = (1 - overlap) / count
    green = classes * step + _stratified(classes, random) * (step + overlap)
    shades = ["red", "yellow"] if count == 2 else [f"shade-{n + 1:02}" for n in range(count)]
    ranges = {
        name: [round(index * step, 6), round((index + 1) * step + overlap, 6)]
        for index, name in enumerate(data.class_names)
    }
    return Colouring(
        labels=[data.class_names[label] for label in classes],
        rgb=np.stack([np.ones_like(green), green, np.zeros_like(green)], 1),
        attributes={COLOUR: [shades[min(int(g * count), count - 1)] for g in green]},
        details={"green": ranges},
        note="In test.csv, colour says nothing of the class.",
    )


def red_or_green(
    data: ImageSet, rows: Index, label_noise: float, random: np.random.Generator
) -> Colouring:
    """Colours by a noisy label in three domains, after Gulrajani and Lopez-Paz (2021).

    All paintings of one image share a domain and a label.
    """
    middle = len(data.class_names) // 2
    low = data.table["label"] < middle
    domains = _domains(data, low, random)
    labels = (low ^ (_stratified(2 * domains + low, random) < label_noise))[rows].astype(int)
    domains = domains[rows]
    if len(np.unique(2 * domains + labels)) < 2 * len(FLIPS):
        raise InputError(
            f"{data.source} has too few separate images or units to give three domains both "
            "labels in every split. Add some, or raise coloured.held_out."
        )
    rates = np.array(list(FLIPS.values()))[domains]
    channels = labels ^ (_stratified(2 * domains + labels, random) < rates)
    halves = {"low": list(data.class_names[:middle]), "high": list(data.class_names[middle:])}
    return Colouring(
        labels=[_HALVES[label] for label in labels],
        rgb=np.eye(3)[channels],
        attributes={
            COLOUR: [_CHANNELS[channel] for channel in channels],
            "domain": np.array(list(FLIPS))[domains].tolist(),
        },
        details={"flips": FLIPS, "label_noise": label_noise, **halves},
        note=f"The class low is {listing(halves['low'])}. Each manifest holds all three domains.",
    )


def _domains(data: ImageSet, low: NDArray[Any], random: np.random.Generator) -> Index:
    """Assigns domains by whole units, so that a held-out domain shares none with the others."""
    _, first, unit_of = np.unique(data.table["unit"], return_index=True, return_inverse=True)
    order = np.lexsort((random.random(len(first)), low[first]))
    return np.argsort(order)[unit_of] % len(FLIPS)


def _stratified(groups: NDArray[Any], random: np.random.Generator) -> NDArray[np.float64]:
    """Draws uniformly on [0, 1), so that a group of n has one value in each nth of the range."""
    draws = np.empty(len(groups))
    for group in np.unique(groups):
        own = np.flatnonzero(groups == group)
        draws[own] = (random.permutation(len(own)) + random.random(len(own))) / len(own)
    return draws


@register(_NAME, revision=1)
@dataclass(frozen=True)
class Coloured(Recipe):
    """Grey images painted in a colour that gives their class away, as in coloured MNIST.

    In the variant frr, classes run from red to yellow, and test colours ignore the class. In
    domainbed, red and green go with a noisy label in two domains, and against it in the third.
    """

    variant: Annotated[Literal["frr", "domainbed"], Field(description="Which recipe.")] = "frr"
    classes: Annotated[
        tuple[str, ...],
        Field(description="Those used, in order. Default: the first two, or all for domainbed."),
    ] = ()
    overlap: Annotated[
        float,
        Field(ge=0, le=1, description="For frr: the share of shades that neighbours both get."),
    ] = 0.1
    label_noise: Annotated[
        float, Field(ge=0, le=0.5, description="For domainbed: the share of flipped labels.")
    ] = 0.25
    paintings: Annotated[
        int, Field(ge=1, le=100, description="How many times each image is painted.")
    ] = 1
    data: DataOrShapes = None
    columns: Annotated[
        tuple[str, ...], Field(description="The manifest's roles, as in label=digit,unit=writer.")
    ] = ()
    held_out: HeldOut = 0.15
    size: Side = None
    train: Annotated[Count, Field(description="Shapes drawn for training.")] = 3000
    val: Annotated[Count, Field(description="Shapes drawn for validation.")] = 600
    test: Annotated[Count, Field(description="Shapes drawn for the test.")] = 1200

    def __post_init__(self) -> None:
        self._refuse_idle(_NAME, "variant", _ONLY_FOR)
        for name in filter(self._given, SPLITS if self.data else ()):
            raise InputError(
                f"coloured.{name} counts drawn shapes, and {self.data} is used in their place. "
                "Leave it out; coloured.held_out sets the splits' shares."
            )

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        if self.data is not None:
            with sources.reworded_errors(_NAME):
                splits = sources.read_splits(Path(self.data), self.columns, "")
                return self.make_from(splits, seed, progress)
        for name in filter(self._given, ("columns", "held_out")):
            raise InputError(f"coloured.{name} is for your own data. Add --set coloured.data=DATA.")
        names, size = self._chosen(CLASS_NAMES, "The set of drawn shapes"), self.size or 32
        drawn = {
            split: _drawn(names, count, derive_seed(seed, "shapes", split), size)
            for split, count in zip(SPLITS, (self.train, self.val, self.test), strict=True)
        }
        return self._paint(drawn, (size, size), seed, {})

    def make_from(
        self, data: Mapping[Split, ImageSet], seed: int = 0, progress: Progress | None = None
    ) -> Benchmark:
        """Paints images that are already loaded. Missing splits are taken from `train`."""
        names = self._chosen(data["train"].class_names, data["train"].source)
        kept = {split: _only(own, names, split) for split, own in data.items()}
        splits, shape, digest = sources.checked(kept, self.size, progress or Progress(True))
        splits = sources.completed(splits, self.held_out, seed)
        return self._paint(splits, shape, seed, {"data": digest})

    def _chosen(self, known: Sequence[str], source: str) -> list[str]:
        names = list(dict.fromkeys(self.classes or (known[:2] if self.variant == "frr" else known)))
        for name in names:
            if name not in known:
                raise InputError(f"{source} has no class '{name}'. {choices(name, known)}")
        if len(known) < 2:
            raise InputError(f"{source} has one class, so no colour can mark one. Add another.")
        if len(names) < 2:
            raise InputError(f"coloured.classes names only '{names[0]}'. Name two or more.")
        return names

    def _paint(
        self,
        splits: Mapping[Split, ImageSet],
        shape: tuple[int, int],
        seed: int,
        inputs: Mapping[str, str],
    ) -> Benchmark:
        painted, colouring = {}, {}
        for split, data in splits.items():
            rows = np.tile(np.argsort(data.table["id"], kind="stable"), self.paintings)
            own_seed = derive_seed(seed, _NAME, split)
            random = np.random.default_rng(own_seed)
            if self.variant == "frr":
                overlap = 1.0 if split == "test" else self.overlap
                colouring[split] = red_to_yellow(data, rows, overlap, random)
            else:
                colouring[split] = red_or_green(data, rows, self.label_noise, random)
            identity = repr(self), data.fingerprint()
            painted[split] = _painted(
                split, data, rows, colouring[split], shape, own_seed, identity
            )
        truth = PlantedCue(
            cue="colour",
            classes=list(painted["train"].class_names),
            attribute=COLOUR,
            details={"variant": self.variant, **colouring["train"].details},
        )
        reads = [Path(self.data)] if self.data else []
        notes = [colouring["train"].note]
        return Benchmark(
            self, seed, shape, painted, [truth], inputs=inputs, reads=reads, notes=notes
        )


def _only(data: ImageSet, names: Sequence[str], split: str) -> ImageSet:
    """Keeps the chosen classes, numbered in their order, and drops the masks."""
    codes = np.array([names.index(name) if name in names else -1 for name in data.class_names])
    labels = codes[data.table["label"]]
    for missing in np.setdiff1d(range(len(names)), labels):
        raise InputError(
            f"The {split} split of {data.source} has no image of the class '{names[missing]}'. "
            "Add some, or choose other classes with coloured.classes."
        )
    columns = {name: data.table[name] for name in data.table if not name.startswith((MASK, "box"))}
    return data.with_table(Table({**columns, "label": labels}), names).select(labels >= 0)


def _drawn(names: Sequence[str], count: int, seed: int, size: int) -> ImageSet:
    """Draws shapes in white on black, as MNIST's digits are."""
    scenes = shapes_on_demand(count * len(CLASS_NAMES), seed, size)

    def render(rows: Table) -> Rendered:
        return read(scenes, rows["id"], (size, size))[1][OBJECT].float().expand(-1, 3, -1, -1), {}

    table = _only(scenes, names, "drawn").table
    table = table.select(balanced_sample(table, np.arange(table.row_count), count, seed))
    table = table.with_columns(unit=table["seed"])  # ids start again in every split
    return RenderedImages("white shapes", names, table, (size, size), render)


def _painted(
    split: str,
    data: ImageSet,
    rows: Index,
    colouring: Colouring,
    shape: tuple[int, int],
    seed: int,
    identity: object,
) -> RenderedImages:
    def render(part: Table) -> Rendered:
        grey = read(data, part["row"], shape)[0].mean(1, keepdim=True)
        return grey * torch.from_numpy(part["rgb"]).float()[:, :, None, None], {}

    names, labels = np.unique(colouring.labels, return_inverse=True)
    table = numbered(labels, seed).with_columns(
        row=rows, rgb=colouring.rgb, **kept_columns(data.select(rows))
    )
    return RenderedImages(
        f"{_NAME} ({split})",
        names.tolist(),
        table,
        shape,
        render,
        attributes=colouring.attributes,
        identity=identity,
    )

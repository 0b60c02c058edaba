"""The user's images with other textures: `stylized`, and `cue-conflict` (Geirhos et al., 2019)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError, listing
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec
from cuecheck.core.table import Table
from cuecheck.cues.texture.probes import same_generator_warnings
from cuecheck.cues.texture.styles import Styles, check_sizes, styles_from
from cuecheck.cues.texture.transfer import OutsideStyles, Pending, StyleSettings
from cuecheck.data.batch import OBJECT
from cuecheck.data.groups import TEXTURE_LABEL, second_labels
from cuecheck.data.imageset import ImageSet
from cuecheck.data.pooling import values_of
from cuecheck.data.splitting import Index
from cuecheck.engine.progress import Progress
from cuecheck.engine.run import Run
from cuecheck.models.builtin import SmallCnn
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.plugins import register
from cuecheck.probing.binding import bind
from cuecheck.synthetic import sources
from cuecheck.synthetic.benchmark import (
    SOURCE,
    Benchmark,
    PlantedCue,
    Rendered,
    RenderedImages,
    Split,
    blocks,
    kept_columns,
    numbered,
    read,
)
from cuecheck.synthetic.sources import Columns, MaskValues, Side
from cuecheck.training.context import digests_of
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

Splits = Mapping[Split, ImageSet]

_STYLIZED = "stylized"

_LARGEST, _SMALLEST = 0.4, 0.15  # of the image's side; a larger square would show the shape

_JUDGE_SIDE, _JUDGE_STEPS = 64, 400
_FEWEST = 3  # that a check may leave of a class, or one or two images would decide its results

_CONFLICT = "cue-conflict"


@dataclass(frozen=True)
class OwnData(ABC):
    name: ClassVar[str]

    data: Annotated[Path | None, Field(description="Class folders or a manifest.")] = None
    columns: Columns = ()
    mask_values: MaskValues = ""
    size: Side = None

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        name = self.name
        if self.data is None:
            raise InputError(f"{name} is made from your own images. Add --set {name}.data=DATA.")
        with sources.reworded_errors(name):
            given = sources.read_splits(Path(self.data), self.columns, self.mask_values)
            return self.make_from(given, seed, progress)

    @abstractmethod
    def make_from(
        self, given: Splits, seed: int = 0, progress: Progress | None = None
    ) -> Benchmark:
        """Makes the benchmark from images that are already loaded."""


def run_for(seed: int, progress: Progress | None) -> Run:
    run = Run(seed=seed, quiet=True, keep_pixels=False)
    run.progress = progress or run.progress
    return run


def restyled(
    data: ImageSet,
    rows: Index,
    styles: Callable[[Table], Tensor],
    transfer: Pending,
    shape: tuple[int, int],
    run: Run,
    seed: int,
    identity: object,
    textures: Mapping[str, list[str]] | None = None,
) -> RenderedImages:
    """Gives each of `rows`, which may repeat, the style that `styles` returns for its new row."""
    chosen = data.select(rows)
    table = numbered(chosen.table["label"], seed).with_columns(content=rows, **kept_columns(chosen))

    def render(part: Table) -> Rendered:
        images, masks = read(data, part["content"], shape)
        return transfer()(images.to(run.device), styles(part).to(run.device)).cpu(), masks

    attributes = {n: values_of(chosen, n) for n in data.attribute_values if n != TEXTURE_LABEL}
    return RenderedImages(
        data.source,
        data.class_names,
        table,
        shape,
        render,
        masks=data.mask_names,
        attributes={**attributes, **(textures or {})},
        identity=identity,
    )


@register(_STYLIZED, revision=1)
@dataclass(frozen=True)
class Stylized(OutsideStyles, OwnData):
    """Your own images, each with a texture that says nothing of its class.

    No style appears in two splits.
    """

    name: ClassVar[str] = _STYLIZED

    copies: Annotated[int, Field(ge=1, le=100, description="Of each training image.")] = 1

    def make_from(
        self, given: Splits, seed: int = 0, progress: Progress | None = None
    ) -> Benchmark:
        run = run_for(seed, progress)
        splits, shape, digest = sources.checked(given, self.size, run.progress)
        for data in splits.values():
            check_sizes(data)
        styles = styles_from(self.styles, shape, _STYLIZED, digests_of(splits.values()), run)
        if styles.count < len(splits):
            raise InputError(
                f"{self.styles} has fewer styles than the {len(splits)} splits, which share none. "
                "Add more."
            )
        transfer = self.transfer(_STYLIZED, splits["train"], InputSpec(shape), run)
        inputs = {"data": digest, "styles": styles.identity, "transfer": transfer().fingerprint()}
        pools = _pools(styles, list(splits), seed)
        made = {}
        for split, data in splits.items():

            def lent(rows: Table, pool: np.ndarray = pools[split]) -> Tensor:
                return styles(pool[rows["seed"] % len(pool)].tolist())

            rows = np.repeat(np.arange(len(data)), self.copies if split == "train" else 1)
            own = derive_seed(seed, split)
            made[split] = restyled(data, rows, lent, transfer, shape, run, own, inputs)
        reads = [Path(path) for path in (self.data, self.styles) if path]
        return Benchmark(self, seed, shape, made, [], inputs=inputs, reads=reads)


def _pools(styles: Styles, splits: list[Split], seed: int) -> dict[Split, np.ndarray]:
    """Gives a sixth of the styles to each held-out split, and the rest to training."""
    left = np.random.default_rng(derive_seed(seed, "pools")).permutation(styles.count)
    pools: dict[Split, np.ndarray] = {}
    for split in splits:
        if split != "train":
            pools[split], left = np.split(left, [max(styles.count // 6, 1)])
    return {**pools, "train": left}


def swatches(data: ImageSet, rows: Index, shape: tuple[int, int]) -> tuple[Tensor, np.ndarray]:
    return cut_from(*read(data, rows, shape))


def cut_from(images: Tensor, masks: Mapping[str, Tensor]) -> tuple[Tensor, np.ndarray]:
    """Tiles a square cut from each object, or from the centre if there is no mask.

    Returns the [N, 3, H, W] textures, and whether each square lies inside its object.
    """
    shape = images.shape[2], images.shape[3]
    tiled, inside = [], []
    for row, image in enumerate(images):
        top, left, side, fits = _square(masks[OBJECT][row, 0] if OBJECT in masks else None, shape)
        square = image[:, top : top + side, left : left + side]
        copies = square.repeat(1, math.ceil(shape[0] / side), math.ceil(shape[1] / side))
        tiled.append(copies[:, : shape[0], : shape[1]])
        inside.append(fits)
    return torch.stack(tiled), np.array(inside)


def _square(mask: Tensor | None, shape: tuple[int, int]) -> tuple[int, int, int, bool]:
    largest = round(_LARGEST * min(shape))
    if mask is None or not mask.any():
        return (shape[0] - largest) // 2, (shape[1] - largest) // 2, largest, mask is None
    depth = np.asarray(ndimage.distance_transform_cdt(np.pad(mask.numpy(), 1)))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), shape)
    side = min(2 * int(depth.max()) - 1, largest)
    return int(y) - side // 2, int(x) - side // 2, side, side >= _SMALLEST * min(shape)


@dataclass(frozen=True)
class Judge:
    """The model that checks whether a shape or a texture can be recognised by itself."""

    model: Classifier
    notes: list[str]


@dataclass(frozen=True)
class Usable:
    """Rows that may give their shape, and their texture. Every class is in both."""

    shapes: Index
    textures: Index
    counts: dict[str, int]
    notes: list[str]


def judge_for(
    name: str | None, train: ImageSet | None, shape: tuple[int, int], method: str, run: Run
) -> Judge | None:
    """Loads the user's model for the checks, or else fits a small one to any training images."""
    if name:
        model = load_model(name)
        if model.spec.size is None:
            model = model.variant(spec=replace(model.spec, size=shape))
        return Judge(
            model, [f"{model.source} checked the sources.", *same_generator_warnings(model, method)]
        )
    if train is None:
        return None
    scale = min(_JUDGE_SIDE / min(shape), 1)
    size = [max(round(side * scale), SMALLEST_SIDE) for side in shape]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed_for("judge"))
        model = Classifier(SmallCnn(len(train.class_names)), train.class_names, size=size)
    schedule, title = Schedule(steps=_JUDGE_STEPS), "Training a model for the checks"
    fitted = fit(model, Objective(), train.without_masks(), schedule, run, key="judge", title=title)
    note = "A small network checked the sources. To use your own, set cue-conflict.model."
    return Judge(fitted.model, [note])


def usable(data: ImageSet, judge: Judge | None, shape: tuple[int, int], run: Run) -> Usable:
    """Finds the images whose shape, and those whose texture, pass the validity checks."""
    bound = bind(judge.model, data, only_present_classes=True) if judge else None

    def recognised(images: Tensor, rows: Index) -> NDArray[np.bool_]:
        if bound is None:
            return np.ones(len(rows), bool)
        size = bound.model.spec.shape
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        with run.progress.paused():
            answers = run.logits(bound.model, images).argmax(1).cpu().numpy()
        return np.asarray(answers == bound.data.table["label"][rows])

    known, inside, telling = np.empty((3, len(data)), bool)
    with run.progress.task("Checking the sources", len(data)):
        for rows in blocks(len(data), shape):
            images, masks = read(data, rows, shape)
            textures, inside[rows] = cut_from(images, masks)
            known[rows] = recognised(images, rows)
            telling[rows] = recognised(textures, rows)
            run.progress.advance(len(rows))
    counts, notes = {"images": len(data)}, list[str]()

    def passing(rows: Index, passed: NDArray[np.bool_], key: str, words: str) -> Index:
        """A check that would leave too little of a class is waived for it, and that is said."""
        labels, size = data.table["label"][rows], len(data.class_names)
        left, had = np.bincount(labels, passed[rows], size), np.bincount(labels, minlength=size)
        waived = left < np.minimum(had, _FEWEST)
        counts[key] = int(passed[rows].sum())
        notes.append(f"{counts[key]:,} of {len(rows):,} {words}.")
        if waived.any():
            names = listing(np.array(data.class_names)[waived].tolist())
            notes[-1] += f" Too few of {names} passed, so all theirs are kept: trust those less."
        return np.asarray(rows[passed[rows] | waived[labels]])

    shapes = textures_kept = np.arange(len(data))
    if judge:
        shapes = passing(shapes, known, "recognised", "images were classified correctly")
    if OBJECT in data.mask_names:
        words = "objects had room for a square of texture"
        textures_kept = passing(textures_kept, inside, "inside_object", words)
    else:
        notes.append("There are no masks, so textures were cut from the images' centres.")
    if judge:
        words = "textures told their class alone"
        textures_kept = passing(textures_kept, telling, "texture_tells", words)
    return Usable(shapes, textures_kept, counts, notes)


@register(_CONFLICT, revision=1)
@dataclass(frozen=True)
class CueConflict(StyleSettings, OwnData):
    """Your own held-out images, each with a texture cut from another class's object.

    Every ordered pair of classes appears equally often, each class with itself too as a control.
    """

    name: ClassVar[str] = _CONFLICT

    images: Annotated[
        int, Field(ge=4, le=1_000_000, description="About how many to make in each split.")
    ] = 1000
    model: Annotated[
        str | None,
        Field(description="A MODEL for the validity checks. Default: a small one, trained now."),
    ] = None
    checks: Annotated[
        bool, Field(description="Keep only shapes and textures that the model knows alone.")
    ] = True

    def make_from(
        self, given: Splits, seed: int = 0, progress: Progress | None = None
    ) -> Benchmark:
        if self.model and not self.checks:
            raise InputError(
                f"{_CONFLICT}.model is for the checks, which are off. Drop one of the two."
            )
        run = run_for(seed, progress)
        splits, shape, digest = sources.checked(given, self.size, run.progress)
        train, notes = splits.pop("train"), list[str]()
        if undivided := not splits:
            splits["test"] = train
            notes.append("The data has one split, so all of it was taken to be held out.")
        splits = {split: _without_conflicts(data) for split, data in splits.items()}
        for data in splits.values():
            check_sizes(data)
            if len(np.unique(data.table["label"])) < 2:
                raise InputError(
                    f"{data.source} has ordinary images of under two classes, so no cue can "
                    "conflict. Add another."
                )
        transfer = self.transfer(_CONFLICT, train, InputSpec(shape), run)
        judge = None
        if self.checks:
            judge = judge_for(self.model, None if undivided else train, shape, self.method, run)
        found = {split: usable(data, judge, shape, run) for split, data in splits.items()}
        chosen = fingerprint([(kept.shapes, kept.textures) for kept in found.values()])
        inputs = {"data": digest, "kept": chosen, "transfer": transfer().fingerprint()}
        made = {
            split: self._split(data, found[split], transfer, shape, run, split, inputs)
            for split, data in splits.items()
        }
        notes += judge.notes if judge else [_unchecked(self.checks)]
        notes += [f"{split}: {note}" for split in found for note in found[split].notes]
        truth = PlantedCue(
            cue="texture",
            classes=list(train.class_names),
            attribute=TEXTURE_LABEL,
            details={"checks": {split: kept.counts for split, kept in found.items()}},
        )
        reads = [Path(self.data)] if self.data else []
        return Benchmark(self, seed, shape, made, [truth], inputs=inputs, reads=reads, notes=notes)

    def _split(
        self,
        data: ImageSet,
        kept: Usable,
        transfer: Pending,
        shape: tuple[int, int],
        run: Run,
        split: Split,
        identity: object,
    ) -> RenderedImages:
        seed = derive_seed(run.seed, split)
        content, lender = paired(data.table["label"], kept, self.images, seed)

        def lent(rows: Table) -> Tensor:
            return swatches(data, lender[rows["id"]], shape)[0]

        textures = {TEXTURE_LABEL: [data.class_names[n] for n in data.table["label"][lender]]}
        made = restyled(data, content, lent, transfer, shape, run, seed, identity, textures)
        if SOURCE + "image" not in data.table:
            return made
        files = {SOURCE + "texture": data.table[SOURCE + "image"][lender]}
        return made.with_table(made.table.with_columns(**files))


def _without_conflicts(data: ImageSet) -> ImageSet:
    """Drops images that already have another class's texture, which they would pass on."""
    if (found := second_labels(data)) is None:
        return data
    own = np.array(data.class_names)[data.table["label"]]
    return data.select(np.isin(found.labels, "") | (own == found.labels))


def paired(labels: Index, kept: Usable, count: int, seed: int) -> tuple[Index, Index]:
    """Rows that give the shape and the texture. Each is used before any is used again.

    Where `count` cannot cover every pair, each class still gives and takes equally often.
    """
    draw, classes = np.random.default_rng(seed), np.unique(labels[kept.shapes])
    size = len(classes)
    if count >= size**2:
        shifts = np.tile(np.arange(size), round(count / size**2))
    else:
        shifts = np.append(0, 1 + draw.permutation(size - 1))[: max(count // size, 2)]
    givers = np.tile(np.arange(size), len(shifts))
    wanted = classes[givers], classes[(givers + np.repeat(shifts, size)) % size]
    content, lender = np.empty((2, len(givers)), np.int64)
    for chosen, pool, own in zip(
        (content, lender), (kept.shapes, kept.textures), wanted, strict=True
    ):
        for label in classes:
            places = draw.permutation(np.flatnonzero(own == label))
            chosen[places] = np.resize(draw.permutation(pool[labels[pool] == label]), len(places))
    return content, lender


def _unchecked(asked: bool) -> str:
    mend = f" Name a model with --set {_CONFLICT}.model=MODEL, or give training images too." * asked
    return f"No model checked that the shapes and textures can be recognised.{mend}"

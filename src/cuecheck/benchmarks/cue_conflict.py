"""Held-out images with another class's texture (Geirhos et al., 2019), for any task."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from cuecheck.benchmarks import sources
from cuecheck.benchmarks.made import SOURCE, Benchmark, MadeImages
from cuecheck.benchmarks.record import PlantedCue, Split
from cuecheck.benchmarks.restyled import OwnData, restyled, run_for
from cuecheck.benchmarks.swatches import swatches
from cuecheck.benchmarks.validity import Usable, judge_for, usable
from cuecheck.core.errors import InputError
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.data.stimuli import TEXTURE_LABEL, conflicts
from cuecheck.learned.style.settings import Pending, StyleSettings
from cuecheck.learned.style.styles import check_sizes
from cuecheck.plugins import register
from cuecheck.runtime.progress import Progress
from cuecheck.runtime.run import Run

_NAME = "cue-conflict"


@register(_NAME, revision=1)
@dataclass(frozen=True)
class CueConflict(StyleSettings, OwnData):
    """Your own held-out images, each with a texture cut from another class's object.

    Every ordered pair of classes appears equally often, each class with itself too as a control.
    """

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

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        with sources.in_our_terms(_NAME):
            return self.make_from(self.splits(_NAME), seed, progress)

    def make_from(
        self, given: Mapping[Split, ImageSet], seed: int = 0, progress: Progress | None = None
    ) -> Benchmark:
        if self.model and not self.checks:
            raise InputError(
                f"{_NAME}.model is for the checks, which are off. Drop one of the two."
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
        transfer = self.transfer(_NAME, train, InputSpec(shape), run)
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
    ) -> MadeImages:
        seed = derive_seed(run.seed, split)
        content, lender = paired(data.table["label"], kept, self.images, seed)

        def lent(rows: Table) -> Tensor:
            return swatches(data, lender[rows["id"]], shape)[0]

        textures = {TEXTURE_LABEL: [data.class_names[n] for n in data.table["label"][lender]]}
        made = restyled(
            data,
            content,
            lent,
            transfer,
            shape,
            run,
            seed=seed,
            identity=identity,
            textures=textures,
        )
        if SOURCE + "image" not in data.table:
            return made
        files = {SOURCE + "texture": data.table[SOURCE + "image"][lender]}
        return made.with_table(made.table.with_columns(**files))


def _without_conflicts(data: ImageSet) -> ImageSet:
    """An image that already has another class's texture would lend it under the wrong name."""
    if (found := conflicts(data)) is None:
        return data
    own = np.array(data.class_names)[data.table["label"]]
    return data.select(np.isin(found.textures, "") | (own == found.textures))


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
    mend = f" Name a model with --set {_NAME}.model=MODEL, or give training images too." * asked
    return f"No model checked that the shapes and textures can be recognised.{mend}"

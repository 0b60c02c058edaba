"""An object, a background and a co-occurring object, by UrbanCars' recipe (Li et al., 2023)."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.benchmarks import cutouts, scenery
from cuecheck.benchmarks.cutouts import Library
from cuecheck.benchmarks.drawing import Dice, pasted
from cuecheck.benchmarks.made import SOURCE, Benchmark, MadeImages, Rendered, numbered, seeds_for
from cuecheck.benchmarks.record import SPLITS, PlantedCue, Split
from cuecheck.core.hashing import derive_seed
from cuecheck.core.spec import SMALLEST_SIDE
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.batch import OBJECT
from cuecheck.plugins import register
from cuecheck.runtime.progress import Progress

BACKGROUND, CO_OBJECT = "background", "co_object"
_DRAW = {
    OBJECT: scenery.draw_objects,
    BACKGROUND: scenery.draw_backgrounds,
    CO_OBJECT: scenery.draw_co_objects,
}
_KIND, _ITEM = "kind:", "item:"  # prefixes of a layer's columns

Agreement = Annotated[float, Field(ge=0, le=1)]
Balanced = Annotated[int, Field(ge=8, le=1_000_000, multiple_of=8)]


@register("two-cues", revision=1)
@dataclass(frozen=True)
class TwoCues:
    """Two shortcuts at once, by UrbanCars' recipe: a background and a co-occurring object.

    The central object is the class. In training each cue agrees with it most of the time;
    validation and test are balanced over all eight groups. Each layer is drawn unless you give a
    folder of two class folders for it.
    """

    background_agreement: Annotated[
        Agreement, Field(description="Share of training images whose background is their class's.")
    ] = 0.95
    co_object_agreement: Annotated[
        Agreement, Field(description="Share of training images whose co-object is their class's.")
    ] = 0.95
    size: Annotated[int, Field(ge=SMALLEST_SIDE, le=2048, description="Side in pixels.")] = 32
    train: Annotated[
        int, Field(ge=8, le=1_000_000, multiple_of=2, description="Training images.")
    ] = 4000
    val: Annotated[Balanced, Field(description="Validation images.")] = 1000
    test: Annotated[Balanced, Field(description="Test images.")] = 1000
    objects: Annotated[
        Path | None, Field(description="Your objects, cut out by alpha or by NAME_mask.png.")
    ] = None
    backgrounds: Annotated[Path | None, Field(description="Your backgrounds.")] = None
    co_objects: Annotated[
        Path | None, Field(description="Your co-objects, cut out as objects are.")
    ] = None

    def make(self, seed: int = 0, progress: Progress | None = None) -> Benchmark:
        folders = {OBJECT: self.objects, BACKGROUND: self.backgrounds, CO_OBJECT: self.co_objects}
        libraries = {
            layer: cutouts.read_library(
                Path(folder), layer != BACKGROUND, progress or Progress(True)
            )
            for layer, folder in folders.items()
            if folder is not None
        }
        kinds = {layer: _kinds(libraries.get(layer), libraries.get(OBJECT)) for layer in _DRAW}
        agreements = {BACKGROUND: self.background_agreement, CO_OBJECT: self.co_object_agreement}
        counts = [group_counts(self.train // 2, *agreements.values())]
        counts += [group_counts(count // 2, 0.5, 0.5) for count in (self.val, self.test)]
        tables = {
            split: _groups(own, derive_seed(seed, "two-cues", split))
            for split, own in zip(SPLITS, counts, strict=True)
        }
        notes = []
        for layer, library in libraries.items():
            tables = _with_items(tables, layer, library, kinds[layer], seed)
            notes += _notes(tables, layer, library)
        inputs = {f"{layer}s": library.fingerprint for layer, library in libraries.items()}
        splits = {
            split: MadeImages(
                f"two-cues ({split})",
                kinds[OBJECT],
                table,
                (self.size, self.size),
                functools.partial(_render, self.size),
                masks=[OBJECT, CO_OBJECT],
                attributes={cue: [kinds[cue][k] for k in table[_KIND + cue]] for cue in agreements},
                identity=[inputs, counts],
            )
            for split, table in tables.items()
        }
        planted = [
            PlantedCue(
                cue="background" if cue == BACKGROUND else "region",
                classes=list(kinds[OBJECT]),
                attribute=cue,
                mask=None if cue == BACKGROUND else f"mask_{cue}",
                details={
                    "agreement": agreement,
                    "kinds": dict(zip(kinds[OBJECT], kinds[cue], strict=True)),
                },
            )
            for cue, agreement in agreements.items()
        ]
        reads = [library.folder for library in libraries.values()]
        shape = self.size, self.size
        return Benchmark(
            self, seed, shape, splits, planted, inputs=inputs, reads=reads, notes=notes
        )


def group_counts(per_class: int, background: float, co_object: float) -> list[int]:
    """With both cues agreeing, only the background in conflict, only the co-object, and both."""
    shares = np.outer([co_object, 1 - co_object], [background, 1 - background]).ravel()
    exact = (per_class * shares).round(6)
    counts = exact.astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: per_class - counts.sum()]] += 1
    return [int(count) for count in counts]


def _kinds(library: Library | None, objects: Library | None) -> tuple[str, ...]:
    """In the order of the classes that they go with: by name where names match, else sorted."""
    classes = objects.kinds if objects else scenery.KINDS
    kinds = library.kinds if library else scenery.KINDS
    crossed = any(a.casefold() == b.casefold() for a, b in zip(kinds[::-1], classes, strict=True))
    return kinds[::-1] if crossed and kinds != classes else kinds


def _groups(counts: Sequence[int], seed: int) -> Table:
    conflicts = np.tile(np.repeat(np.arange(4), counts), 2)
    labels = np.repeat([0, 1], sum(counts))
    kinds = {OBJECT: labels, BACKGROUND: labels ^ conflicts % 2, CO_OBJECT: labels ^ conflicts // 2}
    return numbered(labels, seed).with_columns(**{_KIND + n: kind for n, kind in kinds.items()})


def _with_items(
    tables: Mapping[Split, Table], layer: str, library: Library, kinds: Sequence[str], seed: int
) -> dict[Split, Table]:
    columns = [np.empty(table.row_count, dtype=object) for table in tables.values()]
    for code, kind in enumerate(kinds):
        rows = [np.flatnonzero(table[_KIND + layer] == code) for table in tables.values()]
        needs = [len(own) for own in rows]
        hands = cutouts.deal(library.items[kind], needs, derive_seed(seed, layer, code))
        for column, own, hand in zip(columns, rows, hands, strict=True):
            column[own] = np.array(hand, dtype=object)
    changed = {}
    for (split, table), items in zip(tables.items(), columns, strict=True):
        files = np.array([str(item.path) for item in items], dtype=object)
        added: dict[str, NDArray[Any]] = {_ITEM + layer: items, SOURCE + layer: files}
        if layer == OBJECT:  # pictures of one object are not independent
            added["unit"] = np.unique(files, return_inverse=True)[1] + SPLITS.index(split) * 2**32
        changed[split] = table.with_columns(**added)
    return changed


def _notes(tables: Mapping[Split, Table], layer: str, library: Library) -> list[str]:
    files = [file for table in tables.values() for file in table[SOURCE + layer]]
    notes = []
    if (used := len(set(files))) < len(files):
        notes.append(
            f"{used:,} pictures from {library.folder} serve {len(files):,} images, "
            "so they repeat within a split."
        )
    if library.copies:
        notes.append(f"Left out of {library.folder}: {counted(library.copies, 'duplicate')}.")
    return notes


def _render(size: int, rows: Table) -> Rendered:
    """The object is half the side, centred. The co-object is a quarter, at the right edge."""
    half, quarter = size // 2, size // 4
    images = _layer(BACKGROUND, rows, size)
    co_objects = _layer(CO_OBJECT, rows, quarter)
    images, beside = pasted(images, co_objects, (size - quarter) // 2, size - quarter)
    images, central = pasted(images, _layer(OBJECT, rows, half), quarter, quarter)
    return images, {OBJECT: central, CO_OBJECT: beside}


def _layer(layer: str, rows: Table, side: int) -> Tensor:
    if _ITEM + layer in rows:
        load = cutouts.load_backgrounds if layer == BACKGROUND else cutouts.load_cut_outs
        return load(rows[_ITEM + layer].tolist(), side)
    urban = torch.from_numpy(rows[_KIND + layer] == 1)[:, None, None, None]
    return _DRAW[layer](urban, Dice(seeds_for(rows, layer)), side)

"""AvgTPR@t (Wang et al., 2025): how classes with a frequency shortcut fare under each shift."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.spec import Colour
from cuecheck.core.table import Table, joined
from cuecheck.cues.robustness.attacks import Fgsm
from cuecheck.cues.robustness.corruptions import BENCHMARK, Corrupt
from cuecheck.cues.robustness.view import Curve, CurvePoint, MeanRecall
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import Edit, generators
from cuecheck.edits.spectrum import covered_classes, filtered, read_masks
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import paired
from cuecheck.results.store import read_versioned

THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
KINDS_OF_CORRUPTION = 5 * len(BENCHMARK)

_FGSM_EPSILON = 8 / 255


@dataclass(frozen=True)
class OwnMask:
    """Filter each image with its own class's mask."""

    cue: ClassVar[str] = "frequency"
    classes: tuple[int, ...]  # sorted
    masks: NDArray[np.bool_]
    mean: Colour

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        masks = torch.from_numpy(self.masks[np.searchsorted(self.classes, batch.labels.tolist())])
        return batch.with_images(filtered(batch.images, masks, self.mean))


@dataclass(frozen=True)
class SomeCorruption:
    """Applies the `draw`-th of the 15 × 5 corruptions, which each image shuffles its own way."""

    cue: ClassVar[str] = "corruptions"
    draw: int

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = []
        for row, order in enumerate(generators(seeds)):
            kind, severity = divmod(int(order.permutation(KINDS_OF_CORRUPTION)[self.draw]), 5)
            one = slice(row, row + 1)
            alone = Batch(batch.ids[one], batch.images[one], batch.labels[one])
            images.append(Corrupt(BENCHMARK[kind], severity + 1)(alone, seeds[one]).images)
        return batch.with_images(torch.cat(images))


@dataclass(frozen=True)
class _Both:
    cue: ClassVar[str] = "corruptions"  # the seeds of the unfiltered twin
    first: Edit
    then: Edit

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return self.then(self.first(batch, seeds), seeds)


@dataclass(frozen=True)
class Condition:
    """The images and edits behind one curve."""

    title: str
    data: ImageSet
    pairs: Sequence[tuple[Edit | None, Edit]]  # unfiltered, filtered
    among: Sequence[int] | None = None


def own_masks(path: Path, model: Classifier, data: ImageSet) -> tuple[OwnMask, ImageSet]:
    """Reads the masks as a filter, with the audited images that it covers and was not fitted on."""
    if path.is_dir():
        path = path / "frequency" / "masks.npz"
    named = {model.module_outputs[c]: data.class_names[c] for c in paired.present(data.table)}
    covered = covered_classes(path, named)
    if not covered:
        raise InputError(f"{path} has no mask for any class of {data.source}. Name other masks.")
    classes = tuple(c for c in paired.present(data.table) if model.module_outputs[c] in covered)
    masks = read_masks(path, covered, model.spec.shape).numpy()
    kept = np.isin(data.table["label"], classes)
    if path.suffix == ".npz" and (split := path.with_name("split.npz")).is_file():
        kept &= ~np.isin(data.table["id"], read_versioned(split).get("search_ids", []))
    return OwnMask(classes, masks, model.spec.mean), data.select(kept)


def edited_conditions(
    own: OwnMask, held_out: ImageSet, model: Classifier, run: Run, draws: int, attack: bool
) -> list[Condition]:
    corruptions = [SomeCorruption(draw) for draw in range(draws)]
    fgsm = Fgsm(model, run, _FGSM_EPSILON)
    found = [
        Condition("Corruptions", held_out, [(c, _Both(c, own)) for c in corruptions]),
        Condition("FGSM", held_out, [(fgsm, _Both(own, fgsm))] if attack else []),
    ]
    return [condition for condition in found if condition.pairs]


def covered(condition: Condition, own: OwnMask) -> Condition:
    """Keeps the images of the classes that have a mask."""
    return replace(
        condition, data=condition.data.select(np.isin(condition.data.table["label"], own.classes))
    )


def outcomes(model: Classifier, condition: Condition, run: Run) -> Table:
    """Predicts each image under each pair of edits, as the columns `unfiltered` and `filtered`."""
    known = {name: condition.data.table[name] for name in ("id", "label", "unit")}
    parts = []
    for pair in condition.pairs:
        edits = dict(zip(("unfiltered", "filtered"), pair, strict=True))
        found = run.evaluate(model, condition.data, edits, among=condition.among)
        parts.append({**known, **{name: found[name]["prediction"] for name in edits}})
    return Table(joined(parts))


def curves(titles: Sequence[str], tables: Sequence[Table]) -> list[Curve]:
    """Makes a curve of each table. The first, of the audited images, picks shortcut classes."""
    kept_tpr = {
        label: float((rows["filtered"] == label).mean())
        for label, rows in tables[0].split("label").items()
    }
    drawn = []
    for title, table in zip(titles, tables, strict=True):
        tpr = np.array([kept_tpr.get(label, np.nan) for label in table["label"].tolist()])
        points = [
            CurvePoint(
                threshold=t,
                shortcut=_mean_recall(table.select(tpr > t)),
                other=_mean_recall(table.select(tpr <= t)),
            )
            for t in THRESHOLDS
        ]
        drawn.append(Curve(title=title, points=points))
    return drawn


def _mean_recall(table: Table) -> MeanRecall:
    return MeanRecall(
        classes=len(np.unique(table["label"])),
        unfiltered=paired.accuracy("unfiltered").estimate(table),
        filtered=paired.accuracy("filtered").estimate(table),
    )

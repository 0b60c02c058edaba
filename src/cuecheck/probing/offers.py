"""Whether the data offers a cue: how well a score for the cue tells one class from the others."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, turns
from cuecheck.edits.base import Edit
from cuecheck.edits.matching import Matcher, detail, dilated, edge_width
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import paired
from cuecheck.probing.probe import CLASSES, CausalFinding, Cause, Equaliser
from cuecheck.results.finding import Finding, Ruling
from cuecheck.results.record import ProbeResult
from cuecheck.stats.intervals import Estimate, auroc

FEWEST_UNITS = 20  # of a class, and of the others; with fewer, even a perfect cue stays in doubt
# Real classes always differ a little in any score. An AUROC surely above `PRESENT` makes a cue
# that the model uses a shortcut. One that the model ignores is worth a word only above `PLAIN`.
PRESENT, PLAIN = 0.7, 0.8

_FAR = 0.7  # of the way from a bar to 1
_FOLDS = 5

ALIKE = 0.4  # the likeness, out of 1, that a copy reaches and a natural image seldom does
_TELLING = 0.2  # by how much more of one class than of the others must hold it


def class_auroc(table: Table, values: NDArray[Any], label: int, tested: int = 1) -> Estimate:
    """The AUROC of `values` for a class, corrected for the `tested` scores that it was one of."""
    return auroc(values, table["label"] == label, table.codes("unit"), 1 - 0.05 / tested)


def surely_above(estimate: Estimate, bar: float) -> bool:
    """Whether the estimate's whole interval lies above `bar`."""
    return estimate.low is not None and estimate.low > bar


def above(estimate: Estimate, bar: float, lenient: bool) -> bool:
    """Whether an AUROC is surely above `bar`. If `lenient`, probably will do."""
    probably = (estimate.value or 0) > bar and surely_above(estimate, 0.5)
    return probably if lenient else surely_above(estimate, bar)


def small_classes(table: Table) -> dict[int, int]:
    """For each class with too few images to judge, about how many more it takes."""
    pairs = np.unique([table["label"], table["unit"]], axis=1)
    units, images = np.bincount(pairs[0]), np.bincount(table["label"])
    short = FEWEST_UNITS - np.minimum(units, units.sum() - units)
    return {
        int(c): int(np.ceil(short[c] * images[c] / units[c]))
        for c in np.flatnonzero((units > 0) & (short > 0))
    }


def images_to_settle(estimate: Estimate, bar: float, images: int) -> int | None:
    """About how many more images an AUROC needs, if it looks far above `bar` but may not be.

    With few images, even a cue that gives every one away cannot be shown to.
    """
    value, low = estimate.value or 0, estimate.low or 0
    if low > bar or value < bar + _FAR * (1 - bar):
        return None
    return math.ceil(images * (((value - low) / (value - bar)) ** 2 - 1) / 10) * 10 or 10


def untested_rulings(
    table: Table, labels: Iterable[int], needed: Mapping[int, int]
) -> dict[int, Ruling]:
    """Verdicts for classes that the cue does not give away, so that the model was not tested.

    Each is clear, unless `needed` says how many more images it takes to tell.
    """
    sizes = np.bincount(table["label"])
    return {
        c: Ruling("inconclusive" if c in needed else "clear", int(sizes[c]), needed.get(c))
        for c in labels
    }


def in_words(estimate: Estimate) -> str:
    """Says how often a score of that AUROC ranks an image of the class above another's."""
    return f"{min(round(100 * (estimate.value or 0)), 100)} times in 100"


def held_out_scores(features: NDArray[Any], table: Table, seed: int) -> NDArray[np.float32]:
    """[N, classes present]: each image's scores from a ridge classifier that never saw its unit."""
    _, first, unit = np.unique(table["unit"], return_index=True, return_inverse=True)
    folds = (turns(table, first, seed) % _FOLDS)[unit]
    targets = (table["label"][:, None] == np.unique(table["label"])).astype(np.float32)
    found = np.zeros_like(targets)
    for held in (folds == fold for fold in np.unique(folds)):
        if (~held).any():
            mean = features[~held].mean(0)
            x, y = features[~held] - mean, targets[~held] - targets[~held].mean(0)
            ridge = max(float(np.square(x).sum(1).mean()), 1e-9)
            if len(x) < x.shape[1]:  # the same solution, from the smaller system
                weights = x.T @ np.linalg.solve(x @ x.T + ridge * np.eye(len(x)), y)
            else:
                weights = np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y)
            found[held] = (features[held] - mean) @ weights
    return np.asarray(found, np.float32)


def stamp_likeness(
    rgba: NDArray[np.float32], model: Classifier, data: ImageSet, run: Run
) -> NDArray[np.float32]:
    """How well the stamp matches anywhere in each image. Above `ALIKE`, the image holds it."""
    layer = torch.from_numpy(rgba)
    look = detail(torch.full_like(layer[:3], 0.5).lerp(layer[:3], layer[3:])[None])[0]
    weight = dilated(layer[3] > 0, edge_width(model.spec.shape))

    def work(rows: Index, batch: Batch) -> Arrays:
        return {"likeness": Matcher(batch.images).best(look, weight)[0].numpy()}

    return run.map(model.spec, data, work, ("stamp", rgba))["likeness"]


def with_stamp_causes(
    finding: Finding,
    model: Classifier,
    data: ImageSet,
    run: Run,
    rgba: NDArray[np.float32],
    paste: Edit,
    what: str,
) -> Finding:
    """Searches the images for the stamp `rgba`, and adds a cause for each class that has it.

    A stamp that no class has more than the others is a sensitivity, however much it pulls.
    """
    likeness = stamp_likeness(rgba, model, data, run)
    held, labels, classes = likeness > ALIKE, data.table["label"], paired.present(data.table)
    sizes, counts = np.bincount(labels), np.bincount(labels, held)
    lead = counts / sizes.clip(1) - (counts.sum() - counts) / (len(data) - sizes).clip(1)
    marked = [
        label
        for label in classes
        if lead[label] > _TELLING
        and surely_above(class_auroc(data.table, likeness, label, len(classes)), 0.5)
    ]

    def causes(result: ProbeResult) -> list[Cause]:
        found = []
        for label in marked:
            judgement, own = result.classes[data.class_names[label]], labels == label
            relies = judgement.verdict == "relies"
            hosts = data.select(~held | ~own)
            found.append(
                Cause(
                    "relies" if relies else "offered",
                    f"Images with {what} are taken for {CLASSES}."
                    if relies
                    else f"Images of {CLASSES} carry {what}, which a model could learn to go by.",
                    [label],
                    evidence=f"It was found in {held[own].mean():.0%} of the images of {CLASSES}, "
                    f"and in {held[~own].mean():.0%} of the others.",
                    pull=judgement.estimates["excess"],
                    equaliser=Equaliser(paste, hosts, "the other images get it too"),
                    holders=data.table["id"][held],
                    breadth=-1,
                )
            )
        return found

    return CausalFinding.of(replace(finding, in_data=marked), causes)

"""Whether a cue-conflict image can show anything: both its cues must be recognisable alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from cuecheck.benchmarks.made import blocks, read
from cuecheck.benchmarks.swatches import cut_from
from cuecheck.core.errors import listing
from cuecheck.core.spec import SMALLEST_SIDE
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence.binding import bind
from cuecheck.evidence.flattery import same_generator
from cuecheck.models.builtin import SmallCnn
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.runtime.run import Run
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

_JUDGE_SIDE, _JUDGE_STEPS = 64, 400
_FEWEST = 3  # that a check may leave of a class, or one or two images would decide its results


@dataclass(frozen=True)
class Judge:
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
    """The user's model, or else a small one fitted to the training images, if there are any."""
    if name:
        model = load_model(name)
        if model.spec.size is None:
            model = model.variant(spec=replace(model.spec, size=shape))
        return Judge(
            model, [f"{model.source} checked the sources.", *same_generator(model, method)]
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

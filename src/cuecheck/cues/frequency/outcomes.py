"""What the model predicts on held-out images under each filter, and the measures of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.spec import Colour
from cuecheck.core.table import Table, joined
from cuecheck.cues.frequency.task import SearchTask, foreign
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.spectrum import filtered, gain_of
from cuecheck.probing.paired import NOT_RUN
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop, Share

RECALL_LOST = 0.5  # above which a core is necessary


@dataclass(frozen=True)
class Filter:
    """A filter to test the held-out images under."""

    masks: Tensor  # [C, H, W] in the task's class order, or [H, W] for every class
    only: str | None = None  # a column that marks the rows to run; `own` if no FPR is needed
    target: str = "target"  # the column with the class whose score is kept


def pairings(task: SearchTask, held_out: ImageSet, other_images: Mapping[int, int]) -> Table:
    """Makes a row for each class and image that it is tested on: its own, and some others."""
    labels = held_out.table["label"]
    parts = []
    for label in task.classes:
        seed = task.run.seed_for("other images", label)
        others = balanced_sample(
            held_out.table, np.flatnonzero(labels != label), other_images[label], seed
        )
        own = np.flatnonzero(labels == label)
        rows = np.concatenate([own, others])
        wrong = task.wrong_labels[label]
        parts.append(
            {
                "row": rows,
                "target": np.full(len(rows), label),
                "wrong_target": np.full(len(rows), wrong),
                "own": labels[rows] == label,
                "foreign": foreign(labels[rows], label, wrong),
            }
        )
    table = Table(joined(parts))
    table = table.select(np.argsort(table["row"], kind="stable"))
    known = {name: held_out.table[name][table["row"]] for name in ("id", "label", "unit")}
    return table.with_columns(**known)


def images_needed(table: Table, filters: Mapping[str, Filter]) -> int:
    shared = len(np.unique(table["row"]))
    return sum(
        shared if f.masks.ndim == 2 else int(table[f.only].sum()) if f.only else table.row_count
        for f in filters.values()
    )


def predict_filtered(
    task: SearchTask, held_out: ImageSet, table: Table, filters: Mapping[str, Filter]
) -> Table:
    """Adds a prediction and a score for each filter to `table`, decoding each image once."""
    run, model = task.run, task.model
    used, image_of = np.unique(table["row"], return_inverse=True)
    place = np.zeros(model.outputs, dtype=np.int64)
    place[list(task.classes)] = range(len(task.classes))
    size = run.batch_size(model.spec)

    def work(rows: Index, batch: Batch) -> Arrays:
        spectra = task.fourier.spectra(batch.images)
        span = np.arange(*np.searchsorted(image_of, [rows[0], rows[-1] + 1]))
        part, image = table.select(span), image_of[span] - rows[0]
        # All filters share one queue, so that the model sees full batches of one shape.
        images: list[Index] = []
        masks: list[Tensor] = []
        answers = {}  # for each filter, the rows that it covers and their places in the queue
        for name, chosen in filters.items():
            wanted = np.flatnonzero(part[chosen.only]) if chosen.only else np.arange(len(span))
            queued = len(masks)
            if chosen.masks.ndim == 2:
                images.append(np.arange(len(rows)))
                masks += [chosen.masks] * len(rows)
                answers[name] = wanted, queued + image[wanted]
            else:
                images.append(image[wanted])
                masks += [chosen.masks[c] for c in place[part["target"][wanted]].tolist()]
                answers[name] = wanted, queued + np.arange(len(wanted))
        queue = np.concatenate(images)
        logits = []
        for start in range(0, len(queue), size):
            gains = gain_of(torch.stack(masks[start : start + size]).to(run.device))
            pixels = task.fourier.filtered(spectra[queue[start : start + size]], gains)
            logits.append(run.logits(model, pixels))
        chances = torch.cat(logits).softmax(1).cpu().numpy()

        found: Arrays = {}
        for name, (wanted, places) in answers.items():
            found[name] = np.full(len(span), NOT_RUN, dtype=np.int32)
            found[name][wanted] = chances[places].argmax(1)
            found[f"{name}_score"] = np.full(len(span), np.nan, dtype=np.float32)
            found[f"{name}_score"][wanted] = chances[places, part[filters[name].target][wanted]]
        return found

    described = {name: (f.masks.numpy(), f.only, f.target) for name, f in filters.items()}
    key = "filtered", described, dict(table), task.classes
    return table.with_columns(**run.map(model, held_out.select(used), work, key))


def _rate(column: str, own: int = 1) -> Share:
    return Share(column=column, equals="target", among={"own": own}, balance="target")


def _with_j(tpr: Share, fpr: Share, prefix: str) -> dict[str, Measure]:
    j = Contrast(plus=(tpr,), minus=(fpr,))
    return {f"{prefix}tpr": tpr, f"{prefix}fpr": fpr, f"{prefix}j": j}


def rates(column: str, prefix: str) -> dict[str, Measure]:
    """Defines the TPR, the FPR and their difference, Youden's J, for one column."""
    return _with_j(_rate(column), _rate(column, own=0), prefix)


def _wrong_label_rates(among: Mapping[str, int]) -> dict[str, Measure]:
    tpr, fpr = (
        Share(
            column="wrong_label", equals="wrong_target", among={rows: 1, **among}, balance="target"
        )
        for rows in ("own", "foreign")
    )
    return _with_j(tpr, fpr, "wrong_label_")


def measures(later_trials: Sequence[str], screened: bool = False) -> dict[str, Measure]:
    found = rates("mask", "")
    for column in ("core", "clean", "low_pass", "low_pass_core"):
        found |= rates(column, f"{column}_")
    found |= _wrong_label_rates({"suspect": 1} if screened else {})
    found["clean_tpr"] = found["clean_tpr"].model_copy(update={"worse": "lower"})
    found["removed_tpr"] = _rate("removed").model_copy(update={"worse": "lower"})
    found["recall_lost"] = RelativeDrop(before=_rate("clean"), after=_rate("removed"))
    for prefix, control in (("", "low_pass_j"), ("core_", "low_pass_core_j")):
        searched, low_pass = found[f"{prefix}j"], found[control]
        assert isinstance(searched, Contrast) and isinstance(low_pass, Contrast)
        found[f"{prefix}j_over_low_pass"] = searched.less(low_pass)
    return found | {f"{column}_tpr": _rate(column) for column in later_trials}


def class_rates(table: Table, column: str, classes: Sequence[int], own: bool = True) -> Tensor:
    """[C]: the share of each class's own (or other) rows that `column` gives to the class."""
    rows = table["own"] == own
    target, size = table["target"][rows], max(classes) + 1
    hits = np.bincount(target, table[column][rows] == target, size)[list(classes)]
    return torch.from_numpy(hits / np.bincount(target, minlength=size)[list(classes)])


def complement(mask: Tensor) -> Tensor:
    """Every frequency but the mask's, and always the mean colour."""
    rest = ~mask
    rest[..., mask.shape[-2] // 2, mask.shape[-1] // 2] = True
    return rest


@dataclass(frozen=True)
class KeepFrequencies:
    """Keep only the frequencies in `mask`."""

    cue: ClassVar[str] = "frequency"
    mask: NDArray[np.bool_]
    mean: Colour = (0.0, 0.0, 0.0)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(filtered(batch.images, torch.from_numpy(self.mask), self.mean))

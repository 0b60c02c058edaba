"""The same images under several edits: their table, its measures, and example pictures."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import Edit
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import PerClass
from cuecheck.stats.measures import Auroc, Contrast, Measure, Share
from cuecheck.stats.rules import Rule

NOT_RUN = -1

Edits = Mapping[str, Edit]
Among = Mapping[str, int] | None


def sampled(data: ImageSet, most: int, run: Run, purpose: str) -> Index:
    """Choose all rows, or `most` of them spread over the classes."""
    rows = np.arange(len(data))
    return np.sort(balanced_sample(data.table, rows, most, run.seed_for(purpose, "sample")))


def rows_of(data: ImageSet, part: ImageSet) -> Index:
    """Where each image of `part` is in `data`."""
    order = np.argsort(data.table["id"])
    return order[np.searchsorted(data.table["id"], part.table["id"], sorter=order)]


def columns(outcomes: Mapping[str, Arrays]) -> Arrays:
    """Name each view's prediction `NAME`, and its other outcomes `NAME_score` and the like."""
    return {
        name if field == "prediction" else f"{name}_{field}": values
        for name, found in outcomes.items()
        for field, values in found.items()
        if field != "confidence"
    }


def not_run(like: Mapping[str, NDArray[Any]], rows: int) -> Arrays:
    """Make the columns of `like` for rows that were given no such edit."""
    return {
        name: np.full(rows, np.nan if values.dtype.kind == "f" else NOT_RUN, values.dtype)
        for name, values in like.items()
    }


def clean_table(model: Classifier, data: ImageSet, run: Run, part: ImageSet | None = None) -> Table:
    """A row for each image of `part`, with its outcomes from the one pass over `data`."""
    known = {name: data.table[name] for name in ("id", "label", "unit")}
    table = Table({**known, **columns({"clean": run.predict(model, data)})})
    return table if part is None else table.select(rows_of(data, part))


def edited_table(
    title: str,
    model: Classifier,
    data: ImageSet,
    run: Run,
    edits: Edits,
    part: ImageSet | None = None,
) -> Table:
    """A row for each image of `part`, with its outcomes unedited and under each edit."""
    table, part = clean_table(model, data, run, part), data if part is None else part
    with run.progress.task(title, len(part) * len(edits)):
        return table.with_columns(**columns(run.evaluate(model, part, edits)))


def accuracy(column: str, among: Among = None) -> Share:
    """The accuracy of a column, with classes weighted equally so that a rare one's loss shows."""
    return Share(
        column=column, equals="label", among=dict(among or {}), balance="label", worse="lower"
    )


def gap(before: str, after: str, among: Among = None) -> Contrast:
    return Contrast(plus=(accuracy(before, among),), minus=(accuracy(after, among),))


def flip_rate(before: str, after: str, among: Among = None, weight: str | None = None) -> Share:
    return Share(column=after, equals=before, among=dict(among or {}), weight=weight, differs=True)


def pull(before: str, after: str) -> Contrast:
    """The rise in the share of other classes' images that are taken for the `target`."""
    plus, minus = (Share(column=c, equals="target", among={"own": 0}) for c in (after, before))
    return Contrast(plus=(plus,), minus=(minus,))


def pulls(edited: str = "edited") -> dict[str, Measure]:
    """The pull of an edit, that of its `control`, and how far the first exceeds the second."""
    return {
        "pull": pull("clean", edited),
        "control_pull": pull("clean", "control"),
        "excess": pull("control", edited),
    }


def scores(table: Table, conditions: Iterable[str], among: Among = None) -> dict[str, Measure]:
    """Each condition's accuracy and, for a model with two outputs, its AUROC."""
    found: dict[str, Measure] = {}
    for name in conditions:
        found[f"{name}_accuracy"] = accuracy(name, among)
        if (margin := f"{name}_margin") in table:
            found[f"{name}_auroc"] = Auroc(column=margin, among=dict(among or {}), worse="lower")
    return found


def recalls(conditions: Iterable[str], among: Among = None) -> dict[str, Measure]:
    return {f"{name}_recall": accuracy(name, {**(among or {}), "own": 1}) for name in conditions}


def present(table: Table) -> list[int]:
    return [int(label) for label in np.unique(table["label"])]


def per_present_class(
    table: Table, measures: Mapping[str, Measure], rule: Rule | None = None
) -> PerClass:
    outputs = present(table)
    return PerClass(measures=dict(measures), rule=rule, outputs=outputs, tested=len(outputs))


def marked_measures(table: Table) -> dict[str, Measure]:
    """The measures of a mark on every image, from the columns `clean`, `edited` and `control`."""
    return {
        "gap": gap("clean", "edited"),
        "control_gap": gap("clean", "control"),
        "excess": gap("control", "edited"),
        "flip_rate": flip_rate("clean", "edited"),
        "control_flip_rate": flip_rate("clean", "control"),
        **scores(table, ("clean", "edited", "control")),
    }


def marked_pulls(table: Table, outputs: int, rule: Rule) -> PerClass:
    """A mark's pull towards each of the data's classes, and any other that it draws images to."""
    drawn = table["edited"][
        (table["edited"] != table["control"]) | (table["edited"] != table["clean"])
    ]
    # A class that is alone in the data has no other images to pull.
    own = present(table) if len(present(table)) > 1 else []
    return PerClass(
        measures=pulls() | recalls(("clean", "edited")),
        rule=rule,
        outputs=sorted({*own, *drawn.tolist()} - (set(present(table)) - set(own))),
        tested=outputs,
    )


def as_bytes(images: torch.Tensor) -> NDArray[np.uint8]:
    """Convert [..., channels, H, W] from 0 to 1 into [..., H, W, channels] from 0 to 255."""
    return (images.clamp(0, 1).movedim(-3, -1) * 255).round().byte().cpu().numpy()


def examples(
    model: Classifier,
    data: ImageSet,
    run: Run,
    edits: Mapping[str, Edit | None],
    count: int = 3,
    among: Sequence[int] | None = None,
) -> dict[str, Arrays]:
    """An exhibit of random images under each edit, with the model's answers."""
    rows = balanced_sample(data.table, np.arange(len(data)), count, run.seed_for("examples"))
    part, names = data.select(rows), np.array(data.class_names)

    batch = part.load(range(len(part)), model.spec).to(run.device)
    images = torch.stack([run.edited(batch, edit).images for edit in edits.values()])
    # The pictures are drawn afresh each time, so that none lies in the cache.
    with run.progress.paused():
        found = run.evaluate(model, part, edits, among=among)
    answers = np.stack([outcome["prediction"] for outcome in found.values()])
    pixels = as_bytes(images)
    return {
        EXAMPLES: {
            "conditions": np.array(list(edits)),
            "images": pixels,
            "labels": names[part.table["label"]],
            "answers": names[answers],
        }
    }


def side_by_side(parts: Sequence[Arrays]) -> Arrays:
    """Join exhibits that have the same conditions into one."""
    axes = {"images": 1, "answers": 1, "labels": 0}
    joined = {
        key: np.concatenate([part[key] for part in parts], axis) for key, axis in axes.items()
    }
    return {"conditions": parts[0]["conditions"], **joined}

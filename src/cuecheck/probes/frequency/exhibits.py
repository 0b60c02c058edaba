"""Pictures and counts for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.spectrum import KeepFrequencies
from cuecheck.learned.frequency.task import SearchTask
from cuecheck.probes.frequency.outcomes import Filter, class_rates

THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
_CLASSES_PICTURED = 12
_EXAMPLES = 2


def shortcut_counts(
    task: SearchTask, table: Table, filters: Mapping[str, Filter], stages: Mapping[int, str]
) -> list[dict[str, Any]]:
    """The paper's table: at each stage, how many classes keep a TPR above each threshold."""
    rows = []
    for stage, column in stages.items():
        tpr = class_rates(table, column, task.classes)
        rows.append(
            {
                "stage": stage,
                "coverage": coverage_of(filters[column].masks),
                "mean_tpr": float(tpr.mean()),
                "counts": [int((tpr > threshold).sum()) for threshold in THRESHOLDS],
            }
        )
    return rows


def coverage_of(masks: Tensor) -> float:
    return int(masks.count_nonzero()) / masks.numel()


def examples(
    task: SearchTask,
    held_out: ImageSet,
    table: Table,
    filters: Mapping[str, Filter],
    columns: Sequence[str],
) -> Arrays:
    """[classes, examples, H, W, 3] pictures for the most suspect classes, under each filter.

    The examples are a class's first held-out images, whatever the model makes of them.
    """

    def rate(column: str, own: bool = True) -> Tensor:
        return class_rates(table, column, task.classes, own)

    lost = 1 - rate("removed") / rate("clean").clamp_min(1e-9)
    suspicion = torch.minimum(rate("core") - rate("core", own=False), lost)
    places = suspicion.argsort(descending=True, stable=True)[:_CLASSES_PICTURED].tolist()
    pictures: dict[str, list[Tensor]] = {name: [] for name in ("original", *columns)}
    for place in places:
        rows = np.resize(np.flatnonzero(held_out.table["label"] == task.classes[place]), _EXAMPLES)
        batch = held_out.load(rows, task.model.spec)
        pictures["original"].append(batch.images)
        for column in columns:
            keep = KeepFrequencies(filters[column].masks[place].numpy(), task.model.spec.mean)
            filtered = keep(batch, batch.ids).images
            low, high = filtered.amin((1, 2, 3), True), filtered.amax((1, 2, 3), True)
            pictures[column].append((filtered - low) / (high - low).clamp_min(1e-3))
    arrays = {
        name: (torch.stack(images).movedim(2, -1) * 255).round().byte().numpy()
        for name, images in pictures.items()
    }
    names = [held_out.class_names[task.classes[place]] for place in places]
    return {**arrays, "class_names": np.array(names)}

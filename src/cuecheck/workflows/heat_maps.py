"""The heat maps in an audit's report: a few right and wrong answers for each class."""

import math

import numpy as np
import torch
from torch.nn import functional

from cuecheck.core.errors import brief
from cuecheck.core.files import Arrays, printable
from cuecheck.core.table import Table
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.engine.run import Run
from cuecheck.plugins import Need
from cuecheck.probing.attribution import Occlusion, TokenGradients, attribution_for
from cuecheck.probing.binding import Bound
from cuecheck.probing.paired import as_bytes
from cuecheck.report.heat_maps import levels_of
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord
from cuecheck.workflows.preflight import passes

_MOST_CLASSES, _MOST_A_CLASS = 10, 4
_SHARE_OF_A_PASS, _LEAST_PASSES = 0.2, 250
_SHARE_OF_A_BUDGET = 0.05  # within what a budget sets aside, so that no probe loses images
_AT_ONCE = 4  # images that one process maps
_SIDE = 128  # pixels, as saved


def planned_passes(bound: Bound, run: Run, budget: float = math.inf) -> float:
    """The most forward passes that the maps may take, if the whole audit may take `budget`."""
    images = _MOST_A_CLASS * min(len(bound.subject.classes), _MOST_CLASSES)
    dearest = TokenGradients(run) if Need.GRADIENTS in bound.model.offers else Occlusion(run)
    return min(
        max(images * passes(dearest.cost), _MOST_A_CLASS * passes(Occlusion(run).cost)),
        max(_SHARE_OF_A_PASS * len(bound.data), _LEAST_PASSES),
        _SHARE_OF_A_BUDGET * budget,
    )


def add_heat_maps(audit: AuditRecord, bound: Bound, clean: Table, run: Run, planned: float) -> None:
    """Adds as many maps as `planned` passes allow. A failure is only a warning."""
    try:
        with run.world.agreeing():
            arrays = _drawn(audit, bound, clean, run, planned)
    except Exception as error:  # the probes' results must not be lost with it
        audit.warnings.append(f"The heat maps could not be drawn ({printable(brief(error))}).")
        return
    if arrays:
        audit.heat_maps = f"heat-maps/{EXAMPLES}.npz"
        audit.arrays[audit.heat_maps] = arrays


def _drawn(audit: AuditRecord, bound: Bound, clean: Table, run: Run, planned: float) -> Arrays:
    model, names = bound.model, np.array(bound.data.class_names)
    method = attribution_for(model, run)
    if not (affordable := int(planned / passes(method.cost) + 1e-6)):
        return {}
    labels = _by_interest(audit, clean, names.tolist())[:_MOST_CLASSES]
    each = min(max(affordable // len(labels), 2), _MOST_A_CLASS, affordable)
    seed = run.seed_for("heat maps")
    rows = np.concatenate([_shown(clean, one, each, seed) for one in labels[: affordable // each]])
    images = bound.data.without_masks().load(rows, model.spec).images
    with run.progress.task("Drawing heat maps", len(rows) * method.cost.forward_images):
        answers = torch.from_numpy(clean["prediction"][rows])
        parts = list(zip(images.split(_AT_ONCE), answers.split(_AT_ONCE), strict=True))
        maps = run.shared("heat maps", len(parts), lambda n: method(model, *parts[n]))
        heat = torch.cat(list(maps))
    if (scale := _SIDE / max(model.spec.shape)) < 1:
        size = [max(round(scale * side), 1) for side in model.spec.shape]
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        heat = functional.adaptive_avg_pool2d(heat, (size[0], size[1]))
    return {
        "images": as_bytes(images),
        "heat": np.stack([255 * levels_of(one) for one in heat.numpy()]).round().astype(np.uint8),
        "rows": rows,
        "labels": names[clean["label"][rows]],
        "answers": names[clean["prediction"][rows]],
        "method": np.array(method.name),
    }


def _by_interest(audit: AuditRecord, clean: Table, names: list[str]) -> list[int]:
    """The classes that have images: those with a shortcut, those flagged, then by recall."""
    labels, places, counts = np.unique(clean["label"], return_inverse=True, return_counts=True)
    recall = np.bincount(places, clean["prediction"] == clean["label"]) / counts
    first = [shortcut.class_name for shortcut in audit.shortcuts]
    for result in (one for one in audit.results.values() if one.in_data):
        first += [name for name, one in result.classes.items() if one.verdict == "relies"]
    rank = {name: place for place, name in enumerate(dict.fromkeys(first))}
    ranks = np.array([rank.get(names[label], len(rank)) for label in labels])
    return [int(label) for label in labels[np.lexsort((recall, ranks))]]


def _shown(clean: Table, label: int, count: int, seed: int) -> Index:
    """Random images of a class: right answers, then wrong ones, half each if it has enough."""
    own, correct = clean["label"] == label, clean["prediction"] == label
    right, wrong = (np.flatnonzero(own & side) for side in (correct, ~correct))
    wrong = balanced_sample(clean, wrong, max(count // 2, count - len(right)), seed)
    return np.concatenate([balanced_sample(clean, right, count - len(wrong), seed), wrong])

"""Fitting and applying the mixtures a class at a time, so that few features are held at once."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.evidence.features import outputs
from cuecheck.models.classifier import Classifier
from cuecheck.probes.slices.mixture import Floats, Mixture, fit_mixture
from cuecheck.probes.slices.sides import Boundary, boundaries
from cuecheck.runtime.run import Run

_CHUNK = 2000


@dataclass(frozen=True)
class Divided:
    """A class with several slices. Each array has a row for each of its images."""

    label: int
    mixture: Mixture
    boundaries: list[Boundary]  # of each slice
    rows: Index
    fitted: Floats
    points: Floats
    slices: Index


def divide(
    body: Classifier,
    data: ImageSet,
    run: Run,
    label: int,
    fitted: Floats,
    others: Floats,
    most: int,
) -> Divided | None:
    """`fitted` marks the rows of `data` that the mixture may see."""
    rows = np.flatnonzero(data.table["label"] == label)
    seen = fitted[rows]
    features = outputs(body, data.select(rows[seen]), run)
    if (mixture := fit_mixture(features, others, most, run.seed_for("slices", label))) is None:
        return None
    points = np.empty((len(rows), mixture.axes.shape[1]))
    points[seen] = mixture.reduce(features)
    points[~seen] = _points(body, data, run, rows[~seen], mixture)
    slices = mixture.assign(points)
    planes = boundaries(features, slices[seen], others)
    return Divided(label, mixture, planes, rows, seen, points, slices)


def assigned(body: Classifier, data: ImageSet, run: Run, mixtures: Mapping[str, Mixture]) -> Index:
    """Each image's slice, by the mixture of its class's name. Other classes are one slice."""
    slices = np.zeros(len(data), np.int64)
    for label, name in enumerate(data.class_names):
        if name in mixtures and len(rows := np.flatnonzero(data.table["label"] == label)):
            slices[rows] = mixtures[name].assign(_points(body, data, run, rows, mixtures[name]))
    return slices


def _points(body: Classifier, data: ImageSet, run: Run, rows: Index, mixture: Mixture) -> Floats:
    parts = (data.select(part) for part in chunks(rows, _CHUNK))
    return np.concatenate([mixture.reduce(outputs(body, part, run)) for part in parts])

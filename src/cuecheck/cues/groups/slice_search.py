"""Dividing each class into slices, by a Gaussian mixture over the model's features."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.features import outputs

Floats = NDArray[Any]

_WIDEST, _PECULIAR, _SEARCHED = 3, 2, 24  # directions: of each view, and to find the second among
_FEWEST, _LEAST_SHARE = 8, 0.05  # of a slice
_EVIDENCE = 10  # the fall in BIC that a division must earn
_FLOOR = 0.003  # of the mean variance, lest a constant direction count as a discovery

_CHUNK = 2000

_RIDGE = 0.01  # of the mean variance


@dataclass(frozen=True)
class Mixture:
    """Slices are numbered from zero, the largest first."""

    centre: Floats
    axes: Floats
    gaussians: Any
    numbers: Index  # of each component

    def reduce(self, features: Floats) -> Floats:
        return np.asarray((rooted(features) - self.centre) @ self.axes)

    def assign(self, points: Floats) -> Index:
        return np.asarray(self.numbers[self.gaussians.predict(points)])


def fit_mixture(features: Floats, others: Floats, most: int, seed: int) -> Mixture | None:
    """None if BIC prefers one piece. `others` are the features of other classes."""
    own = rooted(features)
    centre = own.mean(0)
    best, best_gain = None, float(_EVIDENCE)
    for axes in _views(own - centre, rooted(others)):
        points = (own - centre) @ axes
        scale = np.sqrt(points.var(0).mean())
        fitted = [_gaussians(points / scale, size, seed) for size in range(1, most + 1)]
        for gaussians in fitted[1:]:
            counts = np.bincount(gaussians.predict(points / scale), minlength=len(gaussians.means_))
            gain = fitted[0].bic(points / scale) - gaussians.bic(points / scale)
            if gain > best_gain and counts.min() >= max(_FEWEST, _LEAST_SHARE * len(own)):
                numbers = np.argsort(np.argsort(-counts, kind="stable"))
                best, best_gain = Mixture(centre, axes / scale, gaussians, numbers), gain
    return best


def rooted(features: Floats) -> Floats:
    """Activations spread more as they grow. Their roots are nearer to Gaussian."""
    return np.asarray(np.sign(features) * np.sqrt(np.abs(features), dtype=np.float64))


def principal_axes(centred: Floats) -> Floats:
    _, spreads, rows = np.linalg.svd(centred, full_matrices=False)
    rank = int((spreads > max(1e-4 * spreads[0], 1e-6)).sum())
    return np.asarray(rows[: min(rank, _SEARCHED, len(centred) // 4)].T)


def _views(centred: Floats, others: Floats) -> list[Floats]:
    """Where the class varies most, and where it varies most beyond what other classes do.

    A small mark is lost in the first, and a background that all classes have is lost in the second.
    """
    if not (axes := principal_axes(centred)).size:
        return []
    if len(others) <= axes.shape[1]:
        return [axes[:, :_WIDEST]]
    own, usual = (np.atleast_2d(np.cov((part @ axes).T)) for part in (centred, others))
    usual += np.eye(len(usual)) * _FLOOR * (usual.trace() or own.trace()) / len(usual)
    return [axes[:, :_WIDEST], axes @ eigh(own, usual)[1][:, ::-1][:, :_PECULIAR]]


def _gaussians(points: Floats, size: int, seed: int) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    with warnings.catch_warnings():  # a poor fit loses by its BIC
        warnings.simplefilter("ignore", ConvergenceWarning)
        starts = 1 if size == 1 else 2
        return GaussianMixture(
            size, reg_covar=_FLOOR, n_init=starts, random_state=seed % 2**32
        ).fit(points)


@dataclass(frozen=True)
class Boundary:
    """A plane halfway between a slice and the rest of its class."""

    normal: Floats
    offset: float

    def inside(self, features: Floats) -> Floats:
        return np.asarray(rooted(features) @ self.normal > self.offset)


def boundaries(features: Floats, slices: Index, others: Floats) -> list[Boundary]:
    """Fisher's discriminant for each slice, with the spread of the `others` counted as noise.

    That turns it away from what tells classes apart, by which they would all seem like weak images.
    """
    own = rooted(features)
    axes = principal_axes(own - own.mean(0))
    points, found = own @ axes, []
    usual = np.cov((rooted(others) @ axes).T) if len(others) > 1 else 0
    for number in range(slices.max() + 1):
        inside = slices == number
        one, rest = points[inside].mean(0), points[~inside].mean(0)
        noise = np.atleast_2d(np.cov((points - np.where(inside[:, None], one, rest)).T) + usual)
        noise += np.eye(len(noise)) * (_RIDGE * noise.trace() / len(noise) + 1e-9)
        normal = np.linalg.solve(noise, one - rest)
        found.append(Boundary(axes @ normal, float(normal @ (one + rest) / 2)))
    return found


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

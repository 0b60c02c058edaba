"""Finds each class's slices in one half of its images, and tests them on the other half."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, chunks
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.features import outputs
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop, Share
from cuecheck.stats.rules import Rule, Verdict

Floats = NDArray[Any]

_WIDEST, _PECULIAR, _SEARCHED = 3, 2, 24  # dimensions of both projections, and of the PCA
_FEWEST, _LEAST_SHARE = 8, 0.05  # of a slice
_EVIDENCE = 10  # the fall in BIC that a division must earn
_FLOOR = 0.003  # of the mean variance, lest a constant direction count as a discovery
_CHUNK = 2000  # images whose features are held at once
_RIDGE = 0.01  # of the mean variance
_MEASURES = 5  # gap, dip, lack, pull and cost
_WEAK_GAP = 0.05
_FEW, _MOST = 0.25, 0.8  # of other classes' images
_OUTSIDE, _PEAK, _VALLEY, _OTHER_PEAK = -1, 0, 1, 2
_LIKELY_DIP = 0.5
_OTHER_CLASS = -1  # as a `part`, beside 1 for the slice and 0 for the rest of its class

PULLED = 500  # images of all classes


@dataclass(frozen=True)
class Mixture:
    """A Gaussian mixture that puts a class's images into slices, numbered from the largest."""

    centre: Floats
    axes: Floats
    gaussians: Any
    numbers: Index  # of each component

    def reduce(self, features: Floats) -> Floats:
        return np.asarray((_signed_root(features) - self.centre) @ self.axes)

    def assign(self, points: Floats) -> Index:
        return np.asarray(self.numbers[self.gaussians.predict(points)])


def fit_mixture(features: Floats, others: Floats, most: int, seed: int) -> Mixture | None:
    """Fits up to `most` slices to a class's features, or returns None if BIC prefers just one.

    `others` are the features of images of other classes.
    """
    own = _signed_root(features)
    centre = own.mean(0)
    best, best_gain = None, float(_EVIDENCE)
    for axes in _projections(own - centre, _signed_root(others)):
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


def _signed_root(features: Floats) -> Floats:
    """Takes signed square roots, which are nearer to Gaussian than activations are."""
    return np.asarray(np.sign(features) * np.sqrt(np.abs(features), dtype=np.float64))


def _principal_axes(centred: Floats) -> Floats:
    _, spreads, rows = np.linalg.svd(centred, full_matrices=False)
    rank = int((spreads > max(1e-4 * spreads[0], 1e-6)).sum())
    return np.asarray(rows[: min(rank, _SEARCHED, len(centred) // 4)].T)


def _projections(centred: Floats, others: Floats) -> list[Floats]:
    """Returns two projections: where the class varies most, and most beyond other classes.

    A small mark is lost in the first, and a background that all classes have is lost in the second.
    """
    if not (axes := _principal_axes(centred)).size:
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
        return np.asarray(_signed_root(features) @ self.normal > self.offset)


def boundaries(features: Floats, slices: Index, others: Floats) -> list[Boundary]:
    """Fits Fisher's discriminant for each slice, counting the spread of the `others` as noise.

    That turns the plane away from the features that tell classes apart. Along those, every image of
    another class would look like a weak image of this one.
    """
    own = _signed_root(features)
    axes = _principal_axes(own - own.mean(0))
    points, found = own @ axes, []
    usual = np.cov((_signed_root(others) @ axes).T) if len(others) > 1 else 0
    for number in range(slices.max() + 1):
        inside = slices == number
        one, rest = points[inside].mean(0), points[~inside].mean(0)
        noise = np.atleast_2d(np.cov((points - np.where(inside[:, None], one, rest)).T) + usual)
        noise += np.eye(len(noise)) * (_RIDGE * noise.trace() / len(noise) + 1e-9)
        normal = np.linalg.solve(noise, one - rest)
        found.append(Boundary(axes @ normal, float(normal @ (one + rest) / 2)))
    return found


@dataclass(frozen=True)
class SlicedClass:
    """A class that has several slices. Each array has a row for each of its images."""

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
) -> SlicedClass | None:
    """Splits one class into slices, if it has several. Only the `fitted` rows are fitted on."""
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
    return SlicedClass(label, mixture, planes, rows, seen, points, slices)


def assign_slices(
    body: Classifier, data: ImageSet, run: Run, mixtures: Mapping[str, Mixture]
) -> Index:
    """Puts each image in a slice by its class's mixture. A class without one is a single slice."""
    slices = np.zeros(len(data), np.int64)
    for label, name in enumerate(data.class_names):
        if name in mixtures and len(rows := np.flatnonzero(data.table["label"] == label)):
            slices[rows] = mixtures[name].assign(_points(body, data, run, rows, mixtures[name]))
    return slices


def _points(body: Classifier, data: ImageSet, run: Run, rows: Index, mixture: Mixture) -> Floats:
    parts = (data.select(part) for part in chunks(rows, _CHUNK))
    return np.concatenate([mixture.reduce(outputs(body, part, run)) for part in parts])


def dip(window: Index, units: Index, level: float) -> Estimate:
    """Measures how much emptier the middle window is than the emptier of the outer two.

    It is 1 when the middle is empty, and 0 when there is no dip.
    """
    codes = {"peak": _PEAK, "valley": _VALLEY, "other": _OTHER_PEAK}
    columns = {name: np.full(len(window), code) for name, code in codes.items()}
    table = Table({"unit": units, "window": window, **columns})
    peak, valley, other = (Share(column="window", equals=name) for name in codes)
    drops = [RelativeDrop(before=p, after=valley).estimate(table, level) for p in (peak, other)]
    if any(drop.value is None for drop in drops):
        return Estimate()
    return Estimate(**{k: min(getattr(d, k) for d in drops) for k in ("value", "low", "high")})


@dataclass(frozen=True)
class Trial:
    """One slice's measures on the held-out images. `view.Slice` describes each of them."""

    images: int
    accuracy: Estimate
    rest_accuracy: Estimate
    gap: Estimate
    dip: Estimate
    lack: Estimate
    pull: Estimate
    cost: Estimate

    @property
    def weak(self) -> bool:
        return self.gap.low is not None and self.gap.low > _WEAK_GAP

    @property
    def distinct(self) -> bool:
        return self.dip.low is not None and self.dip.low > 0

    @property
    def notable(self) -> bool:
        return self.weak or self.distinct

    @property
    def harmed(self) -> bool:
        """Whether the slice is weak, while other classes' images are like the rest of its class."""
        return self.weak and self.lack.high is not None and self.lack.high < _FEW

    def verdict(self, tolerance: float, pull_tolerance: float) -> Verdict:
        """Flags a distinct slice whose trait works as a shortcut for the class.

        The features set the answer, so any cut through them can show a gap, and so can a slice that
        is merely harmed. The stronger side's trait must therefore be rare in other classes, or cost
        the images of other classes that have it their accuracy.
        """
        by_gap = Rule(above={"gap": tolerance}).verdict({"gap": self.gap})
        by_pull = Rule(above={"pull": pull_tolerance}).verdict({"pull": self.pull})
        favours = (self.lack.low or 0) > _MOST and "relies" in (by_gap, by_pull)
        misleads = (self.cost.low or 0) > 0 and by_pull == "relies"
        if self.distinct and (favours or misleads):
            return "relies"
        apart = self.distinct or (self.dip.value or 0) > _LIKELY_DIP
        settled = by_gap == "clear" and (by_pull == "clear" or not apart)
        return "clear" if settled else "inconclusive"


def worth_testing(slices: Index, right: Floats) -> list[int]:
    """Lists the slices to test. Of just two, it takes the one with more errors, or the smaller."""
    numbers = np.unique(slices).tolist()
    if len(numbers) > 2:
        return list(numbers)
    return [min(numbers, key=lambda number: (right[slices == number].mean(), -number))]


def windows(points: Floats, slices: Index, fitted: Floats, number: int) -> Index:
    """Puts each point in one of three equal windows on the line from the slice to another.

    In a single cluster, however skewed, the middle window is never emptier than both of the others.
    """
    inside, known = slices[fitted] == number, points[fitted]
    means = known[inside].mean(0), known[~inside].mean(0)
    within = np.atleast_2d(np.cov((known - np.where(inside[:, None], *means)).T))
    along = points @ np.linalg.solve(within + 1e-6 * np.eye(len(within)), means[1] - means[0])
    seen = along[fitted]
    start = np.median(seen[inside])
    ends = [
        np.median(seen[slices[fitted] == other]) for other in np.unique(slices[fitted][~inside])
    ]

    def placed(values: Floats, end: float, width: float, middle: float) -> Index:
        found = np.full(len(values), _OUTSIDE)
        for window, place in ((_PEAK, 0), (_VALLEY, middle), (_OTHER_PEAK, 1)):
            near = np.abs(values - start - place * (end - start)) < width * abs(end - start) / 2
            found[near] = window
        return found

    def depth(choice: tuple[float, float, float]) -> float:
        peak, valley, other = np.bincount(placed(seen, *choice) + 1, minlength=4)[1:]
        return float((min(peak, other) - valley) / np.sqrt(min(peak, other) + valley + 1))

    shapes = [(0.5, 0.5), *itertools.product((0.35, 0.25), (0.35, 0.5, 0.65))]  # never overlapping
    return placed(along, *max(((end, *shape) for end in ends for shape in shapes), key=depth))


def is_stronger_side(logits: Floats, label: int, inside: Floats) -> bool:
    """Whether the slice is the stronger side: its class wins by more there than in the rest."""
    margins = logits[:, label] - np.delete(logits, label, 1).max(1)
    return bool(margins[inside].mean() > margins[~inside].mean())


def outcomes(held: Table, others: Table, shift: Floats) -> Table:
    """Builds a slice's table: the `held` images of its class, and then the `others`.

    `shift` is the stronger side's lead in logits, and `pulled` is the answer once that is added to
    each image that `lacks` the trait. The head is linear, so this equals adding it to the features.
    """
    label = int(held["label"][0])
    own = held.with_columns(pulled=held["clean"], lacks=np.zeros(held.row_count, bool))
    others = others.with_columns(
        part=np.full(others.row_count, _OTHER_CLASS),
        window=np.full(others.row_count, _OUTSIDE),
        clean=others["logits"].argmax(1),
        pulled=(others["logits"] + others["lacks"][:, None] * shift).argmax(1),
    )
    kept = ("id", "unit", "label", "part", "window", "lacks", "clean", "pulled")
    table = Table({name: np.concatenate([own[name], others[name]]) for name in kept})
    return table.with_columns(target=np.full(table.row_count, label))


def measure_slice(table: Table, level: float) -> Trial:
    """Measures a slice from its `outcomes` table alone, so that a saved one can be judged again."""
    own, others = (table.select((table["part"] == _OTHER_CLASS) == side) for side in (False, True))
    inside, rest = (Share(column="clean", equals="label", among={"part": n}) for n in (1, 0))
    after, before = (Share(column=name, equals="target") for name in ("pulled", "clean"))
    lacking, having = (Share(column="clean", equals="label", among={"lacks": n}) for n in (1, 0))
    of_others: dict[str, Measure] = {
        "lack": Share(column="lacks", equals="yes"),
        "pull": Contrast(plus=(after,), minus=(before,)),
        "cost": Contrast(plus=(lacking,), minus=(having,)),
    }
    others = others.with_columns(yes=np.ones(others.row_count, bool))
    return Trial(
        images=int(own["part"].sum()),
        accuracy=inside.estimate(own, level),
        rest_accuracy=rest.estimate(own, level),
        gap=Contrast(plus=(rest,), minus=(inside,)).estimate(own, level),
        dip=dip(own["window"], own["unit"], level),
        **{
            name: measure.estimate(others, level) if others.row_count else Estimate()
            for name, measure in of_others.items()
        },
    )


class TestedSlice(NamedTuple):
    divided: SlicedClass
    number: int
    outcomes: Table
    trial: Trial


def run_trials(
    model: Classifier,
    body: Classifier,
    data: ImageSet,
    run: Run,
    table: Table,
    divided: list[SlicedClass],
) -> tuple[list[TestedSlice], float]:
    """Tests the slices, and returns them with the level at which all intervals hold together."""
    right = table["clean"] == table["label"]
    asked = [worth_testing(d.slices[d.fitted], right[d.rows[d.fitted]]) for d in divided]
    level = 1 - 0.05 / (max(sum(map(len, asked)), 1) * _MEASURES)
    if not divided:
        return [], level
    seed = run.seed_for("slices", "pulled")
    rows = balanced_sample(table, np.flatnonzero(table["held_out"]), PULLED, seed)
    some = data.select(rows)
    pool = table.select(rows).with_columns(
        logits=outputs(model, some, run), features=outputs(body, some, run)
    )
    tested = []
    for one, numbers in zip(divided, asked, strict=True):
        held, others = table.select(one.rows[~one.fitted]), pool.select(pool["label"] != one.label)
        logits = outputs(model, data.select(one.rows[one.fitted]), run)
        for number in numbers:
            found = _outcomes(one, number, logits, held, others)
            tested.append(TestedSlice(one, number, found, measure_slice(found, level)))
    return tested, level


def _outcomes(one: SlicedClass, number: int, logits: Floats, held: Table, others: Table) -> Table:
    """Builds the table of slice `number`, given the `logits` of its class's fitted half."""
    inside = one.slices == number
    leads = is_stronger_side(logits, one.label, inside[one.fitted])
    strong = inside[one.fitted] == leads
    window = windows(one.points, one.slices, one.fitted, number)
    return outcomes(
        held.with_columns(part=inside[~one.fitted].astype(np.int64), window=window[~one.fitted]),
        others.with_columns(lacks=one.boundaries[number].inside(others["features"]) != leads),
        logits[strong].mean(0) - logits[~strong].mean(0),
    )


def trial_tables(tested: list[TestedSlice]) -> dict[str, Arrays]:
    """Joins the tables of all tested slices into the exhibit `trials`."""
    parts = [
        each.outcomes.with_columns(trial=np.full(each.outcomes.row_count, place))
        for place, each in enumerate(tested)
    ]
    return {"trials": joined(parts)} if parts else {}

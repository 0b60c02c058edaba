"""From a cue's features to a verdict, by a linear discriminant that is cross-validated by unit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.splitting import Index, chunks
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import Judgement, PerClass, PredictionDetails, ProbeResult
from cuecheck.scanning import Floats
from cuecheck.scanning.survey import ScanFinding, Survey
from cuecheck.stats.intervals import Estimate, linear_combination
from cuecheck.stats.measures import Share, Weighted
from cuecheck.stats.rules import Rule, overall

_MOST_VALUES = 128
_FEWEST_IMAGES = 3
_CLIP = 4.0  # standard deviations
_PRESENT = 2.0  # gives a value that half of the images have a variance of 1

FOLDS = 5
FEWEST_UNITS = 2 * FOLDS  # independent images, for a class to be tested
CONTROL = "control_"
_RIVALS = 3
_RIDGE = 0.02
_BLOCK = 4096

Tolerance = Annotated[
    float, Field(ge=0, lt=0.5, description="The balanced accuracy above chance that flags the cue.")
]

ACCURACY, EXCESS = "balanced_accuracy", "excess"
_SHOWN = 6
_MOST_CLASSES_NAMED = 10


@dataclass(frozen=True)
class Features:
    """Named columns that describe each image. They use no label, so none leaks between folds."""

    names: tuple[str, ...]
    values: Floats  # [N, D], each of about unit scale
    is_category: tuple[bool, ...]

    def __add__(self, other: "Features") -> "Features":
        values = np.concatenate([self.values, other.values], 1)
        return Features(self.names + other.names, values, self.is_category + other.is_category)

    def traits(self, labels: NDArray[Any]) -> dict[int, str]:
        """For each class, the column in which it differs most from the rest, in words."""
        classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if not self.names or len(classes) < 2:
            return {}
        sums = class_sums(self.values, codes, len(classes))
        own, rest = sums / counts[:, None], (sums.sum(0) - sums) / (len(labels) - counts[:, None])
        # A named value says more than a number, and one that a class has more than one it lacks.
        telling = np.where(self.is_category, np.where(own > rest, 1.25, 1.1), 1)
        distance = telling * np.abs(own - rest) / (self.values.std(0) + 0.05)
        return {
            int(label): self._trait(column, own[row, column], rest[row, column])
            for row, (label, column) in enumerate(zip(classes, distance.argmax(1), strict=True))
        }

    def _trait(self, column: int, own: float, rest: float) -> str:
        name = self.names[column]
        if self.is_category[column]:
            return (
                f"{name} in {own / _PRESENT:.0%} of its images and {rest / _PRESENT:.0%} of others"
            )
        side = "higher" if own > rest else "lower"
        return f"{name} is {side} than in others by {abs(own - rest):.1f} standard deviations"


def numbers(names: Sequence[str], values: Floats, resolution: float = 0.02) -> Features:
    """Standardises numeric columns, and drops those that vary by less than `resolution`."""
    centred = values - values.mean(0, np.float64).astype(np.float32)
    spread = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    kept = np.flatnonzero(spread > resolution).tolist()
    scaled = (centred[:, kept] / spread[kept]).clip(-_CLIP, _CLIP)
    return Features(tuple(names[column] for column in kept), scaled, (False,) * len(kept))


def categories(columns: Mapping[str, NDArray[Any]]) -> Features:
    """One-hot encodes the common values of each column, naming each as "NAME VALUE"."""
    names, parts = [], []
    for name, column in columns.items():
        values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
        common = common[(counts[common] >= _FEWEST_IMAGES) & (counts[common] < len(column))]
        names += [f"{name} {value or 'none'}" for value in values[common].tolist()]
        parts.append(codes[:, None] == common)
    present = np.concatenate(parts, 1) * np.float32(_PRESENT)
    return Features(tuple(names), present, (True,) * len(names))


def class_sums(values: NDArray[Any], labels: NDArray[Any], classes: int) -> NDArray[np.float64]:
    """[classes, D]: the sum of the rows of `values` in each class."""
    sums = np.zeros((classes, values.shape[1]))
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    for label, rows in zip(present, np.split(order, starts[1:]), strict=False):
        sums[label] = values[rows].sum(0, np.float64)
    return sums


@dataclass(frozen=True)
class Design:
    """The folds, shuffled labels and rival classes that all scans share. Labels run from zero."""

    labels: Index
    permuted: Index
    folds: Index
    steps: Index  # [N, rivals]; added to a label, they name the other classes that are asked

    @classmethod
    def of(cls, labels: Index, units: NDArray[Any], seed: int) -> "Design":
        draw = np.random.default_rng(derive_seed(seed, "scan"))
        classes = int(labels.max()) + 1
        units = np.unique(units, return_inverse=True)[1]
        # A unit's images of one class stay together, so the control is as clustered as the labels.
        cells, cell_of = np.unique(units * classes + labels, return_inverse=True)
        permuted = draw.permutation(cells % classes)[cell_of]
        # Units are dealt to the folds class by class, each under the rarest class that it holds.
        rarity = np.full(units.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(rarity, units, np.bincount(labels)[labels] * classes + labels)
        turns = np.lexsort((draw.random(len(rarity)), rarity)).argsort()
        first = draw.integers(classes - 1, size=(len(labels), 1))
        steps = 1 + (first + np.arange(min(_RIVALS, classes - 1))) % (classes - 1)
        return cls(labels, permuted, turns[units] % FOLDS, steps)

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1


def cross_validate(values: Floats, design: Design) -> Arrays:
    """Each image's outcomes from a learner that never saw its unit, and the control's.

    A class accepts an image if its probability is above the prior, which is the best rule for
    telling that class from the rest. `rivals` are other classes that were asked too.
    """
    folds = [np.flatnonzero(design.folds == fold) for fold in range(FOLDS)]
    width, classes = values.shape[1], design.classes
    moments = np.zeros((FOLDS, width, width))
    for fold, rows in enumerate(folds):
        for block in chunks(rows, _BLOCK):
            part = values[block].astype(np.float64)
            moments[fold] += part.T @ part
    found: Arrays = {}
    for prefix, labels in (("", design.labels), (CONTROL, design.permuted)):
        cells = design.folds * classes + labels
        counts = np.bincount(cells, minlength=FOLDS * classes).reshape(FOLDS, classes)
        sums = class_sums(values, cells, FOLDS * classes).reshape(FOLDS, classes, width)
        asked = np.column_stack([labels, (labels[:, None] + design.steps) % classes])
        prediction, lift = np.zeros_like(labels), np.zeros(asked.shape, np.float32)
        for fold, rows in enumerate(folds):
            weights, bias = fit_discriminant(
                *(each.sum(0) - each[fold] for each in (counts, sums, moments))
            )
            for block in chunks(rows, _BLOCK):
                scores = weights @ values[block].T + bias[:, None]
                prediction[block] = scores.argmax(0)
                odds = np.exp(np.maximum(scores - scores.max(0), -60))
                odds /= odds.mean(0)
                lift[block] = np.take_along_axis(odds.T, asked[block], 1)
        accepted = lift > 1.001  # a tie accepts nothing
        outcomes = {"label": labels, "prediction": prediction, "rivals": asked[:, 1:]}
        outcomes |= {"accepted": accepted[:, 0], "rivals_accepted": accepted[:, 1:]}
        found |= {prefix + name: column for name, column in outcomes.items()}
        found.setdefault("lift", lift[:, 0])
    return found


def fit_discriminant(
    counts: NDArray[Any], sums: NDArray[Any], moments: NDArray[Any]
) -> tuple[Floats, Floats]:
    """Weights [C, D] and biases [C], from each class's count and sum, and the sum of x xᵀ."""
    total, width = max(int(counts.sum()), 1), len(moments)
    means = sums / np.maximum(counts, 1)[:, None]
    within = (moments - means.T @ sums) / total
    weights = np.linalg.solve(within + (_RIDGE + width / total) * np.eye(width), means.T).T
    bias = np.where(counts > 0, -0.5 * np.einsum("ij,ij->i", weights, means), -1e30)
    return weights.astype(np.float32), bias.astype(np.float32)


def _measures(real: Sequence[Share], control: Sequence[Share]) -> dict[str, Weighted]:
    mean = (1 / len(real),) * len(real)
    return {
        ACCURACY: Weighted(shares=tuple(real), factors=mean),
        CONTROL + ACCURACY: Weighted(shares=tuple(control), factors=mean),
        EXCESS: Weighted(shares=(*real, *control), factors=(*mean, *(-part for part in mean))),
    }


def _right(column: str, label: str = "label") -> Share:
    return Share(column=column, equals=label, balance=label)


def _answers(permuted: int) -> list[Share]:
    rows = ({"own": own, "permuted": permuted} for own in (1, 0))
    return [Share(column="accepted", equals="own", among=among) for among in rows]


_WHOLE = _measures([_right("prediction")], [_right(CONTROL + "prediction", CONTROL + "label")])
_CLASS = _measures(_answers(0), _answers(1))


def predict_labels(
    survey: Survey,
    features: Features,
    tolerance: float,
    parts: Mapping[str, Features] | None = None,
) -> ScanFinding:
    """Judges how well `features` give the label away. Each of `parts` is also measured alone."""
    table, names = survey.images.table, survey.images.class_names
    images = np.bincount(table["label"], minlength=len(names))
    cells = np.unique(table["group"] * len(names) + table["label"])
    units = np.bincount(cells % len(names), minlength=len(names))
    result = ProbeResult(status="ok", verdict="inconclusive")
    result.estimates = dict.fromkeys(_WHOLE, Estimate())
    result.classes = {
        name: _unjudged(int(images[label]), int(units[label])) for label, name in enumerate(names)
    }
    tested = np.flatnonzero(units >= FEWEST_UNITS)
    if small := len(names) - len(tested):
        result.notes.append(
            f"Left out {counted(small, 'class')} with fewer than {FEWEST_UNITS} independent "
            "images. Copies, and the images of one unit, count as one."
        )
    if len(tested) < 2:
        return ScanFinding(result, Table({"row": np.zeros(0, np.int32)}), ())

    rows = np.flatnonzero(np.isin(table["label"], tested))
    labels = np.searchsorted(tested, table["label"][rows])
    design = Design.of(labels, table["group"][rows], survey.seed)
    found = cross_validate(features.values[rows], design)
    lift = found.pop("lift")
    for name, part in (parts or {}).items():
        found[f"prediction:{name}"] = cross_validate(part.values[rows], design)["prediction"]
    # Back to the data's own labels, in the fewest bytes, since saving is a large part of the cost.
    own = tested.astype(np.min_scalar_type(len(names)))
    found = {key: each if each.dtype == bool else own[each] for key, each in found.items()}
    places = {"row": rows, "unit": table["group"][rows]}
    outcomes = Table({key: each.astype(np.int32) for key, each in places.items()} | found)

    alone = {f"{ACCURACY}:{name}": _right(f"prediction:{name}") for name in parts or ()}
    _judge_whole(result, outcomes, 1 / len(tested), tolerance)
    traits = features.traits(table["label"])
    result.details = PredictionDetails(
        chance=1 / len(tested),
        whole_set=result.verdict,
        traits={names[label]: text for label, text in traits.items() if label in tested},
    ).model_dump(exclude_unset=True)
    result.measures |= alone
    result.estimates |= {key: share.estimate(outcomes) for key, share in alone.items()}
    _judge_classes(result, outcomes, names, tested, tolerance)
    exhibits = {}
    if (flagged := flagged_classes(result)) and survey.pictured:
        exhibits[EXAMPLES] = _examples(survey, outcomes.with_columns(lift=lift), flagged[0])
    return ScanFinding(result, outcomes, (), exhibits)


def flagged_classes(result: ProbeResult) -> list[str]:
    """The names of the classes that the cue gives away, strongest first."""
    flagged = [name for name, found in result.classes.items() if found.verdict == "relies"]
    return sorted(flagged, key=lambda name: -(result.classes[name].estimates[ACCURACY].value or 0))


def audit_of_flagged(probe: str, result: ProbeResult) -> list[str]:
    """The options that run `probe` on the flagged classes, through its setting `classes`."""
    flagged = flagged_classes(result)
    words = ["--probe", probe]
    if 0 < len(flagged) <= _MOST_CLASSES_NAMED and not any("," in name for name in flagged):
        words += ["--set", f"{probe}.classes={','.join(flagged)}"]
    return words


def class_rows(outcomes: Table) -> Iterator[tuple[int, Table]]:
    """For each class, a row for each image that it was asked about, and the control's rows."""
    sides = ("", CONTROL)
    asked, accepted = (
        np.stack([np.column_stack([outcomes[side + own], outcomes[side + rest]]) for side in sides])
        for own, rest in (("label", "rivals"), ("accepted", "rivals_accepted"))
    )
    permuted, row, slot = np.indices(asked.shape, np.int32).reshape(3, -1)
    columns = {"target": asked.ravel(), "accepted": accepted.ravel(), "own": slot == 0}
    every = Table({**columns, "permuted": permuted, "unit": outcomes["unit"][row]})
    yield from every.split("target").items()


def _unjudged(images: int, units: int) -> Judgement:
    each = max(images / units, 1) if units else 1
    return Judgement(
        verdict="inconclusive",
        estimates=dict.fromkeys(_CLASS, Estimate()),
        judged={ACCURACY: Estimate()},
        images=images,
        images_needed=round((FEWEST_UNITS - units) * each) if units < FEWEST_UNITS else None,
    )


def _rule(chance: float, tolerance: float) -> Rule:
    return Rule(above={ACCURACY: chance + tolerance})


def _judge_whole(result: ProbeResult, outcomes: Table, chance: float, tolerance: float) -> None:
    # The whole set and the classes share the 5%.
    result.rule, result.level = _rule(chance, tolerance), 1 - 0.05 / 2
    whole = _judgement(_WHOLE, result.rule, result.level, outcomes, outcomes.row_count)
    result.measures, result.estimates, result.judged = dict(_WHOLE), whole.estimates, whole.judged
    result.verdict, result.images_needed = whole.verdict, whole.images_needed


def _judge_classes(
    result: ProbeResult, outcomes: Table, names: Sequence[str], tested: Index, tolerance: float
) -> None:
    rule, level = _rule(0.5, tolerance), 1 - 0.05 / (2 * len(tested))
    result.per_class = PerClass(
        measures=dict(_CLASS), rule=rule, outputs=tested.tolist(), tested=len(tested), level=level
    )
    for label, rows in class_rows(outcomes):
        images = result.classes[names[label]].images
        result.classes[names[label]] = _judgement(_CLASS, rule, level, rows, images)
    verdicts = [judgement.verdict for judgement in result.classes.values()]
    result.verdict = overall([result.verdict or "inconclusive", *verdicts])


def _judgement(
    measures: Mapping[str, Weighted], rule: Rule, level: float, table: Table, images: int
) -> Judgement:
    """Judges one table, counting each share once for all the measures and both levels."""
    counts = {id(share): share.rate(table) for share in measures[EXCESS].shares}

    def estimate(measure: Weighted, level: float) -> Estimate:
        rates = [rate for share in measure.shares if (rate := counts[id(share)])]
        whole = len(rates) == len(measure.shares)
        return linear_combination(rates, measure.factors, level) if whole else Estimate()

    judged = {name: estimate(measures[name], level) for name in rule.above}
    estimates = {name: estimate(measure, 0.95) for name, measure in measures.items()}
    verdict = rule.verdict(judged)
    needed = rule.images_needed(judged, images) if verdict == "inconclusive" else None
    # Chance is known exactly, so the control only vetoes; subtracting it would add its noise.
    control = estimates[CONTROL + ACCURACY].value or 0.0
    if verdict == "relies" and control >= (judged[ACCURACY].low or 0.0):
        verdict = "inconclusive"
    return Judgement(
        verdict=verdict, estimates=estimates, judged=judged, images=images, images_needed=needed
    )


def _examples(survey: Survey, outcomes: Table, name: str) -> Arrays:
    """The class's images in which the cue is plainest, and others spread over the data."""
    own = outcomes["label"] == survey.images.class_names.index(name)
    plainest = outcomes["row"][own][np.argsort(-outcomes["lift"][own], kind="stable")[:_SHOWN]]
    others = outcomes["row"][~own]
    spread = others[np.linspace(0, len(others) - 1, _SHOWN).astype(int)]
    return {**survey.gallery(np.concatenate([plainest, spread])), "class": np.array(name)}

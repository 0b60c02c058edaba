"""What is asked of a slice. The fitted half sets each question, and the held-out half answers."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.groups.slice_search import Divided, Floats
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.features import outputs
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop, Share
from cuecheck.stats.rules import Rule, Verdict

MEASURES = 5  # gap, dip, lack, pull and cost
_WEAK_GAP = 0.05
_FEW, _MOST = 0.25, 0.8  # of other classes' images
_OUTSIDE, _PEAK, _VALLEY, _OTHER_PEAK = -1, 0, 1, 2
_LIKELY_DIP = 0.5
_OTHER_CLASS = -1  # as a `part`, beside 1 for the slice and 0 for the rest of its class

PULLED = 500  # images of all classes


def dip(window: Index, units: Index, level: float) -> Estimate:
    """How much emptier the middle window is than the emptier outer one: 1 is empty, 0 no dip."""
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
        """Weak, and the odd one out: other classes' images are like the rest of its class."""
        return self.weak and self.lack.high is not None and self.lack.high < _FEW

    def verdict(self, tolerance: float, pull_tolerance: float) -> Verdict:
        """Only a distinct slice is flagged: features set the answer, so any cut can show a gap.

        Harm shows a gap too. So what the strong side has must be rare in other classes, or else
        cost those that have it their answers.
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
    """Two slices mirror each other, so only the one with more errors is, or else the smaller."""
    numbers = np.unique(slices).tolist()
    if len(numbers) > 2:
        return list(numbers)
    return [min(numbers, key=lambda number: (right[slices == number].mean(), -number))]


def windows(points: Floats, slices: Index, fitted: Floats, number: int) -> Index:
    """Which of three equally wide windows holds each point, along the line to the other slices.

    In one blob, however skewed, the middle one is never emptier than both of the others.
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

    def promise(choice: tuple[float, float, float]) -> float:
        peak, valley, other = np.bincount(placed(seen, *choice) + 1, minlength=4)[1:]
        return float((min(peak, other) - valley) / np.sqrt(min(peak, other) + valley + 1))

    shapes = [(0.5, 0.5), *itertools.product((0.35, 0.25), (0.35, 0.5, 0.65))]  # never overlapping
    return placed(along, *max(((end, *shape) for end in ends for shape in shapes), key=promise))


def leads_of(logits: Floats, label: int, inside: Floats) -> bool:
    """Whether the slice is the stronger side: its class wins by more there than in the rest."""
    margins = logits[:, label] - np.delete(logits, label, 1).max(1)
    return bool(margins[inside].mean() > margins[~inside].mean())


def outcomes(held: Table, others: Table, shift: Floats) -> Table:
    """A row for each `held` image of the class, with its `part` and `window`; then the `others`.

    `pulled` is an answer with `shift`, the stronger side's lead in `logits`, given to each image
    that `lacks` it. The head is linear, so that is the same as adding it to the features.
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


def tried(table: Table, level: float) -> Trial:
    """From `outcomes` alone, so that a saved trial can be judged again."""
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


class Tested(NamedTuple):
    divided: Divided
    number: int
    outcomes: Table
    trial: Trial


def examine(
    model: Classifier,
    body: Classifier,
    data: ImageSet,
    run: Run,
    table: Table,
    divided: list[Divided],
) -> tuple[list[Tested], float]:
    """The slices worth testing, and the level at which all their intervals hold together."""
    right = table["clean"] == table["label"]
    asked = [worth_testing(d.slices[d.fitted], right[d.rows[d.fitted]]) for d in divided]
    level = 1 - 0.05 / (max(sum(map(len, asked)), 1) * MEASURES)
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
            tested.append(Tested(one, number, found, tried(found, level)))
    return tested, level


def _outcomes(one: Divided, number: int, logits: Floats, held: Table, others: Table) -> Table:
    """`logits` are those of the class's fitted half."""
    inside = one.slices == number
    leads = leads_of(logits, one.label, inside[one.fitted])
    strong = inside[one.fitted] == leads
    window = windows(one.points, one.slices, one.fitted, number)
    return outcomes(
        held.with_columns(part=inside[~one.fitted].astype(np.int64), window=window[~one.fitted]),
        others.with_columns(lacks=one.boundaries[number].inside(others["features"]) != leads),
        logits[strong].mean(0) - logits[~strong].mean(0),
    )


def saved(tested: list[Tested]) -> dict[str, Arrays]:
    parts = [
        each.outcomes.with_columns(trial=np.full(each.outcomes.row_count, place))
        for place, each in enumerate(tested)
    ]
    return {"trials": joined(parts)} if parts else {}

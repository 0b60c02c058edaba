"""From a cue's features to a verdict on the whole set and on each class."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.evidence.scanning.copies import Index
from cuecheck.evidence.scanning.features import Features
from cuecheck.evidence.scanning.learner import CONTROL, FOLDS, Design, cross_validate
from cuecheck.evidence.scanning.survey import Offer, Survey
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import Judgement, PerClass, ProbeResult
from cuecheck.stats.intervals import Estimate, linear
from cuecheck.stats.measures import Share, Weighted
from cuecheck.stats.rules import Rule, overall

Tolerance = Annotated[
    float,
    Field(ge=0, lt=0.5, description="The balanced accuracy above chance that flags the cue."),
]

ACCURACY, EXCESS = "balanced_accuracy", "excess"
FEWEST_UNITS = 2 * FOLDS
_SHOWN = 6
_MOST_CLASSES_NAMED = 10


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


def offer(
    survey: Survey,
    features: Features,
    tolerance: float,
    parts: Mapping[str, Features] | None = None,
) -> Offer:
    """How well `features` give the label away. Each of `parts` is also measured alone."""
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
        return Offer(result, Table({"row": np.zeros(0, np.int32)}), ())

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
    result.measures |= alone
    result.estimates |= {key: share.estimate(outcomes) for key, share in alone.items()}
    _judge_classes(result, outcomes, names, tested, tolerance)
    traits = features.traits(table["label"])
    flagged = flagged_classes(result)
    result.details["traits"] = {names[k]: text for k, text in traits.items() if k in tested}
    exhibits = {}
    if flagged and survey.pictured:
        exhibits[EXAMPLES] = _examples(survey, outcomes.with_columns(lift=lift), flagged[0])
    return Offer(result, outcomes, (), exhibits)


def flagged_classes(result: ProbeResult) -> list[str]:
    """Strongest first."""
    flagged = [name for name, found in result.classes.items() if found.verdict == "relies"]
    return sorted(flagged, key=lambda name: -(result.classes[name].estimates[ACCURACY].value or 0))


def frequency_audit(result: ProbeResult) -> list[str]:
    """The options that search the flagged classes for a frequency shortcut."""
    flagged = flagged_classes(result)
    words = ["--probe", "frequency"]
    if 0 < len(flagged) <= _MOST_CLASSES_NAMED and not any("," in name for name in flagged):
        words += ["--set", f"frequency.classes={','.join(flagged)}"]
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
    result.details |= {"chance": chance, "whole_set": whole.verdict}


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
    """Each share is counted once, though several measures and two levels use it."""
    counts = {id(share): share.rate(table) for share in measures[EXCESS].shares}

    def estimate(measure: Weighted, level: float) -> Estimate:
        rates = [rate for share in measure.shares if (rate := counts[id(share)])]
        whole = len(rates) == len(measure.shares)
        return linear(rates, measure.factors, level) if whole else Estimate()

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

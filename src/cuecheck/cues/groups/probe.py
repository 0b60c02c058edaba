"""The `groups` probe: accuracy for each combination of a class and attribute values."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.cues.groups.view import Group, GroupsDetails, Pattern
from cuecheck.data.groups import attributes_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.donors import by_name, training_set
from cuecheck.probing.effort import Margin, rule_with_margin
from cuecheck.probing.probe import CausalFinding, Cause, Job, Planned
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.measures import Measure, Share, Spread, Weighted, Worst

_MISSING = "(missing)"
_MOST_GROUPS = 10_000
_FEW_IMAGES = 30
_MARGIN = 0.25  # a group of a test set is small, so its accuracy is known only roughly
_RIGHT = Share(column="clean", equals="label", worse="lower")

_NEGLIGIBLE = 0.05  # of the training images
_UNKNOWN = -1  # the pattern of a row with a missing value

_ENOUGH = 0.5  # of a class's images, in strata that hold every value


@dataclass(frozen=True)
class TrainingMix:
    """The columns and measures that weight the audited images as the training set is mixed."""

    images: int
    columns: Arrays
    measures: dict[str, Measure]
    patterns: list[Pattern]
    notes: list[str]
    fingerprint: str


@register("groups", revision=2)
@dataclass(frozen=True)
class GroupsProbe(Planned):
    """Compares accuracy between groups of images, such as one class at each hospital.

    Nothing is edited. The model relies on an attribute if its accuracy within a class depends on
    that attribute, or falls on pairings of class and attribute that were rare in training.
    """

    attributes: Annotated[
        tuple[str, ...], Field(description="The attributes that make the groups. Default: all.")
    ] = ()
    train: Annotated[
        Path | None,
        Field(description="The training manifest, for I.D. accuracy and gaps. Default: if known."),
    ] = None
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The gap or spread above which a model relies.")
    ] = 0.05
    margin: Margin = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        names = attributes_of(data, self.attributes)
        bound = [] if self.attributes else [name for name in names if _follows_label(data, name)]
        confounded = (
            f"No class has two values of {listing(bound)}, so reliance on that cannot be told from "
            "reliance on the class. Add images that break the link."
        )
        if not (names := tuple(name for name in names if name not in bound)):
            raise UnmetNeedError(confounded)
        axes = [paired.present(data.table), *(_codes(data, name) for name in names)]
        if (count := math.prod(map(len, axes))) > _MOST_GROUPS:
            raise UnmetNeedError(
                f"The attributes {listing(names)} make {count:,} groups, and the limit is "
                f"{_MOST_GROUPS:,}. Choose fewer with --set groups.attributes=NAME,NAME."
            )
        training, notes = None, ["For I.D. accuracy and gaps, add --set groups.train=FILE."]
        try:
            if (train := training_set(self.train, data)) is not None:
                training = read_training(by_name(train, data), data, names)
                notes = [
                    f"Training frequencies come from {counted(training.images, 'row')} of "
                    f"{train.source}.",
                    *training.notes,
                ]
        except InputError as error:
            if self.train:
                raise
            notes = [f"No I.D. accuracy or gaps: {error}"]
        values = [(data.attribute_values[name], data.table[ATTRIBUTE + name]) for name in names]
        return Job(
            replace(self, attributes=names),
            Cost(),
            partial(self._find, model, data, run, names, axes, training),
            inputs={
                "attributes": fingerprint(values),
                **({"train": training.fingerprint} if training else {}),
            },
            notes=[confounded, *notes] if bound else notes,
        )

    def _find(
        self,
        model: Classifier,
        data: ImageSet,
        run: Run,
        names: tuple[str, ...],
        axes: list[list[int]],
        training: TrainingMix | None,
    ) -> Finding:
        keys = ["label", *(ATTRIBUTE + name for name in names)]
        places = [
            np.searchsorted(axis, data.table[key]) for axis, key in zip(axes, keys, strict=True)
        ]
        table = paired.clean_table(model, data, run).with_columns(
            group=np.ravel_multi_index(places, [len(axis) for axis in axes]),
            **{key: data.table[key] for key in keys[1:]},
        )
        measures: dict[str, Measure] = {
            "worst_group_accuracy": Worst(share=_RIGHT, by="group", worse="lower"),
            "mean_group_accuracy": _RIGHT.model_copy(update={"balance": "group"}),
        }
        groups, rule = _groups(data, table, names, axes), None
        if training:
            table = table.with_columns(**training.columns)
            measures |= training.measures
            if gaps := [key for name in names if (key := f"gap:{name}") in measures]:
                rule = rule_with_margin(self, _MARGIN, gaps, "any")
        own = _RIGHT.model_copy(update={"among": {"own": 1}})
        table = table.with_columns(
            **{f"weight:{n}": mantel_haenszel_weights(table, n, names) for n in names}
        )
        spreads = {
            f"spread:{name}": Spread(
                share=own.model_copy(update={"weight": f"weight:{name}"}), by=ATTRIBUTE + name
            )
            for name in names
        }
        worst = min((g for g in groups if g.images), key=lambda g: g.accuracy.value or 0)
        pictured = balanced_sample(table, np.flatnonzero(table["group"] == worst.group), 6, 0)
        return CausalFinding(
            causes=_causes,
            cue="groups",
            table=table,
            measures=measures,
            rule=rule,
            per_class=paired.per_present_class(
                table, {"recall": own, **spreads}, rule_with_margin(self, _MARGIN, spreads, "any")
            ),
            exhibits=paired.examples(
                model, data.select(pictured), run, {"clean": None}, len(pictured)
            ),
            details=GroupsDetails(
                attributes=list(names),
                groups=groups,
                worst_group=worst.group,
                patterns=training.patterns if training else [],
            ).model_dump(),
            warnings=_thin_groups(groups),
        )


def _causes(result: ProbeResult) -> list[Cause]:
    found = []
    for name in result.over_tolerance():
        spreads = (judgement.estimates[f"spread:{name}"] for judgement in result.classes.values())
        widest = max(spreads, key=lambda spread: spread.low or 0)
        found.append(
            Cause(
                "relies",
                f"The model's accuracy depends on the attribute “{name}”.",
                kind=name,
                evidence="Within one class, the best and the worst of its values are "
                f"{100 * (widest.value or 0):.0f} points of accuracy apart.",
                pull=result.estimates.get(f"gap:{name}", widest),
                accuracy_without=result.estimates["mean_group_accuracy"],
            )
        )
    return found


def _follows_label(data: ImageSet, name: str) -> bool:
    pairs = np.unique([data.table["label"], data.table[ATTRIBUTE + name]], axis=1)
    return len(pairs.T) == len(paired.present(data.table))


def _codes(data: ImageSet, name: str) -> list[int]:
    return [int(code) for code in np.unique(data.table[ATTRIBUTE + name])]


def _groups(
    data: ImageSet, table: Table, names: tuple[str, ...], axes: list[list[int]]
) -> list[Group]:
    """Lists every combination of a class and attribute values, the empty ones included."""
    rows, nobody = table.split("group"), table.select([])
    return [
        Group(
            group=group,
            class_name=data.class_names[label],
            values={
                name: (*data.attribute_values[name], _MISSING)[code]
                for name, code in zip(names, codes, strict=True)
            },
            images=(held := rows.get(group, nobody)).row_count,
            few=held.row_count < _FEW_IMAGES,
            accuracy=_RIGHT.estimate(held),
        )
        for group, (label, *codes) in enumerate(itertools.product(*axes))
    ]


def _thin_groups(groups: list[Group]) -> list[str]:
    def some(chosen: list[Group]) -> str:
        return listing((", ".join([g.class_name, *g.values.values()]) for g in chosen), 3)

    warnings = []
    if empty := [group for group in groups if not group.images]:
        warnings.append(
            f"No image is in {counted(len(empty), 'group')} ({some(empty)}). Nothing is known of "
            "accuracy there, and the true worst group may be one of them."
        )
    if few := [group for group in groups if group.images and group.few]:
        warnings.append(
            f"Fewer than {_FEW_IMAGES} images are in {counted(len(few), 'group')} ({some(few)}). "
            "Go by the intervals."
        )
    return warnings


def read_training(train: ImageSet, test: ImageSet, names: tuple[str, ...]) -> TrainingMix:
    """Measures the `test` images against how often each attribute conflicts in `train`.

    An attribute conflicts when its value is not the commonest for the class in training. Both sets
    must number their classes alike.
    """
    classes = np.unique(test.table["label"])
    train = train.select(np.isin(train.table["label"], classes))
    seen, shown = _values(train, names), _values(test, names)
    usual = np.full((len(test.class_names), len(names)), "", dtype=object)
    for label in classes:
        for place, name in enumerate(names):
            counts = Counter(seen[train.table["label"] == label, place].tolist())
            del counts[""]
            if not counts:
                raise InputError(
                    f"{train.source} gives no {name} for the class '{test.class_names[label]}'. "
                    "Give the manifest that the model was trained on."
                )
            usual[label, place] = max(sorted(counts), key=counts.__getitem__)
    for place, name in enumerate(names):
        if not (set(seen[:, place]) & set(shown[:, place])) - {""}:
            raise InputError(
                f"{train.source} has the {name} values {listing(sorted(set(seen[:, place])))}, and "
                f"{test.source} has none of them. Spell them alike, or leave {name} out of "
                "groups.attributes."
            )

    trained, tested = (
        _patterns(v, usual[s.table["label"]]) for v, s in ((seen, train), (shown, test))
    )
    known = trained[trained != _UNKNOWN]
    if not len(known):
        raise InputError(f"No row of {train.source} has all of {listing(names)}. Fill them in.")
    frequency = {
        int(p): n / len(known) for p, n in zip(*np.unique(known, return_counts=True), strict=True)
    }

    covered = {
        pattern: share
        for pattern, share in frequency.items()
        if len(np.unique(test.table["label"][tested == pattern])) == len(classes)
    }
    usable, notes = frequency, []
    if len(covered) < len(frequency) and (lost := 1 - sum(covered.values())) <= _NEGLIGIBLE:
        usable = {pattern: share / (1 - lost) for pattern, share in covered.items()}
        notes.append(
            "I.D. accuracy leaves out patterns that some class has no test image of, which are "
            f"{lost:.1%} of training."
        )

    def accuracy(pattern: int) -> Share:
        share = paired.accuracy("clean", {"pattern": pattern})
        return share.model_copy(update={"balance_count": len(classes)})

    def weighted(factors: dict[int, float], **options: Any) -> Weighted:
        return Weighted(
            shares=tuple(map(accuracy, factors)), factors=tuple(factors.values()), **options
        )

    def title(pattern: int) -> str:
        return "+".join(name for bit, name in enumerate(names) if pattern >> bit & 1)

    measures: dict[str, Measure] = {"id_accuracy": weighted(usable, worse="lower")}
    shown_patterns = list(
        dict.fromkeys([0, *(1 << bit for bit in range(len(names))), 2 ** len(names) - 1])
    )
    for pattern in shown_patterns:
        name = title(pattern)
        measures[f"accuracy:{name}" if pattern else "matching_accuracy"] = accuracy(pattern)
        if pattern:
            measures[f"gap:{name}"] = weighted({**usable, pattern: usable.get(pattern, 0) - 1})

    weights, unseen = _group_weights(train, seen, test, shown)
    if unseen:
        notes.append(f"{unseen:.1%} of the training images are in groups that have no test image.")
    else:
        measures["weighted_accuracy"] = _RIGHT.model_copy(update={"weight": "weight"})
    return TrainingMix(
        images=len(train),
        columns={"pattern": tested, "weight": weights},
        measures=measures,
        patterns=[
            Pattern(
                conflicting=title(pattern),
                training_share=frequency.get(pattern, 0.0),
                images=int((tested == pattern).sum()),
            )
            for pattern in shown_patterns
        ],
        notes=notes,
        fingerprint=fingerprint(train.table["label"], seen.tolist()),
    )


def _values(data: ImageSet, names: tuple[str, ...]) -> np.ndarray:
    """Returns [rows, attributes] as text, since two files number their values differently."""
    if lacking := [name for name in names if name not in data.attribute_values]:
        raise InputError(
            f"{data.source} has no attribute {listing(lacking)}. Add that column, or leave it out "
            "of groups.attributes."
        )
    texts = [
        np.array([*data.attribute_values[n], ""], object)[data.table[ATTRIBUTE + n]] for n in names
    ]
    return np.stack(texts, 1)


def _patterns(values: np.ndarray, usual: np.ndarray) -> Index:
    """Encodes which attributes of each row differ from the `usual` value, one bit for each."""
    bits = (values != usual).astype(np.int64) @ (1 << np.arange(values.shape[1]))
    return np.where((values == "").any(1), _UNKNOWN, bits)


def _group_weights(
    train: ImageSet, seen: np.ndarray, test: ImageSet, shown: np.ndarray
) -> tuple[np.ndarray, float]:
    """Weights each test group by its size in training.

    Also returns the share of training images whose group has no test image.
    """
    trained = list(zip(train.table["label"].tolist(), *seen.T.tolist(), strict=True))
    tested = list(zip(test.table["label"].tolist(), *shown.T.tolist(), strict=True))
    sizes, held = Counter(trained), Counter(tested)
    unseen = sum(size for group, size in sizes.items() if group not in held) / len(trained)
    return np.array([sizes[group] / held[group] for group in tested]), unseen


def mantel_haenszel_weights(table: Table, name: str, names: Sequence[str]) -> NDArray[np.float64]:
    """Weights the rows so that the attribute `name` is not blamed for another that it follows.

    These are Mantel and Haenszel's weights, with the other attributes as strata. A class whose
    strata are too thin for that keeps equal weights.
    """
    weights = np.ones(table.row_count)
    if not (others := [ATTRIBUTE + other for other in names if other != name]):
        return weights
    for rows in table.with_columns(row=np.arange(table.row_count)).split("label").values():
        value = rows.codes(ATTRIBUTE + name)
        strata = [rows[other] for other in others]
        stratum = np.unique(strata, axis=1, return_inverse=True)[1].ravel()
        counts = np.zeros((stratum.max() + 1, value.max() + 1))
        np.add.at(counts, (stratum, value), 1)
        whole = np.asarray(counts.all(1))
        if whole[stratum].mean() >= _ENOUGH:
            size = whole / (1 / np.maximum(counts, 1)).sum(1)
            weights[rows["row"]] = size[stratum] / counts[stratum, value]
    return weights

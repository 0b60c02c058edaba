"""Accuracy for each combination of a class and attribute values."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, listing
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.groups import attributes_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import balanced_sample
from cuecheck.evidence import further, paired
from cuecheck.evidence.causes import CausalFinding, Cause
from cuecheck.evidence.margins import Margin, rule_with_margin
from cuecheck.evidence.pictures import examples
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.groups.patterns import Training, read_training
from cuecheck.probes.groups.strata import like_for_like
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Measure, Share, Spread, Worst

MISSING = "(missing)"

_MOST_GROUPS = 10_000
_FEW_IMAGES = 30
_MARGIN = 0.25  # a group of a test set is small, so its accuracy is known only roughly
_RIGHT = Share(column="clean", equals="label", worse="lower")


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
            if (train := further.training_set(self.train, data)) is not None:
                training = read_training(further.by_name(train, data), data, names)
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
        training: Training | None,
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
        table = table.with_columns(**{f"weight:{n}": like_for_like(table, n, names) for n in names})
        spreads = {
            f"spread:{name}": Spread(
                share=own.model_copy(update={"weight": f"weight:{name}"}), by=ATTRIBUTE + name
            )
            for name in names
        }
        worst = min((g for g in groups if g["images"]), key=lambda g: g["accuracy"]["value"])
        pictured = balanced_sample(table, np.flatnonzero(table["group"] == worst["group"]), 6, 0)
        return CausalFinding(
            causes=_causes,
            cue="groups",
            table=table,
            measures=measures,
            rule=rule,
            per_class=paired.per_present_class(
                table,
                {"recall": own, **spreads},
                rule_with_margin(self, _MARGIN, spreads, "any"),
            ),
            exhibits=examples(model, data.select(pictured), run, {"clean": None}, len(pictured)),
            details={
                "attributes": list(names),
                "groups": groups,
                "worst_group": worst["group"],
                "patterns": training.patterns if training else [],
            },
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
) -> list[dict[str, Any]]:
    """Every combination, so that an empty one is seen."""
    rows, nobody = table.split("group"), table.select([])
    return [
        {
            "group": group,
            "class": data.class_names[label],
            "values": {
                name: (*data.attribute_values[name], MISSING)[code]
                for name, code in zip(names, codes, strict=True)
            },
            "images": (held := rows.get(group, nobody)).row_count,
            "few": held.row_count < _FEW_IMAGES,
            "accuracy": _RIGHT.estimate(held).model_dump(),
        }
        for group, (label, *codes) in enumerate(itertools.product(*axes))
    ]


def _thin_groups(groups: list[dict[str, Any]]) -> list[str]:
    def some(chosen: list[dict[str, Any]]) -> str:
        return listing((", ".join([g["class"], *g["values"].values()]) for g in chosen), 3)

    warnings = []
    if empty := [group for group in groups if not group["images"]]:
        warnings.append(
            f"No image is in {counted(len(empty), 'group')} ({some(empty)}). Nothing is known of "
            "accuracy there, and the true worst group may be one of them."
        )
    if few := [group for group in groups if group["images"] and group["few"]]:
        warnings.append(
            f"Fewer than {_FEW_IMAGES} images are in {counted(len(few), 'group')} ({some(few)}). "
            "Go by the intervals."
        )
    return warnings

"""Accuracy on further test sets, beside that on the audited images of the same classes."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.need import Need
from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence import paired
from cuecheck.evidence.pictures import examples, side_by_side
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.shift import curves
from cuecheck.probes.shift.class_map import read_class_map
from cuecheck.probes.shift.curves import Condition
from cuecheck.probes.shift.sets import FurtherSet, named_paths, open_set
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Auroc, Contrast, Measure

_PICTURED = 3


@register("shift", revision=1)
@dataclass(frozen=True)
class ShiftProbe(Planned):
    """Scores the model on further test sets, such as another hospital's or ImageNet-R.

    Accuracy on each set is compared with accuracy on the audited images of the same classes.
    """

    sets: Annotated[
        tuple[str, ...], Field(description="Folders or manifests, each as PATH or NAME=PATH.")
    ] = ()
    class_map: Annotated[
        Path | None, Field(description="A file of label,class lines, for look-alike classes.")
    ] = None
    restrict: Annotated[
        tuple[str, ...],
        Field(description="Sets whose answers span only their own classes, as ImageNet-R's do."),
    ] = ()
    masks: Annotated[
        Path | None,
        Field(
            description="Frequency masks for AvgTPR@t curves: an audit's folder, or a mask file."
        ),
    ] = None
    corruptions: Annotated[
        int,
        Field(
            ge=0,
            le=curves.KINDS_OF_CORRUPTION,
            description="For curves: random corruptions an image; 75 is all.",
        ),
    ] = 3

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if not (self.sets or self.masks):
            raise UnmetNeedError("It needs a further test set: --set shift.sets=FOLDER,FOLDER.")
        paths = named_paths(self.sets)
        for name in set(self.restrict) - paths.keys():
            raise InputError(
                f"shift.restrict names '{name}', which is not in shift.sets. {choices(name, paths)}"
            )
        class_map = read_class_map(self.class_map) if self.class_map else {}
        sets = [
            open_set(n, p, model, data, run, class_map, n in self.restrict)
            for n, p in paths.items()
        ]
        notes = [note for one in sets for note in one.notes]
        if idle := class_map.keys() - {label for one in sets for label in one.labels}:
            notes.append(f"No set has the labels {listing(sorted(idle))} of {self.class_map}.")
        inputs = {f"set:{one.name}": one.data.fingerprint() for one in sets}
        conditions: list[Condition] = []
        if self.masks:
            own, held_out = curves.own_masks(self.masks, model, data)
            attack = Need.GRADIENTS in model.offers
            notes += (
                [] if attack else ["There is no FGSM curve, since the model gives no gradients."]
            )
            plain = [
                Condition(s.name, s.data, [(None, own)], s.among) for s in sets if not s.coarse
            ]
            conditions = [
                Condition("Audited images", held_out, [(None, own)]),
                *(c for one in plain if len((c := curves.covered(one, own)).data)),
                *curves.edited_conditions(own, held_out, model, run, self.corruptions, attack),
            ]
            inputs["masks"] = fingerprint(own.masks)
        images = sum(len(s.data) + (len(s.reference) if s.among or s.coarse else 0) for s in sets)
        images += sum(2 * len(c.data) * len(c.pairs) for c in conditions)
        find = partial(_find, model, data, run, sets, conditions, images)
        return Job(self, Cost(forward_images=images), find, inputs, notes)


def _find(
    model: Classifier,
    data: ImageSet,
    run: Run,
    sets: list[FurtherSet],
    conditions: list[Condition],
    images: int,
) -> Finding:
    measures: dict[str, Measure] = {}
    parts: list[Arrays] = []
    with run.progress.task("Further test sets", images):
        for code, one in enumerate(sets):
            parts += [
                _rows(one, code, run, data, shifted)
                for shifted in (True, False)
                if shifted or len(one.reference)
            ]
            measures |= _measures(one.name, code, "answer_margin" in parts[-1])
        tables = [curves.outcomes(model, condition, run) for condition in conditions]
    measures |= _background_gap(sets)
    exhibits = _pictures(sets, run) if sets else {}
    if tables:
        numbered = [{**t, "condition": np.full(t.row_count, n)} for n, t in enumerate(tables)]
        exhibits["curves"] = joined(numbered)
    return Finding(
        cue="shift",
        table=Table(joined(_alike(parts))) if parts else tables[0],
        measures=measures,
        rule=None,
        exhibits=exhibits,
        details={
            "sets": [
                {
                    "name": one.name,
                    "source": one.data.source,
                    "images": len(one.data),
                    "classes": len(paired.present(one.data.table)),
                    "reference_images": len(one.reference),
                    "restricted": one.among is not None,
                }
                for one in sets
            ],
            "curves": curves.curves([c.title for c in conditions], tables) if tables else [],
        },
    )


def _alike(parts: list[Arrays]) -> list[Arrays]:
    """Sets scored on coarser categories lack some scores."""
    names = dict.fromkeys(name for part in parts for name in part)
    return [
        {n: part.get(n, np.full(len(part["id"]), np.nan, np.float32)) for n in names}
        for part in parts
    ]


def _rows(one: FurtherSet, code: int, run: Run, audited: ImageSet, shifted: bool) -> Arrays:
    data = one.data if shifted else one.reference
    if shifted or one.among or one.coarse:
        found = run.predict_each(one.model, data, {"answer": None}, among=one.among)["answer"]
    else:
        rows = paired.rows_of(audited, data)
        found = {name: values[rows] for name, values in run.predict(one.model, audited).items()}
    return {
        **{name: data.table[name] for name in ("id", "label", "unit")},
        **paired.columns({"answer": found}),
        "set": np.full(len(data), code),
        "shifted": np.full(len(data), shifted),
        "shared": np.isin(data.table["label"], one.reference.table["label"]),
    }


def _measures(name: str, code: int, two_outputs: bool) -> dict[str, Measure]:
    ours, theirs = {"set": code, "shifted": 0}, {"set": code, "shifted": 1}
    reference = paired.accuracy("answer", ours)
    found: dict[str, Measure] = {
        "gap": Contrast(
            plus=(reference,), minus=(paired.accuracy("answer", {**theirs, "shared": 1}),)
        ),
        "accuracy": paired.accuracy("answer", theirs),
        "reference_accuracy": reference,
    }
    if two_outputs:
        found["auroc"] = Auroc(column="answer_margin", among=theirs, worse="lower")
        found["reference_auroc"] = Auroc(column="answer_margin", among=ours, worse="lower")
    return {f"{key}:{name}": measure for key, measure in found.items()}


def _background_gap(sets: list[FurtherSet]) -> dict[str, Measure]:
    """ImageNet-9's own measure, if both its halves are there."""
    codes = {re.sub(r"[\W_]", "", one.name.casefold()): code for code, one in enumerate(sets)}
    if not {"mixedsame", "mixedrand"} <= codes.keys():
        return {}
    same, rand = (
        paired.accuracy("answer", {"set": codes[name], "shifted": 1})
        for name in ("mixedsame", "mixedrand")
    )
    return {"background_gap": Contrast(plus=(same,), minus=(rand,))}


def _pictures(sets: list[FurtherSet], run: Run) -> dict[str, Arrays]:
    """One strip, with a few images of each set."""
    parts = [
        examples(s.model, s.data, run, {"clean": None}, _PICTURED, s.among)[EXAMPLES] for s in sets
    ]
    origins = [one.name for one, part in zip(sets, parts, strict=True) for _ in part["labels"]]
    return {EXAMPLES: {**side_by_side(parts), "origins": np.array(origins)}}

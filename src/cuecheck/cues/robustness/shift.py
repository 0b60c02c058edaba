"""The `shift` probe: accuracy on further test sets, beside that on the audited images."""

import csv
import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.core.files import Arrays, printable, read_text
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table, joined
from cuecheck.core.text import counted
from cuecheck.cues.robustness import curves
from cuecheck.cues.robustness.curves import Condition
from cuecheck.cues.robustness.view import SetSummary, ShiftDetails
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import load_like
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import (
    NINE,
    first_imagenet_output,
    nine_categories,
    with_nine_categories,
)
from cuecheck.plugins import Need, register
from cuecheck.probing import paired
from cuecheck.probing.donors import NO_OUTPUT, checked, outputs_of, relabelled
from cuecheck.probing.paired import examples, side_by_side
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost
from cuecheck.stats.measures import Auroc, Contrast, Measure

_PICTURED = 3

_RENDITION_CLASSES = 200  # ImageNet-R and -A
_GENERIC_NAMES = {"val", "test", "images", "data"}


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
            if not attack:
                notes.append("There is no FGSM curve, since the model gives no gradients.")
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


@dataclass(frozen=True)
class FurtherSet:
    name: str
    model: Classifier  # whose outputs label both sets
    data: ImageSet
    reference: ImageSet  # the audited images of the same classes
    among: list[int] | None  # the outputs that an answer may be; None for all
    coarse: bool  # scored on ImageNet-9's categories
    labels: tuple[str, ...]  # as the set names its classes
    notes: list[str]

    def summary(self) -> SetSummary:
        return SetSummary(
            name=self.name,
            source=self.data.source,
            images=len(self.data),
            classes=len(paired.present(self.data.table)),
            reference_images=len(self.reference),
            restricted=self.among is not None,
        )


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
        details=ShiftDetails(
            sets=[one.summary() for one in sets],
            curves=curves.curves([c.title for c in conditions], tables) if tables else [],
        ).model_dump(),
    )


def _alike(parts: list[Arrays]) -> list[Arrays]:
    """Pads the parts to the same columns, since sets scored on coarser categories lack some."""
    names = dict.fromkeys(name for part in parts for name in part)
    return [
        {n: part.get(n, np.full(len(part["id"]), np.nan, np.float32)) for n in names}
        for part in parts
    ]


def _rows(one: FurtherSet, code: int, run: Run, audited: ImageSet, shifted: bool) -> Arrays:
    data = one.data if shifted else one.reference
    if shifted or one.among or one.coarse:
        found = run.evaluate(one.model, data, {"answer": None}, among=one.among)["answer"]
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
    """Defines ImageNet-9's background gap, if both mixed-same and mixed-rand are among the sets."""
    codes = {re.sub(r"[\W_]", "", one.name.casefold()): code for code, one in enumerate(sets)}
    if not {"mixedsame", "mixedrand"} <= codes.keys():
        return {}
    same, rand = (
        paired.accuracy("answer", {"set": codes[name], "shifted": 1})
        for name in ("mixedsame", "mixedrand")
    )
    return {"background_gap": Contrast(plus=(same,), minus=(rand,))}


def _pictures(sets: list[FurtherSet], run: Run) -> dict[str, Arrays]:
    """Joins a few images of each set into one exhibit."""
    parts = [
        examples(s.model, s.data, run, {"clean": None}, _PICTURED, s.among)[EXAMPLES] for s in sets
    ]
    origins = [one.name for one, part in zip(sets, parts, strict=True) for _ in part["labels"]]
    return {EXAMPLES: {**side_by_side(parts), "origins": np.array(origins)}}


def named_paths(entries: tuple[str, ...]) -> dict[str, Path]:
    """Gives each entry, a PATH or NAME=PATH, a name of its own."""
    paths: dict[str, Path] = {}
    for entry in entries:
        name, named, rest = entry.partition("=")
        if not named or Path(entry).exists():
            whole = Path(entry).expanduser().absolute()
            parts = [*whole.parent.parts, whole.stem if whole.is_file() else whole.name]
            name = next(p for p in reversed(parts) if p.casefold() not in _GENERIC_NAMES)
            rest = entry
        if (name := printable(name.strip())) in paths or not name:
            raise InputError(f"shift.sets needs a name of its own for {rest}. Write NAME={rest}.")
        paths[name] = Path(rest.strip()).expanduser()
    return paths


def open_set(
    name: str,
    path: Path,
    model: Classifier,
    data: ImageSet,
    run: Run,
    class_map: Mapping[str, str],
    restricted: bool,
) -> FurtherSet:
    """Loads a further test set, and matches its classes to the model's outputs."""
    other, notes = checked(load_like(path, data, "test"), run)
    labels = other.class_names
    nine = None if class_map.keys() & set(other.class_names) else nine_categories(other.class_names)
    if nine and (coarse := with_nine_categories(model)):
        first = first_imagenet_output(model.unrestricted()) or 0
        category = {first + i: place for place, group in enumerate(NINE.values()) for i in group}
        ours = np.array([category.get(output, NO_OUTPUT) for output in model.module_outputs])
        other = relabelled(other, np.array(nine), coarse.class_names)
        model, data = coarse, relabelled(data, ours, coarse.class_names)
        notes.append(f"{name} is read as ImageNet-9: the top class is mapped to its category.")
    else:
        nine, listed = None, len(other)
        restricted |= (
            len(other.class_names) == _RENDITION_CLASSES
            and first_imagenet_output(model) is not None
        )
        other = relabelled(other, outputs_of(other, model, data, class_map), data.class_names)
        if not len(other):
            raise InputError(
                f"{path} has none of the audited classes. Leave --only-present-classes out."
            )
        if dropped := listed - len(other):
            notes.append(
                f"Left out {counted(dropped, 'image')} of {name}, outside the present classes."
            )
    classes = np.unique(other.table["label"])
    reference = data.select(np.isin(data.table["label"], classes))
    if restricted:
        notes.append(f"For {name} and its reference, answers span only its {len(classes)} classes.")
    if (shared := len(np.unique(reference.table["label"]))) < len(classes):
        notes.append(
            f"{name} shares {shared} of its {counted(len(classes), 'class')} with the audited "
            "images, and its gap covers only those."
        )
    among = classes.tolist() if restricted else None
    return FurtherSet(name, model, other, reference, among, bool(nine), labels, notes)


def read_class_map(path: Path) -> dict[str, str]:
    """Reads a JSON object from label to class, or a file of `label,class` lines."""
    text = read_text(path)
    mend = "Write a line such as 'fighter jet,airliner' for each class."
    try:
        if text.lstrip().startswith(("{", "[")):
            rows = [[str(cell) for cell in pair] for pair in dict(json.loads(text)).items()]
        else:
            separator = max(
                "\t;,", key=lambda mark: sum(mark in line for line in text.splitlines())
            )
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            rows = _named_columns([[" ".join(cell.split()) for cell in row] for row in reader])
    except (ValueError, TypeError, csv.Error) as error:
        raise InputError(f"{path} is not a class map ({error}). {mend}") from error
    while rows and (len(rows[0]) == 1 or _is_heading(rows[0])):  # a title, a header
        del rows[0]
    mapping: dict[str, str] = {}
    for row in rows:
        if len(row) != 2 or mapping.setdefault(row[0], row[1]) != row[1]:
            raise InputError(f"{path}: {listing(row)} does not give one label one class. {mend}")
    if not mapping:
        raise InputError(f"{path} maps no class. {mend}")
    return mapping


def _named_columns(rows: list[list[str]]) -> list[list[str]]:
    """Keeps the columns headed `label` and `class` or, without those, every filled cell."""
    for number, row in enumerate(rows):
        headings = [cell.casefold() for cell in row]
        if {"label", "class"} <= set(headings):
            places = headings.index("label"), headings.index("class")
            rows = [[cells[p] for p in places if p < len(cells)] for cells in rows[number + 1 :]]
            break
    return [filled for row in rows if (filled := [cell for cell in row if cell])]


def _is_heading(row: list[str]) -> bool:
    words = r"(label|class|from|to|source|target|name|folder|model|test|[ _])+"
    return all(re.fullmatch(words, cell.casefold()) for cell in row)

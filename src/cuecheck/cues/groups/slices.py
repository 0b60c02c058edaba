"""The `slices` probe: parts of a class that the model sees as different, with no attribute.

It also writes manifests that give each image's slice, for `groups` and `group-dro` to read.
"""

import csv
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from torch.nn import functional

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.core.text import counted, escape_formula
from cuecheck.cues.groups.slice_search import (
    PULLED,
    Floats,
    SlicedClass,
    TestedSlice,
    Trial,
    assign_slices,
    divide,
    run_trials,
    trial_tables,
)
from cuecheck.cues.groups.view import Slice, SlicesDetails
from cuecheck.data.batch import OBJECT
from cuecheck.data.columns import is_region
from cuecheck.data.groups import SLICE, combinations
from cuecheck.data.imageset import ATTRIBUTE, MASK, FileImages, ImageSet
from cuecheck.data.layouts import layout_of_folder, layout_of_table
from cuecheck.data.loading import request_of
from cuecheck.data.manifest import Manifest, read_manifest
from cuecheck.data.request import Request
from cuecheck.data.splitting import Index, balanced_sample, scramble, split_by_unit
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import features, paired
from cuecheck.probing.donors import by_name, checked, training_set
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import EXAMPLES, Finding, Ruling, as_file
from cuecheck.results.record import Cost
from cuecheck.stats.measures import Share, Worst
from cuecheck.stats.rules import Verdict, overall

_NAME = "slices"
_HALF = 30  # units of a class, on each side
_REFERENCE = 2000  # images of all classes
_LISTED, _SHOWN = 200, 12  # slices
_RIGHT = Share(column="clean", equals="label", among={"held_out": 1}, worse="lower")

_PICTURED = 6
_LONGEST_SIDE = 160

_MOST_UNASKED = 100_000  # training images

Columns = dict[str, list[str]]

_UNLISTABLE = re.compile(r"[\n\r\\\ud800-\udfff]|^\s|\s$")  # in a path or a label


@dataclass(frozen=True)
class Listing:
    """The columns of a manifest to export. They have the usual headings, so need no --column."""

    columns: Columns
    listable: list[bool]

    def with_column(self, heading: str, values: Sequence[str]) -> bytes:
        """Returns the CSV file with one more column. An existing one of that name is renamed."""
        columns = _joined({heading: list(values)}, self.columns)
        order = [*(name for name in columns if name != heading), heading]
        rows = zip(*(columns[name] for name in order), strict=True)
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(map(escape_formula, order))
        writer.writerows(
            map(escape_formula, row) for row, fits in zip(rows, self.listable, strict=True) if fits
        )
        return text.getvalue().encode("utf-8", "backslashreplace")


Export = tuple[FileImages, Listing]


@register(_NAME, revision=2)
@dataclass(frozen=True)
class SlicesProbe(Planned):
    """Looks within each class for slices: groups of images that the model treats differently.

    It groups half of a class's images by the model's internal features, and tests the groups on the
    other half. Images that the model gets right are included, because a shortcut causes no errors
    for as long as it holds in the test set.
    """

    quick: ClassVar[bool] = False
    why_not_default: ClassVar[str] = "Its slices need a person to name them"

    train: Annotated[
        Path | None, Field(description="Training images to export slices for. Default: if known.")
    ] = None
    most: Annotated[int, Field(ge=2, le=10, description="The most slices in a class.")] = 4
    images: Annotated[int, Field(ge=2 * _HALF, description="The most of a class to fit on.")] = 1000
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="A distinct slice's gap that counts as large.")
    ] = 0.3
    pull_tolerance: Annotated[
        float, Field(ge=0, lt=1, description="A distinct slice's pull above which a model relies.")
    ] = 0.1

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        body = features.body_of(model)
        exports, notes = exports_of(self.train, data, run)
        training = len(exports["train"][0]) if "train" in exports else 0
        work = partial(self._find, model, body, data.without_masks(), run, exports)
        cost = Cost(forward_images=_passes(data) + training)
        inputs = {"train": exports["train"][0].fingerprint()} if training else {}
        return Job(self, cost, work, inputs=inputs, notes=notes)

    def _find(
        self,
        model: Classifier,
        body: Classifier,
        data: ImageSet,
        run: Run,
        exports: dict[str, Export],
    ) -> Finding:
        fitted, rulings = self._halves(data.table, run.seed_for(_NAME, "halves"))
        large = [label for label, ruling in rulings.items() if ruling.verdict == "clear"]
        table, slices = paired.clean_table(model, data, run), np.zeros(len(data), np.int64)
        with run.progress.task("Finding slices", _passes(data)):
            divided = self._divide(body, data, run, fitted, large)
            for one in divided:
                slices[one.rows] = one.slices
            table = table.with_columns(
                slice=slices + 1, held_out=~fitted, group=combinations(table["label"], slices)
            )
            tested, level = run_trials(model, body, data, run, table, divided)
        for one in divided:
            own = (self._verdict(each.trial) for each in tested if each.divided is one)
            rulings[one.label] = Ruling(overall(own), len(one.rows))
        tested.sort(key=self._rank)
        shown = [(each.divided, each.number) for each in tested if each.trial.notable][:_SHOWN]
        pictures = galleries(shown, data, table["clean"], model.spec, run.seed_for(_NAME, "rest"))
        files = manifests(body, run, exports, divided, data, slices) if divided else {}
        return Finding(
            cue=_NAME,
            table=table,
            measures={"worst_slice_accuracy": Worst(share=_RIGHT, by="group", worse="lower")},
            rule=None,
            rulings=rulings,
            exhibits={EXAMPLES: pictures | files, **trial_tables(tested)},
            details=SlicesDetails(
                level=level,
                searched=len(large),
                too_small=len(rulings) - len(large),
                tested=len(tested),
                weak=sum(each.trial.weak for each in tested),
                distinct=sum(each.trial.distinct for each in tested),
                shown=len(shown),
                slices=[self._entry(data, one) for one in tested[:_LISTED]],
            ).model_dump(),
        )

    def _halves(self, table: Table, seed: int) -> tuple[Floats, dict[int, Ruling]]:
        """Chooses the rows to fit on, and rules each class `clear` or, if small, `inconclusive`."""
        classes = table.split("label")
        quotas = {label: self._quota(rows) for label, rows in classes.items()}
        fitted = np.zeros(table.row_count, bool)
        fitted[split_by_unit(table, quotas, seed)[0]] = True
        rulings = {}
        for label, rows in table.with_columns(fitted=fitted).split("label").items():
            units = [len(np.unique(rows["unit"][rows["fitted"] == side])) for side in (True, False)]
            lacking = sum(max(_HALF - count, 0) for count in units)
            needed = math.ceil(lacking * rows.row_count / sum(units))
            rulings[label] = Ruling(
                "inconclusive" if lacking else "clear", rows.row_count, needed or None
            )
        return fitted, rulings

    def _quota(self, rows: Table) -> int:
        """Counts the images of a class to fit on: half, capped unless too few units remain."""
        per_unit = rows.row_count / len(np.unique(rows["unit"]))
        return min(rows.row_count // 2, max(self.images, math.ceil(2 * _HALF * per_unit)))

    def _divide(
        self, body: Classifier, data: ImageSet, run: Run, fitted: Floats, labels: list[int]
    ) -> list[SlicedClass]:
        if not labels:
            return []
        seed = run.seed_for(_NAME, "reference")
        some = data.select(balanced_sample(data.table, np.flatnonzero(fitted), _REFERENCE, seed))
        usual, theirs = features.outputs(body, some, run), some.table["label"]
        found = (divide(body, data, run, c, fitted, usual[theirs != c], self.most) for c in labels)
        return [one for one in found if one]

    def _verdict(self, trial: Trial) -> Verdict:
        return trial.verdict(self.tolerance, self.pull_tolerance)

    def _rank(self, tested: TestedSlice) -> tuple[bool, bool, bool, float]:
        trial = tested.trial
        spared = self._verdict(trial) != "relies"
        return spared, spared and not trial.harmed, not trial.notable, -(trial.gap.value or 0)

    def _entry(self, data: ImageSet, tested: TestedSlice) -> Slice:
        divided, number, _, trial = tested
        verdict = self._verdict(trial)
        return Slice(
            class_name=data.class_names[divided.label],
            slice=number + 1,
            share=trial.images / int((~divided.fitted).sum()),
            weak=trial.weak,
            distinct=trial.distinct,
            harmed=trial.harmed and verdict != "relies",
            verdict=verdict,
            **vars(trial),
        )


def _passes(data: ImageSet) -> int:
    """Counts forward passes: all features, those of two samples again, and half the logits."""
    half = len(data) // 2
    return len(data) + min(half, _REFERENCE) + min(half, PULLED) + half


def galleries(
    shown: Sequence[tuple[SlicedClass, int]],
    data: ImageSet,
    answers: Index,
    spec: InputSpec,
    seed: int,
) -> Arrays:
    """Pictures typical members of each slice, and random images from the rest of its class.

    `gallery` is each picture's place in `shown`, and `inside` says whether it is in the slice.
    """
    picks = [
        (row, place, inside)
        for place, (divided, number) in enumerate(shown)
        for inside, rows in zip((True, False), _chosen(divided, number, data, seed), strict=True)
        for row in rows
    ]
    rows, places, inside = np.array(picks, np.int64).reshape(-1, 3).T
    images = data.load(rows, spec).images
    if len(rows) and (scale := _LONGEST_SIDE / max(spec.shape)) < 1:
        size = [max(round(side * scale), 1) for side in spec.shape]
        images = functional.interpolate(images, size, mode="area")
    return {
        "images": paired.as_bytes(images),
        "answers": np.array(data.class_names)[answers[rows]],
        "gallery": places,
        "inside": inside.astype(bool),
    }


def _chosen(divided: SlicedClass, number: int, data: ImageSet, seed: int) -> tuple[Index, Index]:
    inside, held = divided.slices == number, ~divided.fitted
    distances = np.linalg.norm(divided.points - divided.points[inside].mean(0), axis=1)
    members, rest = divided.rows[inside & held], divided.rows[~inside & held]
    typical = members[np.argsort(distances[inside & held], kind="stable")]
    return typical[:_PICTURED], rest[np.argsort(scramble(data.table["id"][rest], seed))][:_PICTURED]


def exports_of(asked: Path | None, data: ImageSet, run: Run) -> tuple[dict[str, Export], list[str]]:
    """Finds the sets to write manifests for, the audited and the training images, with notes."""
    sets = {"audited": data}
    notes: list[str] = []
    mend = "For the training images' slices, add --set slices.train=DATA."
    try:
        train = training_set(asked, data)
        if train is None or (len(train) > _MOST_UNASKED and not asked):
            notes.append(mend)
        else:
            by_name(train, data)  # refuses a set that shares no class
            sets["train"], notes = checked(train.without_masks(), run)
            notes.append(f"The training images are those of {train.source}.")
    except InputError as error:
        if asked:
            raise
        notes.append(f"The training images get no slices: {error}")
    exports = {}
    for name, one in sets.items():
        if not isinstance(one, FileImages):
            notes.append(f"{one.source} is not a set of files, so it gets no manifest.")
            continue
        exports[name] = one, listing_of(one)
        if lost := exports[name][1].listable.count(False):
            notes.append(f"{name}.csv lacks {counted(lost, 'image')} that no CSV can name.")
    if list(data.class_order) != sorted(data.class_order):
        order = listing(data.class_order, 16)
        notes.append(f"A manifest has no class order, so give it with --classes: {order}.")
    return exports, notes


def manifests(
    body: Classifier,
    run: Run,
    exports: dict[str, Export],
    divided: list[SlicedClass],
    data: ImageSet,
    slices: Index,
) -> Arrays:
    mixtures = {data.class_names[one.label]: one.mixture for one in divided}
    files: Arrays = {}
    for name, (images, listed) in exports.items():
        with run.progress.task(f"Writing {name}.csv", len(images)):
            own = slices if name == "audited" else assign_slices(body, images, run, mixtures)
        files |= as_file(f"{name}.csv", listed.with_column(SLICE, [str(n + 1) for n in own]))
    return files


def listing_of(data: FileImages) -> Listing:
    table, root = data.table, data.root.resolve()

    def whole(files: Sequence[str]) -> list[str]:
        return [file and (root / file).as_posix() for file in files]

    ours = {
        "path": whole(table["path"].tolist()),
        "label": [data.class_names[label] for label in table["label"]],
    }
    if "box" in table:
        ours["box"] = [
            " ".join(map(repr, box.tolist())) if np.isfinite(box).all() else ""
            for box in table["box"]
        ]
    for column in (column for column in table if column.startswith(MASK)):
        if any(files := table[column].tolist()):
            name = column.removeprefix(MASK)
            ours["mask" if name == OBJECT else f"mask_{name}"] = whole(files)
    roles, others = _source_columns(data)
    attributes = {
        name: np.array([*values, ""], object)[table[ATTRIBUTE + name]].tolist()
        for name, values in data.attribute_values.items()
    }
    pairs = zip(ours["path"], ours["label"], strict=True)
    return Listing(
        _joined(_joined({**ours, **roles}, attributes), others),
        [not any(map(_UNLISTABLE.search, pair)) for pair in pairs],
    )


def _joined(first: Columns, more: Mapping[str, list[str]]) -> Columns:
    """Adds columns, and prefixes `original_` to a heading that is taken by other values."""
    joined = dict(first)
    for heading, values in more.items():
        if joined.get(heading) != values:
            while heading in joined:
                heading = f"original_{heading}"
            joined[heading] = values
    return joined


def _source_columns(data: FileImages) -> tuple[Columns, Columns]:
    """Reads the unit and split from the source manifest, and then the columns left unused."""
    if data.origin is None:
        return {}, {}
    request = request_of(data.origin, lenient=True)
    if (manifest := _manifest(data, request)) is None:
        return {}, {}
    cells = manifest.sheet.cells
    request = request.within(cells)
    files = cells[request.heading("path")]
    row_of = {_key(file): row for row, file in enumerate(files)}
    rows = [row_of[_key(file)] for file in data.table["path"]]

    def column(heading: str) -> list[str]:
        return [cells[heading][row] for row in rows]

    roles = {
        r: column(request.heading(r)) for r in ("unit", "split") if request.heading(r) in cells
    }
    taken = {request.heading(role) for role in ("path", "label", *roles)}
    taken |= {request.named.get("mask", ""), *(["box"] if "box" in data.table else [])}
    taken |= {name for name in cells if name.startswith("mask") and is_region(name, cells[name])}
    return roles, {heading: column(heading) for heading in cells if heading not in taken}


def _manifest(data: FileImages, request: Request) -> Manifest | None:
    assert data.origin
    if (path := data.origin.path).is_dir():
        return layout_of_folder(path, request)
    return layout_of_table(path, request) or read_manifest(path, request)


def _key(file: str) -> str:
    return os.path.normpath(file.replace("\\", "/"))

"""The `slices` probe: parts of a class that the model sees as different, with no attribute.

It also writes manifests that give each image's slice, for `groups` and `group-dro` to read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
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
from cuecheck.data.groups import SLICE, combinations
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, scramble, split_by_unit
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import features, paired
from cuecheck.probing.manifests import Export, exports_of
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


@register(_NAME, revision=3)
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
        exports, notes = exports_of(_NAME, self.train, data, run, _MOST_UNASKED)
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
        large = [label for label, ruling in rulings.items() if ruling.verdict == "measured"]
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
            # A shortcut that all of a class has divides nothing, so no class is ever cleared.
            found = (verdict for verdict in own if verdict != "clear")
            rulings[one.label] = Ruling(overall([*found, "measured"]), len(one.rows))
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
        """Chooses the rows to fit on. A class is `measured`, or `inconclusive` if it is small."""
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
                "inconclusive" if lacking else "measured", rows.row_count, needed or None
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
        files |= as_file(f"{name}.csv", listed.with_columns({SLICE: [str(n + 1) for n in own]}))
    return files

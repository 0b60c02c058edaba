"""Parts of a class that the model sees as different, found without any attribute."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.table import Table
from cuecheck.data.groups import combinations
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample, split_by_unit
from cuecheck.evidence import features, paired
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.slices.dividing import Divided, divide
from cuecheck.probes.slices.examining import PULLED, Tested, examine, saved
from cuecheck.probes.slices.galleries import galleries
from cuecheck.probes.slices.manifests import Export, exports_of, manifests
from cuecheck.probes.slices.mixture import Floats
from cuecheck.probes.slices.trials import Trial
from cuecheck.results.finding import EXAMPLES, Finding, Ruling
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Share, Worst
from cuecheck.stats.rules import Verdict, overall

_NAME = "slices"
_HALF = 30  # units of a class, on each side
_REFERENCE = 2000  # images of all classes
_LISTED, _SHOWN = 200, 12  # slices
_RIGHT = Share(column="clean", equals="label", among={"held_out": 1}, worse="lower")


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
            tested, level = examine(model, body, data, run, table, divided)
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
            exhibits={EXAMPLES: pictures | files, **saved(tested)},
            details={
                "level": level,
                "searched": len(large),
                "too_small": len(rulings) - len(large),
                "tested": len(tested),
                "weak": sum(trial.weak for *_, trial in tested),
                "distinct": sum(trial.distinct for *_, trial in tested),
                "shown": len(shown),
                "slices": [self._entry(data, one) for one in tested[:_LISTED]],
            },
        )

    def _halves(self, table: Table, seed: int) -> tuple[Floats, dict[int, Ruling]]:
        """Which rows to fit on. A class is `clear` until a slice shows otherwise, unless small."""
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
        """Half of a class. The cap gives way where it would leave too few units."""
        per_unit = rows.row_count / len(np.unique(rows["unit"]))
        return min(rows.row_count // 2, max(self.images, math.ceil(2 * _HALF * per_unit)))

    def _divide(
        self, body: Classifier, data: ImageSet, run: Run, fitted: Floats, labels: list[int]
    ) -> list[Divided]:
        if not labels:
            return []
        seed = run.seed_for(_NAME, "reference")
        some = data.select(balanced_sample(data.table, np.flatnonzero(fitted), _REFERENCE, seed))
        usual, theirs = features.outputs(body, some, run), some.table["label"]
        found = (divide(body, data, run, c, fitted, usual[theirs != c], self.most) for c in labels)
        return [one for one in found if one]

    def _verdict(self, trial: Trial) -> Verdict:
        return trial.verdict(self.tolerance, self.pull_tolerance)

    def _rank(self, tested: Tested) -> tuple[bool, bool, bool, float]:
        trial = tested.trial
        spared = self._verdict(trial) != "relies"
        return spared, spared and not trial.harmed, not trial.notable, -(trial.gap.value or 0)

    def _entry(self, data: ImageSet, tested: Tested) -> dict[str, Any]:
        divided, number, _, trial = tested
        verdict = self._verdict(trial)
        estimates = ("accuracy", "rest_accuracy", "gap", "dip", "lack", "pull", "cost")
        return {
            "class": data.class_names[divided.label],
            "slice": number + 1,
            "images": trial.images,
            "share": trial.images / int((~divided.fitted).sum()),
            "weak": trial.weak,
            "distinct": trial.distinct,
            "harmed": trial.harmed and verdict != "relies",
            "verdict": verdict,
            **{name: getattr(trial, name).model_dump() for name in estimates},
        }


def _passes(data: ImageSet) -> int:
    """Every image's features, those of two samples again, and about half the logits."""
    half = len(data) // 2
    return len(data) + min(half, _REFERENCE) + min(half, PULLED) + half

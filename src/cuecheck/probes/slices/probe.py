"""Parts of a class that the model sees as different, found without any attribute."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.core.text import counted
from cuecheck.data.groups import SLICE, combinations
from cuecheck.data.imageset import FileImages, ImageSet
from cuecheck.data.splitting import Index, balanced_sample, split_by_unit
from cuecheck.evidence import features, further, paired
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.slices import trials
from cuecheck.probes.slices.dividing import Divided, assigned, divide
from cuecheck.probes.slices.export import Listing, listing_of
from cuecheck.probes.slices.galleries import galleries
from cuecheck.probes.slices.mixture import Floats
from cuecheck.probes.slices.trials import Trial
from cuecheck.results.finding import EXAMPLES, Finding, Ruling, as_file
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Share, Worst
from cuecheck.stats.rules import Verdict, overall

_NAME = "slices"
_HALF = 30  # units of a class, on each side
_REFERENCE, _PULLED = 2000, 500  # images of all classes
_MOST_UNASKED = 100_000  # training images
_LISTED, _SHOWN = 200, 12  # slices
_RIGHT = Share(column="clean", equals="label", among={"held_out": 1}, worse="lower")

Asked = list[tuple[Divided, list[int]]]
Export = tuple[FileImages, Listing]


class Tested(NamedTuple):
    divided: Divided
    number: int
    outcomes: Table
    trial: Trial


@register(_NAME, revision=1)
@dataclass(frozen=True)
class SlicesProbe(Planned):
    """Divides each class by the model's last features, and tests the slices on held-out images.

    Right answers are included, since a shortcut that holds in the test set causes no errors. A
    weak slice has more errors than the rest of its class, and a distinct one lies apart from it.
    """

    quick: ClassVar[bool] = False
    why_not_default: ClassVar[str] = "Its slices need a person to name them"

    train: Annotated[
        Path | None, Field(description="Training images to export slices for. Default: if known.")
    ] = None
    most: Annotated[int, Field(ge=2, le=10, description="The most slices in a class.")] = 4
    images: Annotated[int, Field(ge=2 * _HALF, description="The most of a class to fit on.")] = 1000
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="A distinct slice's gap above which a model relies.")
    ] = 0.3
    pull_tolerance: Annotated[
        float, Field(ge=0, lt=1, description="A distinct slice's pull above which a model relies.")
    ] = 0.1

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        body = features.body_of(model)
        exports, notes = self._exports(data, run)
        training = len(exports["train"][0]) if "train" in exports else 0
        work = partial(self._find, model, body, data.without_masks(), run, exports)
        cost = Cost(forward_images=_passes(data) + training)
        inputs = {"train": exports["train"][0].fingerprint()} if training else {}
        return Job(self, cost, work, inputs=inputs, notes=notes)

    def _exports(self, data: ImageSet, run: Run) -> tuple[dict[str, Export], list[str]]:
        sets, notes = {"audited": data}, []
        mend = "For the training images' slices, add --set slices.train=DATA."
        try:
            train = further.training_set(self.train, data)
            if train is None or (len(train) > _MOST_UNASKED and not self.train):
                notes.append(mend)
            else:
                further.by_name(train, data)  # refuses a set that shares no class
                sets["train"], notes = further.checked(train.without_masks(), run)
                notes.append(f"The training images are those of {train.source}.")
        except InputError as error:
            if self.train:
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
            right = table["clean"] == table["label"]
            asked = [
                (one, trials.worth_testing(one.slices[one.fitted], right[one.rows[one.fitted]]))
                for one in divided
            ]
            count = sum(len(numbers) for _, numbers in asked)
            level = 1 - 0.05 / (max(count, 1) * trials.MEASURES)
            tested = _test(model, data, run, table, asked, level)
        for one in divided:
            own = (self._verdict(each.trial) for each in tested if each.divided is one)
            rulings[one.label] = Ruling(overall(own), len(one.rows))
        tested.sort(key=self._rank)
        shown = [(each.divided, each.number) for each in tested if each.trial.notable][:_SHOWN]
        pictures = galleries(shown, data, table["clean"], model.spec, run.seed_for(_NAME, "rest"))
        files = _manifests(body, run, exports, divided, data, slices) if divided else {}
        return Finding(
            cue=_NAME,
            table=table,
            measures={"worst_slice_accuracy": Worst(share=_RIGHT, by="group", worse="lower")},
            rule=None,
            rulings=rulings,
            exhibits={EXAMPLES: pictures | files, **_saved(tested)},
            details={
                "level": level,
                "searched": len(large),
                "too_small": len(rulings) - len(large),
                "tested": count,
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

    def _rank(self, tested: Tested) -> tuple[bool, bool, float]:
        trial = tested.trial
        return self._verdict(trial) != "relies", not trial.notable, -(trial.gap.value or 0)

    def _entry(self, data: ImageSet, tested: Tested) -> dict[str, Any]:
        divided, number, _, trial = tested
        estimates = ("accuracy", "rest_accuracy", "gap", "dip", "pull")
        return {
            "class": data.class_names[divided.label],
            "slice": number + 1,
            "images": trial.images,
            "share": trial.images / int((~divided.fitted).sum()),
            "weak": trial.weak,
            "distinct": trial.distinct,
            "verdict": self._verdict(trial),
            **{name: getattr(trial, name).model_dump() for name in estimates},
        }


def _passes(data: ImageSet) -> int:
    """Every image's features, those of the reference again, and about half the logits."""
    return len(data) + min(len(data) // 2, _REFERENCE) + len(data) // 2


def _test(
    model: Classifier, data: ImageSet, run: Run, table: Table, asked: Asked, level: float
) -> list[Tested]:
    if not asked:
        return []
    seed = run.seed_for(_NAME, "pulled")
    pool = balanced_sample(table, np.flatnonzero(table["held_out"]), _PULLED, seed)
    pulled = table.select(pool).with_columns(logits=features.outputs(model, data.select(pool), run))
    tested = []
    for one, numbers in asked:
        held = table.select(one.rows[~one.fitted])
        others = pulled.select(pulled["label"] != one.label)
        logits = features.outputs(model, data.select(one.rows[one.fitted]), run)
        for number in numbers:
            inside = one.slices[one.fitted] == number
            shift = logits[inside].mean(0) - logits[~inside].mean(0)
            window = trials.windows(one.points, one.slices, one.fitted, number)[~one.fitted]
            members = one.slices[~one.fitted] == number
            rows = trials.outcomes(held, members, window, others, shift)
            tested.append(Tested(one, number, rows, trials.tried(rows, level)))
    return tested


def _saved(tested: list[Tested]) -> dict[str, Arrays]:
    parts = [
        each.outcomes.with_columns(trial=np.full(each.outcomes.row_count, place))
        for place, each in enumerate(tested)
    ]
    return {"trials": joined(parts)} if parts else {}


def _manifests(
    body: Classifier,
    run: Run,
    exports: dict[str, Export],
    divided: list[Divided],
    data: ImageSet,
    slices: Index,
) -> Arrays:
    mixtures = {data.class_names[one.label]: one.mixture for one in divided}
    files: Arrays = {}
    for name, (images, listed) in exports.items():
        with run.progress.task(f"Writing {name}.csv", len(images)):
            own = slices if name == "audited" else assigned(body, images, run, mixtures)
        files |= as_file(f"{name}.csv", listed.with_column(SLICE, [str(n + 1) for n in own]))
    return files

"""One class's search for marks: its images, its candidates, and their test on held-out images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.marks import hotspots
from cuecheck.cues.marks.repeating import (
    Erase,
    Group,
    Mark,
    Transplant,
    Window,
    as_mark,
    repeated_marks,
)
from cuecheck.cues.marks.view import RegionKind
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, split_by_unit
from cuecheck.edits.matching import Matcher
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import attribution, effort, paired
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule

FEWEST = 15  # images of a class on each side; a mark on 30% of them then has a few copies
FEWEST_OTHERS = 5  # likewise, of all other classes together

_MOST_CONFIRMING = 100
_MOST_NEGATIVES = 24

MOST_MARKS = 2
SCREENED, SCREENING_HOSTS = 4, 6

_HOTTEST = 12  # windows of each size

FIRST_HOSTS, GLANCE_HOSTS = 64, 16

_DONORS = 8
_CONDITIONS = ("edited", "control", "removed")

MEASURES: dict[str, Measure] = {
    "pull": paired.pull("clean", "edited"),
    "control_pull": paired.pull("clean", "control"),
    "excess": paired.pull("control", "edited"),
    "recall_lost": paired.gap("clean", "removed", {"own": 1}),
    **paired.recalls(("clean", "removed")),
}


@dataclass(frozen=True)
class ClassSplit:
    """Rows of the audited data."""

    label: int
    own: Index
    strangers: Index  # of other classes, for the search to set its own against
    held_own: Index
    held_others: Index


def class_splits(
    table: Table, search: int, others: int, seed: int
) -> tuple[list[ClassSplit], dict[int, int]]:
    """And for each class that is too small, how many more images it needs."""
    labels, counts = np.unique(table["label"], return_counts=True)
    sizes = dict(zip(labels.tolist(), counts.tolist(), strict=True))
    searched, held = split_by_unit(table, {c: min(n // 2, search) for c, n in sizes.items()}, seed)
    found, needed = [], {}
    for label, size in sizes.items():
        if size < 2 * FEWEST:
            needed[label] = 2 * FEWEST - size
            continue
        own = table["label"] == label
        draw = partial(balanced_sample, table, seed=seed + label)
        sides = [
            draw(searched[own[searched]], search),
            draw(searched[~own[searched]], _MOST_NEGATIVES),
        ]
        unseen = ~np.isin(table["unit"], table["unit"][np.concatenate(sides)])
        sides += [
            draw(held[own[held]], _MOST_CONFIRMING),
            draw(np.flatnonzero(unseen & ~own), others),
        ]
        # Large units can leave a side short, and so can a lack of other classes.
        least = (FEWEST // 2, FEWEST_OTHERS) * 2
        if (short := max(n - len(side) for n, side in zip(least, sides, strict=True))) > 0:
            needed[label] = 2 * short
        else:
            found.append(ClassSplit(label, *sides))
    return found, needed


@dataclass(frozen=True)
class Candidate:
    kind: RegionKind
    mark: Mark
    source: int  # the row of an image that holds it, at its first place
    exactness: float | None = None
    share: float = 0.0  # of the class's held-out images that hold a copy
    artefact: bool = False  # whether it can be flagged


@dataclass(frozen=True)
class Search:
    model: Classifier
    data: ImageSet  # carrying its masks
    run: Run
    by_gradient: bool
    kinds: tuple[RegionKind, ...]  # that can be flagged

    def candidates(self, sample: ClassSplit) -> list[Candidate]:
        own, strangers, held = (
            self.data.load(rows, self.model.spec)
            for rows in (sample.own, sample.strangers, sample.held_own)
        )
        field, others, held_field = (Matcher(batch.images) for batch in (own, strangers, held))
        kind, barred = _unclaimed(own)
        windows = self._windows(sample, own.images, others.images, barred)
        groups = repeated_marks(field, others, windows["anywhere"])
        confirmed = (_confirmed(group, sample, held, held_field) for group in groups)
        found = [candidate for candidate in confirmed if candidate][:MOST_MARKS]
        if windows["unclaimed"] and not any(candidate.kind == "repeats" for candidate in found):
            window = self._strongest(sample, windows["unclaimed"], field.images, others.images)
            mark = as_mark(window, field, others)
            found.append(Candidate(kind, mark, int(sample.own[window.row])))
        return [replace(candidate, artefact=candidate.kind in self.kinds) for candidate in found]

    def _windows(
        self, sample: ClassSplit, own: Tensor, others: Tensor, named: Tensor | None
    ) -> dict[str, list[Window]]:
        """The hottest of each size, in order: anywhere, and clear of `named`."""
        sides = hotspots.window_sides(self.model.spec.shape)

        def located() -> Arrays:
            heat = hotspots.heat_of(
                self.model, self.run, own, others, sample.label, self.by_gradient
            )
            found = {}
            for name, barred in (("anywhere", None), ("unclaimed", named)):
                rows = []
                for side in sides:
                    values, places = hotspots.hottest(heat, side, barred)
                    order = values.argsort(descending=True, stable=True)[:_HOTTEST].tolist()
                    rows += [[r, *places[r].tolist(), side] for r in order if values[r] > 0]
                found[name] = np.array(rows, np.int64).reshape(-1, 4)
            return found

        masks = None if named is None else named.numpy()
        key = "hot windows", self._identity(sample), self.by_gradient, masks
        found = self.run.remember(self.model, key, located)
        return {name: [Window(*row) for row in rows.tolist()] for name, rows in found.items()}

    def _identity(self, sample: ClassSplit) -> object:
        return sample.label, [
            self.data.select(r).fingerprint() for r in (sample.own, sample.strangers)
        ]

    def _strongest(
        self, sample: ClassSplit, windows: list[Window], images: Tensor, others: Tensor
    ) -> Window:
        """Of the largest windows, the one that most raises the class on other images."""
        side = max(window.side for window in windows)
        tried = [window for window in windows if window.side == side][:SCREENED]

        def screened() -> Arrays:
            rises = []
            for w in tried:
                hosts = others[:SCREENING_HOSTS].clone()
                hosts[..., w.top : w.top + side, w.left : w.left + side] = w.of(images)
                logits = self.run.logits(self.model, hosts)
                rises.append(float(attribution.margins(logits, sample.label).mean()))
            return {"rises": np.array(rises)}

        key = "screening", self._identity(sample), [vars(window) for window in tried]
        return tried[int(self.run.remember(self.model, key, screened)["rises"].argmax())]


def _unclaimed(batch: Batch) -> tuple[RegionKind, Tensor | None]:
    """The kind of a window that no mask claims, and the pixels that such a window must avoid."""
    masks = {name: marked[:, 0] for name, marked in batch.masks.items()}
    objects, barred = masks.pop(OBJECT, None), list(masks.values())
    if objects is not None and (known := objects.flatten(1).any(1)).float().mean() >= 0.5:
        return "apart", torch.stack([objects | ~known[:, None, None], *barred]).any(0)
    return "varies", torch.stack(barred).any(0) if barred else None


def _confirmed(group: Group, sample: ClassSplit, held: Batch, field: Matcher) -> Candidate | None:
    """If it repeats as exactly in images that played no part in finding it."""
    copies, places = group.mark.find(field)
    if copies.sum() < 2:
        return None
    exactness = group.exactness(field.images[copies], places[copies])
    if not group.repeats(exactness):
        return None
    cover = group.mark.cover(places[copies], field.shape)
    masks = {name: marked[copies] for name, marked in held.masks.items()}
    source, share = int(sample.own[group.rows[0]]), float(copies.float().mean())
    return Candidate(_kind(cover, masks), group.mark, source, exactness, share)


def _kind(cover: Tensor, masks: Mapping[str, Tensor]) -> RegionKind:
    within = {name for name, marked in masks.items() if (cover * marked).sum() > 0.8 * cover.sum()}
    # A sticker on the object is still a sticker, unless it is a good part of that object.
    if OBJECT in within and cover.sum() > 0.3 * masks[OBJECT].sum():
        return "object"
    return "region" if within - {OBJECT} else "repeats"


@dataclass(frozen=True)
class TestedRegion:
    sample: ClassSplit
    candidate: Candidate
    table: Table

    @property
    def artefact(self) -> bool:
        return self.candidate.artefact

    @property
    def excess(self) -> float:
        return MEASURES["excess"].estimate(self.table).value or 0.0


def edits_of(
    model: Classifier, data: ImageSet, sample: ClassSplit, candidate: Candidate
) -> paired.Edits:
    donors = data.load(sample.strangers[:_DONORS], model.spec).images.numpy()
    return {"edited": Transplant(candidate.mark), "control": Transplant(candidate.mark, donors)}


def evaluate_region(
    model: Classifier,
    data: ImageSet,
    run: Run,
    clean: Table,
    sample: ClassSplit,
    candidate: Candidate,
    rule: Rule,
    level: float,
    thorough: bool,
) -> TestedRegion:
    """An artefact gets ever more hosts, until a level far stricter than `level` settles it.

    Any other region is only measured. Unless
    `thorough`, one that pulls less than the tolerance at a glance gets no more hosts.
    """

    def outcomes(rows: Index, edits: paired.Edits) -> Table:
        found = run.evaluate(model, data.select(rows), edits)
        answers = {name: outcome["prediction"] for name, outcome in found.items()}
        return unedited(clean, rows, sample.label).with_columns(**answers)

    edits, strict = edits_of(model, data, sample, candidate), effort.interim_level(level)
    # What does not repeat has no copies, so each image loses its best match.
    mark = candidate.mark if candidate.exactness else replace(candidate.mark, threshold=-1)
    table = outcomes(sample.held_own, {"removed": Erase(mark)})
    waiting, looks = sample.held_others, FIRST_HOSTS * 4 ** np.arange(4)
    if not (thorough or candidate.artefact):
        table = Table(joined([table, outcomes(waiting[:GLANCE_HOSTS], edits)]))
        if (glance := TestedRegion(sample, candidate, table)).excess <= rule.above["excess"]:
            return glance
        waiting, looks = waiting[GLANCE_HOSTS:], looks - GLANCE_HOSTS
    for hosts in np.split(waiting, looks):
        if len(hosts):
            table = Table(joined([table, outcomes(hosts, edits)]))
        verdict = rule.verdict({"excess": MEASURES["excess"].estimate(table, strict)})
        if verdict != "inconclusive" or not candidate.artefact:
            break
    return TestedRegion(sample, candidate, table)


def unedited(clean: Table, rows: Index, label: int) -> Table:
    """The rows of a class that has no artefact, so that nothing is pasted or removed."""
    known = {name: clean[name][rows] for name in ("id", "label", "unit", "clean")}
    same = dict.fromkeys(_CONDITIONS, known["clean"])
    return Table(
        {**known, **same, "target": np.full(len(rows), label), "own": known["label"] == label}
    )

"""One class's search for marks: its images, its candidates, and their test on held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table, joined
from cuecheck.cues.marks.repeating import (
    Erase,
    Group,
    Mark,
    Transplant,
    Window,
    as_mark,
    repeated_marks,
)
from cuecheck.cues.marks.spotting import repeated_spots
from cuecheck.cues.marks.view import RegionKind
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, split_by_unit
from cuecheck.edits.matching import Matcher, detail, peaks
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import attribution, effort, paired
from cuecheck.probing.attribution import IntegratedGradients, Occlusion, attribution_for
from cuecheck.probing.masks import masks_fingerprint
from cuecheck.results.record import Cost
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
    **paired.pulls(),
    "recall_lost": paired.gap("clean", "removed", {"own": 1}),
    **paired.recalls(("clean", "removed")),
}

_SIZES = (0.11, 0.2, 0.33)  # of the shorter side
_SMALLEST = 5  # pixels


@dataclass(frozen=True)
class ClassSplit:
    """The rows in which one class is searched, and the held-out rows that test what is found."""

    label: int
    own: Index  # of the class, to be searched
    negatives: Index  # of other classes, for the search to set its own against
    held_own: Index  # held out, to confirm a mark and to erase it
    held_others: Index  # held out, to paste a mark on


def class_splits(
    table: Table, search: int, others: int, seed: int, fewest: int = FEWEST
) -> tuple[list[ClassSplit], dict[int, int]]:
    """Returns a split for each class that is large enough, and the images that the others lack."""
    labels, counts = np.unique(table["label"], return_counts=True)
    sizes = dict(zip(labels.tolist(), counts.tolist(), strict=True))
    searched, held = split_by_unit(table, {c: min(n // 2, search) for c, n in sizes.items()}, seed)
    found, needed = [], {}
    for label, size in sizes.items():
        if size < 2 * fewest:
            needed[label] = 2 * fewest - size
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
        least = (fewest // 2, FEWEST_OTHERS) * 2
        if (short := max(n - len(side) for n, side in zip(least, sides, strict=True))) > 0:
            needed[label] = 2 * short
        else:
            found.append(ClassSplit(label, *sides))
    return found, needed


@dataclass(frozen=True)
class Candidate:
    """A region that the search has proposed, and that is not yet tested on the model."""

    kind: RegionKind
    mark: Mark
    source: int  # the row of an image that holds it, at its first place
    exactness: float | None = None
    share: float = 0.0  # of the class's held-out images that hold a copy
    artefact: bool = False  # whether it can be flagged


class _ClassImages:
    """A class's split, decoded and ready to be matched."""

    def __init__(self, data: ImageSet, spec: InputSpec, sample: ClassSplit, run: Run) -> None:
        self._load, self._sample, self._device = partial(data.load, spec=spec), sample, run.device
        self.batch, self.own = self._matched(sample.own)
        self.others = self._matched(sample.negatives)[1]

    def _matched(self, rows: Index) -> tuple[Batch, Matcher]:
        batch = self._load(rows)
        return batch, Matcher(batch.images.to(self._device))

    @cached_property
    def _held(self) -> tuple[Batch, Matcher]:
        return self._matched(self._sample.held_own)

    def repeating(self, windows: Sequence[Window]) -> list[Candidate]:
        """The marks that grow from those windows, and that held-out images confirm."""
        groups = repeated_marks(self.own, self.others, windows)
        confirmed = (_confirmed(group, self._sample, *self._held) for group in groups)
        return [candidate for candidate in confirmed if candidate][:MOST_MARKS]


@dataclass(frozen=True)
class Search:
    """Proposes regions for a class, from its images alone or from where the model looks in them."""

    model: Classifier
    data: ImageSet  # carrying its masks
    run: Run
    method: Literal["gradient", "occlusion", "data"]
    kinds: tuple[RegionKind, ...]  # that can be flagged

    def candidates(self, sample: ClassSplit) -> list[Candidate]:
        found = self._in_the_data(sample) if self.method == "data" else self._by_the_model(sample)
        return [replace(candidate, artefact=candidate.kind in self.kinds) for candidate in found]

    def _in_the_data(self, sample: ClassSplit) -> list[Candidate]:
        """The marks that repeat in the class. All models that take such images share the search.

        A mark is a picture, so the cache holds only the windows that led to one.
        """
        spec = self.model.spec
        images = cache(partial(_ClassImages, self.data, spec, sample, self.run))

        @cache
        def marks(windows: tuple[Window, ...]) -> list[Candidate]:
            return images().repeating(windows) if windows else []

        def located() -> Arrays:
            spots = repeated_spots(images().own, images().others)
            sides = window_sides(spec.shape)[:2]  # a mark is outlined beyond its window
            windows = tuple(spot.window(side, spec.shape) for spot in spots for side in sides)
            kept = [astuple(window) for window in windows] if marks(windows) else []
            return {"windows": np.array(kept, np.int64).reshape(-1, 4)}

        key = "repeated windows", self._identity(sample), self.data.select(sample.held_own)
        rows = self.run.remember(spec, key, located)["windows"].tolist()
        if not rows:
            return []
        whole = key, astuple(spec), sample.own, masks_fingerprint(self.data)
        return self.run.hold(whole, partial(marks, tuple(Window(*row) for row in rows)))

    def _by_the_model(self, sample: ClassSplit) -> list[Candidate]:
        """The marks that repeat in the class, or else the window that pulls most towards it."""
        images = _ClassImages(self.data, self.model.spec, sample, self.run)
        own, others = images.own, images.others
        kind, barred = _unclaimed(images.batch)
        windows = self._windows(sample, images.batch.images, others.images, barred)
        found = images.repeating(windows["anywhere"])
        if windows["unclaimed"] and not any(candidate.kind == "repeats" for candidate in found):
            window = self._strongest(sample, windows["unclaimed"], own.images, others.images)
            found.append(Candidate(kind, as_mark(window, own, others), int(sample.own[window.row])))
        return found

    def _windows(
        self, sample: ClassSplit, own: Tensor, others: Tensor, named: Tensor | None
    ) -> dict[str, list[Window]]:
        """The windows of each size with the highest attribution: anywhere, and outside `named`."""
        sides = window_sides(self.model.spec.shape)

        def located() -> Arrays:
            by_gradient = self.method == "gradient"
            heat = heat_of(self.model, self.run, own, others, sample.label, by_gradient)
            found = {}
            for name, barred in (("anywhere", None), ("unclaimed", named)):
                rows = []
                for side in sides:
                    values, places = hottest(heat, side, barred)
                    order = values.argsort(descending=True, stable=True)[:_HOTTEST].tolist()
                    rows += [[r, *places[r].tolist(), side] for r in order if values[r] > 0]
                found[name] = np.array(rows, np.int64).reshape(-1, 4)
            return found

        masks = None if named is None else named.numpy()
        key = "hot windows", self._identity(sample), self.method, masks
        found = self.run.remember(self.model, key, located)
        return {name: [Window(*row) for row in rows.tolist()] for name, rows in found.items()}

    def _identity(self, sample: ClassSplit) -> object:
        return sample.label, [
            self.data.select(r).fingerprint() for r in (sample.own, sample.negatives)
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


def _confirmed(group: Group, sample: ClassSplit, held: Batch, matcher: Matcher) -> Candidate | None:
    """The group as a candidate, if it repeats as exactly in the held-out images."""
    copies, places = group.mark.find(matcher)
    if copies.sum() < 2:
        return None
    exactness = group.exactness(matcher.images[copies], places[copies])
    if not group.repeats(exactness):
        return None
    cover = group.mark.cover(places[copies], matcher.shape)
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
    """A candidate, and the model's answers when it is pasted and erased."""

    sample: ClassSplit
    candidate: Candidate
    table: Table


def edits_of(
    model: Classifier, data: ImageSet, sample: ClassSplit, candidate: Candidate
) -> paired.Edits:
    """The edit that pastes the candidate, and the control that pastes a patch of its outline."""
    donors = data.load(sample.negatives[:_DONORS], model.spec).images.numpy()
    return {"edited": Transplant(candidate.mark), "control": Transplant(candidate.mark, donors)}


@dataclass(frozen=True)
class MarkTest:
    """Tests one class's marks on its held-out images, with intervals at `level`."""

    model: Classifier
    data: ImageSet
    run: Run
    clean: Table
    sample: ClassSplit
    level: float

    def region(self, candidate: Candidate, rule: Rule, thorough: bool) -> TestedRegion:
        """Erases a region from its class's held-out images, and pastes it on other classes'.

        An artefact is pasted until its verdict is settled. Any other region is only measured:
        unless `thorough`, on a few images at first, and on more if it pulls beyond the tolerance.
        """
        edits = edits_of(self.model, self.data, self.sample, candidate)
        # What does not repeat has no copies, so each image loses its best match.
        mark = candidate.mark if candidate.exactness else replace(candidate.mark, threshold=-1)
        parts = [self.outcomes({"removed": Erase(mark)}, self.sample.held_own)]
        if candidate.artefact:
            parts.append(self.until_settled(edits, rule, early_looks=4))
        else:
            hosts, first = self.sample.held_others, FIRST_HOSTS if thorough else GLANCE_HOSTS
            parts.append(self.outcomes(edits, hosts[:first]))
            rest = hosts[first:FIRST_HOSTS]
            if len(rest) and excess_of(parts[-1]) > rule.above["excess"]:
                parts.append(self.outcomes(edits, rest))
        return TestedRegion(self.sample, candidate, Table(joined(parts)))

    def until_settled(self, edits: paired.Edits, rule: Rule, early_looks: int) -> Table:
        """Gives the `edits` to ever more images of other classes, until the verdict is settled."""
        looks = np.split(self.sample.held_others, FIRST_HOSTS * 4 ** np.arange(early_looks))
        outcomes = partial(self.outcomes, edits)
        return effort.until_settled(looks, outcomes, MEASURES, rule, self.level)

    def outcomes(self, edits: paired.Edits, rows: Index) -> Table:
        found = self.run.evaluate(self.model, self.data.select(rows), edits)
        answers = {name: outcome["prediction"] for name, outcome in found.items()}
        return unedited(self.clean, rows, self.sample.label).with_columns(**answers)


def excess_of(table: Table) -> float:
    return MEASURES["excess"].estimate(table).value or 0.0


def unedited(clean: Table, rows: Index, label: int) -> Table:
    """The table for `rows` when nothing is pasted: every condition has the clean answer."""
    known = {name: clean[name][rows] for name in ("id", "label", "unit", "clean")}
    same = dict.fromkeys(_CONDITIONS, known["clean"])
    return Table(
        {**known, **same, "target": np.full(len(rows), label), "own": known["label"] == label}
    )


def window_sides(shape: tuple[int, int]) -> list[int]:
    return sorted({max(round(share * min(shape)), _SMALLEST) for share in _SIZES})


def heat_of(
    model: Classifier, run: Run, images: Tensor, others: Tensor, label: int, by_gradient: bool
) -> Tensor:
    """[N, H, W]: how much each pixel speaks for `label`, beside the images of `others`."""
    targets = torch.full((len(images),), label)
    if by_gradient:
        return attribution_for(model, run, others)(model, images, targets)
    # Occlusion's cells are coarse, and within one a mark is where the edges are.
    return Occlusion(run, others)(model, images, targets) * detail(images).abs().mean(1)


def cost_of(run: Run, by_gradient: bool) -> Cost:
    """The passes that `heat_of` takes for one image."""
    return IntegratedGradients.cost if by_gradient else Occlusion(run).cost


def hottest(heat: Tensor, side: int, barred: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The heat and place of each image's hottest window; -inf if all touch `barred`."""
    means = _box_means(heat, side)
    if barred is not None:
        means = means.masked_fill(_box_means(barred.float(), side) > 0, -torch.inf)
    return peaks(means)


def _box_means(maps: Tensor, side: int) -> Tensor:
    """From running sums, whose cost does not grow with the side."""
    sums = functional.pad(maps.double().cumsum(1).cumsum(2), (1, 0, 1, 0))
    rows = sums[:, side:] - sums[:, :-side]
    return ((rows[:, :, side:] - rows[:, :, :-side]) / side**2).to(maps.dtype)

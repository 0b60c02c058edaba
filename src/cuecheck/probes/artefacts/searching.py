"""One class's candidates: marks that repeat, and regions that carry the class without repeating."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.matching import Field
from cuecheck.interventions.transplant import Mark
from cuecheck.learned.artefacts import attribution, grouping
from cuecheck.learned.artefacts.grouping import Group, Window
from cuecheck.models.classifier import Classifier
from cuecheck.probes.artefacts.sampling import Sample
from cuecheck.runtime.run import Run

Kind = Literal["repeats", "drawn", "apart", "varies", "object", "region"]

MOST_MARKS = 2
SCREENED, SCREENING_HOSTS = 4, 6

_HOTTEST = 12  # windows of each size


@dataclass(frozen=True)
class Candidate:
    kind: Kind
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
    kinds: tuple[Kind, ...]  # that can be flagged

    def candidates(self, sample: Sample) -> list[Candidate]:
        own, strangers, held = (
            self.data.load(rows, self.model.spec)
            for rows in (sample.own, sample.strangers, sample.held_own)
        )
        field, others, held_field = (Field(batch.images) for batch in (own, strangers, held))
        kind, barred = _unclaimed(own)
        windows = self._windows(sample, own.images, others.images, barred)
        groups = grouping.repeated_marks(field, others, windows["anywhere"])
        confirmed = (_confirmed(group, sample, held, held_field) for group in groups)
        found = [candidate for candidate in confirmed if candidate][:MOST_MARKS]
        if windows["unclaimed"] and not any(candidate.kind == "repeats" for candidate in found):
            window = self._strongest(sample, windows["unclaimed"], field.images, others.images)
            mark = grouping.as_mark(window, field, others)
            found.append(Candidate(kind, mark, int(sample.own[window.row])))
        return [replace(candidate, artefact=candidate.kind in self.kinds) for candidate in found]

    def _windows(
        self, sample: Sample, own: Tensor, others: Tensor, named: Tensor | None
    ) -> dict[str, list[Window]]:
        """The hottest of each size, in order: anywhere, and clear of `named`."""
        sides = attribution.window_sides(self.model.spec.shape)

        def located() -> Arrays:
            method = attribution.by_gradient if self.by_gradient else attribution.by_occlusion
            heat = method(self.model, self.run, own, others, sample.label)
            found = {}
            for name, barred in (("anywhere", None), ("unclaimed", named)):
                rows = []
                for side in sides:
                    values, places = attribution.hottest(heat, side, barred)
                    order = values.argsort(descending=True, stable=True)[:_HOTTEST].tolist()
                    rows += [[r, *places[r].tolist(), side] for r in order if values[r] > 0]
                found[name] = np.array(rows, np.int64).reshape(-1, 4)
            return found

        masks = None if named is None else named.numpy()
        key = "hot windows", self._identity(sample), self.by_gradient, masks
        found = self.run.remember(self.model, key, located)
        return {name: [Window(*row) for row in rows.tolist()] for name, rows in found.items()}

    def _identity(self, sample: Sample) -> object:
        return sample.label, [
            self.data.select(r).fingerprint() for r in (sample.own, sample.strangers)
        ]

    def _strongest(
        self, sample: Sample, windows: list[Window], images: Tensor, others: Tensor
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


def _unclaimed(batch: Batch) -> tuple[Kind, Tensor | None]:
    """The kind of a window that no mask claims, and the pixels that such a window must avoid."""
    masks = {name: marked[:, 0] for name, marked in batch.masks.items()}
    objects, barred = masks.pop(OBJECT, None), list(masks.values())
    if objects is not None and (known := objects.flatten(1).any(1)).float().mean() >= 0.5:
        return "apart", torch.stack([objects | ~known[:, None, None], *barred]).any(0)
    return "varies", torch.stack(barred).any(0) if barred else None


def _confirmed(group: Group, sample: Sample, held: Batch, field: Field) -> Candidate | None:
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


def _kind(cover: Tensor, masks: Mapping[str, Tensor]) -> Kind:
    within = {name for name, marked in masks.items() if (cover * marked).sum() > 0.8 * cover.sum()}
    # A sticker on the object is still a sticker, unless it is a good part of that object.
    if OBJECT in within and cover.sum() > 0.3 * masks[OBJECT].sum():
        return "object"
    return "region" if within - {OBJECT} else "repeats"

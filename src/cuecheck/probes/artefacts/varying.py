"""Marks that differ in every image, such as rulers, lettering and ink: finding and testing them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence import effort, offers
from cuecheck.evidence.pictures import as_bytes, examples
from cuecheck.interventions.base import quick_uniform
from cuecheck.interventions.matching import filled
from cuecheck.learned.artefacts import drawn
from cuecheck.learned.artefacts.detector import Detector, cells_of, fit_detector
from cuecheck.models.classifier import Classifier
from cuecheck.probes.artefacts import proving
from cuecheck.probes.artefacts.sampling import Sample
from cuecheck.results.finding import EXAMPLES
from cuecheck.runtime.run import Run
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Rule

_SMALLEST = 16  # pixels a side
_MORE_STRANGERS, _OTHERS_JUDGED = 24, 100
# The AUROC that the detector must surely pass on held-out images. Parts of objects reach the first,
# so it serves only for a mark that lies in the outer fifth.
_FOUND_AT_EDGE, _FOUND = 0.75, 0.8
_CRISP, _STRAY = 0.18, 0.2  # a step in colour, and a share of the other classes' images
_SHIFTS = (0.12, 0.25)  # of a side
_ELSEWHERE = 0.82  # above this AUROC away from the mark, it reads a texture or a scene
_MOST_COVER = 0.2
_COPIES, _SHOWN = 16, 6


@dataclass(frozen=True)
class PasteCopy:
    """Gives each image one of the `layers`, which are [copies, 4, H, W], where it was seen."""

    cue: ClassVar[str] = "artefacts"
    layers: NDArray[np.float32]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        chosen = (quick_uniform(seeds, 1)[:, 0].double() * len(self.layers)).long()
        layers = torch.from_numpy(self.layers)[chosen].to(batch.images)
        return batch.with_images(batch.images.lerp(layers[:, :3], layers[:, 3:]))


@dataclass(frozen=True)
class EraseFound:
    """Fills whatever the detector finds from its surroundings."""

    cue: ClassVar[str] = "artefacts"
    detector: Detector

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        masks = self.detector.masks(cells_of(batch.images), batch.images.shape)
        return batch.with_images(filled(batch.images, (~masks).to(batch.images)))


@dataclass(frozen=True)
class VaryingMark:
    sample: Sample
    detector: Detector
    offer: Estimate  # the detector's AUROC on held-out images
    shares: tuple[float, float]  # of the class's held-out images that hold it, and of the others'
    paste: PasteCopy
    control: PasteCopy  # the same outlines, filled with what lay beside each copy

    def tested(
        self, model: Classifier, data: ImageSet, run: Run, clean: Table, rule: Rule, level: float
    ) -> Table:
        def outcomes(rows: Index, edits: dict[str, Any] | None = None) -> Table:
            edits = edits or {"edited": self.paste, "control": self.control}
            found = run.predict_each(model, data.select(rows), edits)
            answers = {name: outcome["prediction"] for name, outcome in found.items()}
            return proving.unedited(clean, rows, self.sample.label).with_columns(**answers)

        looks = np.split(self.sample.held_others, proving.FIRST_HOSTS * 4 ** np.arange(3))
        pasted = effort.until_settled(looks, outcomes, proving.MEASURES, rule, level)
        erased = outcomes(self.sample.held_own, {"removed": EraseFound(self.detector)})
        return Table(joined([erased, pasted]))

    def holders(self, model: Classifier, data: ImageSet, run: Run) -> NDArray[np.bool_]:
        def work(rows: Index, batch: Batch) -> Arrays:
            return {"held": self.detector.scores(cells_of(batch.images)) > 0}

        return run.map(model, data, work, ("holders", self.detector.arrays()))["held"]

    def gallery(self, model: Classifier, data: ImageSet, run: Run) -> Arrays:
        """Copies of it in their dimmed images, and other classes' images with it pasted on."""
        layers = torch.from_numpy(self.paste.layers[:_SHOWN])
        lit = torch.where(layers[:, 3:] > 0, layers[:, :3], 0.35 + 0.3 * layers[:, :3])
        edits = {"clean": None, "edited": self.paste, "control": self.control}
        pasted = examples(model, data.select(self.sample.held_others), run, edits, count=2)
        return {"copies": as_bytes(lit), **pasted[EXAMPLES]}


def find_varying(model: Classifier, data: ImageSet, run: Run, sample: Sample) -> VaryingMark | None:
    """A small mark that held-out images of the class have and the others lack, if there is one."""
    if min(shape := model.spec.shape) < _SMALLEST:
        return None
    more = min(_MORE_STRANGERS, len(sample.held_others) // 3)
    strangers = np.concatenate([sample.strangers, sample.held_others[:more]])
    taught, units = np.concatenate([sample.own, strangers]), data.table["unit"]
    held = np.concatenate([sample.held_own, sample.held_others[more : more + _OTHERS_JUDGED]])
    held = held[~np.isin(units[held], units[taught])]
    own = data.table["label"][held] == sample.label
    if own.all() or not own.any():
        return None

    def learned() -> Arrays:
        is_own = torch.arange(len(taught)) < len(sample.own)
        cells = cells_of(data.load(taught, model.spec).images)
        detector = fit_detector(cells, is_own, run.seed_for("detector", sample.label))
        cells = cells_of(data.load(held, model.spec).images)
        judged = {"scores": detector.scores(cells), "elsewhere": detector.elsewhere(cells)}
        return {**detector.arrays(), **judged}

    key = "detector", sample.label, run.seed, [data.select(r).fingerprint() for r in (taught, held)]
    arrays, table = dict(run.remember(model, key, learned)), data.table.select(held)
    scores, elsewhere = arrays.pop("scores"), arrays.pop("elsewhere")
    offer, broad = (offers.offer(table, values, sample.label) for values in (scores, elsewhere))
    if not offers.above(offer, _FOUND_AT_EDGE) or (broad.value or 0) > _ELSEWHERE:
        return None

    detector, batch = Detector(**arrays), data.load(sample.own, model.spec)
    cells = cells_of(batch.images)
    masks, best = detector.masks(cells, shape), np.argsort(-detector.scores(cells), kind="stable")
    covers = masks.float().mean((1, 2, 3)).numpy()
    copies = best[(covers[best] > 0) & (covers[best] < _MOST_COVER)][: min(_COPIES, len(best) // 2)]
    if len(copies) < 3 or _is_named(masks[copies], batch.select(copies)):
        return None
    shares = float(np.mean(scores[own] > 0)), float(np.mean(scores[~own] > 0))
    outlines, crispness = masks[copies, 0].numpy(), np.median(detector.crispness(cells)[copies])
    if crispness < _CRISP:  # a lesion or a strip of sky is soft
        return None
    if drawn.inner_share(outlines).mean() > 0.2:  # where objects are, a mark must prove more
        sure = crispness > _CRISP + (shares[1] - _STRAY) / 2 and offers.above(offer, _FOUND)
        if not (sure and drawn.looks_drawn(batch.images[copies].numpy(), outlines)):
            return None
    plain = torch.stack([_beside(batch.images[row], masks[row]) for row in copies.tolist()])
    paste, control = (
        PasteCopy(torch.cat([images, masks[copies].float()], 1).numpy())
        for images in (batch.images[copies], plain)
    )
    return VaryingMark(sample, detector, offer, shares, paste, control)


def _is_named(masks: Tensor, batch: Batch) -> bool:
    """Whether it lies in a region that has a probe of its own, or is a good part of the object."""
    return any(
        (inside := (masks & named).sum()) > 0.8 * masks.sum()
        and (name != OBJECT or inside > 0.3 * named.sum())
        for name, named in batch.masks.items()
    )


def _beside(image: Tensor, mask: Tensor) -> Tensor:
    """The image, moved so that what lay beside the mark is in the mark's outline.

    Beside a mark lies the ordinary image, and beside a part of an object lies more of the object.
    """

    def moved(values: Tensor, steps: tuple[float, ...]) -> Tensor:
        for axis, step in enumerate(steps, 1):
            side = values.shape[axis]
            places = (torch.arange(side) + round(step * side)).abs()  # mirrored at the edges
            values = values.index_select(axis, torch.minimum(places, 2 * side - 2 - places))
        return values

    ways = [(y * d, x * d) for d in _SHIFTS for y in (0, 1, -1) for x in (0, 1, -1) if y or x]
    overlaps = [float((moved(mask, way) & mask).sum() / mask.sum()) for way in ways]
    return moved(image, ways[int(np.argmin(np.maximum(overlaps, 0.1)))])

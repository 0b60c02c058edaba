"""Testing one concept on the model, with images that had no part in finding it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import resize, resized_crop

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.concepts.discovery import PRESENT, Concept, coverage
from cuecheck.cues.concepts.edits import CONCEPT, Insert, Replace, filled
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import Edit
from cuecheck.edits.swap import Donors
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import donors, effort, offers, paired
from cuecheck.probing.backbone import GRID, whole_images
from cuecheck.probing.object_masks import with_maps
from cuecheck.results.finding import EXAMPLES
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule

_OWN = {"own": 1}
MEASURES: dict[str, Measure] = {
    **paired.pulls(),
    "loss": paired.gap("control", "edited", _OWN),
    **paired.recalls(("clean", "edited", "control")),
}
_FIRST_LOOK = 32
_SHOWN, _SHOWN_SIDE = 6, 154


@dataclass(frozen=True)
class Trial:
    model: Classifier
    run: Run
    concept: Concept
    images: ImageSet  # with object masks
    scores: Tensor  # [images, patches]: above zero on the concept
    held_out: NDArray[np.bool_]
    clean: Table  # the model's answers to `images`

    @cached_property
    def covered(self) -> NDArray[np.float32]:
        """The share of each image that the concept covers."""
        return coverage(self.scores).numpy()

    @cached_property
    def having(self) -> NDArray[np.bool_]:
        return self.covered >= PRESENT

    @cached_property
    def offer(self) -> Estimate:
        """The AUROC with which its extent gives the class away, in the held-out images."""
        held = self.images.table.select(self.held_out)
        return offers.class_auroc(held, self.covered[self.held_out], self.concept.label)

    @property
    def frequency(self) -> dict[str, float]:
        """The share of each class's images that have it, for the classes with any."""
        labels, names = self.images.table["label"], self.images.class_names
        shares = np.bincount(labels, self.having) / np.bincount(labels).clip(1)
        return {names[label]: float(shares[label]) for label in np.flatnonzero(shares)}

    @cached_property
    def data(self) -> ImageSet:
        return with_maps(self.images, CONCEPT, self.scores)

    @cached_property
    def holders(self) -> Index:
        """The rows of the concept's class that have it."""
        return np.flatnonzero(self.having & (self.data.table["label"] == self.concept.label))

    @cached_property
    def _held_out_holders(self) -> Index:
        return self.holders[self.held_out[self.holders]]

    @cached_property
    def _strangers(self) -> Index:
        """The rows of other classes that lack it; or if most have it, that have the least of it."""
        rows = np.flatnonzero(self.data.table["label"] != self.concept.label)
        return rows[self.covered[rows] <= np.median(self.covered[rows])]

    def outcomes(self, images: int, rule: Rule, level: float) -> Table:
        """The answers with the concept inserted and removed, from about that many edited images."""
        own = self._sample(self._held_out_holders, images // 6)
        hosts = self._sample(self._strangers, images // 2 - len(own))
        removed = self._answers(own, self._removals(own))
        inserted = effort.until_settled(
            np.split(hosts, _FIRST_LOOK * 2 ** np.arange(3)),
            lambda rows: self._answers(rows, self._insertions(rows)),
            MEASURES,
            rule,
            level,
        )
        return Table(joined([inserted, removed]))

    def equaliser(self) -> tuple[Edit, ImageSet]:
        """The edit that takes the concept from its class, and the images to give it."""
        return self._removals(self.holders)["edited"], self.data.select(self.holders)

    def _typical_images(self, count: int, side: int) -> tuple[Tensor, Tensor]:
        """Whole images from the half that have the most of it, and its masks in them."""
        ranked = self.holders[np.argsort(-self.covered[self.holders], kind="stable")]
        ranked = ranked[len(ranked) // 20 : max(len(ranked) // 2, count)]
        rows = ranked[np.unique(np.linspace(0, len(ranked) - 1, count).round().astype(int))]
        grids = self.scores[rows].float().view(-1, 1, GRID, GRID)
        masks = functional.interpolate(grids, (side, side), mode="bilinear") > 0
        return whole_images(self.images.without_masks(), rows, side), masks

    def alone(self, count: int, side: int) -> Tensor:
        """Pictures of the concept with little or nothing of the subject, by which to name it.

        A place has its images with all else filled in, and then the crops that hold most of it.
        """
        images, masks = self._typical_images(count, side)
        if self.concept.role == "place":
            whole, part = filled(images, masks), side * 5 // 9
            fullest = functional.avg_pool2d(masks.float(), part, 8).flatten(1).argmax(1)
            corners = (divmod(int(at), (side - part) // 8 + 1) for at in fullest)
            # Left unfilled: if every picture has a smear, water is named sky and a pitch a border.
            crops = [
                resized_crop(image, 8 * top, 8 * left, part, part, [side, side])
                for image, (top, left) in zip(images, corners, strict=True)
            ]
            return torch.cat([whole, torch.stack(crops)])
        crops = []
        for image, mask in zip(torch.where(masks, images, 1.0), masks[:, 0], strict=True):
            (top, left), (bottom, right) = (end.tolist() for end in mask.nonzero().aminmax(dim=0))
            crops.append(resize(image[:, top : bottom + 1, left : right + 1], [side, side]))
        return torch.stack(crops)

    def pictures(self) -> Arrays:
        """A gallery of the concept, and two other images into which it is inserted."""
        rows = self._sample(self._strangers, 2)
        edits = {"clean": None, **self._insertions(rows)}
        shown = paired.examples(self.model, self.data.select(rows), self.run, edits)[EXAMPLES]
        images, masks = self._typical_images(_SHOWN, _SHOWN_SIDE)
        gallery = torch.where(masks, images, 0.45 + 0.2 * images)
        return {**shown, "gallery": paired.as_bytes(gallery)}

    def _sample(self, rows: Index, count: int) -> Index:
        seed = self.run.seed_for("concepts", self.concept.label)
        return balanced_sample(self.data.table, rows, count, seed)

    def _insertions(self, rows: Index) -> dict[str, Edit]:
        """The concept comes from the images in which it is plainest."""
        pool = self._held_out_holders
        lenders = self._donors(rows, pool[self.covered[pool] >= np.median(self.covered[pool])])
        own_class = self._donors(rows, self._strangers, self.data.table["label"][rows])
        behind = self.concept.role == "place"
        return {"edited": Insert(lenders, behind), "control": Insert(lenders, behind, own_class)}

    def _removals(self, rows: Index) -> dict[str, Edit]:
        others = self._donors(rows, self._strangers)
        if self.concept.role == "place":
            return {"edited": Replace(others), "control": Replace(self._donors(rows, self.holders))}
        return {"edited": Replace(others), "control": Replace(others, mirrored=True)}

    def _donors(self, rows: Index, pool: Index, classes: Index | None = None) -> Donors:
        """From `pool`, and of those `classes` if given. A row that finds none lends to itself."""
        takers, givers = self.data.table.select(rows), self.data.table.select(pool)
        if classes is None:
            classes, givers = np.zeros_like(rows), givers.with_columns(label=np.zeros_like(pool))
        chosen = donors.assign(takers, givers, classes, True, self.run.seed_for("concept donors"))
        lending = np.where(chosen == donors.NOBODY, rows, pool[chosen])
        return Donors(self.data, self.model.spec, takers["id"], lending)

    def _answers(self, rows: Index, edits: dict[str, Edit]) -> Table:
        with self.run.progress.task("Concepts", len(rows) * len(edits)):
            found = self.run.evaluate(self.model, self.data.select(rows), edits)
        known = {name: self.clean[name][rows] for name in ("id", "label", "unit", "clean")}
        target = np.full(len(rows), self.concept.label)
        answers = {name: one["prediction"] for name, one in found.items()}
        return Table({**known, **answers, "target": target, "own": known["label"] == target})

"""Showing an image's border alone, and giving it another image's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.swap import Donors
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import donors, paired
from cuecheck.probing.attribution import margins
from cuecheck.stats.measures import MeanRise, Measure

THIN, THICK = 1 / 16, 1 / 8  # of each side
_FADE = 1 / 16

# The third of the image, down and across, that each part of the border lies in.
_THIRDS = {
    "top left": (0, 0),
    "top": (0, 1),
    "top right": (0, 2),
    "left": (1, 0),
    "right": (1, 2),
    "bottom left": (2, 0),
    "bottom": (2, 1),
    "bottom right": (2, 2),
}
PARTS = tuple(_THIRDS)

MEASURES: dict[str, Measure] = {
    "pull": paired.pull("clean", "edited"),
    "control_pull": paired.pull("clean", "control"),
    "excess": paired.pull("control", "edited"),
    # It still moves when the model is so sure that no answer changes.
    "margin_share": MeanRise(before="control_share", after="edited_share"),
}
_LOCATING_HOSTS = 6


def border(shape: tuple[int, ...], width: float, part: str | None = None) -> Tensor:
    """[H, W]: true in the outer `width` of each side, or only in one of `PARTS` of that."""
    near, within = [], []
    for side, third in zip(shape[-2:], _THIRDS.get(part or "", (None, None)), strict=True):
        places = torch.arange(side)
        near.append(torch.minimum(places, places.flip(0)) < max(round(width * side), 1))
        within.append(places >= 0 if third is None else 3 * places // side == third)
    return (near[0][:, None] | near[1]) & within[0][:, None] & within[1]


@dataclass(frozen=True)
class BorderOnly:
    """The thin border, around plain grey."""

    cue: ClassVar[str] = "border"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        kept = border(batch.images.shape, THIN).to(batch.images.device)
        return batch.with_images(torch.where(kept, batch.images, 0.5))


@dataclass(frozen=True)
class SwapBorder:
    """The outer `width`, or one `part` of it, comes from each image's donor.

    It fades into the image, since a seam would look like a frame whoever the donor was.
    """

    cue: ClassVar[str] = "border"
    donors: Donors
    width: float = THICK
    part: str | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        widths = torch.linspace(self.width, self.width + _FADE, 8).tolist()
        lent = (
            torch.stack([border(batch.images.shape, w, self.part) for w in widths]).float().mean(0)
        )
        donated = self.donors.lent_to(batch).images
        return batch.with_images(batch.images.lerp(donated, lent.to(donated)))


@dataclass(frozen=True)
class Swaps:
    model: Classifier
    data: ImageSet
    lenders: ImageSet  # the audited images themselves, or the training images
    run: Run
    framed: Collection[int]

    @cached_property
    def _clean(self) -> Table:
        return paired.clean_table(self.model, self.data, self.run)

    def width(self, label: int) -> float:
        """A thick border would bring scenery along with a frame, and credit it with that pull."""
        return THIN if label in self.framed else THICK

    def hosts(self, label: int, count: int) -> Index:
        """Images of the other classes, of those that have a border of their own class to borrow."""
        labels = self.data.table["label"]
        able = (labels != label) & (self._lending(self.data.table, labels) != donors.NOBODY)
        seed = self.run.seed_for("border hosts", label)
        return balanced_sample(self.data.table, np.flatnonzero(able), count, seed)

    def edits(self, rows: Index, label: int) -> dict[str, SwapBorder]:
        """Borders of the class `label`; and as the control, borders of each image's own class."""
        table = self.data.table.select(rows)
        return {
            "edited": SwapBorder(self._donors(table, np.full(len(rows), label)), self.width(label)),
            "control": SwapBorder(self._donors(table, table["label"]), self.width(label)),
        }

    def at_random(self) -> tuple[SwapBorder, ImageSet]:
        """The equaliser: every image gets the border of a class drawn evenly, its own included."""
        lenders = None if self.lenders is self.data else self.lenders
        pairing = donors.pair(self.data, lenders, self.model.spec, self.run)
        return SwapBorder(pairing.random), pairing.data

    def outcomes(self, label: int, distance: float, rows: Index) -> Table:
        found = self._scored(rows, label, self.edits(rows, label))
        known = {name: self._clean[name][rows] for name in ("id", "label", "unit", "clean")}
        shares = {
            f"{name}_share": found.pop(f"{name}_odds") / distance for name in ("edited", "control")
        }
        roles = {"target": np.full(len(rows), label), "own": np.zeros(len(rows), bool)}
        return Table({**known, **found, **shares, **roles})

    def located(self, label: int) -> dict[str, float]:
        """The share of the border's effect on the class's log-odds that each part carries."""
        rows = self.hosts(label, _LOCATING_HOSTS)
        lending = self.edits(rows, label)["edited"].donors
        edits = {
            "none": None,
            **{part: SwapBorder(lending, self.width(label), part) for part in PARTS},
        }
        found = self._scored(rows, label, edits)
        rises = np.array([(found[f"{p}_odds"] - found["none_odds"]).mean() for p in PARTS]).clip(0)
        return dict(zip(PARTS, (rises / max(rises.sum(), 1e-9)).round(2).tolist(), strict=True))

    def distance(self, label: int) -> float:
        """Between the class's mean log-odds on its own images and on the others."""
        own = self.data.table["label"] == label
        rows = [
            balanced_sample(self.data.table, np.flatnonzero(side), 16, self.run.seed_for("border"))
            for side in (own, ~own)
        ]
        odds = self._scored(np.concatenate(rows), label, {"none": None})["none_odds"]
        return max(float(odds[: len(rows[0])].mean() - odds[len(rows[0]) :].mean()), 1.0)

    def _scored(self, rows: Index, label: int, edits: Mapping[str, SwapBorder | None]) -> Arrays:
        def work(_: Index, batch: Batch) -> Arrays:
            found = {}
            for name, edit in edits.items():
                logits = self.run.logits(self.model, self.run.edited(batch, edit).images)
                found[name] = logits.argmax(1).cpu().numpy()
                found[f"{name}_odds"] = margins(logits, label).cpu().numpy()
            return found

        key = "border", label, self.run.identities(edits)
        with self.run.progress.task("Border", len(rows) * len(edits)):
            return self.run.map(self.model, self.data.select(rows), work, key)

    def _lending(self, takers: Table, wanted: Index) -> Index:
        shared, seed = self.lenders is self.data, self.run.seed_for("border donors")
        return donors.assign(takers, self.lenders.table, wanted, shared, seed)

    def _donors(self, takers: Table, wanted: Index) -> Donors:
        return Donors(self.lenders, self.model.spec, takers["id"], self._lending(takers, wanted))

"""Lending one class's borders to the images of others, and reading how the model's scores move."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.cues.border.edits import PARTS, THICK, THIN, SwapBorder
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.evidence import donors, paired
from cuecheck.interventions.swap import Donors
from cuecheck.learned.artefacts.attribution import margins
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import MeanRise, Measure

MEASURES: dict[str, Measure] = {
    "pull": paired.pull("clean", "edited"),
    "control_pull": paired.pull("clean", "control"),
    "excess": paired.pull("control", "edited"),
    # It still moves when the model is so sure that no answer changes.
    "margin_share": MeanRise(before="control_share", after="edited_share"),
}
_LOCATING_HOSTS = 6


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

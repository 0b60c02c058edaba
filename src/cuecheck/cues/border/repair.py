"""What `auto` does about a telling border: it gives every image that of a random class."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from cuecheck.cues.border.probe import THICK, THIN, with_border
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.edits.swap import Bank
from cuecheck.models.classifier import Classifier
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation
from cuecheck.training.context import Context
from cuecheck.training.findings import Lead
from cuecheck.training.repair import Repair


@dataclass(frozen=True)
class RandomBorder:
    """The outer `width` comes from a donor of a random class."""

    cue: ClassVar[str] = "border"
    bank: Bank
    width: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = self.bank.drawn(batch.labels, quick_uniform(seeds, 2), other_class=False)
        lent = self.bank.donors.images[rows].to(batch.images)
        return batch.with_images(with_border(batch.images, lent, self.width))


class BorderRepair(Repair):
    probe = "border"
    needs_search = True

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        return self.probe

    def faults(self, audit: AuditRecord) -> list[str]:
        return []  # every finding has a cause, unless a narrower one has taken its place

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        if earlier or not lead.found:
            return None
        if lead.found.cause.mixed and not lead.probable:  # it may be the object that lies there
            return None
        width = THICK if lead.found.cause.mixed else THIN
        edit = RandomBorder(context.bank(model), width)
        # After a trace of capture, or dark corners on the other classes would mark those instead.
        return Augmentation(self.probe, edit, probe=self.probe, order=47)

"""What `auto` does about a concept: other classes get a companion, and a teacher mends a place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.cues.concepts.edits import CONCEPT, filled, pasted
from cuecheck.cues.concepts.teacher import check_taught, taught
from cuecheck.cues.concepts.view import ConceptsView, TestedConcept
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import quick_uniform
from cuecheck.edits.swap import Bank
from cuecheck.models.classifier import Classifier
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation, refuse_allowed
from cuecheck.training.context import Context
from cuecheck.training.equalising import WhereLacking
from cuecheck.training.feeds import Sampling
from cuecheck.training.findings import Lead
from cuecheck.training.repair import DrawnRepair, augmentation_for

_PLACES = "places"
_TAUGHT = 0.75  # of each batch


@dataclass(frozen=True)
class LendCompanion:
    """Pastes the companion of a random donor, where it lay."""

    cue: ClassVar[str] = "concepts"
    bank: Bank

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = self.bank.drawn(batch.labels, quick_uniform(seeds, 2), other_class=False)
        lent = self.bank.donors.select(rows.numpy()).to(batch.images.device)
        return pasted(batch, filled(lent.images, lent.masks[CONCEPT]), lent.masks[CONCEPT])


class ConceptsRepair(DrawnRepair):
    probe = "concepts"
    needs_search = True

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        roles = {one.id: one.role for one in self._concepts(audit)}
        return _PLACES if roles.get(found.cause.kind or "") == "place" else found.key

    def _concepts(self, audit: AuditRecord) -> list[TestedConcept]:
        return ConceptsView().read(audit.results[self.probe]).concepts

    def faults(self, audit: AuditRecord) -> list[str]:
        return []  # every finding has a cause

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        if earlier or not (lead.found and lead.probable and lead.found.cause.equaliser):
            return None
        if lead.target == _PLACES:  # the user's own masks make a fair swap
            try:
                refuse_allowed("background", context)
                return augmentation_for("background", model, context)
            except InputError:
                return None
        found, holders = lead.found, lead.found.cause.equaliser.images
        edit = LendCompanion(Bank(holders, model.spec, context.run.seed_for("bank")))
        lacking = found.data.select(~np.isin(found.data.table["id"], holders.table["id"]))
        lending = WhereLacking.of(found.data, lacking, edit, context.train)
        return Augmentation(self.probe, lending, order=2)

    def is_beyond_edits(self, lead: Lead, context: Context) -> bool:
        """Swapping real places by automatic masks does more harm than good."""
        return lead.target == _PLACES and lead.probable and OBJECT not in context.train.mask_names

    def has_lessons(self, model: Classifier, context: Context) -> bool:
        try:
            check_taught(model, context)
        except UnmetNeedError:  # there are no unlabelled images, say
            return False
        return True

    def lessons(
        self, causes: Sequence[Found], train: ImageSet, model: Classifier, context: Context
    ) -> tuple[ImageSet, Sampling] | None:
        if not any(found.probe == self.probe or found.cause.vague for found in causes):
            return None
        if not self.has_lessons(model, context):
            return None
        return taught(model, context, train, share=_TAUGHT, copies=context.schedule.copies)

    def suggests(self, lead: Lead) -> str | None:
        return "object-pool" if lead.target == _PLACES else None

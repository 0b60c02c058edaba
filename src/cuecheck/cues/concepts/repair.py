"""What `auto` does about a concept: other classes get the companion, or all get random places."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.spec import InputSpec
from cuecheck.cues.concepts.edits import CONCEPT, background, filled, pasted
from cuecheck.cues.concepts.teacher import taught
from cuecheck.cues.concepts.view import ConceptsView, TestedConcept
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.base import quick_uniform
from cuecheck.edits.swap import Bank
from cuecheck.models.classifier import Classifier
from cuecheck.probing.backbone import load_backbone
from cuecheck.probing.object_masks import with_automatic_masks
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation
from cuecheck.training.context import Context
from cuecheck.training.equalising import WhereLacking
from cuecheck.training.feeds import Sampling
from cuecheck.training.findings import Lead
from cuecheck.training.repair import DrawnRepair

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


class Scenery:
    """Images with object masks, and the backgrounds of a sample of them."""

    def __init__(self, masked: ImageSet, spec: InputSpec, seed: int) -> None:
        self._masked, self._spec, self.bank = masked, spec, Bank(masked, spec, seed)
        self._row_of = {image: row for row, image in enumerate(masked.table["id"].tolist())}
        self._backgrounds: dict[int, Tensor] = {}

    def fingerprint(self) -> str:
        return self._masked.fingerprint()

    def around_objects(self, ids: Index) -> Tensor:
        """[N, 1, H, W]: true outside each image's object, and nowhere in an unknown image."""
        rows = np.array([self._row_of.get(image, -1) for image in ids.tolist()])
        objects = self._masked.masks(rows.clip(0), self._spec, OBJECT)
        return ~objects & torch.from_numpy(rows >= 0).view(-1, 1, 1, 1)

    def backgrounds(self, rows: list[int]) -> Tensor:
        if new := sorted({*rows} - self._backgrounds.keys()):
            made = background(self.bank.donors.select(np.array(new)))
            self._backgrounds |= zip(new, made, strict=True)
        return torch.stack([self._backgrounds[row] for row in rows])


@dataclass(frozen=True)
class RandomPlace:
    """Keeps the object, and takes all else from a donor of a random class."""

    cue: ClassVar[str] = "concepts"
    scenery: Scenery

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = self.scenery.bank.drawn(batch.labels, quick_uniform(seeds, 2), other_class=False)
        lent = self.scenery.backgrounds(rows.tolist()).to(batch.images)
        return pasted(batch, lent, self.scenery.around_objects(batch.ids.numpy()).to(lent.device))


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
        if lead.target == _PLACES:
            return self._places(lead, model, context)
        found, holders = lead.found, lead.found.cause.equaliser.images
        edit = LendCompanion(Bank(holders, model.spec, context.run.seed_for("bank")))
        lacking = found.data.select(~np.isin(found.data.table["id"], holders.table["id"]))
        lending = WhereLacking.of(found.data, lacking, edit, context.train)
        return Augmentation(self.probe, lending, order=2)

    def lessons(
        self, causes: Sequence[Found], train: ImageSet, model: Classifier, context: Context
    ) -> tuple[ImageSet, Sampling] | None:
        """Swapped backgrounds teach little about real places, so the object teacher helps."""
        if not any(found.probe == self.probe or found.cause.vague for found in causes):
            return None
        try:
            return taught(model, context, train, share=_TAUGHT, copies=context.schedule.copies)
        except UnmetNeedError:  # there are no unlabelled images, say
            return None

    def suggests(self, lead: Lead) -> str | None:
        return "object-pool" if lead.target == _PLACES else None

    def _places(self, lead: Lead, model: Classifier, context: Context) -> Augmentation | None:
        """A class whose place is allowed keeps it, and lends it to no other."""
        if "background" in context.allowed:
            return None
        concepts = self._concepts(lead.audit)
        kept = [context.train.class_names.index(c.class_name) for c in concepts if _is_kept(c)]
        train = context.train.select(~np.isin(context.train.table["label"], kept))
        helper = context.of_probe(self.probe, "model")
        backbone = load_backbone(helper, "--set concepts.model", context.run)
        masked, _ = with_automatic_masks(backbone, train.without_masks())
        edit = RandomPlace(Scenery(masked, model.spec, context.run.seed_for("bank")))
        return Augmentation(self.probe, edit, probe=self.probe, order=-15)


def _is_kept(concept: TestedConcept) -> bool:
    return (concept.verdict, concept.role) == ("measured", "place")

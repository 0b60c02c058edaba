"""What `auto` and `lle` ask of a cue, so that they can train against it without knowing it."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import Edit
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import repair_classes
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import Augmentation
from cuecheck.training.context import Context
from cuecheck.training.equalising import WhereLacking
from cuecheck.training.feeds import Sampling
from cuecheck.training.findings import Lead


class Repair:
    """Turns one probe's findings into edits for training.

    Most repairs need only `probe` and `augmentation`. A *target* is the name of something to train
    against: the probe's name, unless one probe tests several things, such as named regions.
    """

    probe: ClassVar[str]
    needs_search: ClassVar[bool] = False  # only the probe's findings can say what to edit
    # A remedy whose settings, those of that dataclass, also apply when this repair makes its edit.
    shares_settings: ClassVar[tuple[str, type[Any]] | None] = None

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        """The edit that redraws `target`. Raises `UnmetNeedError` if the inputs allow none."""
        raise UnmetNeedError(f"There is no edit for '{target}'.")

    def targets(self, context: Context) -> list[str]:
        """The names that `lle.shifts` and `auto.also` accept."""
        return [] if self.needs_search else [self.probe]

    def usual_targets(self, context: Context) -> list[str]:
        """Those that `lle` edits unless it is told otherwise."""
        return self.targets(context)

    def is_audited(self, probes: Collection[str], given: Collection[str], labels: bool) -> bool:
        """Whether `auto` runs the probe on its candidates.

        `probes` are those of the final audits, `given` those with settings from the user, and
        `labels` says whether attributes may be read.
        """
        return self.probe in probes or not self.needs_search

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        """The name to train against for one of the probe's causes, or None to go by `faults`."""
        return None

    def faults(self, audit: AuditRecord) -> list[str]:
        """The targets that the audited model relies on. The probe has run without failing."""
        return [self.probe] if audit.results[self.probe].verdict == "relies" else []

    def accuracies(self, audit: AuditRecord) -> list[float]:
        """Rates that a better model raises, which rank candidates with equally many faults.

        By default that is the accuracy under the probe's edit, or else one less its worst measure.
        """
        result = audit.results[self.probe]
        if edited := result.estimates.get("edited_accuracy"):
            return [edited.value or 0.0]
        judged = [*result.judged.values()]
        judged += [one for own in result.classes.values() for one in own.judged.values()]
        return [1 - max(one.value or 0.0 for one in judged)] if judged else []

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        """The edit that makes the lead's cue independent of the label.

        None if there is none, or if the `earlier` one for that target already covers the lead.
        """
        if earlier or {lead.target, self.probe} & context.allowed:
            return None
        try:
            return self.augmentation(lead.target, model, context)
        except UnmetNeedError:  # such as a region that no image has
            return None

    def is_beyond_edits(self, lead: Lead, context: Context) -> bool:
        """Whether only `lessons` can mend it. A wide border or a tint is then taken as its sign."""
        return False

    def has_lessons(self, model: Classifier, context: Context) -> bool:
        return False

    def lessons(
        self, causes: Sequence[Found], train: ImageSet, model: Classifier, context: Context
    ) -> tuple[ImageSet, Sampling] | None:
        """`train` followed by further images that teach against those causes, and their weights."""
        return None

    def suggests(self, lead: Lead) -> str | None:
        """A remedy that is worth a row of its own for that lead."""
        return None

    def attributes(self, audit: AuditRecord, context: Context) -> tuple[list[str], list[str]]:
        """The attributes that the probe read, and the flagged ones that training can balance."""
        return [], []


class DrawnRepair(Repair):
    """For a cue that the probe finds in the data and can draw: the images that lack it get it."""

    order: ClassVar[int] = 0  # among several edits of one image, lowest first

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        return found.key

    def drawing(self, found: Found, model: Classifier, context: Context) -> Edit | None:
        """A more varied edit than the probe's own, if there is one."""
        return None

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        if earlier or not ((found := lead.found) and (own := found.cause.equaliser)):
            return super().equaliser(lead, earlier, model, context)
        drawing = self.drawing(found, model, context) or own.edit
        edit = WhereLacking.of(found.data, own.images, drawing, context.train)
        return Augmentation(self.probe, edit, probe=self.probe, order=self.order)


def repairs_in(audit: AuditRecord) -> list[Repair]:
    """The repairs whose probes have a result, with the flagged ones first."""
    results = audit.results
    ran = [r for r in repairs() if r.probe in results and results[r.probe].status == "ok"]
    return sorted(ran, key=lambda repair: results[repair.probe].verdict != "relies")


def repairs() -> list[Repair]:
    """Those of every family, in the order of their probes' names."""
    return sorted((build() for build in repair_classes()), key=lambda repair: repair.probe)


def repairs_by_target(context: Context) -> dict[str, Repair]:
    """A probe's own name comes before a region that happens to share it."""
    found = {target: repair for repair in repairs() for target in repair.targets(context)}
    return found | {r.probe: r for r in repairs() if r.probe in r.targets(context)}


def usual_targets(context: Context) -> list[str]:
    """The targets that the inputs allow an edit for, less those to be left alone."""
    wanted = [repair for repair in repairs() if repair.probe not in context.allowed]
    return [t for r in wanted for t in r.usual_targets(context) if t not in context.allowed]


def augmentation_for(target: str, model: Classifier, context: Context) -> Augmentation:
    known = repairs_by_target(context)
    if target not in known:
        raise InputError(f"There is no edit for '{target}'. {choices(target, known)}")
    return known[target].augmentation(target, model, context)

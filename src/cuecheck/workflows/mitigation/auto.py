"""The `auto` remedy. It runs audits and other remedies' training, so it is a workflow."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.text import counted
from cuecheck.data.groups import complete, equal_weights, groups_of
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import RoutedHeads, find_head
from cuecheck.plugins import Need, register
from cuecheck.remedies.lle import fit_ensemble
from cuecheck.results.record import AuditRecord, TrainingRecord
from cuecheck.training.augmentation import (
    Augmentation,
    fit_augmented,
    refuse_allowed,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.feeds import Sampling
from cuecheck.training.repair import (
    Repair,
    augmentation_for,
    repairs,
    repairs_by_target,
    usual_targets,
)


@dataclass(frozen=True)
class _Candidate:
    title: str
    model: Classifier
    record: TrainingRecord
    audit: AuditRecord

    @property
    def repairs(self) -> list[Repair]:
        """The repairs whose probes have a result, with the flagged ones first."""
        results = self.audit.results
        ran = [r for r in repairs() if r.probe in results and results[r.probe].status == "ok"]
        return sorted(ran, key=lambda repair: results[repair.probe].verdict != "relies")

    @property
    def faults(self) -> list[str]:
        """Each flagged cue, region or attribute."""
        return list(dict.fromkeys(name for r in self.repairs for name in r.faults(self.audit)))

    @property
    def merit(self) -> tuple[int, float]:
        """Fewer faults rank first, then accuracy under the edits, which needs no group labels."""
        rates = [rate for repair in self.repairs for rate in repair.accuracies(self.audit)]
        return -len(self.faults), float(np.mean([self.audit.balanced_accuracy.value or 0, *rates]))


@dataclass
class _Targets:
    augmentations: dict[str, Augmentation] = field(default_factory=dict)
    attributes: list[str] = field(default_factory=list)  # that no edit has cured


@register("auto", revision=2)
@dataclass(frozen=True)
class Auto:
    """Audits the control, then trains against every flagged cue at once, until none is left.

    It tries redrawing them all on every image, and Last Layer Ensemble, and keeps the better.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()

    rounds: Annotated[int, Field(ge=1, description="Most times to train and audit again.")] = 3
    lle: Annotated[bool, Field(description="Whether to try Last Layer Ensemble too.")] = True
    labels: Annotated[
        bool, Field(description="Use attributes: to judge candidates, and where no edit cures.")
    ] = True
    also: Annotated[
        tuple[str, ...], Field(description="Cues to train against even if not flagged: texture…")
    ] = ()

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        for target in usual_targets(context):  # so that a bad mask or font stops the run now
            with suppress(UnmetNeedError):
                augmentation_for(target, model, context)
        for target in self.also:
            refuse_allowed(target, context)
            augmentation_for(target, model, context)
        for target, repair in repairs_by_target(context).items():
            if repair.shares_settings and repair.shares_settings[0] in context.probes:
                repair.augmentation(target, model, context)  # though its settings may go unused

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        record, control = context.record, context.control()
        blank = record.model_copy(deep=True, update={"stages": []})
        best = _Candidate("the control", control, blank, context.audit(control, self.labels))
        targets, tried = _Targets(), list[_Candidate]()
        record.notes.append(f"The control relies on: {', '.join(best.faults) or 'nothing'}.")
        for probe in (repair.probe for repair in best.repairs if repair.retries_on_training):
            if count := best.audit.results[probe].too_small:
                small = counted(count, "class")
                record.notes.append(f"There were too few images to search {small} for {probe}.")
        latest = best
        for number in range(1, self.rounds + 1):
            if not self._widen(targets, latest, model, context):
                break
            fresh = self._candidates(model, targets, context, blank, number)
            latest = max(fresh, key=lambda candidate: candidate.merit)
            if self.also and not tried:  # the control did not train against what was asked for
                best = latest
            best, tried = max(best, latest, key=lambda c: c.merit), tried + fresh
            record.notes += [
                f"After {c.title}: {', '.join(c.faults) or 'nothing flagged'}." for c in fresh
            ]
        for candidate in tried:
            record.stages += [
                s.model_copy(update={"extra": candidate is not best})
                for s in candidate.record.stages
            ]
        if best.model is control:  # its training is then all the budget
            record.stages[0].extra = False
        record.edits, record.probe_edits = best.record.edits, best.record.probe_edits
        record.style_method = best.record.style_method
        record.selected_step = best.record.selected_step or context.schedule.steps
        context.uses_labels(best.record.group_labels)
        if read := [name for r in best.repairs for name in r.attributes(best.audit, context)[0]]:
            context.uses_labels(read)
            if not best.record.group_labels:
                record.notes.append("It read attributes only to judge candidates, not to train.")
        if isinstance(_head_of(best.model), RoutedHeads):
            record.notes.append(
                "Its head is an ensemble, so its weights do not fit your own module."
            )
        record.notes += [n for n in best.record.notes if n not in record.notes]
        record.notes.append(f"Kept {best.title}.")
        return best.model

    def _widen(
        self, targets: _Targets, seen: _Candidate, model: Classifier, context: Context
    ) -> bool:
        """Adds to `targets` what `seen` relies on. Returns False if that is nothing new."""
        edits, before = targets.augmentations, dict(targets.augmentations)
        for target in (target for target in self.also if target not in edits):
            edits[target] = augmentation_for(target, model, context)
        flagged = {r.probe: r for r in seen.repairs if r.probe in r.faults(seen.audit)}
        known = repairs_by_target(context) | flagged
        for target in (name for name in seen.faults if name in known):
            earlier = edits.get(target)
            if edit := known[target].equaliser(target, seen.audit, earlier, model, context):
                edits[target] = edit
        if any(edit is not before.get(target) for target, edit in edits.items()):
            return True
        balanced = (name for r in seen.repairs for name in r.attributes(seen.audit, context)[1])
        new = [name for name in balanced if name not in targets.attributes]
        targets.attributes += new
        return bool(new)

    def _candidates(
        self,
        model: Classifier,
        targets: _Targets,
        context: Context,
        blank: TrainingRecord,
        number: int,
    ) -> list[_Candidate]:
        augmentations, attributes = list(targets.augmentations.values()), targets.attributes
        named = " and ".join(targets.augmentations)

        def candidate(title: str, ensemble: bool) -> _Candidate:
            own = replace(context, record=blank.model_copy(deep=True))
            stage, sampling = f"round {number}, {title}", None
            if attributes:
                own.uses_labels(attributes)
                train = training_images(augmentations, own)
                sampling = Sampling(
                    weights=equal_weights(groups_of(train, attributes), complete(train, attributes))
                )
            if ensemble:
                trained = fit_ensemble(model, augmentations, own, stage=stage)
            else:
                trained = fit_augmented(model, augmentations, own, sampling, stage)
            return _Candidate(title, trained, own.record, context.audit(trained, self.labels))

        parts = [f"redrawing {named}"] * bool(named) + [
            f"balancing {' and '.join(attributes)}"
        ] * bool(attributes)
        found = [candidate(", ".join(parts), ensemble=False)]
        if self.lle and augmentations and not attributes and find_head(model):
            found.append(candidate(f"lle over {named}", ensemble=True))
        return found


def _head_of(model: Classifier) -> object:
    return (path := find_head(model)) and model.module.get_submodule(path)

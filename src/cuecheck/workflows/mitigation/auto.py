"""The `auto` remedy. It runs audits and other remedies' training, so it is a workflow."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.need import Need
from cuecheck.core.text import counted
from cuecheck.data.groups import attributes_of, complete, equal_weights, groups_of
from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.transplant import Mark
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import RoutedHeads, find_head
from cuecheck.plugins import register
from cuecheck.results.columns import artefact_classes
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, TrainingRecord
from cuecheck.runtime.run import Run
from cuecheck.stats.intervals import Estimate
from cuecheck.training.context import Context
from cuecheck.training.sampling import Sampling
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.ensemble import fit_ensemble
from cuecheck.treatments.redrawing import fit_redrawn

_EVEN_BIAS = 0.5


@dataclass(frozen=True)
class _Candidate:
    title: str
    model: Classifier
    record: TrainingRecord
    audit: AuditRecord

    @property
    def faults(self) -> list[str]:
        """Each flagged cue, region or attribute."""
        found = []
        for name, result in self.audit.results.items():
            if result.verdict == "relies":
                found += result.over_tolerance() if name in ("region", "groups") else [name]
        if "artefacts" in found and not _flagged_marks(self.audit) and _flagged_scenery(self.audit):
            found[found.index("artefacts")] = "background"
        if (bias := self._conflict("shape_bias")) and (bias.high or 1) < _EVEN_BIAS:
            found.append("texture")
        return list(dict.fromkeys(found))

    def _conflict(self, measure: str) -> Estimate | None:
        """From the validation images that set shape against texture, if there are any."""
        result = self.audit.results.get("cue-conflict")
        wanted = result and not {"texture", "cue-conflict"} & {*self.audit.plan.allowed}
        return result.estimates.get(measure) if result and wanted else None

    @property
    def merit(self) -> tuple[int, float]:
        """Fewer faults; then accuracy under the probes' edits, which needs no group labels."""
        results = self.audit.results
        judged = [results[name] for name in ("background", "region") if name in results]
        swapped = [
            e for r in judged for key, e in r.estimates.items() if key.startswith("random_accuracy")
        ]
        marked = [
            results[n].estimates.get("edited_accuracy")
            for n in ("watermark", "overlay")
            if n in results
        ]
        marked.append(self._conflict("shape_rate"))
        rates = [e.value or 0.0 for e in (self.audit.balanced_accuracy, *swapped, *marked) if e]
        if marks := results.get("artefacts"):
            pulls = (j.estimates["excess"].value or 0 for j in artefact_classes(marks).values())
            rates.append(1 - max(pulls, default=0))
        return -len(self.faults), float(np.mean(rates))


@dataclass
class _Targets:
    treatments: dict[str, Treatment] = field(default_factory=dict)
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
        self._editable(model, context)
        for cue in self.also:
            cues.refuse_allowed(cue, context)
            cues.treatment_for(cue, model, context)
        if "stylize" in context.probes:  # its settings are checked even if they may go unused
            cues.texture(model, context)

    def _editable(self, model: Classifier, context: Context) -> dict[str, Treatment]:
        found = {}
        for cue in cues.treatable(context):
            with suppress(UnmetNeedError):  # such as a region that no image has
                found[cue] = cues.treatment_for(cue, model, context)
        return found

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        record, control = context.record, context.control()
        blank = record.model_copy(deep=True, update={"stages": []})
        best = _Candidate("the control", control, blank, context.audit(control, self.labels))
        targets, tried = _Targets(), list[_Candidate]()
        record.notes.append(f"The control relies on: {', '.join(best.faults) or 'nothing'}.")
        if (marks := best.audit.results.get("artefacts")) and marks.details.get("too_small"):
            small = counted(marks.details["too_small"], "class")
            record.notes.append(f"There were too few images to search {small} for artefacts.")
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
        if "texture" not in record.edits:
            record.style_method = None
        record.selected_step = best.record.selected_step or context.schedule.steps
        context.uses_labels(best.record.group_labels)
        if (groups := best.audit.results.get("groups")) and groups.status == "ok":
            context.uses_labels(groups.details["attributes"])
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
        """Adds what `seen` relies on. False if that is nothing new."""
        editable, count = self._editable(model, context), len(targets.treatments)
        for cue in (*self.also, *seen.faults):
            if cue in (*self.also, "texture"):
                targets.treatments.setdefault(cue, cues.treatment_for(cue, model, context))
            elif cue == "frequency":
                mask = _flagged_cores(seen.audit)
                if earlier := targets.treatments.get(cue):
                    before = vars(earlier.edit)["mask"]
                    count, mask = count - bool((mask & ~before).any()), mask | before
                targets.treatments[cue] = cues.frequencies(model, context, mask)
            elif cue == "artefacts" and _flagged_marks(seen.audit):  # it redraws those that repeat
                earlier = targets.treatments.get(cue)
                known = vars(earlier.edit)["marks"] if earlier else ()
                new_marks = [
                    m for m in _flagged_marks(seen.audit) if not any(map(m.is_like, known))
                ]
                count -= bool(known and new_marks)
                targets.treatments[cue] = cues.artefacts([*known, *new_marks])
            elif cue in editable and cue not in targets.treatments:
                targets.treatments[cue] = editable[cue]
            elif (
                cue == "background"
                and cue not in targets.treatments
                and cue in seen.audit.probes_with(["relies"])
            ):
                targets.treatments[cue] = cues.background(model, context, "proxy")
        if len(targets.treatments) > count:
            return True
        groups = seen.audit.results.get("groups")
        flagged = groups.over_tolerance() if groups and groups.verdict == "relies" else []
        new = [
            n for n in flagged if n in _attributes(context.train) and n not in targets.attributes
        ]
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
        treatments, attributes = list(targets.treatments.values()), targets.attributes
        named = " and ".join(targets.treatments)

        def candidate(title: str, ensemble: bool) -> _Candidate:
            own = replace(context, record=blank.model_copy(deep=True))
            stage, sampling = f"round {number}, {title}", None
            if attributes:
                own.uses_labels(attributes)
                train = cues.training_images(treatments, own)
                sampling = Sampling(
                    weights=equal_weights(groups_of(train, attributes), complete(train, attributes))
                )
            if ensemble:
                trained = fit_ensemble(model, treatments, own, stage=stage)
            else:
                trained = fit_redrawn(model, treatments, own, sampling, stage)
            return _Candidate(title, trained, own.record, context.audit(trained, self.labels))

        parts = [f"redrawing {named}"] * bool(named) + [
            f"balancing {' and '.join(attributes)}"
        ] * bool(attributes)
        found = [candidate(", ".join(parts), ensemble=False)]
        if self.lle and treatments and not attributes and find_head(model):
            found.append(candidate(f"lle over {named}", ensemble=True))
        return found


def _head_of(model: Classifier) -> object:
    return (path := find_head(model)) and model.module.get_submodule(path)


def _attributes(train: ImageSet) -> tuple[str, ...]:
    try:
        return attributes_of(train)
    except InputError:
        return ()


def _flagged_marks(audit: AuditRecord) -> list[Mark]:
    result = audit.results["artefacts"]
    return [
        Mark.read(audit.arrays[result.exhibits[EXAMPLES]], f"{region['number']}:")
        for region in result.details["regions"]
        if (region["kind"], region["verdict"]) == ("repeats", "relies")
    ]


def _flagged_scenery(audit: AuditRecord) -> bool:
    regions = audit.results["artefacts"].details["regions"]
    return any((region["kind"], region["verdict"]) == ("apart", "relies") for region in regions)


def _flagged_cores(audit: AuditRecord) -> np.ndarray:
    result = audit.results["frequency"]
    masks = audit.arrays[result.exhibits["masks"]]
    flagged = [result.classes[name].verdict == "relies" for name in masks["class_names"].tolist()]
    return np.asarray(masks["cores"][flagged].any(0))

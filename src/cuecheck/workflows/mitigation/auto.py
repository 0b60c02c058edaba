"""The `auto` remedy. It runs audits and other remedies' training, so it is a workflow."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from cuecheck.core.errors import NothingToTreatError, UnmetNeedError
from cuecheck.core.text import counted
from cuecheck.data.groups import complete, equal_weights, groups_of
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import RoutedHeads, find_head
from cuecheck.plugins import Need, register
from cuecheck.probing.probe import Found
from cuecheck.remedies.lle import fit_ensemble
from cuecheck.results.record import TrainingRecord
from cuecheck.training.augmentation import (
    Augmentation,
    fit_equalised,
    refuse_allowed,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.feeds import Sampling
from cuecheck.training.findings import Findings, Lead
from cuecheck.training.repair import (
    Repair,
    augmentation_for,
    repairs,
    repairs_by_target,
    repairs_in,
    usual_targets,
)
from cuecheck.workflows.mitigation.retest import equalised_accuracy, pull, retest, shift

_Method = Literal["plain", "last stage", "lle"]

_PULL_LEFT, _SHIFT_LEFT = 0.1, 0.15  # a treated cue that is surely above either leaves a gap
_STAGE_EPOCHS, _STAGE_BATCH, _STAGE_STEPS, _STAGE_RATE = 3, 16, (40, 300), 2e-4


@dataclass(frozen=True)
class _Candidate:
    title: str
    model: Classifier
    record: TrainingRecord
    findings: Findings  # of a fresh search
    faults: Sequence[str]  # what that flags, and the treated cues that still sway it
    score: float  # its accuracy under the edits, which needs no group labels

    @property
    def merit(self) -> tuple[int, float]:
        return -len(self.faults), self.score


@dataclass
class _Treatment:
    """All that is trained against, which only grows from round to round."""

    augmentations: dict[str, Augmentation] = field(default_factory=dict)  # by target
    attributes: list[str] = field(default_factory=list)  # that no edit has cured
    causes: dict[str, Found] = field(default_factory=dict)  # as they were first found
    suggested: list[str] = field(default_factory=list)  # remedies for rows of their own
    unedited: set[str] = field(default_factory=set)  # targets that no edit mends
    taught: list[str] = field(default_factory=list)  # those of them that have lessons

    @property
    def title(self) -> str:
        parts = {"equalising": self.augmentations, "balancing": self.attributes}
        parts["teaching against"] = self.taught
        return ", ".join(f"{verb} {' and '.join(own)}" for verb, own in parts.items() if own)

    def widen(self, seen: Findings, model: Classifier, context: Context) -> bool:
        """Adds an edit for each lead, or else the flagged attributes. False if none is new.

        A cue that the images only offer is treated too, since it is what a model would learn next.
        """
        before, known = dict(self.augmentations), repairs_by_target(context)
        own = {repair.probe: repair for repair in repairs()}
        taught = len(self.taught)
        for lead in seen.leads:
            if own[lead.probe].is_beyond_edits(lead, context):
                self._leave_unedited(lead, own[lead.probe], model, context)
        for lead in seen.leads:
            cause = lead.found and lead.found.cause
            if self.unedited and cause and ((cause.vague and cause.mixed) or cause.scenic):
                self.unedited.add(lead.target)
            if lead.target in self.unedited:
                continue
            # An attribute that is named like a cue or a region gets that one's edit.
            repair = known.get(lead.target, own[lead.probe])
            earlier = self.augmentations.get(lead.target)
            if edit := repair.equaliser(lead, earlier, model, context):
                self.augmentations[lead.target] = edit
                self.suggested += filter(None, [repair.suggests(lead)])
            if lead.found and lead.target in self.augmentations:
                self.causes.setdefault(lead.found.key, lead.found)
        if len(self.taught) > taught:
            return True
        if any(edit is not before.get(target) for target, edit in self.augmentations.items()):
            return True
        flagged = [name for _, names in _attributes(seen, context) for name in names]
        new = [name for name in dict.fromkeys(flagged) if name not in self.attributes]
        self.attributes += new
        return bool(new)

    def _leave_unedited(
        self, lead: Lead, repair: Repair, model: Classifier, context: Context
    ) -> None:
        self.unedited.add(lead.target)
        self.suggested += filter(None, [repair.suggests(lead)])
        if lead.found and repair.has_lessons(model, context):
            self.causes.setdefault(lead.found.key, lead.found)
            self.unedited.add(lead.found.key)  # by which its retest names it
            self.taught += [lead.target] * (lead.target not in self.taught)


@register("auto", revision=3)
@dataclass(frozen=True)
class Auto:
    """Searches for shortcuts, makes each equally likely in every class, and searches again.

    It starts with the layers that the control trains, and goes further only if a gap remains.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()

    rounds: Annotated[int, Field(ge=1, description="Most times to train and search again.")] = 3
    last_stage: Annotated[
        bool, Field(description="Tune the last stage if a gap remains, unless train.layers is set.")
    ] = True
    lle: Annotated[
        bool, Field(description="Try Last Layer Ensemble if a gap remains even then.")
    ] = True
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
        record, who = context.record, "The model" if context.knows_task else "The control"
        blank = record.model_copy(deep=True, update={"stages": []})
        run.progress.step(f"Searching {who.lower()} for shortcuts")
        seen = context.search(model if context.knows_task else context.control(), self.labels, True)
        treatment = _Treatment({t: augmentation_for(t, model, context) for t in self.also})
        if seen.suspected:
            treatment.widen(seen, model, context)
        if not treatment.title:
            suggested = list(dict.fromkeys(treatment.suggested))
            raise NothingToTreatError(_why_untreated(seen, treatment, context), suggested)
        record.notes += [f"{who} relies on: {', '.join(seen.suspected) or 'nothing'}."]
        record.notes += _too_few(seen)
        tried = list(self._candidates(model, treatment, replace(context, record=blank)))
        best = max(tried, key=lambda candidate: candidate.merit)
        for candidate in tried:
            flagged = ", ".join(candidate.faults) or "nothing flagged"
            record.notes.append(f"After {candidate.title}: {flagged}.")
            own = {"extra": candidate is not best}
            record.stages += [stage.model_copy(update=own) for stage in candidate.record.stages]
        for stage in record.stages:  # what the last stage built on is the control's budget
            stage.extra |= stage.layers == "last-stage"
        _account_for(best, treatment, context)
        return best.model

    def _candidates(
        self, model: Classifier, treatment: _Treatment, context: Context
    ) -> Iterator[_Candidate]:
        """Trains again while a search finds a new cue, and tries other ways while a gap remains."""
        further: list[_Method] = ["last stage"] * (self.last_stage and context.may_deepen)
        further += ["lle"] * bool(self.lle and find_head(model))
        latest = plain = self._candidate(model, treatment, context, "plain")
        yield latest
        for _ in range(self.rounds - 1):
            if not latest.faults:
                return
            if treatment.widen(latest.findings, model, context):
                latest = plain = self._candidate(model, treatment, context, "plain")
            elif not (
                further and treatment.augmentations and {*latest.faults} - treatment.unedited
            ):
                return
            elif (method := further.pop(0)) == "last stage":
                latest = self._candidate(plain.model, treatment, context, method)
                latest.record.afresh = plain.record.afresh
            elif treatment.attributes or treatment.taught:  # which the ensemble would give up
                return
            else:
                latest = self._candidate(model, treatment, context, method)
            yield latest

    def _candidate(
        self, start: Classifier, treatment: _Treatment, context: Context, method: _Method
    ) -> _Candidate:
        context = replace(context, record=context.record.model_copy(deep=True))
        title = treatment.title + {"plain": "", "lle": " by lle"}.get(method, " in the last stage")
        context.run.progress.step(title[0].upper() + title[1:])
        model = _trained(start, treatment, context, method, title)
        context.run.progress.step("Searching the result for shortcuts")
        seen = context.search(model, self.labels, False)
        audit = seen.audits[0]
        rates = [rate for repair in repairs_in(audit) for rate in repair.accuracies(audit)]
        faults = seen.suspected
        for key, found in treatment.causes.items() if context.val else ():
            assert context.val
            ids = found.data.table["id"][
                np.isin(found.data.table["digest"], context.val.table["digest"])
            ]
            if found.cause.equaliser and len(ids):
                table = retest(found, model, context.run, ids)
                rates.append((equalised_accuracy(table).value or 0) - abs(shift(table).value or 0))
                left = (pull(table).low or 0) > _PULL_LEFT or (shift(table).low or 0) > _SHIFT_LEFT
                faults += [key] * (left and key not in {cause.key for cause in seen.used})
        score = float(np.mean([audit.balanced_accuracy.value or 0, *rates]))
        return _Candidate(title, model, context.record, seen, faults, score)


def _trained(
    start: Classifier, treatment: _Treatment, context: Context, method: _Method, title: str
) -> Classifier:
    augmentations, attributes = list(treatment.augmentations.values()), treatment.attributes
    if method == "lle":
        return fit_ensemble(start, augmentations, context, stage=title)
    train, extended, sampling = training_images(augmentations, context), None, None
    if attributes:
        context.uses_labels(attributes)
        groups = groups_of(train, attributes), complete(train, attributes)
        sampling = Sampling(weights=equal_weights(*groups))
    else:
        causes = list(treatment.causes.values())
        lessons = (repair.lessons(causes, train, start, context) for repair in repairs())
        extended, sampling = next(filter(None, lessons), (None, None))
    if method == "last stage":
        steps = int(np.clip(_STAGE_EPOCHS * len(context.train) // _STAGE_BATCH, *_STAGE_STEPS))
        schedule = replace(
            context.schedule,
            layers="last-stage",
            steps=steps,
            batch_size=_STAGE_BATCH,
            optimiser="adamw",
            learning_rate=_STAGE_RATE,
        )
        context = replace(context, schedule=schedule)
    return fit_equalised(start, augmentations, context, sampling, title, extended)


def _attributes(seen: Findings, context: Context) -> Iterator[tuple[list[str], list[str]]]:
    """For each repair, the attributes that its probe read, and those that can be balanced."""
    for audit in seen.audits:
        yield from (repair.attributes(audit, context) for repair in repairs_in(audit))


def _account_for(best: _Candidate, treatment: _Treatment, context: Context) -> None:
    """Makes the remedy's record that of the candidate that is kept."""
    record = context.record
    for name in ("edits", "probe_edits", "style_method", "selected_step"):
        setattr(record, name, getattr(best.record, name))
    context.uses_labels(best.record.group_labels)
    if read := [name for names, _ in _attributes(best.findings, context) for name in names]:
        context.uses_labels(read)
        if not best.record.group_labels:
            record.notes.append("It read attributes only to judge candidates, not to train.")
    if (path := find_head(best.model)) and isinstance(
        best.model.module.get_submodule(path), RoutedHeads
    ):
        record.notes.append("Its head is an ensemble, so its weights do not fit your own module.")
    record.afresh, record.left = best.record.afresh, list(best.faults)
    record.notes += [note for note in best.record.notes if note not in record.notes]
    record.notes.append(f"Kept the model from {best.title}.")
    record.suggests = list(dict.fromkeys(treatment.suggested))


def _too_few(seen: Findings) -> list[str]:
    """A note for each probe that found no set with enough images of every class."""
    results = [audit.results for audit in seen.audits]
    counts = {
        probe: min(own[probe].too_small for own in results if probe in own) for probe in results[0]
    }
    return [
        f"There were too few images to search {counted(count, 'class')} for {probe}."
        for probe, count in counts.items()
        if count
    ]


def _why_untreated(seen: Findings, treatment: _Treatment, context: Context) -> str:
    searched = f"A search of {counted(seen.images, 'training and validation image')}"
    if seen.suspected:
        told = f"{searched} flagged {', '.join(seen.suspected)}, which no edit here can treat."
        lacks = treatment.unedited and context.unlabelled is None
        return told + " Give images from production with --unlabelled DATA." * bool(lacks)
    return " ".join([f"{searched} found no shortcut that the model uses.", *_too_few(seen)])

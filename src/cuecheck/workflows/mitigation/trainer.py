"""Checking, training, saving and auditing remedies on one set of splits."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, UnmetNeedError, brief
from cuecheck.core.files import printable
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.text import counted
from cuecheck.data.groups import attributes_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.saved import save_model
from cuecheck.plugins import description
from cuecheck.probing.masks import masks_fingerprint
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord, TrainingRecord
from cuecheck.training.context import Context, Remedy, digests_of
from cuecheck.training.findings import Findings
from cuecheck.training.loop import TrainingError
from cuecheck.training.schedule import LAYERS
from cuecheck.workflows.audit import Examination, examine, workloads
from cuecheck.workflows.mitigation.plan import CONTROL, MitigationPlan
from cuecheck.workflows.mitigation.searching import Searcher
from cuecheck.workflows.mitigation.splits import Splits
from cuecheck.workflows.mitigation.start import Start, fresh_rate, start_from
from cuecheck.workflows.settings import plan_of


class Trainer:
    """Trains and audits remedies, which share one control for each seed, and `shared`."""

    def __init__(
        self,
        model: Classifier,
        start: Start,
        splits: Splits,
        plan: MitigationPlan,
        run: Run,
        *,
        remedies: Mapping[str, Remedy] | None = None,
        domain: str | None = None,
        shared: dict[Hashable, Any] | None = None,
    ) -> None:
        self.given, self.start, self.splits, self.plan, self.run = model, start, splits, plan, run
        self.remedies, self.domain = remedies or plan.built, domain
        self.test, self.val = self._held_out(splits.test), splits.val and self._held_out(splits.val)
        self.allowed = frozenset(plan.request.allowed(self.test))
        self.found: list[Found] = []  # by a remedy's search of the training and validation images
        self._shared = {} if shared is None else shared
        self.searcher = Searcher(splits.train, self.val, run)
        self._controls: dict[int, Classifier] = {}
        self._earlier: dict[int, Sequence[Found]] = {}  # the first model's shortcuts, by image set

    def _held_out(self, data: ImageSet) -> ImageSet:
        known = data.with_table(data.table)
        known.trained_on = self.splits.train
        return known

    def check_audit(self) -> None:
        workloads(self.start.model, self.test, self.plan.request, self.run)

    def runnable(self, names: Sequence[str], warnings: list[str]) -> list[str]:
        """Returns the remedies that can run. Another is refused if named, and else warned of."""
        model, passed = self.start.model, []
        for name in names:
            remedy = self.remedies[name]
            try:
                if remedy.needs - self.start.offers:
                    raise UnmetNeedError(
                        f"It needs a model that ends in an nn.Linear, and {model.source} does not."
                    )
                remedy.check(model, self.context(name, 0), self.run)
                passed.append(name)
            except InputError as error:
                if name in self.plan.asked:
                    raise InputError(f"The {name} remedy cannot run. {error}") from error
                warnings.append(f"Left out {name}. {error}")
        return passed

    def inputs(self, sets: Sequence[ImageSet | None]) -> dict[str, object]:
        """Fingerprints the model, the seed and the images, for claiming the folder."""

        def identity(data: ImageSet | None) -> str | None:
            if data is None:
                return None
            attributes = [data.table[c] for c in data.table if c.startswith(ATTRIBUTE)]
            return fingerprint(data, attributes, masks_fingerprint(data))

        spec = self.start.model.spec.stated()
        return {
            "weights or preprocessing": fingerprint(
                weights_fingerprint(self.given), spec, self.start.model.class_names
            ),
            "seed or precision": [self.run.seed, self.run.scoring_precision],
            "images": [identity(data) for data in sets],
        }

    def trained(self, name: str, index: int) -> Classifier:
        """Trains the remedy with the seed of that index. The control is trained only once."""
        if name == CONTROL and index in self._controls:
            return self._controls[index]
        context, start = self.context(name, index), self.start.model
        with self.run.world.agreeing():
            model = self.remedies[name].apply(start, context, self.run).variant()
        model.remedied, model.untrained = context.record, False
        model.source, model.notes = f"{start.source} + {name}", tuple(self.start.notes)
        if name == CONTROL:
            self._controls[index] = model
        return model

    def save(self, model: Classifier, folder: Path) -> None:
        out = self.plan.out and self.plan.out / "models" / folder
        if warning := self.run.world.lead("saving", lambda: out and save_model(model, out)):
            self.run.progress.warn(warning)

    def given_up(self, name: str, error: Exception, where: str = "") -> str:
        """Warns that a remedy failed, and returns why. If it is the control, the run stops."""
        reason = where + failure_of(error, self.plan)
        if name == CONTROL:
            raise InputError(f"The control failed, so nothing can be compared. {reason}") from error
        self.run.progress.warn(f"{name} failed. {reason}")
        return reason

    def context(self, name: str, index: int) -> Context:
        plugin, start, before = self.plan.plugins[name], self.start, self.given.remedied
        record = TrainingRecord(
            remedy=name,
            description=description(plugin).split("\n\n")[0],
            settings=plan_of(plugin, self.remedies[name]).settings,
            seed=derive_seed(self.run.seed, "training", index) % 2**31,
            schedule=dataclasses.asdict(start.schedule),
            earlier=[*before.earlier, before.remedy] if before else [],
        )
        if start.schedule.select == "worst-group" and start.val is not None:
            record.group_labels = sorted(attributes_of(start.val))

        def starting(other: Classifier) -> tuple[Classifier, Context]:
            # What the user chose for one network need not suit another.
            settings = dataclasses.replace(
                self.plan.train, head=None, layers=None, learning_rate=None
            )
            own = start_from(other, self.splits, settings, self.run)
            names = ("train", "val", "labelled", "schedule", "knows_task", "from_scratch")
            return own.model, dataclasses.replace(context, **{n: getattr(own, n) for n in names})

        context = Context(
            train=start.train,
            val=start.val,
            schedule=start.schedule,
            allowed=self.allowed,
            run=self.run,
            record=record,
            trained_control=lambda: self.trained(CONTROL, index),
            search=self._search,
            starting=starting,
            probes={**self.plan.every_probe, **self.plan.borrowed},
            shared=self._shared,
            digests=digests_of(self.splits.sets),
            knows_task=start.knows_task,
            from_scratch=start.from_scratch,
            fresh_rate=fresh_rate(self.plan.train),
            may_deepen=start.schedule.layers == "head" and self.plan.train.layers is None,
            domain=self.domain,
            unlabelled=self.splits.unlabelled,
            labelled=start.labelled,
        )
        return context

    def _search(self, model: Classifier, labels: bool, first: bool) -> Findings:
        """Searches a model for a remedy's own use, on images that are never the test images."""
        findings = self.searcher(model, self.plan.search_request(labels, first), first)
        if first and not self.found:
            self.found = findings.used
        return findings

    def audit(self, model: Classifier, data: ImageSet, folder: Path) -> AuditRecord:
        return self.examine(model, data, self.plan.out and self.plan.out / "audits" / folder).record

    def examine(self, model: Classifier, data: ImageSet, out: Path | None) -> Examination:
        request = self.plan.request_for(self.plan.probes, out)
        if data is self.val:  # which may be too small for a probe that the test images allow
            request.asked, request.heat_maps = set(), False
        with self.run.world.agreeing():
            done = examine(model, data, request, self.run, self._earlier.get(id(data), ()))
        self._earlier.setdefault(id(data), done.shortcuts)
        return done


def failure_of(error: Exception, plan: MitigationPlan) -> str:
    """Puts a remedy's error into words. A full disk is no remedy's fault, and stops the run."""
    if isinstance(error, OSError):
        raise InputError(
            f"{error.filename or plan.out} cannot be written: {error.strerror}. Make room or "
            "choose another --out; finished work stays in the cache."
        ) from error
    return printable(str(error) if isinstance(error, TrainingError | InputError) else brief(error))


def announce(
    trainer: Trainer,
    images: Sequence[str],
    remedies: Sequence[str],
    warnings: Sequence[str],
    expected: Sequence[str] = (),
) -> None:
    """Prints what is about to be trained, and on what."""
    run, start, schedule = trainer.run, trainer.start, trainer.start.schedule
    batch = min(schedule.batch_size, len(start.train))
    lines = {
        "Model": [
            f"{start.model.source}, {counted(start.model.outputs, 'output')}",
            *start.model.notes,
            *start.notes,
        ],
        "Input": [start.model.spec.describe()],
        "Images": images,
        "Training": [
            f"{LAYERS[schedule.layers]}, {counted(schedule.steps, 'step')} of {batch}, "
            f"{schedule.optimiser} at {schedule.learning_rate:g}, on {run.device}; "
            f"{counted(trainer.plan.train.seeds, 'seed')}",
            *(["Each class is drawn equally often."] if schedule.balance else []),
        ],
        "Remedies": [", ".join(remedies)],
        "Expected": expected,
    }
    for title, texts in lines.items():
        for number, text in enumerate(texts):
            run.progress.say(f"{'' if number else title:<11}{text}")
    for warning in warnings:
        run.progress.warn(warning)

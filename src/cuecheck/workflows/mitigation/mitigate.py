"""From a model and its data to remedied models, their audits, and the comparison."""

import dataclasses
import os
import shutil
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cuecheck.core.errors import InputError, UnmetNeedError, brief
from cuecheck.core.files import printable
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.text import FILES, counted
from cuecheck.data.groups import attributes_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.evidence.masks import masks_fingerprint
from cuecheck.learned.style.styles import digests_of
from cuecheck.models.classifier import Classifier
from cuecheck.models.saved import save_model
from cuecheck.results.record import AuditRecord, TrainingRecord
from cuecheck.runtime.run import Run
from cuecheck.runtime.tuning import weights_fingerprint
from cuecheck.training.context import Context
from cuecheck.training.fit import TrainingError
from cuecheck.workflows import discovery
from cuecheck.workflows.audit import as_classifier, check_audit, run_audit
from cuecheck.workflows.compare import Comparison, Entry, compare_entries, save_comparison
from cuecheck.workflows.mitigation import splits as splitting
from cuecheck.workflows.mitigation.plan import CONTROL, Plan
from cuecheck.workflows.mitigation.splits import Source, Splits
from cuecheck.workflows.mitigation.start import class_balance, start_from
from cuecheck.workflows.saved import REPORT_FILE

_SEARCHED_WITHOUT_VALIDATION = 1000


def mitigate(
    model: Classifier | str | os.PathLike[str],
    train: Source,
    *,
    test: Source | None = None,
    val: Source | None = None,
    remedies: Sequence[str] | None = None,
    probes: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    allow: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    no_images: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Comparison:
    """Train the control and each remedy from `model`, audit them alike, and compare them.

    `remedies` defaults to `auto`. `settings` are those of `--set`, as in `{"train.epochs": 5}`.
    `out` gets `comparison.json`, `report.html`, `models/NAME` and `audits/NAME`. `model` is left as
    it is. Bad input raises `InputError` before any training; a remedy that fails is recorded.
    """
    lists = (
        [given] if isinstance(given, str) else list(given or ())
        for given in (remedies, probes, allow)
    )
    names, probe_names, allowed = lists
    folder = None if out is None else Path(out).expanduser()
    plan = Plan(names, probe_names, settings or {}, allowed, folder, overwrite, no_images)
    run = Run(
        seed=seed,
        device=device,
        precision=precision,
        batch_size=batch_size,
        quiet=quiet,
        skip_unreadable=skip_unreadable,
    )
    splits = splitting.find_splits(train, test, val)
    return run_mitigation(as_classifier(model), splits, plan, run)


@torch.inference_mode(False)
def run_mitigation(model: Classifier, splits: Splits, plan: Plan, run: Run) -> Comparison:
    work = _Mitigation(model, splitting.checked(splits, run), plan, run)
    names = work.checked_remedies()
    plan.claim(work.inputs(), model.files)
    work.announce(names)
    entries = {name: work.entry(name) for name in names}
    comparison = compare_entries(entries, CONTROL, work.warnings)
    if plan.out:
        save_comparison(comparison, plan.out)
    return comparison


class _Mitigation:
    def __init__(self, model: Classifier, splits: Splits, plan: Plan, run: Run) -> None:
        self.splits, self.plan, self.run, self.given = splits, plan, run, model
        self.start = start_from(model, splits, plan.train, run)
        self.warnings = [w.partition(FILES)[0] if plan.no_images else w for w in splits.warnings]
        self.test, self.val = self._held_out(splits.test), splits.val and self._held_out(splits.val)
        self.allowed = frozenset(plan.request.allowed(self.test))
        self._shared: dict[Hashable, Any] = {}
        self._controls: dict[int, Classifier] = {}

    def _held_out(self, data: ImageSet) -> ImageSet:
        known = data.with_table(data.table)
        known.trained_on = self.splits.train
        return known

    def checked_remedies(self) -> list[str]:
        """Everything that can be refused is refused here, before anything trains."""
        model, names = self.start.model, []
        check_audit(model, self.test, self.plan.request, self.run)
        for name, remedy in self.plan.built.items():
            try:
                if remedy.needs - self.start.offers:
                    raise UnmetNeedError(
                        f"It needs a model that ends in an nn.Linear, and {model.source} does not."
                    )
                remedy.check(model, self._context(name, 0), self.run)
                names.append(name)
            except InputError as error:
                if name in self.plan.asked:
                    raise InputError(f"The {name} remedy cannot run. {error}") from error
                self.warnings.append(f"Left out {name}. {error}")
        return names

    def inputs(self) -> dict[str, object]:
        def identity(data: ImageSet | None) -> str | None:
            if data is None:
                return None
            attributes = [data.table[c] for c in data.table if c.startswith(ATTRIBUTE)]
            return fingerprint(data, attributes, masks_fingerprint(data))

        spec = dataclasses.asdict(self.start.model.spec)
        return {
            "weights or preprocessing": fingerprint(
                weights_fingerprint(self.given), spec, self.start.model.class_names
            ),
            "seed or precision": [self.run.seed, self.run.precision],
            "images": [identity(data) for data in (self.splits.train, self.val, self.test)],
        }

    def announce(self, names: Sequence[str]) -> None:
        say, start, schedule = self.run.progress.say, self.start, self.start.schedule
        sizes = (
            f"{len(start.train):,} to train on, {len(self.val or ()):,} to choose by, "
            f"{len(self.test):,} to test on"
        )
        layers = "all layers" if schedule.layers == "all" else "the head"
        lines = {
            "Model": [
                f"{start.model.source}, {counted(start.model.outputs, 'output')}",
                *start.model.notes,
                *start.notes,
            ],
            "Input": [start.model.spec.describe()],
            "Images": [sizes, *self.splits.notes],
            "Training": [
                f"{layers}, "
                f"{counted(schedule.steps, 'step')} of "
                f"{schedule.batch_size}, {schedule.optimiser} at {schedule.learning_rate:g}, on "
                f"{self.run.device}; "
                f"{counted(self.plan.train.seeds, 'seed')}",
                *class_balance(start),
            ],
            "Remedies": [", ".join(names)],
        }
        for title, texts in lines.items():
            for number, text in enumerate(texts):
                say(f"{'' if number else title:<11}{text}")
        for warning in (*self.splits.warnings, *self.warnings[len(self.splits.warnings) :]):
            self.run.progress.warn(warning)

    def entry(self, name: str) -> Entry:
        tests, validations = [], []
        if self.plan.out and self.plan.overwrite:
            for kind in ("models", "audits"):
                shutil.rmtree(self.plan.out / kind / name, ignore_errors=True)
        for index in range(self.plan.train.seeds):
            title = name + (f", seed {index + 1}" if self.plan.train.seeds > 1 else "")
            try:
                with self.run.progress.within(f"Training {title}"):
                    model = self._trained(name, index)
                folder = Path(name, *[f"seed-{index}"] * bool(index))
                if self.plan.out and (
                    warning := save_model(model, self.plan.out / "models" / folder)
                ):
                    self.run.progress.warn(warning)
                with self.run.progress.within(f"Auditing {title}"):
                    tests.append(self._audit(model, self.test, folder))
                    if self.val is not None:
                        validations.append(self._audit(model, self.val, folder / "validation"))
            except OSError as error:
                raise InputError(
                    f"{error.filename or self.plan.out} cannot be written: {error.strerror}. Make "
                    "room or choose another --out; finished work stays in the cache."
                ) from error
            except Exception as error:  # one remedy's failure must not cost the others theirs
                reason = printable(
                    str(error) if isinstance(error, TrainingError | InputError) else brief(error)
                )
                if name == CONTROL:
                    raise InputError(
                        f"The control failed, so nothing can be compared. {reason}"
                    ) from error
                self.run.progress.warn(f"{name} failed. {reason}")
                return Entry(failure=reason)
        return Entry(
            tests, validations, link=f"audits/{name}/{REPORT_FILE}" if self.plan.out else None
        )

    def _trained(self, name: str, index: int) -> Classifier:
        if name == CONTROL and index in self._controls:
            return self._controls[index]
        context, start = self._context(name, index), self.start.model
        model = self.plan.built[name].apply(start, context, self.run).variant()
        model.remedied, model.untrained = context.record, False
        model.source, model.notes = f"{start.source} + {name}", tuple(self.start.notes)
        if name == CONTROL:
            self._controls[index] = model
        return model

    def _context(self, name: str, index: int) -> Context:
        plugin, start, before = self.plan.plugins[name], self.start, self.given.remedied
        record = TrainingRecord(
            remedy=name,
            description=discovery.description(plugin).split("\n\n")[0],
            settings=discovery.plan_of(plugin, self.plan.built[name]).settings,
            seed=derive_seed(self.run.seed, "training", index) % 2**31,
            schedule=dataclasses.asdict(start.schedule),
            earlier=[*before.earlier, before.remedy] if before else [],
        )
        if start.schedule.select == "worst-group" and start.val is not None:
            record.group_labels = sorted(attributes_of(start.val))
        return Context(
            train=start.train,
            val=start.val,
            schedule=start.schedule,
            allowed=self.allowed,
            run=self.run,
            record=record,
            trained_control=lambda: self._trained(CONTROL, index),
            audit=self._search,
            probes={**self.plan.every_probe, **self.plan.borrowed},
            shared=self._shared,
            digests=digests_of([self.splits.train, self.val, self.test]),
            knows_task=start.knows_task,
        )

    def _search(self, model: Classifier, labels: bool) -> AuditRecord:
        """A remedy's own audit, which never sees a test image."""
        data = self.val
        if data is None:
            train = self.splits.train
            rows = np.random.default_rng(self.run.seed_for("search")).permutation(len(train))
            data = train.select(np.sort(rows[:_SEARCHED_WITHOUT_VALIDATION]))
        return run_audit(model, data, self.plan.search_request(labels), self.run)

    def _audit(self, model: Classifier, data: ImageSet, folder: Path) -> AuditRecord:
        out = self.plan.out and self.plan.out / "audits" / folder
        request = self.plan.request_for(self.plan.probes, out)
        if data is self.val:  # which may be too small for a probe that the test images allow
            request.asked = set()
        return run_audit(model, data, request, self.run)

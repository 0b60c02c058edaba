"""Leave-one-domain-out evaluation, after DomainBed (Gulrajani and Lopez-Paz, 2021)."""

import dataclasses
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cuecheck.core.errors import InputError, NothingToTreatError, choices, listing
from cuecheck.core.locks import locks_out_folder
from cuecheck.core.text import FILES, counted
from cuecheck.data.domains import Domains
from cuecheck.data.groups import groups_of
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import split_by_unit
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.binding import bind
from cuecheck.report.domains import ORACLE
from cuecheck.results.domains import Chosen, DomainRow, Trial
from cuecheck.results.record import DataRecord
from cuecheck.training.schedule import TRAIN
from cuecheck.workflows.compare import DomainComparison, save_comparison
from cuecheck.workflows.mitigation import splits
from cuecheck.workflows.mitigation.folder import claim
from cuecheck.workflows.mitigation.plan import CONTROL, MitigationPlan
from cuecheck.workflows.mitigation.search import Draw
from cuecheck.workflows.mitigation.splits import Splits
from cuecheck.workflows.mitigation.start import require_trainable, start_from
from cuecheck.workflows.mitigation.trainer import Trainer, announce, failure_of
from cuecheck.workflows.saved import REPORT_FILE

_SMALL_PART = 0.2

_LONGEST_FOLDER = 60


@dataclass(frozen=True)
class Fold:
    """The images for one held-out domain.

    `splits` has the training domains' 80% and 20%, and the held-out domain's 80%.
    """

    splits: Splits
    oracle: ImageSet  # the held-out domain's 20%


def held_out(domains: Domains, named: Sequence[str]) -> dict[int, str]:
    """The domains that are named, or else all, by code."""
    known = domains.names
    for name in named:
        if name not in known.values():
            raise InputError(
                f"domains.hold_out names '{name}', which is no domain of {domains.images.source}. "
                f"{choices(name, known.values())}"
            )
    return {code: name for code, name in known.items() if name in named or not named}


def small_parts(domains: Domains, seed: int) -> np.ndarray:
    """Marks the rows in their domain's 20%. A unit is on one side, even across domains."""
    images, labels = domains.images, domains.images.table["label"]
    groups = groups_of(images, [domains.attribute])
    quotas = dict(enumerate(np.rint(_SMALL_PART * np.bincount(groups)).astype(int).tolist()))
    rows, _ = split_by_unit(images.table.with_columns(label=groups), quotas, seed)
    small = np.isin(np.arange(len(images)), rows)
    for code, name in domains.names.items():
        own = domains.codes == code
        if not (own & small).any() or len(np.setdiff1d(labels, labels[own & ~small])):
            units = len(np.unique(images.table["unit"][own]))
            raise InputError(
                f"The domain '{name}' of {images.source} is too small to split 80/20 by unit "
                f"(images: {own.sum():,}, units: {units:,}). Give it about five units of each "
                "class, or remove it."
            )
    return small


def leaking(domains: Domains, code: int) -> np.ndarray:
    """Marks the rows of other domains that share a unit or a file's content with this one."""
    table, own = domains.images.table, domains.codes == code
    shared = [np.isin(table[column], table[column][own]) for column in ("unit", "digest")]
    return np.asarray(np.any(shared, 0) & ~own)


def fold_without(domains: Domains, code: int, small: np.ndarray) -> Fold:
    images, names, own = domains.images, domains.names, domains.codes == code
    usable, labels = ~own & ~leaking(domains, code), images.table["label"]
    for other in sorted(names.keys() - {code}):
        left = usable & (domains.codes == other)
        lacking = np.setdiff1d(labels, labels[left & ~small])
        if len(lacking) or not (left & small).any():
            what = listing(images.class_names[label] for label in lacking)
            raise InputError(
                f"Without the units and images that it shares with '{names[code]}', the domain "
                f"'{names[other]}' of {images.source} has "
                f"{f'no image of {what} to train on' if what else 'none left to choose by'}. Give "
                "the domains units of their own, or name others in domains.hold_out."
            )
    parts = (usable & ~small, usable & small, own & ~small, own & small)
    train, val, test, oracle = map(images.select, parts)
    return Fold(Splits(train, val, test), oracle)


def refuse_other_splits(test: object, val: object, unlabelled: object, labelled: object) -> None:
    others = {"--test": test, "--val": val, "--unlabelled": unlabelled, "--labelled": labelled}
    for flag, given in others.items():
        if given is not None:
            raise InputError(
                f"{flag} has no meaning with --leave-one-domain-out, which splits each domain "
                "itself. Put all the images in one DATA, and name the test domains with "
                "--set domains.hold_out=NAME."
            )


@torch.inference_mode(False)
@locks_out_folder("plan")
def run_domains(
    model: Classifier, domains: Domains, plan: MitigationPlan, run: Run
) -> DomainComparison:
    require_trainable(model)
    domains.check()  # before every file is read, and again without any that were skipped
    images, warnings = splits.readable(domains.images, "", run)
    domains = Domains(images, domains.attribute)
    domains.check()
    work = _Evaluation(model, domains, plan, run, warnings)
    first = work.check()
    claim(plan, first.inputs([images]), model.files, [images.source])
    work.announce(first)
    for code, index in itertools.product(work.held_out, range(plan.train.seeds)):
        work.evaluate(code, index)
    record = work.record()
    if plan.out:
        save_comparison(record, plan.out)
    return record


@dataclass
class _BestTrial:
    """One remedy's trials. Only the best model so far is held."""

    trials: list[Trial] = field(default_factory=list)
    best: tuple[int, Classifier] | None = None

    def enter(self, settings: dict[str, Any], score: float, model: Classifier) -> None:
        if self.best is None or score > (self.trials[self.best[0]].score or 0):
            self.best = len(self.trials), model
        self.trials.append(Trial(settings=settings, score=score))


class _Evaluation:
    def __init__(
        self,
        model: Classifier,
        domains: Domains,
        plan: MitigationPlan,
        run: Run,
        warnings: list[str],
    ) -> None:
        self.model, self.domains, self.plan, self.run = model, domains, plan, run
        self.warnings, self.names = warnings, list(plan.built)
        self.oracle = plan.domains.select == "oracle"
        self.held_out = held_out(domains, plan.domains.hold_out)
        seeds = range(plan.train.seeds)
        self._small = [small_parts(domains, run.seed_for("domains", n)) for n in seeds]
        self._folders = _folder_names(domains.names)
        self._chosen: dict[str, dict[str, list[Chosen]]] = {name: {} for name in self.names}
        self._failures: dict[str, str] = {}

    def _fold(self, code: int, index: int) -> Fold:
        return fold_without(self.domains, code, self._small[index])

    def _draws(self, index: int) -> Iterator[Draw]:
        search, seed = self.plan.search, self.run.seed_for("trials", index)
        return (search.draw(seed, trial) for trial in range(search.trials))

    def _trainer(
        self, fold: Fold, draw: Draw, shared: dict[Hashable, Any] | None = None
    ) -> Trainer:
        """Makes a trainer for one fold, seed and trial, so no control or teacher outlives them."""
        start = start_from(self.model, fold.splits, draw.built[TRAIN.name], self.run)
        return Trainer(
            self.model,
            dataclasses.replace(start, schedule=draw.scaled(start.schedule)),
            fold.splits,
            self.plan,
            self.run,
            remedies=draw.built,
            domain=self.domains.attribute,
            shared=shared,
        )

    def check(self) -> Trainer:
        """Checks every split, fold and trial before anything trains. Returns the first trainer."""
        seeds = range(self.plan.train.seeds)
        first: Trainer | None = None
        for code, name in self.held_out.items():
            fold, *_ = (self._fold(code, index) for index in seeds)
            if count := int(leaking(self.domains, code).sum()):
                self.warnings.append(
                    f"While '{name}' is held out, so are the other domains' images that share a "
                    f"unit with it or are copies of its own: {count:,}."
                )
            draws = [draw for index in seeds for draw in self._draws(index)]
            shared: dict[Hashable, Any] = {}
            for number, draw in enumerate(draws[:1] if first else draws):
                trainer = self._trainer(fold, draw, shared)
                if self.plan.audited and not number:
                    trainer.check_audit()
                self.names = trainer.runnable(self.names, self.warnings)
                first = first or trainer
        assert first is not None  # there is always a fold
        settings = (getattr(remedy, "teacher", None) for remedy in self.plan.built.values())
        if first.start.knows_task or any(settings):
            self.warnings.append(
                "A domain is unseen only if the starting model and any teacher never trained on "
                "it before. Cuecheck cannot check that."
            )
        return first

    def _sizes(self) -> dict[str, int]:
        return {n: int((self.domains.codes == c).sum()) for c, n in self.domains.names.items()}

    def announce(self, first: Trainer) -> None:
        plan, sizes = self.plan, self._sizes().items()
        models = len(self.held_out) * plan.train.seeds * plan.search.trials * len(self.names)
        images = [
            ", ".join(f"{count:,} in {name}" for name, count in sizes),
            *self.domains.images.notes,
            f"Holding out {', '.join(self.held_out.values())}; "
            f"{counted(plan.search.trials, 'trial')}; {counted(models, 'model')} to train.",
        ]
        warnings = [*self.warnings, *[ORACLE] * self.oracle]
        announce(first, images, self.names, warnings)

    def evaluate(self, code: int, index: int) -> None:
        """Runs every remedy's trials for one held-out domain and seed, and tests the best."""
        fold, domain, plan = self._fold(code, index), self.held_out[code], self.plan
        where = f"without {domain}" + f", seed {index + 1}" * (plan.train.seeds > 1)
        by_remedy = {name: _BestTrial() for name in self.names if name not in self._failures}
        for trial, draw in enumerate(self._draws(index)):
            trainer = self._trainer(fold, draw)
            for name, tried in by_remedy.items():
                title = f"{name} {where}" + f", trial {trial}" * (plan.search.trials > 1)
                settings = plan.search.values(name, draw, trainer.start.schedule)
                try:
                    with self.run.progress.within(f"Training {title}"):
                        model = self._trained(trainer, name, index, title)
                        score = self._accuracy(model, fold.oracle if self.oracle else trainer.val)
                    tried.enter(settings, score, model)
                except Exception as error:  # a search may well draw a rate that diverges
                    tried.trials.append(Trial(settings=settings, failure=failure_of(error, plan)))
        folder = Path(self._folders[code], *[f"seed-{index}"] * bool(index))
        for name, tried in by_remedy.items():
            try:
                chosen = self._kept(tried, trainer, name / folder, f"{name} {where}")
                self._chosen[name].setdefault(domain, []).append(chosen)
            except Exception as error:  # one remedy's failure must not cost the others theirs
                self._failures[name] = trainer.given_up(name, error, f"Holding out {domain}: ")

    def _trained(self, trainer: Trainer, name: str, index: int, title: str) -> Classifier:
        """A remedy that finds nothing to treat leaves plain training, and is scored as that."""
        try:
            return trainer.trained(name, index)
        except NothingToTreatError as error:
            self.warnings.append(f"{title} treated nothing, and scores as the control. {error}")
            return trainer.trained(CONTROL, index)

    def _kept(self, tried: _BestTrial, trainer: Trainer, folder: Path, title: str) -> Chosen:
        """Saves and tests the best trial's model. Only now is the held-out domain's 80% read."""
        failures = [trial.failure for trial in tried.trials if trial.failure]
        if tried.best is None:
            raise InputError(failures[0])
        if failures:
            self.warnings.append(
                f"{len(failures)} of {len(tried.trials)} trials of {title} failed. {failures[0]}"
            )
            self.run.progress.warn(self.warnings[-1])
        trial, model = tried.best
        if own := bool(model.remedied and model.remedied.remedy == folder.parts[0]):
            trainer.save(model, folder)
        with self.run.progress.within(f"Testing {title}"):
            chosen = Chosen(
                accuracy=self._accuracy(model, trainer.test),
                images=len(trainer.test),
                training_domains_accuracy=self._accuracy(model, trainer.val),
                trial=trial,
                trials=tried.trials,
                training=model.remedied,
                model=f"models/{folder.as_posix()}" if self.plan.out and own else None,
            )
            if self.plan.audited and own:
                audit = trainer.audit(model, trainer.test, folder)
                chosen.failed_probes = {
                    probe: audit.results[probe].reason or "" for probe in audit.failed_probes()
                }
                if self.plan.out:
                    chosen.link = f"audits/{folder.as_posix()}/{REPORT_FILE}"
        return chosen

    def _accuracy(self, model: Classifier, data: ImageSet | None) -> float:
        """Returns the mean accuracy over `data`'s domains, however many images each has."""
        assert data is not None  # a fold always has validation images
        bound = bind(model, data, False)
        right = self.run.predict(bound.model, bound.data)["prediction"] == bound.data.table["label"]
        domains = data.table.codes(ATTRIBUTE + self.domains.attribute)
        return float(np.mean(np.bincount(domains, right) / np.bincount(domains)))

    def record(self) -> DomainComparison:
        plan, images = self.plan, self.domains.images
        return DomainComparison(
            baseline=CONTROL,
            selection=plan.domains.select,
            seeds=plan.train.seeds,
            standard_error_over="seeds" if plan.train.seeds > 1 else None,
            trials=plan.search.trials,
            search=plan.search.described(),
            domains=self._sizes(),
            held_out=list(self.held_out.values()),
            rows={
                name: DomainRow(failure=self._failures[name])
                if name in self._failures
                else DomainRow.of(self._chosen[name], self._chosen[CONTROL])
                for name in self.names
            },
            model=self.model.source,
            data=DataRecord(
                source=images.source,
                fingerprint=images.fingerprint(),
                units=len(np.unique(images.table["unit"])),
                notes=list(images.notes),
            ),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            warnings=[w.partition(FILES)[0] if plan.no_images else w for w in self.warnings],
        )


def _folder_names(names: dict[int, str]) -> dict[int, str]:
    """Makes safe folder names, since a domain may be any text and file systems ignore case."""
    plain = {code: re.sub(r"[^\w-]", "_", name)[:_LONGEST_FOLDER] for code, name in names.items()}
    alike = len({name.casefold() for name in plain.values()}) < len(plain)
    return {code: f"{code}-{name}" if alike else name for code, name in plain.items()}

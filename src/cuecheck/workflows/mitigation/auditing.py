"""Auditing each row of `mitigate`: a fresh search, and the original's cues tested again."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuecheck.core.errors import brief
from cuecheck.core.files import Arrays, printable
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import identity
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.models.classifier import Classifier
from cuecheck.probing import paired
from cuecheck.probing.probe import CLASSES, Found
from cuecheck.report.comparison.retests import TOLERANCE
from cuecheck.report.numbers import Titles, quoted
from cuecheck.results.record import Mitigation, Retest
from cuecheck.workflows import saved
from cuecheck.workflows.audit import Examination
from cuecheck.workflows.mitigation.retest import equaliser_of, retest, roles_of, shift
from cuecheck.workflows.mitigation.sources import to_collect
from cuecheck.workflows.mitigation.trainer import Trainer
from cuecheck.workflows.saved import Audit

_MOST_CUES = 8  # each costs every row a pass over the images
_FEWEST_TESTED = 8  # units
_SURE = 0.995  # about the level at which each of several cues is judged
_PICTURED = 3


@dataclass
class _Cue:
    """A cue to test on every row, and the record of its retest that they all share."""

    found: Found
    ids: Index | None
    record: Retest


class Auditor:
    """Audits and saves the rows. The first model that it is given is taken for the original."""

    def __init__(self, trainer: Trainer, context: Mitigation) -> None:
        self._trainer, self._run, self._context = trainer, trainer.run, context
        self._examined: dict[Hashable, Audit] = {}
        self._original: str | None = None
        self._first: tuple[Examination, Audit] | None = None  # the original's, on the test images
        self._on_test: list[_Cue] = []
        self._on_validation: list[_Cue] | None = None
        self._waiting: list[tuple[Classifier, Sequence[Found], Audit, Path]] = []

    def audit(
        self, name: str, model: Classifier, folder: Path, title: str
    ) -> tuple[Audit, Audit | None]:
        """Returns the model's audits of the test and the validation images.

        The second is complete only after `finish_validation`.
        """
        trainer, first = self._trainer, self._original is None
        self._original = self._original or name
        found, test = self._fresh(name, model, trainer.test, title)
        if first:
            self._on_test = self._cues(found, test, model, None)
        with self._run.progress.within(f"Retesting {title}"):
            self._finish(test, model, self._on_test, folder, pictured=first)
        if trainer.val is None:
            return test, None
        found, validation = self._fresh(name, model, trainer.val, f"{title} on validation images")
        self._waiting.append((model, found, validation, folder / "validation"))
        return test, validation

    def finish_validation(self) -> None:
        """Retests and saves the validation audits so far, on cues that no test image has shown.

        The first call settles them: what a remedy's search has found, or else the original's own.
        """
        while self._waiting:
            model, found, audit, folder = self._waiting.pop(0)
            if self._on_validation is None:
                searched = [one for one in self._trainer.found if one.cause.equaliser]
                among = self._trainer.val if searched else None
                self._on_validation = self._cues(searched or found, audit, model, among)
            with self._run.progress.within(f"Retesting {folder.parts[0]} on validation images"):
                self._finish(audit, model, self._on_validation, folder, pictured=False)

    def judge_sources(self) -> None:
        """Notes in the original's audit which images to collect, if no remedy can mend these."""
        assert self._first is not None
        trainer, (examined, audit) = self._trainer, self._first
        if words := to_collect(examined, trainer.found, trainer.plan.request, self._run):
            assert audit.mitigation is not None
            audit.mitigation.collect = list(words)
            self._save(audit, Path(audit.mitigation.row))

    def _fresh(
        self, name: str, model: Classifier, data: ImageSet, title: str
    ) -> tuple[Sequence[Found], Audit]:
        """Searches the model for shortcuts, unless an identical one has been searched."""
        same = fingerprint(weights_fingerprint(model), model.behaviour().cpu().numpy())
        key, examined = (same, model.spec, data is self._trainer.test), None
        if key not in self._examined:
            with self._run.progress.within(f"Auditing {title}"):
                examined = self._trainer.examine(model, data, None)
            self._examined[key] = examined.record
        audit = self._examined[key].model_copy(deep=True)
        audit.subject.model.source, audit.subject.model.training = model.source, model.remedied
        own = {"row": name, "is_original": name == self._original, "retests": []}
        audit.mitigation = self._context.model_copy(update=own)
        if examined and self._first is None:
            self._first = examined, audit
        return examined.shortcuts if examined else (), audit

    def _cues(
        self, found: Sequence[Found], audit: Audit, original: Classifier, among: ImageSet | None
    ) -> list[_Cue]:
        """Describes the cues that can be drawn. `among` are the images to test them on."""
        cues: list[_Cue] = []
        titles, told = Titles(audit), {one.key: one.sentence for one in audit.shortcuts}
        for one in found:
            if not one.cause.equaliser or len(cues) == _MOST_CUES:
                continue
            equaliser = equaliser_of(one)
            ids = None if among is None else self._showing(one, original, among)
            names = [one.data.class_names[label] for label in one.cause.labels]
            classes = quoted([titles[name] for name in names]) if names else ""
            sentence = one.cause.sentence.replace(CLASSES, classes)
            same = sum(cue.found.key == one.key for cue in cues)
            record = Retest(
                key=f"{one.key}.{same + 1}" if same else one.key,
                fingerprint=fingerprint(identity(equaliser.edit), equaliser.images, ids),
                verdict=one.cause.verdict,
                sentence=sentence or told.get(one.key, f"The model goes by “{one.key}”."),
                change=equaliser.words,
                classes=names,
                with_training_images=among is not None and ids is None,
                table=f"retests/{len(cues)}.npz",
            )
            cues.append(_Cue(one, ids, record))
        return cues

    def _showing(self, found: Found, original: Classifier, among: ImageSet) -> Index | None:
        """The ids of those images, if they are enough to show that the original uses the cue.

        Otherwise not even a whole fix would show on them.
        """
        table = found.data.table  # by content, since two folders' images may share their names
        held = np.isin(table["digest"], among.table["digest"])
        if len(np.unique(table["unit"][held & (roles_of(found).sign != 0)])) < _FEWEST_TESTED:
            return None
        ids: Index = table["id"][held]
        with suppress(Exception), self._run.world.agreeing():  # `_finish` will tell of it
            if (shift(retest(found, original, self._run, ids), _SURE).low or 0) <= TOLERANCE:
                return None
        return ids

    def _finish(
        self, audit: Audit, model: Classifier, cues: Sequence[_Cue], folder: Path, pictured: bool
    ) -> None:
        run = self._run
        assert audit.mitigation is not None
        for number, cue in enumerate(cues):
            try:
                with run.world.agreeing():
                    table = retest(cue.found, model, run, cue.ids)
                    if pictured:
                        cue.record.shown = self._telling(table)
                    record = cue.record.model_copy()
                    if pictured and audit.pictured and record.shown:
                        record.examples = f"retests/{number}-examples.npz"
                        audit.arrays[record.examples] = self._pictures(cue, model)
            except Exception as error:  # the fresh search must not be lost with it
                why = printable(brief(error))
                audit.warnings.append(f"{cue.record.key} could not be tested again ({why}).")
                run.progress.warn(audit.warnings[-1])
                continue
            audit.arrays[record.table] = dict(table)
            audit.mitigation.retests.append(record)
        self._save(audit, folder)

    def _save(self, audit: Audit, folder: Path) -> None:
        with self._run.world.agreeing():
            if out := self._trainer.plan.out:
                saved.save(audit, out / "audits" / folder, overwrite=True)

    def _telling(self, table: Table) -> list[int]:
        """Picks a few rows to show: if there are any, those where the edit misled the original."""
        changed = (table["sign"] != 0) & (table["edited"] != table["clean"])
        misled = changed & (table["clean"] == table["label"])
        rows = np.flatnonzero(misled if misled.any() else changed)
        seed = self._run.seed_for("changed answers")
        return balanced_sample(table, rows, _PICTURED, seed).tolist() if len(rows) else []

    def _pictures(self, cue: _Cue, model: Classifier) -> Arrays:
        equaliser, shown = equaliser_of(cue.found), cue.found.data.select(cue.record.shown)
        batch = equaliser.images.load(paired.rows_of(equaliser.images, shown), model.spec)
        pair = batch, self._run.edited(batch, equaliser.edit)
        return {"images": np.stack([paired.as_bytes(one.images) for one in pair])}

"""The rows of `mitigate`: the original, the control, each remedy, and any that those suggest."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cuecheck.core.errors import InputError, NothingToTreatError
from cuecheck.core.files import printable
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import plugins
from cuecheck.report.comparison.building import Entry
from cuecheck.results.comparison import ORIGINAL
from cuecheck.results.record import AuditRecord
from cuecheck.workflows.mitigation.auditing import Auditor
from cuecheck.workflows.mitigation.expecting import expected_audits
from cuecheck.workflows.mitigation.folder import claim_further, discard
from cuecheck.workflows.mitigation.plan import CONTROL, DEFAULT_REMEDY
from cuecheck.workflows.mitigation.trainer import Trainer
from cuecheck.workflows.saved import REPORT_FILE

_Audited = tuple[AuditRecord, AuditRecord | None]  # on the test and the validation images


class Rows:
    """Trains, saves and audits each row."""

    def __init__(self, trainer: Trainer, auditor: Auditor) -> None:
        self._trainer, self._auditor = trainer, auditor
        self._plan, self._run = trainer.plan, trainer.run
        self._searching = False
        self.entries: dict[str, Entry] = {}
        self.untreated: dict[str, str] = {}  # the remedies that made no model, and why
        self.warnings: list[str] = []

    def make(self, remedies: Sequence[str]) -> None:
        """Makes the original's row if the model knows the task, and then one for each remedy."""
        # The default remedy goes first, since every row is validated on the cues that it finds.
        self._searching = DEFAULT_REMEDY in remedies
        queue = sorted(remedies, key=lambda name: (name != CONTROL, name != DEFAULT_REMEDY))
        if self._trainer.start.knows_task:
            audited = self._audit(ORIGINAL, self._trainer.start.model, Path(ORIGINAL), ORIGINAL)
            self.entries[ORIGINAL] = self._entry(ORIGINAL, [audited])
        for name in queue:  # which grows as remedies suggest others
            queue += [other for other in self._remedy(name) if self._added(other, queue)]
            self._searching &= name != DEFAULT_REMEDY
            self._finish_validation()
        self._auditor.judge_sources()
        order = dict.fromkeys([ORIGINAL, *remedies, *queue])
        self.entries = {name: self.entries[name] for name in order if name in self.entries}

    def _remedy(self, name: str) -> list[str]:
        """Makes the remedy's row, over all the seeds. Returns the remedies that it suggests."""
        trainer, seeds = self._trainer, self._plan.train.seeds
        audited: list[_Audited] = []
        suggested: list[str] = []
        for index in range(seeds):
            title = name + (f", seed {index + 1}" if seeds > 1 else "")
            folder = Path(name, *[f"seed-{index}"] * bool(index))
            try:
                with self._run.progress.within(f"Training {title}"):
                    model = trainer.trained(name, index)
                self._searching &= name != DEFAULT_REMEDY
                trainer.save(model, folder)
                if model.spec != trainer.start.model.spec:
                    time = expected_audits(trainer, model)
                    self._run.progress.say(
                        f"{title} is another network. Its audits add about {time}."
                    )
                audited.append(self._audit(name, model, folder, title))
            except NothingToTreatError as error:
                self._run.world.lead("discarding", partial(discard, self._plan, folder))
                if not audited:
                    self.untreated[name] = printable(str(error))
                    return error.suggests
                self._warn(f"{title} treated nothing, so that seed is left out. {error}")
            except Exception as error:  # one remedy's failure must not cost the others theirs
                self.entries[name] = Entry(failure=trainer.given_up(name, error))
                if self._plan.out and (self._plan.out / "models" / name).exists():
                    self._warn(
                        f"This run has not judged the model in models/{name}, which is kept."
                    )
                return []
            else:
                suggested += model.remedied.suggests if model.remedied else []
        self.entries[name] = self._entry(name, audited)
        return list(dict.fromkeys(suggested))

    def _audit(self, name: str, model: Classifier, folder: Path, title: str) -> _Audited:
        audited = self._auditor.audit(name, model, folder, title)
        self._finish_validation()
        return audited

    def _finish_validation(self) -> None:
        if not self._searching:
            self._auditor.finish_validation()

    def _entry(self, name: str, audited: Sequence[_Audited]) -> Entry:
        return Entry(
            [test for test, _ in audited],
            [validation for _, validation in audited if validation is not None],
            link=f"audits/{name}/{REPORT_FILE}" if self._plan.out else None,
        )

    def _added(self, name: str, queue: Sequence[str]) -> bool:
        """Adds a suggested remedy to the plan, or else warns of why it cannot run."""
        if name in queue or name in self._plan.built:
            return False
        reasons = [f"Left out {name}. There is no such remedy."]
        if name in plugins("remedy"):
            self._plan.add(name)
            if self._trainer.runnable([name], reasons := []):
                try:
                    self._run.world.lead("claiming", partial(claim_further, self._plan, name))
                except InputError as error:
                    reasons.append(f"Left out {name}. {error}")
        for reason in reasons:
            self._warn(reason)
        return not reasons

    def _warn(self, warning: str) -> None:
        self.warnings.append(printable(warning))
        self._run.progress.warn(self.warnings[-1])

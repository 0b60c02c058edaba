"""What a remedy may learn from, and the account that is kept of what it did."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.swap import Bank
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need
from cuecheck.results.record import Stage, TrainingRecord
from cuecheck.training.feeds import Sampling, by_class, by_domain
from cuecheck.training.findings import Findings
from cuecheck.training.fit import Network, fit, fit_auxiliary
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import LAYERS, Schedule

Made = TypeVar("Made")

_MOST_UNLABELLED = 2000

Digests = Mapping[str, NDArray[Any]]  # of the task's own images, by where they are from


class Search(Protocol):
    def __call__(self, model: Classifier, labels: bool, first: bool) -> Findings:
        """Looks for shortcuts in training and validation images. `labels` lets it read attributes.

        The `first` search is of the model that is to be fixed, and later ones are of candidates.
        """


@dataclass(frozen=True)
class Context:
    """What a remedy may learn from, which is never the test set. Labels are model outputs."""

    train: ImageSet
    val: ImageSet | None
    schedule: Schedule
    allowed: frozenset[str]  # cues to leave alone
    run: Run
    record: TrainingRecord  # filled in as the remedy goes; its seed is the training seed
    trained_control: Callable[[], Classifier]  # plain training, with this seed and budget
    search: Search
    probes: Mapping[str, Any]  # each probe with the user's settings, whether or not it runs
    shared: dict[Hashable, Any] = field(default_factory=dict)  # between remedies and seeds
    digests: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # of every split's files
    knows_task: bool = False  # the starting model is trained, and keeps its own head
    from_scratch: bool = False  # its weights are random
    may_deepen: bool = False  # only the head is trained, and the user did not ask for that
    fresh_rate: float | None = None  # the learning rate for a head that is fitted afresh
    domain: str | None = None  # the attribute from whose values each step draws equally
    # Another model made ready for these images, with the context that trains it.
    starting: Callable[[Classifier], tuple[Classifier, Context]] | None = None
    unlabelled: ImageSet | None = None  # from production; its labels are all 0, and mean nothing
    labelled: ImageSet | None = None  # from production; `train` already ends with copies of these

    def control(self) -> Classifier:
        """The plainly trained model, whose training then counts among this remedy's stages."""
        model = self.trained_control()
        stages = model.remedied.stages if model.remedied else []
        self.record.stages += [
            s.model_copy(update={"name": "control", "extra": True}) for s in stages
        ]
        return model

    def production_sample(self) -> ImageSet | None:
        """As many unlabelled images as are worth a helper model's time. Their order is random."""
        images = self.unlabelled
        return images and images.select(np.arange(min(len(images), _MOST_UNLABELLED)))

    def of_probe(self, probe: str, setting: str) -> Any:
        """Read a probe's setting, so that a stamp or a font is named once for both."""
        return getattr(self.probes[probe], setting)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Return `make()`, which is called once for each `key` across remedies and seeds."""
        if key not in self.shared:
            self.shared[key] = make()
        made: Made = self.shared[key]
        return made

    def bank(self, model: Classifier) -> Bank:
        """A sample of the training images, to draw donors from."""
        train, seed = self.train, self.run.seed_for("bank")
        return self.once(("bank", train.fingerprint()), lambda: Bank(train, model.spec, seed))

    def reusing(self, key: Hashable, train: Callable[[], Made]) -> Made:
        """Do training that several remedies build on once, and put it in each one's record."""
        record = self.record
        stages, notes = len(record.stages), len(record.notes)

        def made() -> tuple[Made, TrainingRecord]:
            result = train()
            added = {"stages": record.stages[stages:], "notes": record.notes[notes:]}
            return result, record.model_copy(update=added)

        whose = key, record.seed, self.schedule, self.train.fingerprint()
        result, first = self.once(whose, made)
        record.stages[stages:] = [stage.model_copy() for stage in first.stages]
        record.notes[notes:], record.selected_step = first.notes, first.selected_step
        return result

    def uses_labels(self, attributes: Iterable[str]) -> None:
        self.record.group_labels = sorted({*self.record.group_labels, *attributes})

    def fit(
        self,
        model: Classifier,
        objective: Objective,
        *,
        train: ImageSet | None = None,
        sampling: Sampling | None = None,
        stage: str | None = None,
        seed: int | None = None,
        **changes: Any,
    ) -> Classifier:
        """Train a copy on the shared budget, or as an extra `stage`, with schedule `changes`."""
        record, schedule = self.record, replace(self.schedule, **changes)
        train = self.train if train is None else train
        if schedule.balance:
            sampling = by_class(train, sampling)
        if self.domain:
            sampling = by_domain(train, self.domain, sampling)
        fitted = fit(
            model,
            objective,
            train,
            schedule,
            self.run,
            val=self.val,
            sampling=sampling,
            seed=record.seed if seed is None else seed,
            key=(record.remedy, record.settings, type(objective).__qualname__),
            title=f"Training {record.remedy}" + (f", {stage}" if stage else ""),
        )
        record.stages.append(
            Stage(
                name=stage or "training",
                steps=schedule.steps,
                layers=schedule.layers,
                seconds=round(fitted.seconds, 3),
                extra=stage is not None,
            )
        )
        record.selected_step = fitted.step
        record.notes += fitted.notes
        return fitted.model

    def fit_auxiliary(
        self,
        build: Callable[[], Network],
        spec: InputSpec,
        *,
        stage: str,
        steps: int,
        batch_size: int,
        key: object,
    ) -> Network:
        """Train another network as an extra `stage`. `key` names the network's own settings."""
        network, seconds = fit_auxiliary(
            build,
            self.train,
            spec,
            self.run,
            steps=steps,
            batch_size=batch_size,
            seed=self.record.seed,
            key=key,
            title=f"Training {self.record.remedy}, {stage}",
        )
        self.record.stages.append(
            Stage(name=stage, steps=steps, layers="none", seconds=round(seconds, 3), extra=True)
        )
        return network

    def epoch_steps(self, epochs: float) -> int:
        return max(round(epochs * len(self.train) / self.schedule.batch_size), 1)


class Remedy(Protocol):
    """One that runs even a frozen backbone at every step gives its passes an image as `views`."""

    needs: ClassVar[frozenset[Need]]

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        """Raises `InputError` if masks or labels are lacking. It runs before anything trains."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        """Return a new classifier, and leave `model` as it is."""


class Unconditional:
    """A remedy that needs nothing but labelled images."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        return


def digests_of(sets: Iterable[ImageSet | None]) -> Digests:
    found: dict[str, NDArray[Any]] = {}
    for data in filter(None, sets):  # one manifest may hold several splits
        found[data.source] = np.append(found.get(data.source, []), data.table["digest"])
    return found


class WholeNetwork:
    """A remedy that trains all layers, and so refuses a control that trains fewer."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        if (layers := context.schedule.layers) != "all":
            raise UnmetNeedError(
                f"It trains the whole network, but the control would train only {LAYERS[layers]}. "
                "Add --set train.layers=all, which holds for both."
            )

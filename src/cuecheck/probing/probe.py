"""What a probe is: the object that measures a model's use of one cue."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from cuecheck.core.errors import UnmetNeedError
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost


class Probe(Protocol):
    needs: ClassVar[frozenset[Need]]

    def measure(self, model: Classifier, data: ImageSet, run: Run) -> Finding:
        """Measures the model on `data`, whose labels are the model's output indices."""


@dataclass(frozen=True)
class Job:
    """A probe whose inputs have been checked, and that has computed nothing yet."""

    probe: Probe  # with every default settled
    workload: Cost  # about how many images the model will see, and the seconds of any helper model
    measure: Callable[[], Finding]
    inputs: Mapping[str, str] = field(default_factory=dict)  # fingerprints of what else it reads
    notes: Sequence[str] = ()  # what it assumes or leaves out
    conditional: bool = False  # it runs only if another probe flags a class


class Planned(ABC):
    """A probe that checks its inputs and counts its work before anything is computed."""

    needs: ClassVar[frozenset[Need]] = frozenset()
    quick: ClassVar[bool] = True  # whether the default audit runs it

    @abstractmethod
    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        """Raises `UnmetNeedError` if the inputs do not allow it, and `InputError` if wrong."""

    def measure(self, model: Classifier, data: ImageSet, run: Run) -> Finding:
        return self.plan(model, data, run).measure()


def require_two_classes(data: ImageSet, why: str) -> None:
    """Refuses data of one class. `why` completes "DATA has one class, and"."""
    if len(set(data.table["label"].tolist())) < 2:
        raise UnmetNeedError(f"{data.source} has one class, and {why}. Add a class.")


Labels = Callable[[], Sequence[int]]


class FollowUp(Planned):
    """A probe that the default audit runs last, for the classes that certain others flag."""

    follows: ClassVar[tuple[str, ...]]

    @abstractmethod
    def plan_follow_up(self, model: Classifier, data: ImageSet, run: Run, labels: Labels) -> Job:
        """Plans a conditional job, which calls `labels` for its classes once it has begun."""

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
    workload: Cost  # about how many images it will send through the model
    measure: Callable[[], Finding]
    inputs: Mapping[str, str] = field(default_factory=dict)  # fingerprints of what else it reads
    notes: Sequence[str] = ()  # what it assumes or leaves out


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

"""What a probe or a remedy is, and how one makes itself known.

A plug-in is a frozen dataclass. Its fields are its `--set` options, described and bounded by
`Annotated[type, pydantic.Field(...)]`, and its docstring explains it in the report.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, TypeVar, runtime_checkable

from cuecheck.core.need import Need
from cuecheck.data.imageset import ImageSet
from cuecheck.models.classifier import Classifier
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.training.fit import Schedule


class Probe(Protocol):
    needs: ClassVar[frozenset[Need]]

    def measure(self, model: Classifier, data: ImageSet, run: Run) -> Finding:
        """`data`'s labels are the model's output indices."""


@runtime_checkable
class Foreseeing(Protocol):
    """A probe that can check its inputs and count its work before anything is computed."""

    def resolved(self, model: Classifier, data: ImageSet, run: Run) -> Self:
        """A copy with every default settled. Raises `InputError` if it cannot run."""

    def workload(self, model: Classifier, data: ImageSet, run: Run) -> Cost:
        """About how many images a resolved probe will send through the model."""


@dataclass(frozen=True)
class Context:
    """What a remedy may learn from. It never includes the test set."""

    train: ImageSet
    val: ImageSet
    schedule: Schedule
    control: Classifier  # plain training on the same budget
    allowed: frozenset[str]  # cues to leave alone


class Remedy(Protocol):
    needs: ClassVar[frozenset[Need]]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        """A new classifier; `model` stays as it is."""


@dataclass(frozen=True)
class Plugin:
    name: str
    revision: int  # raised whenever the same inputs would give other numbers
    build: type[Any]

    @property
    def kind(self) -> str:
        return "probe" if hasattr(self.build, "measure") else "remedy"


REGISTRY: dict[str, Plugin] = {}

Build = TypeVar("Build", bound=type[Probe] | type[Remedy])


def register(name: str, *, revision: int) -> Callable[[Build], Build]:
    def add(build: Build) -> Build:
        if name in REGISTRY:
            raise ValueError(f"'{name}' is already registered by {REGISTRY[name].build.__module__}")
        REGISTRY[name] = Plugin(name, revision, build)
        return build

    return add

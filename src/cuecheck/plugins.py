"""What a probe, a scan, a remedy or a benchmark is, and how one makes itself known.

A plug-in is a frozen dataclass. Its fields are its `--set` options, described and bounded by
`Annotated[type, pydantic.Field(...)]`, and its docstring explains it in the report.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from cuecheck.core.errors import InputError
from cuecheck.core.need import Need
from cuecheck.data.imageset import ImageSet
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost

if TYPE_CHECKING:  # a scan needs no torch
    from cuecheck.models.classifier import Classifier
    from cuecheck.runtime.run import Run
    from cuecheck.training.context import Context


class Probe(Protocol):
    needs: ClassVar[frozenset[Need]]

    def measure(self, model: Classifier, data: ImageSet, run: Run) -> Finding:
        """`data`'s labels are the model's output indices."""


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


class Remedy(Protocol):
    needs: ClassVar[frozenset[Need]]

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        """Raises `InputError` if masks or labels are lacking. It runs before anything trains."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        """A new classifier; `model` stays as it is."""


@dataclass(frozen=True)
class Plugin:
    name: str
    revision: int  # raised whenever the same inputs would give other numbers
    build: type[Any]

    @property
    def kind(self) -> str:
        if hasattr(self.build, "make"):
            return "benchmark"
        if hasattr(self.build, "examine"):
            return "scan"
        return "probe" if hasattr(self.build, "measure") else "remedy"


REGISTRY: dict[str, Plugin] = {}  # probes and remedies, whose settings one command may mix
BENCHMARKS: dict[str, Plugin] = {}  # one may be named after the probe that reads it
SCANS: dict[str, Plugin] = {}
REGISTRIES = {"probe": REGISTRY, "remedy": REGISTRY, "benchmark": BENCHMARKS, "scan": SCANS}

Build = TypeVar("Build", bound=type[Any])


def register(name: str, *, revision: int) -> Callable[[Build], Build]:
    def add(build: Build) -> Build:
        plugin = Plugin(name, revision, build)
        known = REGISTRIES[plugin.kind]
        if name in known:
            raise InputError(
                f"'{name}' is already registered by {known[name].build.__module__}, so "
                f"{build.__module__} cannot have it too. Rename one, or uninstall its package."
            )
        known[name] = plugin
        return build

    return add

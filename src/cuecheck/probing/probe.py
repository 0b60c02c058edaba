"""What a probe is, and what it hands on about each shortcut for the audit's one answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

import numpy as np
import torch

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit, Together, identity, seeds_from
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.intervals import Estimate

CLASSES = "{classes}"  # stands in a cause's words for its classes, as a person would name them
_UNKNOWN = Estimate()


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
    # In place of `measure`, for a probe that can spare work once it knows what others have found.
    measure_knowing: Callable[[Sequence[Cause]], Finding] | None = None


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


@dataclass(frozen=True)
class Equaliser:
    """An edit, and the images that must get it for a cue to stop predicting the label."""

    edit: Edit
    images: ImageSet  # some of the audited ones, carrying any masks that the edit needs
    words: str = ""  # what is done, to follow "When", such as "the other images are blurred too"

    def applied_to(self, data: ImageSet, spec: InputSpec, run: Run) -> ImageSet:
        """Returns all of `data`, with the equaliser's images edited."""
        row_of = {image: row for row, image in enumerate(self.images.table["id"].tolist())}
        seed = run.seed_for("edit", self.edit.cue)

        def equalise(batch: Batch) -> Batch:
            ids = batch.ids.tolist()
            if not (places := [place for place, image in enumerate(ids) if image in row_of]):
                return batch
            part = self.images.load([row_of[ids[place]] for place in places], spec)
            edited = self.edit(part, seeds_from(part.ids.numpy(), seed)).images
            return batch.with_images(batch.images.index_copy(0, torch.tensor(places), edited))

        edited = np.isin(data.table["id"], self.images.table["id"])
        return data.edited(equalise, fingerprint(identity(self.edit), self.images, seed), edited)


@dataclass(frozen=True)
class Cause:
    """A cue that is in the data and predicts the label. `relies` says that the model uses it."""

    verdict: Literal["relies", "offered"]
    sentence: str = ""  # by default, the probe's own headline
    labels: Sequence[int] = ()  # the classes that it gives away; none if it concerns all
    kind: str | None = None
    evidence: str = ""
    pull: Estimate = _UNKNOWN
    equaliser: Equaliser | None = None
    accuracy_without: Estimate = _UNKNOWN  # for a cue that no edit equalises
    holders: Index | None = None  # the ids of the images that have it, if that can be told
    remover: Edit | None = None  # takes it out of those
    # A narrow cause is tried first as the explanation of a broad one, as a ruler is of a border.
    breadth: int = 4
    # Its edit moves sound models too, so it counts only while the data offers it. A border's does.
    mixed: bool = False
    faint: bool = False  # it is offered too weakly to name, unless it explains another cause
    name: str | None = None  # of its kind, for people
    vague: bool = False  # it says only where the cue lies, as a border or a background does
    specific: bool = False  # it says what lies there, as "rock" does
    scenic: bool = False  # a place may be behind it, as water is behind a blue tint
    allowed: bool = False  # the user accepts it, so it is no shortcut
    retested_by: Equaliser | None = None  # a sharper test of other models than `equaliser` is

    @property
    def redrawing(self) -> Edit | None:
        """Takes the cue out of any image and draws it again, if it has a remover.

        A drawn copy is never quite the real cue, so only this leaves every class with the same.
        """
        if not (self.remover and self.equaliser):
            return None
        return Together((self.remover, self.equaliser.edit), (1.0, 1.0))

    def overlaps(self, other: Cause) -> bool:
        shared = not (self.labels and other.labels) or np.isin(self.labels, other.labels).any()
        return self.kind == other.kind and bool(shared)


@dataclass(frozen=True)
class Found:
    """A cause, with the probe that put it forward and the images that it was found in."""

    probe: str
    cause: Cause
    data: ImageSet  # whose labels are the model's outputs
    spec: InputSpec | None = None  # of that model, if others may take images of another size

    @property
    def key(self) -> str:
        """A name such as `capture.blur.melanoma`, which its shortcut has too."""
        labels = self.cause.labels
        class_name = self.data.class_names[labels[0]] if len(labels) == 1 else None
        return ".".join(filter(None, (self.probe, self.cause.kind, class_name)))


@dataclass(frozen=True)
class CausalFinding(Finding):
    """A finding that names its causes once it is judged.

    Any other finding that flags a cue in the data counts as one cause, with no equaliser.
    """

    causes: Callable[[ProbeResult], Sequence[Cause]] = lambda _: ()

    @classmethod
    def of(cls, finding: Finding, causes: Callable[[ProbeResult], Sequence[Cause]]) -> Finding:
        return cls(**vars(finding), causes=causes)


def flagged(result: ProbeResult, data: ImageSet) -> list[int]:
    """The labels of the classes that rely on the cue."""
    classes = result.classes.items()
    return [data.class_names.index(name) for name, j in classes if j.verdict == "relies"]

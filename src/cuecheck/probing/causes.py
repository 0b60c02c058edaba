"""What a probe hands on about each shortcut that it finds, so that an audit can give one answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit, identity, seeds_from
from cuecheck.engine.run import Run
from cuecheck.results.finding import Finding
from cuecheck.results.record import ProbeResult
from cuecheck.stats.intervals import Estimate

CLASSES = "{classes}"  # stands in a cause's words for its classes, as a person would name them
_UNKNOWN = Estimate()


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

        return data.edited(equalise, fingerprint(identity(self.edit), self.images, seed))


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
    # The probes whose finding for its class it makes specific, as "rock" does a border's.
    specifies: Sequence[str] = ()
    allowed: bool = False  # the user accepts it, so it is no shortcut, and nor is what it explains

    def overlaps(self, other: "Cause") -> bool:
        shared = not (self.labels and other.labels) or np.isin(self.labels, other.labels).any()
        return self.kind == other.kind and bool(shared)


@dataclass(frozen=True)
class CausalFinding(Finding):
    """A finding that names its causes once it is judged.

    Any other finding that flags a cue in the data counts as one cause, with no equaliser.
    """

    causes: Callable[[ProbeResult], Sequence[Cause]] = lambda _: ()

    @classmethod
    def of(cls, finding: Finding, causes: Callable[[ProbeResult], Sequence[Cause]]) -> "Finding":
        return cls(**vars(finding), causes=causes)


def flagged(result: ProbeResult, data: ImageSet) -> list[int]:
    """The labels of the classes that rely on the cue."""
    classes = result.classes.items()
    return [data.class_names.index(name) for name, j in classes if j.verdict == "relies"]

"""Training with several cues redrawn at once, each independently on every image."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor
from torch.nn import functional

from cuecheck.core.need import Need
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.recompose import Recompose
from cuecheck.interventions.redraw import Together
from cuecheck.learned.style.copies import Stylise
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.training.sampling import Sampling
from cuecheck.treatments.cues import Treatment, refuse_allowed, training_images

# After the scene. Marks must be found before other edits disturb them, and overlays go last.
_ORDER = ("artefacts", "frequency", "colour", "overlay", "watermark")


class Edited(Objective):
    """Cross-entropy, with a random share of the images edited."""

    def __init__(self, edit: Intervention, chance: float = 1.0) -> None:
        super().__init__()
        self.edits, self.chance = (edit,), chance

    def forward(self, student: Student, step: Step) -> Tensor:
        edited = step.draws("edited").random(len(step.rows)) < self.chance
        inputs = step.inputs((None, *self.edits), edited.astype(int))
        return functional.cross_entropy(student(inputs), step.labels)


def combined(treatments: Sequence[Treatment]) -> tuple[Intervention, float]:
    """One edit, and the share of images to give it."""
    swaps = [t for t in treatments if isinstance(t.edit, Recompose)]
    others = [t for t in treatments if not isinstance(t.edit, Recompose)]
    others.sort(key=lambda t: _ORDER.index(t.cue) if t.cue in _ORDER else -1)
    if scenes := [t.edit for t in swaps if isinstance(t.edit, Recompose)]:
        first = max(scenes, key=lambda scene: scene.background)
        whole = replace(first, regions=tuple(name for scene in scenes for name in scene.regions))
        others.insert(0, replace(swaps[0], edit=whole))
    others.sort(key=lambda t: not isinstance(t.edit, Stylise))  # it would undo any edit before it
    if len(others) == 1:
        return others[0].edit, others[0].chance
    return Together(tuple(t.edit for t in others), tuple(t.chance for t in others)), 1.0


def fit_redrawn(
    model: Classifier,
    treatments: Sequence[Treatment],
    context: Context,
    sampling: Sampling | None = None,
    stage: str | None = None,
) -> Classifier:
    objective = Edited(*combined(treatments)) if treatments else Objective()
    train = training_images(treatments, context)
    return context.fit(model, objective, train=train, sampling=sampling, stage=stage)


class Redrawing(ABC):
    """A remedy that is plain training on edited images."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    @abstractmethod
    def treatments(self, model: Classifier, context: Context) -> list[Treatment]: ...

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        for treatment in self.treatments(model, context):
            refuse_allowed(treatment.cue, context)
            refuse_allowed(treatment.probe or "", context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_redrawn(model, self.treatments(model, context), context)


class Unconditional:
    """A remedy that needs nothing but labelled images."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        return

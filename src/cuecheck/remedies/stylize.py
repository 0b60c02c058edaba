"""Training on stylised images (Geirhos et al., 2019)."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from cuecheck.core.errors import InputError
from cuecheck.learned.style.copies import Stylise
from cuecheck.learned.style.settings import OutsideStyles
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.matching import AsBefore
from cuecheck.treatments.redrawing import Redrawing

_FEW_IMAGES = 10  # a class; a head that is fitted to fewer labels learns them by heart
_WEAKEST = 0.4  # a frozen network sees little of the object through a style at full strength
_MATCHED_SHARE, _LEAST_PLAIN = 0.95, 0.01
_FASTER = {"head": 10.0, "all": 1.0}  # than the shared rate


@register("stylize", revision=1)
@dataclass(frozen=True)
class Stylize(OutsideStyles, Redrawing):
    """Gives each image a texture from outside the task, so that only its shape tells the class."""

    chance: Annotated[
        float | None,
        Field(
            gt=0,
            le=1,
            description="The share of images stylised: 1 for all, 0.5 to mix. Default: "
            f"{cues.STYLISED_SHARE}, or {_MATCHED_SHARE} for target=model.",
        ),
    ] = None
    target: Annotated[
        Literal["labels", "model"] | None,
        Field(
            description="model: learn the starting model's answers on the plain images. It is the "
            f"default for a trained head with under {_FEW_IMAGES} images a class."
        ),
    ] = None
    restraint: Annotated[
        float, Field(ge=0, description="For target=model: the penalty on changing the head.")
    ] = 0.1

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        if self.target == "model" and not context.knows_task:
            raise InputError(
                f"stylize.target=model needs a model that knows these classes, and {model.source} "
                "is untrained or has a new head. Leave the setting out."
            )
        treatment = cues.texture(model, context, self)
        return [replace(treatment, chance=self.chance or treatment.chance)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        few = len(context.train) < _FEW_IMAGES * model.outputs
        suited = few and context.knows_task and context.schedule.layers == "head"
        if self.target == "labels" or not (self.target or suited):
            return super().apply(model, context, run)
        (treatment,) = self.treatments(model, context)
        assert isinstance(treatment.edit, Stylise)
        share = self.chance or _MATCHED_SHARE
        weight = share / max(1 - share, _LEAST_PLAIN)
        objective = AsBefore(replace(treatment.edit, weakest=_WEAKEST), weight, self.restraint)
        rate = _FASTER[context.schedule.layers] * context.schedule.learning_rate
        context.record.notes.append(f"It matched the starting model, at a rate of {rate:g}.")
        train = cues.training_images([treatment], context)
        return context.fit(model, objective, train=train, learning_rate=rate)

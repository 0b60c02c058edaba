"""Training on stylised images (Geirhos et al., 2019)."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError
from cuecheck.learned.style.copies import Stylise
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Stylising, Treatment
from cuecheck.treatments.matching import AsBefore
from cuecheck.treatments.redrawing import Redrawing

_FEW_IMAGES = 10  # a class; a head that is fitted to fewer labels learns them by heart
_WEAKEST = 0.7  # a frozen network sees little of the object through a style at full strength
_LEAST_PLAIN = 0.01
# A regression on cached features is cheap, and should be solved rather than stopped early.
_HEAD_RATE, _HEAD_BATCH = 0.2, 256  # the rate is a share of the weights' deviation


@register("stylize", revision=1)
@dataclass(frozen=True)
class Stylize(Stylising, Redrawing):
    """Gives each image a texture from outside the task, so that only its shape tells the class."""

    target: Annotated[
        Literal["labels", "model"] | None,
        Field(
            description="model: learn the starting model's answers on the plain images. It is the "
            f"default for a trained head with under {_FEW_IMAGES} images a class."
        ),
    ] = None
    restraint: Annotated[
        float, Field(ge=0, description="For target=model: the penalty on changing the head.")
    ] = 0.3
    gain: Annotated[
        float, Field(gt=0, description="For target=model: how far stylised images' logits spread.")
    ] = 2.0

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        if self.target == "model" and not context.knows_task:
            raise InputError(
                f"stylize.target=model needs a model that knows these classes, and {model.source} "
                "is untrained or has a new head. Leave the setting out."
            )
        return [cues.texture(model, context, self)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        few = len(context.train) < _FEW_IMAGES * len(np.unique(context.train.table["label"]))
        suited = few and context.knows_task and context.schedule.layers == "head"
        if self.target == "labels" or not (self.target or suited):
            return super().apply(model, context, run)
        (treatment,) = self.treatments(model, context)
        assert isinstance(treatment.edit, Stylise)
        weight = self.chance / max(1 - self.chance, _LEAST_PLAIN)
        edit = replace(treatment.edit, weakest=_WEAKEST)
        objective = AsBefore(edit, weight, self.restraint, self.gain)
        rate, batch = context.schedule.learning_rate, context.schedule.batch_size
        solving = context.schedule.layers == "head" and context.schedule.optimiser == "adamw"
        if solving and (path := heads.find_head(model)):
            weights = heads.linear_form(model.module.get_submodule(path)).weight.detach()
            rate, batch = _HEAD_RATE * float(weights.std()), max(batch, _HEAD_BATCH)
        context.record.notes.append(
            f"It matched the starting model, at a rate of {rate:.2g} in batches of up to {batch}."
        )
        train = cues.training_images([treatment], context)
        return context.fit(model, objective, train=train, learning_rate=rate, batch_size=batch)

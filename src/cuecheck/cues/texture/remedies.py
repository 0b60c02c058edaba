"""The remedy `stylize`, and the repair by which `auto` and `lle` use its edit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError
from cuecheck.cues.texture.styles import styles_from
from cuecheck.cues.texture.transfer import OutsideStyles, Stylise, StylisedCopies
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.results.record import AuditRecord
from cuecheck.stats.intervals import Estimate
from cuecheck.training.augmentation import (
    Augmentation,
    AugmentingRemedy,
    SelfDistillation,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.repair import Repair

_EVEN_BIAS = 0.5
_FEW_IMAGES = 10  # a class; a head that is fitted to fewer labels learns them by heart
_WEAKEST = 0.7  # a frozen network sees little of the object through a style at full strength
_LEAST_PLAIN = 0.01
# A regression on cached features is cheap, and should be solved rather than stopped early.
_HEAD_RATE, _HEAD_BATCH = 0.2, 256  # the rate is a share of the weights' deviation


@dataclass(frozen=True)
class Stylising(OutsideStyles):
    """The settings of `stylize` that `lle` and `auto` share."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images stylised: 1 for all, 0.5 to mix.")
    ] = 0.85


def texture(model: Classifier, context: Context, style: Stylising | None = None) -> Augmentation:
    """Makes the edit that stylises training images, by default with the settings of `stylize`."""
    chosen: Stylising = style or context.probes.get("stylize") or Stylising()
    train, spec, run = context.train, model.spec, context.run

    def copies() -> StylisedCopies:
        styles = styles_from(chosen.styles, spec.shape, "training", context.digests, run)
        return StylisedCopies(
            train, spec, chosen.transfer("stylize", train, spec, run), styles, run
        )

    edit = Stylise(context.once(("texture", chosen), copies), context.schedule.copies)
    # It goes first, since it would undo any edit before it.
    return Augmentation("texture", edit, chosen.chance, order=-30, style_method=chosen.method)


@register("stylize", revision=1)
@dataclass(frozen=True)
class Stylize(Stylising, AugmentingRemedy):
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

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        if self.target == "model" and not context.knows_task:
            raise InputError(
                f"stylize.target=model needs a model that knows these classes, and {model.source} "
                "is untrained or has a new head. Leave the setting out."
            )
        return [texture(model, context, self)]

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        few = len(context.train) < _FEW_IMAGES * len(np.unique(context.train.table["label"]))
        suited = few and context.knows_task and context.schedule.layers == "head"
        if self.target == "labels" or not (self.target or suited):
            return super().apply(model, context, run)
        (augmentation,) = self.augmentations(model, context)
        assert isinstance(augmentation.edit, Stylise)
        weight = self.chance / max(1 - self.chance, _LEAST_PLAIN)
        edit = replace(augmentation.edit, weakest=_WEAKEST)
        objective = SelfDistillation(edit, weight, self.restraint, self.gain)
        rate, batch = context.schedule.learning_rate, context.schedule.batch_size
        solving = context.schedule.layers == "head" and context.schedule.optimiser == "adamw"
        if solving and (path := heads.find_head(model)):
            weights = heads.linear_form(model.module.get_submodule(path)).weight.detach()
            rate, batch = _HEAD_RATE * float(weights.std()), max(batch, _HEAD_BATCH)
        context.record.notes.append(
            f"It matched the starting model, at a rate of {rate:.2g} in batches of up to {batch}."
        )
        train = training_images([augmentation], context)
        return context.fit(model, objective, train=train, learning_rate=rate, batch_size=batch)


class TextureRepair(Repair):
    """Acts on validation images that set shape against texture, if there are any."""

    probe = "cue-conflict"
    shares_settings = "stylize", Stylising

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return texture(model, context)

    def targets(self, context: Context) -> list[str]:
        return ["texture"]

    def usual_targets(self, context: Context) -> list[str]:
        return []  # stylising is slow, and costs accuracy

    def is_audited(self, probes: Collection[str], given: Collection[str], labels: bool) -> bool:
        return self.probe not in given  # stimuli that the user names are the test's

    def faults(self, audit: AuditRecord) -> list[str]:
        bias = self._measured(audit, "shape_bias")
        return ["texture"] if bias and (bias.high or 1) < _EVEN_BIAS else []

    def accuracies(self, audit: AuditRecord) -> list[float]:
        return [rate.value or 0.0] if (rate := self._measured(audit, "shape_rate")) else []

    def _measured(self, audit: AuditRecord, measure: str) -> Estimate | None:
        allowed = {"texture", self.probe} & {*audit.plan.allowed}
        return None if allowed else audit.results[self.probe].estimates.get(measure)

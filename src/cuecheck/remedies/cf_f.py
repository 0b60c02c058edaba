"""CF+F (Chang et al., 2021), for any number of classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.need import Need
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.evidence.masks import regions_of
from cuecheck.interventions.base import generators
from cuecheck.interventions.swap import box_around
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments import cues
from cuecheck.treatments.cues import MaskKind

_NOISE = 0.2


@dataclass(frozen=True)
class Factual:
    cue: ClassVar[str] = "background"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        shape = batch.images.shape[1:]
        fills = [
            draw.random((3, 1, 1), np.float32) + _NOISE * draw.standard_normal(shape, np.float32)
            for draw in generators(seeds)
        ]
        fill = torch.from_numpy(np.stack(fills)).to(batch.images).clamp_(0, 1)
        return batch.with_images(torch.where(box_around(batch.masks[OBJECT]), batch.images, fill))


@dataclass(frozen=True)
class Counterfactual:
    cue: ClassVar[str] = "background"
    fill: Sequence[float]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        fill = batch.images.new_tensor(self.fill)[:, None, None]
        return batch.with_images(torch.where(box_around(batch.masks[OBJECT]), fill, batch.images))


def not_the_label(logits: Tensor, labels: Tensor) -> Tensor:
    """−log(1 − p): with two classes, the cross-entropy of the other."""
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return (logits.logsumexp(1) - others.logsumexp(1)).mean()


class ThreeCopies(Objective):
    """An image without a mask has only its plain loss."""

    masked: Tensor

    def __init__(self, fill: Sequence[float], masked: np.ndarray) -> None:
        super().__init__()
        self.edits = Factual(), Counterfactual(fill)
        self.register_buffer("masked", torch.from_numpy(masked), persistent=False)

    def forward(self, student: Student, step: Step) -> Tensor:
        kept, count = self.masked[step.index], len(step.rows)
        logits = student(torch.cat([step.inputs(), *(step.inputs([e])[kept] for e in self.edits)]))
        loss = functional.cross_entropy(logits[:count], step.labels)
        if not kept.any():
            return loss
        (factual, counterfactual), labels = logits[count:].chunk(2), step.labels[kept]
        extra = functional.cross_entropy(factual, labels) + not_the_label(counterfactual, labels)
        return loss + kept.float().mean() * extra


@register("cf-f", revision=1)
@dataclass(frozen=True)
class CounterfactualAndFactual:
    """Adds a copy with all but the object's box replaced by noise, and a copy without that box.

    The first keeps the label, and the second must not be given it.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()

    masks: Annotated[
        MaskKind | None,
        Field(description="Tells object from background. Default: background.masks, else given."),
    ] = None

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        regions = regions_of(context.train)  # which its noise would cover too
        for cue in ("background", *regions, *["region"] * bool(regions)):
            cues.refuse_allowed(cue, context)
        cues.background(model, context, self.masks)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        treatment = replace(cues.background(model, context, self.masks), probe=None)
        train = cues.training_images([treatment], context)
        objective = ThreeCopies(model.spec.mean, cues.has_object(train, model))
        return context.fit(model, objective, train=train)

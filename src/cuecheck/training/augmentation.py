"""Training on edited images, with one cue or several redrawn at random."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import Edit, Together
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import as_logits, find_head, linear_form
from cuecheck.plugins import Need
from cuecheck.training.context import Context
from cuecheck.training.equalising import Paired
from cuecheck.training.feeds import Sampling
from cuecheck.training.objective import Objective, Step, TrainableModel

_FEWEST_TO_REFIT = 10  # images of a class
# A regression on cached features is cheap, and should be solved rather than stopped early.
_HEAD_RATE, _HEAD_BATCH = 0.2, 256  # the rate is a share of the weights' deviation

Chance = Annotated[float, Field(gt=0, le=1, description="The share of images that are edited.")]


@dataclass(frozen=True)
class Augmentation:
    """An edit that redraws one cue at random, and how training is to use it."""

    cue: str  # a probe's name, or a region's
    edit: Edit
    chance: float = 1.0  # the share of images to edit
    probe: str | None = None  # that makes this very edit
    train: ImageSet | None = None  # the training images with their masks, if the edit needs those
    order: int = 0  # among several edits of one image, lowest first
    style_method: str | None = None  # for the model's record, if the edit is a style transfer


@runtime_checkable
class Swap(Edit, Protocol):
    """An edit that takes parts of an image from donors. Swaps touch different pixels."""

    def joined(self, other: Self) -> Self:
        """One edit that makes both swaps."""

    def from_other_classes(self) -> Self:
        """The same swap with no donor from the image's own class, so that it always shows."""


def refuse_allowed(cue: str, context: Context) -> None:
    """Raise if the user has allowed the cue that a remedy would remove."""
    if cue in context.allowed:
        raise InputError(f"It would remove {cue}, which --allow keeps. Drop one of the two.")


def training_images(augmentations: Sequence[Augmentation], context: Context) -> ImageSet:
    """Records the augmentations, and returns the images that they need."""
    record = context.record
    record.edits = sorted({*record.edits, *(augmentation.cue for augmentation in augmentations)})
    record.probe_edits = sorted({*record.probe_edits, *(t.probe for t in augmentations if t.probe)})
    ordered = sorted(augmentations, key=lambda augmentation: augmentation.order)
    record.style_method = next((t.style_method for t in ordered if t.style_method), None)
    return next((t.train for t in ordered if t.train is not None), context.train)


class Edited(Objective):
    """Cross-entropy, with a random share of the images edited."""

    def __init__(self, edit: Edit, chance: float = 1.0) -> None:
        super().__init__()
        self.edits, self.chance = (edit,), chance

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        edited = step.draws("edited").random(len(step.rows)) < self.chance
        inputs = step.inputs((None, *self.edits), edited.astype(int))
        return functional.cross_entropy(student(inputs), step.labels)


def combined(augmentations: Sequence[Augmentation]) -> tuple[Edit, float]:
    """Join augmentations into one edit, and return it with the share of images to give it."""
    swaps = [t for t in augmentations if isinstance(t.edit, Swap)]
    others = [t for t in augmentations if not isinstance(t.edit, Swap)]
    if edits := [t.edit for t in swaps if isinstance(t.edit, Swap)]:
        others.append(replace(swaps[0], edit=reduce(lambda one, other: one.joined(other), edits)))
    others.sort(key=lambda augmentation: augmentation.order)
    if len(others) == 1:
        return others[0].edit, others[0].chance
    return Together(tuple(t.edit for t in others), tuple(t.chance for t in others)), 1.0


def fit_augmented(
    model: Classifier,
    augmentations: Sequence[Augmentation],
    context: Context,
    sampling: Sampling | None = None,
    stage: str | None = None,
) -> Classifier:
    objective = Edited(*combined(augmentations)) if augmentations else Objective()
    train = training_images(augmentations, context)
    return context.fit(model, objective, train=train, sampling=sampling, stage=stage)


def fit_equalised(
    model: Classifier,
    augmentations: Sequence[Augmentation],
    context: Context,
    sampling: Sampling | None = None,
    stage: str | None = None,
    extended: ImageSet | None = None,
) -> Classifier:
    """As `fit_augmented`, with the penalty that ties each image's logits to its edited copy's.

    A head is fitted afresh if every one of its outputs has enough images for that. `extended` is
    the training set followed by other images, which are not edited.
    """
    train, schedule = training_images(augmentations, context), context.schedule
    sizes = np.bincount(train.table["label"], minlength=model.outputs)
    refits = schedule.layers == "head" and bool(sizes.min() >= _FEWEST_TO_REFIT)
    objective = Paired(*combined(augmentations), refits) if augmentations else Objective()
    context.record.afresh |= refits and bool(augmentations)
    objective.edited_rows, train = len(train), extended or train
    rate = context.fresh_rate if refits and context.fresh_rate else schedule.learning_rate
    return context.fit(
        model, objective, train=train, sampling=sampling, stage=stage, learning_rate=rate
    )


class AugmentingRemedy(ABC):
    """A remedy that is plain training on edited images."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    @abstractmethod
    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]: ...

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        for augmentation in self.augmentations(model, context):
            refuse_allowed(augmentation.cue, context)
            refuse_allowed(augmentation.probe or "", context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_augmented(model, self.augmentations(model, context), context)


class EqualisingRemedy(AugmentingRemedy):
    """A remedy that learns from edited images, and ties its answers for the originals to theirs."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_equalised(model, self.augmentations(model, context), context)


class SelfDistillation(Objective):
    """Trains towards the starting model's logits on the plain image, with the edit and without.

    `restraint` is a ridge penalty on the head's change, relative to the variance of its inputs.
    `gain` widens the differences between the logits that edited images are asked for. An edit that
    leaves little evidence would otherwise teach the head mainly to distrust everything.
    """

    def __init__(
        self,
        edit: Edit,
        edited_weight: float = 3.0,
        restraint: float = 0.0,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.edits, self.edited_weight, self.restraint = (edit,), edited_weight, restraint
        self.gain = gain

    def start(self, student: TrainableModel) -> None:
        self.teacher = copy.deepcopy(student).requires_grad_(False)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        plain = step.inputs()
        with torch.no_grad():
            given = self.teacher.eval()(plain)
            wanted = torch.stack([given, given + (self.gain - 1) * (given - given.mean(0))])
        features = student.body(torch.cat([plain, step.inputs(self.edits)]))
        errors = as_logits(student.head(features)).float().unflatten(0, (2, -1)) - wanted
        unedited, edited = errors.var(2, correction=0).mean(1)  # a shift of all logits is free
        loss: Tensor = unedited + self.edited_weight * edited
        if self.restraint and isinstance(student.head, nn.Linear):
            change = student.head.weight - self.teacher.head.get_parameter("weight")
            scale = (1 + self.edited_weight) * features.detach().var(0).mean()
            change = change / 2 if len(change) == 1 else change  # it stands for two, at ±half
            loss = loss + self.restraint * scale * change.square().sum(1).mean()
        return loss


def fit_distilled(
    model: Classifier,
    objective: SelfDistillation,
    context: Context,
    train: ImageSet,
    sampling: Sampling | None = None,
    faster: float = 1.0,
) -> Classifier:
    """Train at `faster` times the shared rate, or a head alone at one that suits its weights."""
    schedule = context.schedule
    rate, batch = faster * schedule.learning_rate, schedule.batch_size
    if schedule.layers == "head" and schedule.optimiser == "adamw" and (path := find_head(model)):
        weights = linear_form(model.module.get_submodule(path)).weight.detach()
        rate, batch = _HEAD_RATE * float(weights.std()), max(batch, _HEAD_BATCH)
    context.record.notes.append(
        f"It matched the starting model, at a rate of {rate:.2g} in batches of up to {batch}."
    )
    return context.fit(
        model, objective, train=train, sampling=sampling, learning_rate=rate, batch_size=batch
    )

"""Equalising: training on images in which a cue no longer predicts the label.

Ordinary augmentation keeps the biased originals, so the cue goes on paying. Here the labels are
learned only from equalised images, and a penalty ties the answers for the originals to theirs.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit, quick_uniform, seeds_from
from cuecheck.training.feeds import FeatureFeed
from cuecheck.training.objective import Objective, Step, TrainableModel

_PENALTY = 1.0
_RIDGE = 30.0  # over the number of images, so that it fades as they grow


@dataclass(frozen=True)
class WhereLacking:
    """Draws a cue on the images that lack it, so that every class has it equally often.

    If a search has seen every training image, those are known. Otherwise each class is edited at
    random, just often enough to have the cue as often as the class that has it most.
    """

    cue: ClassVar[str] = "equalised"
    edit: Edit
    lacking: Index | None  # the ids of training images, if they are known
    chances: NDArray[np.float64]  # by label

    @classmethod
    def of(
        cls, searched: ImageSet, lacking: ImageSet, edit: Edit, train: ImageSet
    ) -> "WhereLacking":
        classes = len(searched.class_names)
        few, sizes = (np.bincount(d.table["label"], minlength=classes) for d in (lacking, searched))
        shares = (sizes - few) / sizes.clip(1)
        chances = ((shares.max() or 1) - shares) / (1 - shares).clip(1e-9)
        # By content, since the images of two folders may share their names and so their ids.
        seen, lacks = (
            np.isin(train.table["digest"], d.table["digest"]) for d in (searched, lacking)
        )
        return cls(edit, train.table["id"][lacks] if seen.all() else None, chances)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        if self.lacking is None:
            chosen = (
                quick_uniform(seeds, 1)[:, 0].numpy() < self.chances[batch.labels.cpu().numpy()]
            )
        else:
            chosen = np.isin(batch.ids.numpy(), self.lacking)
        if not len(rows := np.flatnonzero(chosen)):
            return batch
        images = batch.images.clone()
        images[rows] = self.edit(batch.select(rows), seeds_from(seeds.numpy(), 0)[rows]).images
        return batch.with_images(images)


class Paired(Objective):
    """Cross-entropy on edited images, and a penalty on how far the edit moves their logits.

    With `refits`, a ridge penalty draws the head's weights towards zero. The labels alone would
    leave whatever the head has learned by heart along with the cue.
    """

    def __init__(self, edit: Edit, chance: float = 1.0, refits: bool = False) -> None:
        super().__init__()
        self.edits, self.chance, self.refits = (edit,), chance, refits

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        drawn = step.draws("edited").random(len(step.rows)) < self.chance
        drawn &= step.rows < (self.edited_rows or len(step.feed.data))
        inputs = step.inputs((None, *self.edits), drawn.astype(int)), step.inputs()
        edited, plain = student(torch.cat(inputs)).chunk(2)
        moved = (edited - plain).var(1, correction=0).mean()  # a shift of all logits is free
        loss: Tensor = functional.cross_entropy(edited, step.labels) + _PENALTY * moved
        if self.refits and isinstance(step.feed, FeatureFeed):
            weight = student.head.get_parameter("weight")
            loss = loss + _RIDGE * step.feed.variance / len(step.feed.data) * _size(weight)
        return loss


def _size(weight: Tensor) -> Tensor:
    """The squared norm of what tells the classes apart. One logit stands for two, at ±half."""
    if len(weight) == 1:
        return weight.square().sum() / 2
    return (weight - weight.mean(0)).square().sum()

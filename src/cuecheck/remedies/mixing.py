"""MixUp, CutMix, Cutout and MixStyle."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from cuecheck.core.errors import UnmetNeedError
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.augmentation import Augmentation, AugmentingRemedy
from cuecheck.training.context import Context, Unconditional, WholeNetwork
from cuecheck.training.objective import Objective, Step, TrainableModel


class SoftLabelLoss(Objective):
    """Trains on the blended images and soft labels that `mix(images, labels)` returns."""

    def __init__(self, mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.mix = mix

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        images, shares = self.mix(step.batch.images, step.labels)
        return functional.cross_entropy(student(step.encoded(images)), shares)


@register("mixup", revision=1)
@dataclass(frozen=True)
class MixUp(Unconditional):
    """Blends each image, and its label, with another."""

    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the blend is drawn from.")
    ] = 0.2

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(
            model, SoftLabelLoss(v2.MixUp(alpha=self.alpha, num_classes=model.outputs))
        )


@register("cutmix", revision=1)
@dataclass(frozen=True)
class CutMix(Unconditional):
    """Pastes in a box of another image, and mixes their labels by area."""

    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the area is drawn from.")
    ] = 1.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(
            model, SoftLabelLoss(v2.CutMix(alpha=self.alpha, num_classes=model.outputs))
        )


@register("cutout", revision=1)
@dataclass(frozen=True)
class CutoutRemedy(AugmentingRemedy):
    """Fills a random box with the mean colour."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 0.1

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [Augmentation("occlusion", RandomBox(model.spec.mean), self.chance)]


def restyled(maps: Tensor, partners: Tensor, kept: Tensor) -> Tensor:
    """Mixes each channel's mean and deviation with its partner's, keeping `kept` of its own."""
    features = maps.detach().float()
    mean = features.mean((2, 3), keepdim=True)
    deviation = ((features - mean).square().mean((2, 3), keepdim=True) + 1e-6).sqrt()
    kept = kept.to(mean)[:, None, None, None]
    scale = deviation[partners].lerp(deviation, kept) / deviation
    return torch.addcmul(mean[partners].lerp(mean, kept) - scale * mean, maps, scale).to(maps.dtype)


def early_stages(model: Classifier) -> Sequence[nn.Module]:
    """Picks a ResNet's first two stages after the stem, never the last, which holds the class."""
    return model.stages()[-4:-1][:2]


class MixStyleLoss(Objective):
    def __init__(self, chance: float, alpha: float) -> None:
        super().__init__()
        self.chance, self.alpha = chance, alpha

    def start(self, student: TrainableModel) -> None:
        assert isinstance(student.body, Classifier)
        self.stages = tuple(early_stages(student.body))

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        draws = step.draws("mixstyle")
        with ExitStack() as hooks:  # for this pass alone, so validation and saving never meet them
            for stage in self.stages:
                if draws.random() < self.chance:
                    hooks.enter_context(
                        stage.register_forward_hook(lambda _, __, maps: self._mixed(maps, draws))
                    )
            logits = student(step.inputs())
        return functional.cross_entropy(logits, step.labels)

    def _mixed(self, maps: Tensor, draws: np.random.Generator) -> Tensor:
        partners = torch.from_numpy(draws.permutation(len(maps))).to(maps.device)
        kept = torch.from_numpy(draws.beta(self.alpha, self.alpha, len(maps)))
        return restyled(maps, partners, kept)


@register("mixstyle", revision=1)
@dataclass(frozen=True)
class MixStyle(WholeNetwork):
    """Mixes the means and deviations of early feature maps between the images of a batch."""

    chance: Annotated[float, Field(gt=0, le=1, description="For each stage and batch.")] = 0.5
    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the mix is drawn from.")
    ] = 0.1

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        if not early_stages(model):
            raise UnmetNeedError(
                "It needs layers that give feature maps at two or more resolutions, and "
                f"{model.source} shows none: a plain transformer has one, and a traced network "
                "hides its layers. Use a convolutional nn.Module, or a remedy that edits images, "
                "such as mixup."
            )
        super().check(model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        names = {part: name for name, part in model.module.named_modules()}
        where = " and ".join(names[stage] for stage in early_stages(model))
        context.record.notes.append(f"Styles were mixed after {where}.")
        return context.fit(model, MixStyleLoss(self.chance, self.alpha))


@dataclass(frozen=True)
class RandomBox:
    """Fills a box of 2% to 33% of the image, with an aspect of 0.3 to 3.3."""

    cue: ClassVar[str] = "occlusion"
    fill: Sequence[float]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        area, aspect, down, across = quick_uniform(seeds, 4).T[..., None]
        height, width = batch.images.shape[2:]
        pixels, ratio = (0.02 + 0.31 * area) * height * width, 0.3 * 11**aspect
        inside = []
        for side, length, place in (
            (height, pixels * ratio, down),
            (width, pixels / ratio, across),
        ):
            extent = length.sqrt().clamp(max=side)
            offset = torch.arange(side) + 0.5 - place * (side - extent)
            inside.append((offset >= 0) & (offset < extent))
        box = (inside[0][:, None, :, None] & inside[1][:, None, None, :]).to(batch.images.device)
        fill = batch.images.new_tensor(self.fill)[:, None, None]
        return batch.with_images(torch.where(box, fill, batch.images))

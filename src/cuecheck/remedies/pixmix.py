"""PixMix (Hendrycks et al., 2022), with Julia sets in place of its collection of pictures."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.fractals import fractals
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.augmenting import Severity, in_groups, operation
from cuecheck.treatments.redrawing import Unconditional

_FRACTALS = 256
_LARGEST_SIDE = 128  # larger images get enlarged fractals


def added(images: Tensor, others: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The weighted sum, with pixels from −1 to 1."""
    return (own * (images - 0.5) + other * (others - 0.5) + 0.5).clamp_(0, 1)


def multiplied(images: Tensor, others: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The product of powers, with pixels from 0 to 2."""
    first, second = ((2 * pixels).clamp_min(1e-37).log() for pixels in (images, others))
    return ((own * first + other * second).exp() / 2).clamp_(0, 1)


def mixing_weights(draws: np.random.Generator, count: int, beta: float) -> Tensor:
    """[2, count]: the image's and the other's. Half of the pairs push away from the other."""
    small = draws.beta(1, beta, (2, count))
    away = np.where(draws.random(count) < 0.5, 1, -1)
    return torch.from_numpy(np.stack([1 + away * small[0], -away * small[1]])).float()


def _coins(draws: np.random.Generator, count: int) -> Tensor:
    return torch.from_numpy(draws.random(count) < 0.5)


class PixMixed(Objective):
    def __init__(self, shape: tuple[int, int], rounds: int, beta: float, severity: int) -> None:
        super().__init__()
        self.shape, self.rounds, self.beta = shape, rounds, beta
        self.augment = partial(operation, severity=severity)

    @cached_property
    def _pool(self) -> Tensor:
        height, width = (min(side, _LARGEST_SIDE) for side in self.shape)
        parts = torch.arange(_FRACTALS).split(16)
        return torch.cat([fractals(seeds, (height, width)) for seeds in parts])

    def forward(self, student: Student, step: Step) -> Tensor:
        images = self.mixed(step.batch.images, step.draws("pixmix"))
        return functional.cross_entropy(student(step.encoded(images)), step.labels)

    def mixed(self, images: Tensor, draws: np.random.Generator) -> Tensor:
        mixed, rounds = images.clone(), draws.integers(self.rounds + 1, size=len(images))
        for done in range(rounds.max()):
            rows = torch.from_numpy(np.flatnonzero(rounds > done))
            others, sums = self._others(images[rows], draws), _coins(draws, len(rows))
            weights = mixing_weights(draws, len(rows), self.beta).to(images)[..., None, None, None]
            for mix, chosen in ((added, sums), (multiplied, ~sums)):
                mixed[rows[chosen]] = mix(mixed[rows[chosen]], others[chosen], *weights[:, chosen])
        return mixed

    def _others(self, images: Tensor, draws: np.random.Generator) -> Tensor:
        """For each image, a fractal or an augmented copy of itself."""
        others, own = torch.empty_like(images), _coins(draws, len(images))
        if own.any():
            others[own] = in_groups(self.augment, images[own])
        if not own.all():
            pictures = self._pool[draws.integers(_FRACTALS, size=int((~own).sum()))]
            flips = [axis for axis in (2, 3) if draws.random() < 0.5]
            pictures = pictures[:, draws.permutation(3)].flip(flips).to(images)
            others[~own] = functional.interpolate(pictures, self.shape, mode="bilinear")
        return others


@register("pixmix", revision=1)
@dataclass(frozen=True)
class PixMix(Unconditional):
    """Mixes each image a few times with fractals and with augmented copies of itself."""

    rounds: Annotated[int, Field(ge=1, le=20, description="The most times an image is mixed.")] = 4
    beta: Annotated[float, Field(gt=0, description="Higher keeps more of the image.")] = 3.0
    severity: Severity = 3

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, PixMixed(model.spec.shape, self.rounds, self.beta, self.severity))

"""L∞ attacks. Each is an edit that needs the model, and keeps pixels in [0, 1]."""

import logging
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from cuecheck.data.batch import Batch
from cuecheck.interventions.base import generators
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run

_AUTOATTACK_TARGETS = 9


def as_fraction(value: object) -> object:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        return value


Epsilon = Annotated[
    float,
    Field(gt=0, lt=1, description="The largest change of a pixel, out of 1, such as 8/255."),
    BeforeValidator(as_fraction),
]


def wrongness(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds against the label.

    Its gradient points exactly where cross-entropy's does, but does not round to zero when the
    model is confident.
    """
    own = logits.gather(1, labels[:, None])[:, 0]
    return logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - own


def within(attacked: Tensor, images: Tensor, epsilon: float) -> Tensor:
    return attacked.clamp(images - epsilon, images + epsilon).clamp(0, 1)


def _noise(images: Tensor, seeds: Tensor) -> Tensor:
    """Uniform from −1 to 1."""
    draws = [draw.random(images.shape[1:], dtype=np.float32) for draw in generators(seeds)]
    return 2 * torch.from_numpy(np.stack(draws)).to(images.device) - 1


@dataclass(frozen=True)
class RandomSigns:
    """As large a change as an attack's, in no chosen direction."""

    cue: ClassVar[str] = "attacks"
    epsilon: float

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        signs = _noise(batch.images, seeds).sign()
        return batch.with_images((batch.images + self.epsilon * signs).clamp(0, 1))


@dataclass(frozen=True)
class _Attack:
    cue: ClassVar[str] = "attacks"
    model: Classifier = field(compare=False)  # the cache's key has the model already
    run: Run = field(compare=False)
    epsilon: float

    def _ascent(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient's signs, and which images the model has right."""
        right = torch.zeros_like(labels, dtype=torch.bool)

        def loss(logits: Tensor, rows: slice) -> Tensor:
            right[rows] = logits.argmax(1) == labels[rows]
            return wrongness(logits, labels[rows])

        return self.run.gradient(self.model, images, loss)[1].sign(), right


@dataclass(frozen=True)
class Fgsm(_Attack):
    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        signs, _ = self._ascent(batch.images, batch.labels)
        return batch.with_images((batch.images + self.epsilon * signs).clamp(0, 1))


@dataclass(frozen=True)
class Pgd(_Attack):
    """Steps of ε/4. An image is left alone from the step at which the model gets it wrong."""

    steps: int = 20
    random_start: bool = True

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images
        start = self.epsilon * _noise(images, seeds) if self.random_start else 0
        attacked = (images + start).clamp(0, 1)
        standing = torch.arange(len(images), device=images.device)
        for _ in range(self.steps):
            signs, right = self._ascent(attacked[standing], batch.labels[standing])
            if not len(standing := standing[right]):
                break
            moved = attacked[standing] + self.epsilon / 4 * signs[right]
            attacked[standing] = within(moved, images[standing], self.epsilon)
        return batch.with_images(attacked)


@dataclass(frozen=True)
class RandomSquares(_Attack):
    """A short form of the Square attack (Andriushchenko et al., 2020), which needs no gradient."""

    queries: int = 100

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, draws = batch.images, generators(seeds)
        height, width = images.shape[2:]
        stripes = np.stack([draw.choice([-1.0, 1.0], (3, 1, width)) for draw in draws])
        best = within(
            images + self.epsilon * torch.from_numpy(stripes).to(images), images, self.epsilon
        )
        record = wrongness(self.run.logits(self.model, best), batch.labels)
        for query in range(1, self.queries):
            side = max(round(min(height, width) * 0.7 * 0.2 ** (query / self.queries)), 1)
            change = best - images
            for square, draw in zip(change, draws, strict=True):
                top, left = draw.integers([height - side + 1, width - side + 1]).tolist()
                signs = torch.from_numpy(draw.choice([-1.0, 1.0], (3, 1, 1))).to(images)
                square[:, top : top + side, left : left + side] = self.epsilon * signs
            tried = within(images + change, images, self.epsilon)
            found = wrongness(self.run.logits(self.model, tried), batch.labels)
            best = torch.where((found > record)[:, None, None, None], tried, best)
            record = torch.maximum(found, record)
        return batch.with_images(best)


@dataclass(frozen=True)
class AutoAttack(_Attack):
    """Croce and Hein's standard suite, by pyautoattack. Its draws depend on the batch."""

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        import pyautoattack

        outputs, device = self.model.outputs, batch.images.device
        suite = pyautoattack.AutoAttack(
            lambda images: self.run.traced_logits(self.model, images),
            # Targeted APGD's loss reads the fourth highest logit.
            attacks=["apgd-ce", *(["apgd-t"] if outputs >= 4 else []), "fab-t", "square"],
            version="custom",
            eps=self.epsilon,
            seed=int(seeds[0]) % 2**31,
            device=device,
        )
        suite.apgd.n_restarts = suite.fab.n_restarts = 1
        targets = min(_AUTOATTACK_TARGETS, outputs - 1)
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = targets
        suite.logger.setLevel(logging.ERROR)  # it would repeat its advice for every batch
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            attacked, _ = suite.run_standard_evaluation(
                batch.images.contiguous(), batch.labels, batch_size=len(batch.labels)
            )
        return batch.with_images(attacked.detach())

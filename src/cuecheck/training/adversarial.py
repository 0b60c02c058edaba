"""Attacks on a model in training: PGD (Madry et al., 2018), on all layers or on the head alone."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import evaluating
from cuecheck.plugins import Need
from cuecheck.training.augmentation import refuse_allowed
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, TrainableModel

Norm = Literal["l2", "linf"]

_USUAL_EPSILON = {"l2": 0.1, "linf": 1 / 255}


def perturbed(
    student: TrainableModel, images: Tensor, labels: Tensor, epsilon: float, steps: int
) -> Tensor:
    """Move `images` by at most `epsilon` to where the student, which takes pixels, does worst.

    The student is attacked in eval mode, and is left as it was.
    """
    with evaluating(student):
        return attacked(student, images, labels, epsilon, steps, "linf")


def attacked(
    logits_of: Callable[[Tensor], Tensor],
    images: Tensor,
    labels: Tensor,
    epsilon: float,
    steps: int,
    norm: Norm,
) -> Tensor:
    """Run PGD. An L∞ attack starts at random, by torch's generator, which `fit` seeds each step."""
    images = moved = images.detach()
    if norm == "linf":
        start = 2 * torch.rand(images.shape).to(images) - 1
        moved = within(images + epsilon * start, images, epsilon)
    # The probe's ε/4 from ten steps on. Fewer steps are longer, so as to still cross the ball.
    stride = epsilon * min(max(2.5 / steps, 0.25), 1.25)
    with torch.enable_grad():
        for _ in range(steps):
            moved = moved.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(
                log_odds_against(logits_of(moved), labels).sum(), moved
            )
            moved = moved.detach()
            if norm == "linf":
                moved = within(moved + stride * gradient.sign(), images, epsilon)
            else:
                change = moved + stride * gradient / _length(gradient) - images
                moved = (images + change * (epsilon / _length(change)).clamp_max(1)).clamp(0, 1)
    return moved


def _length(images: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return length.clamp_min(1e-20)


class HeadUnderAttack(Objective):
    """Cross-entropy on attacked images, plus `smoothing` times KL(clean ‖ attacked)."""

    def __init__(self, epsilon: float, steps: int, norm: Norm, smoothing: float) -> None:
        super().__init__()
        self.epsilon, self.steps, self.norm, self.smoothing = epsilon, steps, norm, smoothing

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        images = attacked(
            lambda pixels: student(step.traced(pixels)),
            step.batch.images,
            step.labels,
            self.epsilon,
            self.steps,
            self.norm,
        )
        fooled = student(step.encoded(images)).log_softmax(1)
        loss = functional.nll_loss(fooled, step.labels)
        if not self.smoothing:
            return loss
        clean = student(step.inputs()).log_softmax(1)
        apart = functional.kl_div(fooled, clean, reduction="batchmean", log_target=True)
        return loss + self.smoothing * apart


def as_fraction(value: object) -> object:
    """Read text such as 8/255 as a number, and leave any other value as it is."""
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        return value


@dataclass(frozen=True)
class RobustHead:
    """The settings of every remedy that trains a head under attack."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    norm: Annotated[Norm, Field(description="In which the attack is bounded.")] = "l2"
    epsilon: Annotated[
        Annotated[float, Field(gt=0)] | None,
        Field(description="The attack's size, for pixels of 0 to 1. Default: 0.1; linf: 1/255."),
        BeforeValidator(as_fraction),
    ] = None
    attack_steps: Annotated[int, Field(ge=1, description="Of PGD, for each batch.")] = 2
    robust_rate: Annotated[
        float, Field(gt=0, description="The learning rate of the head under attack.")
    ] = 0.01

    def check_attack(self, context: Context) -> None:
        """Refuse an impossible `epsilon`, or to remove a cue that the user allows."""
        for name, probe in context.probes.items():
            if getattr(probe, "is_attack", False):
                refuse_allowed(name, context)
        if self.norm == "linf" and (self.epsilon or 0) >= 1:
            raise InputError(
                f"An epsilon of {self.epsilon:g} lets every pixel take any value. Pixels run from "
                f"0 to 1, so write {self.epsilon:g}/255."
            )

    def fit_robust_head(
        self,
        model: Classifier,
        context: Context,
        *,
        smoothing: float = 0.0,
        stage: str | None = None,
        steps: int | None = None,
    ) -> Classifier:
        epsilon = self.epsilon or _USUAL_EPSILON[self.norm]
        return context.fit(
            model,
            HeadUnderAttack(epsilon, self.attack_steps, self.norm, smoothing),
            stage=stage,
            steps=steps or context.schedule.steps,
            layers="head",
            select="last",  # clean validation images would choose the head that it started from
            learning_rate=self.robust_rate,
            optimiser="adamw",
            shape="one-cycle",  # at a constant rate, the last step's noise would stay in the head
        )


Epsilon = Annotated[
    float,
    Field(gt=0, lt=1, description="The largest change of a pixel, out of 1, such as 8/255."),
    BeforeValidator(as_fraction),
]


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds against the label.

    Its gradient points exactly where cross-entropy's does, but does not round to zero when the
    model is confident.
    """
    own = logits.gather(1, labels[:, None])[:, 0]
    return logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - own


def within(attacked: Tensor, images: Tensor, epsilon: float) -> Tensor:
    """Project attacked images into [0, 1], and to within `epsilon` of the originals."""
    return attacked.clamp(images - epsilon, images + epsilon).clamp(0, 1)

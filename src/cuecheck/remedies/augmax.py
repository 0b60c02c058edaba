"""AugMax (Wang et al., 2021), without its DuBIN layers, which would change the architecture."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.learned.attacks import wrongness
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import evaluating
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.augmenting import Consistency, Severity, chain, in_groups, jensen_shannon
from cuecheck.treatments.whole_network import WholeNetwork

_CHAINS = 3
_STRIDE = 0.1


def blended(images: Tensor, chains: Tensor, mix: Tensor) -> Tensor:
    """`mix` is [1 + chains, N]: the share of the image that is kept, then the chains' logits."""
    kept, weights = mix[0, :, None, None, None], mix[1:].softmax(0)[..., None, None, None]
    return (weights * chains).sum(0).lerp(images, kept)


def hardened(
    student: Student, images: Tensor, chains: Tensor, labels: Tensor, mix: Tensor, steps: int
) -> Tensor:
    """`mix` after sign steps that raise the student's loss."""
    with evaluating(student):
        for _ in range(steps):
            mix = mix.detach().requires_grad_()
            loss = wrongness(student(blended(images, chains, mix)), labels).sum()
            mix = mix.detach() + _STRIDE * torch.autograd.grad(loss, mix)[0].sign()
            mix[0].clamp_(0, 1)
    return mix


class HardestBlend(Objective):
    def __init__(self, severity: int, weight: float, steps: int) -> None:
        super().__init__()
        self.augment, self.weight, self.steps = partial(chain, severity=severity), weight, steps

    def forward(self, student: Student, step: Step) -> Tensor:
        images = step.inputs()
        chains = step.encoded(in_groups(self.augment, images, _CHAINS)).unflatten(0, (_CHAINS, -1))
        # AugMix's own draw: a softmax of negated Gumbel noise is uniform on the simplex.
        draws = step.draws("augmax")
        kept, logits = draws.random((1, len(images))), -draws.gumbel(size=chains.shape[:2])
        start = torch.cat([torch.from_numpy(kept), torch.from_numpy(logits)]).to(images)
        hardest = hardened(student, images, chains, step.labels, start, self.steps)
        views = torch.cat([images, *(blended(images, chains, mix) for mix in (start, hardest))])
        scores = student(step.encoded(views)).unflatten(0, (3, -1))
        clean = functional.cross_entropy(scores[0], step.labels)
        return clean + self.weight * jensen_shannon(scores)


@register("augmax", revision=1)
@dataclass(frozen=True)
class AugMax(WholeNetwork):
    """AugMix, with one of its two blends tuned to raise the loss. It has no DuBIN layers."""

    severity: Severity = 3
    consistency: Consistency = 10.0
    steps: Annotated[int, Field(ge=1, description="That tune each batch's blend.")] = 5

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, HardestBlend(self.severity, self.consistency, self.steps))

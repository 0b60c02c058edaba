"""PGD against a model in training (Madry et al., 2018)."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from cuecheck.learned.attacks import within, wrongness
from cuecheck.models.outputs import evaluating
from cuecheck.training.objective import Student

Norm = Literal["l2", "linf"]


def perturbed(
    student: Student, images: Tensor, labels: Tensor, epsilon: float, steps: int
) -> Tensor:
    """`images`, moved by at most `epsilon` to where the student does worst. It must take pixels.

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
    """An L∞ attack starts at random, by torch's CPU generator, which `fit` seeds at every step."""
    images = moved = images.detach()
    if norm == "linf":
        start = 2 * torch.rand(images.shape).to(images) - 1
        moved = within(images + epsilon * start, images, epsilon)
    # The probe's ε/4 from ten steps on. Fewer steps are longer, so as to still cross the ball.
    stride = epsilon * min(max(2.5 / steps, 0.25), 1.25)
    with torch.enable_grad():
        for _ in range(steps):
            moved = moved.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(wrongness(logits_of(moved), labels).sum(), moved)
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

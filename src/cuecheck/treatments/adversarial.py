"""PGD against a model in training (Madry et al., 2018)."""

import torch
from torch import Tensor

from cuecheck.learned.attacks import within, wrongness
from cuecheck.models.classifier import evaluating
from cuecheck.training.objective import Student


def perturbed(
    student: Student, images: Tensor, labels: Tensor, epsilon: float, steps: int
) -> Tensor:
    """`images`, moved by at most `epsilon` to where the student does worst. It must take pixels.

    The student is attacked in eval mode, and is left as it was. The random start comes from
    torch's CPU generator, which `fit` seeds at every step.
    """
    images = images.detach()
    start = 2 * torch.rand(images.shape).to(images) - 1
    attacked = within(images + epsilon * start, images, epsilon)
    # The probe's ε/4 from ten steps on. Fewer steps are longer, so as to still cross the ball.
    stride = epsilon * min(max(2.5 / steps, 0.25), 1.25)
    with evaluating(student), torch.enable_grad():
        for _ in range(steps):
            loss = wrongness(student(attacked.requires_grad_()), labels).sum()
            (gradient,) = torch.autograd.grad(loss, attacked)
            attacked = within(attacked.detach() + stride * gradient.sign(), images, epsilon)
    return attacked

"""Losses on images blended with their batch neighbours."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from cuecheck.training.objective import Objective, Step, Student


class Mixed(Objective):
    """`mix(images, labels)` gives blended images and soft labels, as torchvision's do."""

    def __init__(self, mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.mix = mix

    def forward(self, student: Student, step: Step) -> Tensor:
        images, shares = self.mix(step.batch.images, step.labels)
        return functional.cross_entropy(student(step.encoded(images)), shares)

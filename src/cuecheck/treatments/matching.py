"""Training towards the starting model's answers, for when labels are too few to learn from."""

import copy

import torch
from torch import Tensor, nn

from cuecheck.interventions.base import Intervention
from cuecheck.models.heads import as_logits
from cuecheck.training.objective import Objective, Step, Student


class AsBefore(Objective):
    """Asks for the starting model's logits on the plain image, with the edit and without.

    `restraint` is a ridge penalty on the head's change, relative to the variance of its inputs.
    `gain` widens the differences between the logits that edited images are asked for. An edit that
    leaves little evidence would otherwise teach the head mainly to distrust everything.
    """

    def __init__(
        self,
        edit: Intervention,
        edited_weight: float = 3.0,
        restraint: float = 0.0,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.edits, self.edited_weight, self.restraint = (edit,), edited_weight, restraint
        self.gain = gain

    def start(self, student: Student) -> None:
        self.teacher = copy.deepcopy(student).requires_grad_(False)

    def forward(self, student: Student, step: Step) -> Tensor:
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
            loss = loss + self.restraint * scale * change.square().sum(1).mean()
        return loss

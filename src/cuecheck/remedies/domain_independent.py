"""Domain-independent training (Wang et al., 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.need import Need
from cuecheck.data.groups import domains_of
from cuecheck.data.splitting import Index
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments.labelled import Labelled


class HeadForEachDomain(Objective):
    domains: Tensor

    def __init__(self, domains: Index) -> None:
        super().__init__()
        self.register_buffer("domains", torch.from_numpy(domains), persistent=False)

    def start(self, student: Student) -> None:
        assert isinstance(student.head, nn.Linear)
        # Its router is never trained, so validation sees the plain mean.
        student.head = heads.RoutedHeads(student.head, int(self.domains.max()) + 1)

    def forward(self, student: Student, step: Step) -> Tensor:
        assert isinstance(student.head, heads.RoutedHeads)
        each = student.head.each(student.body(step.inputs()))
        own = each[torch.arange(len(each)), self.domains[step.index]]
        return functional.cross_entropy(heads.as_logits(own), step.labels)

    def final_head(self, head: nn.Module) -> nn.Module:
        return heads.linear_form(head)


@register("domain-independent", revision=1)
@dataclass(frozen=True)
class DomainIndependent(Labelled):
    """Trains a head for each combination of attribute values, and averages them."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, HeadForEachDomain(domains_of(context.train, self.names(context))))

"""Several networks as one, whose logits are the mean of theirs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cuecheck.models import heads
from cuecheck.models.classifier import Classifier


class SideBySide(nn.Module):
    """Its features are all its members', so it has one linear head like any other network."""

    def __init__(self, bodies: Sequence[nn.Module], layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.members = nn.ModuleList(bodies)
        self.head = heads.averaged(layers)
        weight = torch.cat([layer.weight.detach() for layer in layers], 1) / len(layers)
        self.head.weight, self.head.in_features = nn.Parameter(weight), weight.shape[1]

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(torch.cat([member(images) for member in self.members], 1))
        return logits


def ensemble_of(members: Sequence[Classifier], *, same_features: bool) -> Classifier:
    """The members have one architecture. With the same features, their heads become one."""
    first, path = members[0], heads.find_head(members[0])
    assert path, "a head is checked for before training"
    layers = [heads.linear_form(member.module.get_submodule(path)) for member in members]
    if same_features:
        return heads.with_head(first, path, heads.averaged(layers))
    module = SideBySide([heads.Body(member.module, path) for member in members], layers)
    whole = first.variant(module=module.eval(), spec=first.spec)
    whole.recipe = None
    return whole

"""The last stage of any network, for when refitting its head is not enough."""

from contextlib import ExitStack

import torch
from torch import nn

from cuecheck.models.classifier import Classifier

_SHARE = 0.25  # of the weight layers: a ResNet-18's layer4, or the last three blocks of a ViT


def last_stage(model: Classifier) -> list[nn.Parameter]:
    """The parameters from the last quarter of the weight layers on, in the order that they run."""
    called: list[nn.Module] = []
    with torch.no_grad(), ExitStack() as hooks:
        for layer in model.module.modules():
            if not any(layer.children()) or isinstance(layer, nn.MultiheadAttention):
                hooks.enter_context(layer.register_forward_hook(lambda m, *_: called.append(m)))
        model(model.fixed_input())
    layers = list(dict.fromkeys(called))
    weighted = [n for n, one in enumerate(layers) if any(p.ndim > 1 for p in one.parameters())]
    first = weighted[-max(round(_SHARE * len(weighted)), 1)] if weighted else len(layers)
    return [weight for layer in layers[first:] for weight in layer.parameters()]

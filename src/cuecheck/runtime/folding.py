"""Fold batch norms into the convolutions before them.

Tracing with FX fails on many models and misses timm's norms, so the pairs are found by
watching one forward pass.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

# By exact class: a subclass may standardise its weights, or do more than normalise.
_CONVOLUTIONS = ("Conv2d", "Conv2dSame")
_NORMS = ("BatchNorm2d", "SyncBatchNorm", "BatchNormAct2d")


def fold_batch_norms(module: nn.Module, forward: Callable[[], object]) -> int:
    """Change `module` in place, and return how many were folded. `forward` runs it once."""
    replacements: dict[nn.Module, nn.Module] = {}
    for convolution, norm in _pairs(module, forward):
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        replacements[norm] = getattr(norm, "act", nn.Identity()).eval()  # timm keeps it inside
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
    return len(replacements)


def _pairs(module: nn.Module, forward: Callable[[], object]) -> list[tuple[Any, Any]]:
    """Each norm whose input comes from a convolution that feeds nothing else."""
    calls: Counter[nn.Module] = Counter()
    maker: dict[int, tuple[nn.Module, Tensor]] = {}  # holds the tensor, so its id stays its own
    reader: dict[int, nn.Module] = {}
    uses = _Uses(maker)

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if type(layer).__name__ in _CONVOLUTIONS:
            maker[id(output)] = layer, output
        elif inputs and id(inputs[0]) in maker and layer.running_var is not None:
            reader[id(inputs[0])] = layer

    hooks = [
        layer.register_forward_hook(watch)
        for layer in module.modules()
        if type(layer).__name__ in _CONVOLUTIONS + _NORMS
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    ]
    try:
        with torch.no_grad(), uses:
            forward()
    finally:
        for hook in hooks:
            hook.remove()
    return [
        (maker[key][0], norm)
        for key, norm in reader.items()
        if uses.count[key] == calls[norm] == calls[maker[key][0]] == 1
    ]


class _Uses(TorchFunctionMode):
    """Counts the operations that compute something from each watched tensor."""

    def __init__(self, watched: Mapping[int, object]) -> None:
        super().__init__()
        self.watched = watched
        self.count: Counter[int] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in _tensors([result])):
            inputs = _tensors([*args, *(kwargs or {}).values()])
            self.count.update(id(tensor) for tensor in inputs if id(tensor) in self.watched)
        return result


def _tensors(values: list[Any] | tuple[Any, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)

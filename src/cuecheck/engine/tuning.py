"""Faster inference by folded batch norms and in-place sums, checked against the plain model."""

import copy
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from cuecheck.core.errors import InputError, brief
from cuecheck.engine.devices import ran_out
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import RoutedHeads
from cuecheck.models.outputs import InferenceOnly
from cuecheck.plugins import Need

Autocast = Callable[[], AbstractContextManager[Any]]

# Largest difference in any logit, as a share of the logits' range. GPUs convolve in TF32.
_TOLERANCE = {"exact": 1e-4, "gpu": 5e-3, "mixed": 3e-2}

# By exact class: a subclass may standardise its weights, or do more than normalise.
_CONVOLUTIONS = ("Conv2d", "Conv2dSame")
_NORMS = ("BatchNorm2d", "SyncBatchNorm", "BatchNormAct2d")

_RELUS = (torch.relu, functional.relu, "relu")


@dataclass(frozen=True)
class Tuned:
    """The form of a model that a run calls, and how it is to be called."""

    model: Classifier
    layout: torch.memory_format
    autocast: Autocast | None  # for mixed precision
    description: str


class _TooManyImagesError(Exception):
    pass


def tune(
    model: Classifier, images: Tensor, device: torch.device, autocast: Autocast | None
) -> Tuned:
    """The fastest form of `model` that agrees with it on `images`, or on as many as fit."""
    while True:
        try:
            return _tune(model, images, device, autocast)
        except _TooManyImagesError:
            images = images[: len(images) // 2]


def _retry_with_fewer(error: Exception, images: Tensor) -> None:
    if len(images) > 1 and (isinstance(error, _TooManyImagesError) or ran_out(error)):
        raise _TooManyImagesError from None


def _tune(
    model: Classifier, images: Tensor, device: torch.device, autocast: Autocast | None
) -> Tuned:
    home = model.fixed_input().device
    try:
        with torch.no_grad():
            expected = model(images.to(home).contiguous()).cpu()
    except Exception as error:
        _retry_with_fewer(error, images)
        raise InputError(
            f"{model.source} fails on a batch of {len(images)} images ({brief(error)}). "
            "Try a smaller --batch-size."
        ) from error
    if not expected.isfinite().all():
        raise InputError(f"{model.source} gives NaN or infinite scores. Check --mean and --std.")
    if isinstance(model.module, InferenceOnly):
        described = f"plain, by {model.module.runner}"
        described += ", which sets the precision" if autocast else ""
        return Tuned(model.variant(), torch.contiguous_format, None, described)
    images = images.to(device)
    tolerance = _TOLERANCE["exact" if device.type == home.type == "cpu" else "gpu"]
    try:
        fast = _copy(model).to(device)
        folded = fold_batch_norms(fast.module, lambda: fast(images[:2]))
        for weight in fast.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
        problem = _disagreement(fast, images, expected, tolerance, nullcontext)
    except Exception as error:  # the plain model has run, so whatever broke was the tuning
        _retry_with_fewer(error, images)
        problem = f"failed ({brief(error)})"
    if problem:
        fast, layout = _plain_on(model, home, device), torch.contiguous_format
        images = images.contiguous()
        if home != device and (
            fault := _disagreement(fast, images, expected, tolerance, nullcontext)
        ):
            raise InputError(f"On {device}, {model.source} {fault}. Use --device {home}.")
        description = f"plain, because the tuned path {problem}"
    else:
        layout = torch.channels_last
        description = f"tuned: channels-last, {folded} batch norms folded"
        if folded and device.type == "cpu" and (traced := with_in_place_operations(fast.module)):
            leaner = fast.variant(module=traced)
            if not _disagreement(leaner, images, expected, tolerance, nullcontext):
                fast, description = leaner, f"{description}, ReLUs in place"
    if autocast is None:
        return Tuned(fast, layout, None, description)
    if problem := _disagreement(fast, images, expected, _TOLERANCE["mixed"], autocast):
        return Tuned(fast, layout, None, f"{description}; fp32, because mixed precision {problem}")
    return Tuned(fast, layout, autocast, f"{description}, mixed precision")


def _copy(model: Classifier) -> Classifier:
    return model.variant(module=copy.deepcopy(model.module)).eval().requires_grad_(False)


def _plain_on(model: Classifier, home: torch.device, device: torch.device) -> Classifier:
    if home == device:
        return model.variant()
    try:
        return _copy(model).to(device)
    except Exception as error:
        raise InputError(
            f"{model.source} cannot be copied to {device} ({brief(error)}). "
            f"Move it there yourself, or use --device {home}."
        ) from error


def _disagreement(
    model: Classifier, images: Tensor, expected: Tensor, tolerance: float, context: Autocast
) -> str | None:
    """Say how the model fails or strays from `expected`, or return None if it agrees."""
    try:
        with torch.no_grad(), context():
            actual = model(images).cpu()
        if Need.GRADIENTS in model.offers:
            probe = images[:2].clone().requires_grad_()
            with torch.enable_grad(), context():
                total = model(probe).sum()
            if not torch.autograd.grad(total, probe)[0].isfinite().all():
                return "gave gradients that are not finite"
    except Exception as error:
        _retry_with_fewer(error, images)
        return f"failed ({brief(error)})"
    difference = float((actual - expected).abs().max())
    allowed = tolerance * max(float(expected.max() - expected.min()), 1.0)
    return None if difference <= allowed else f"changed a logit by {difference:.3g}"


def fold_batch_norms(module: nn.Module, forward: Callable[[], object]) -> int:
    """Fold batch norms into their convolutions in place, and count them. `forward` runs once."""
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


class _HeadKeepingTracer(fx.Tracer):
    """Leaves every kind of head a module, so that a hook can still read its features."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        head = isinstance(m, nn.Linear | RoutedHeads)
        return head or super().is_leaf_module(m, module_qualified_name)


def with_in_place_operations(module: nn.Module) -> nn.Module | None:
    """A traced form of `module`, or None if it cannot be traced or has nothing to gain."""
    try:
        traced = fx.GraphModule(module, _HeadKeepingTracer().trace(module))
    except Exception:  # control flow that depends on the input, mostly
        return None
    layers = dict(traced.named_modules())
    fresh: set[fx.Node] = set()  # tensors that nothing else refers to
    changed = False
    for node in traced.graph.nodes:
        layer = layers[node.target] if node.op == "call_module" else None
        first = node.args[0] if node.args else None
        spare = isinstance(first, fx.Node) and first in fresh and len(first.users) == 1
        if type(layer) is nn.Conv2d or (spare and type(layer) is nn.Identity):
            fresh.add(node)
        elif not spare:
            continue
        elif node.op == "call_function" and node.target is operator.add:
            node.op, node.target = "call_method", "add_"
            fresh.add(node)
        elif _is_copying_relu(node, layer):
            node.op, node.target, node.args, node.kwargs = "call_method", "relu_", (first,), {}
            changed = True
    if not changed:
        return None
    traced.recompile()
    return traced.eval()


def _is_copying_relu(node: fx.Node, layer: nn.Module | None) -> bool:
    if layer is not None:
        return type(layer) is nn.ReLU and not layer.inplace
    return node.target in _RELUS and not node.kwargs.get("inplace")

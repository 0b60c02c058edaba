"""A model's last linear layer: finding it, stopping before it, replacing it and averaging it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Vocabulary
from cuecheck.models.outputs import InferenceOnly


def as_logits(scores: Tensor) -> Tensor:
    """Turn a single logit `z` into `[0, z]`, and leave several logits as they are."""
    return functional.pad(scores, (1, 0)) if scores.shape[-1] == 1 else scores


class RoutedHeads(nn.Module):
    """Several heads, whose logits are summed by a router's softmax."""

    def __init__(self, head: nn.Linear, count: int) -> None:
        super().__init__()
        self.in_features, self.out_features = head.in_features, head.out_features
        self.heads = nn.ModuleList(copy.deepcopy(head) for _ in range(count))
        self.router = nn.Linear(head.in_features, count, device=head.weight.device)
        nn.init.zeros_(self.router.weight)
        nn.init.zeros_(self.router.bias)

    def each(self, features: Tensor) -> Tensor:
        """Every head's logits, as [N, heads, outputs]."""
        return torch.stack([head(features) for head in self.heads], 1)

    def forward(self, features: Tensor) -> Tensor:
        weights: Tensor = self.router(features).softmax(1)
        return (weights[..., None] * self.each(features)).sum(1)


def averaged(heads: Sequence[Any]) -> nn.Linear:
    """One linear layer whose logits are the mean of the given layers' logits."""
    mean: nn.Linear = copy.deepcopy(heads[0])
    for name, tensor in mean.named_parameters():
        tensor.data = torch.stack([getattr(head, name).detach() for head in heads]).mean(0)
    return mean


def linear_form(head: nn.Module) -> nn.Linear:
    """A copy of a linear head, or the mean of routed ones."""
    return averaged(list(head.heads) if isinstance(head, RoutedHeads) else [head])


def replace_layer(module: nn.Module, path: str, layer: nn.Module) -> nn.Module:
    """A shallow copy of `module`, with `layer` at `path` and at every alias of that path."""
    old = module.get_submodule(path)
    for alias, part in list(module.named_modules(remove_duplicate=False)):
        if part is old:
            module = _replaced_at(module, alias, layer)
    return module


def _replaced_at(module: nn.Module, path: str, layer: nn.Module) -> nn.Module:
    name, _, rest = path.partition(".")
    other = copy.copy(module)
    inner = _replaced_at(module.get_submodule(name), rest, layer) if rest else layer
    other._modules = {**module._modules, name: inner}
    return other


class _FeatureRecorder(nn.Module):
    """Stands in for a head, and holds on to what it is given."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = head.in_features, head.out_features
        self.given: list[Tensor] = []

    def forward(self, features: Tensor) -> Tensor:
        self.given.append(features)
        return features.new_zeros((features.shape[0], self.out_features))


class Body(nn.Module):
    """A module without its head, which returns the features that the head would be given."""

    raw_outputs = True  # features stay as they are, even after a sigmoid

    def __init__(self, module: nn.Module, path: str) -> None:
        super().__init__()
        self.module, self.path = (
            replace_layer(module, path, _FeatureRecorder(module.get_submodule(path))),
            path,
        )

    def forward(self, images: Tensor) -> Tensor:
        self.module(images)
        tap: Any = self.module.get_submodule(self.path)
        features: Tensor = tap.given.pop()
        return features


def _hooked_logits(
    model: Classifier, images: Tensor, hook: Callable[[str, Tensor], Tensor | None]
) -> Tensor:
    """Runs the model with `hook(path, output)` on every layer that could be its head."""
    with torch.no_grad(), ExitStack() as hooks:
        for path, layer in model.module.named_modules():
            if path and isinstance(layer, nn.Linear | RoutedHeads):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out, path=path: hook(path, out))
                )
        logits: Tensor = model(images)
    return logits


def find_head(model: Classifier) -> str | None:
    """The path of the linear layer whose outputs are the model's logits, if there is one."""
    layers = tuple((path, type(layer).__name__) for path, layer in model.module.named_modules())
    if (key := (layers, model.wrapping())) not in model.head_paths:
        model.head_paths[key] = _searched_for_head(model)
    return model.head_paths[key]


def _searched_for_head(model: Classifier) -> str | None:
    with torch.no_grad():  # before the hooks, since a first call runs the module many times
        expected = model(model.fixed_input()).log_softmax(1)
    called: list[tuple[str, Tensor]] = []
    _hooked_logits(model, model.fixed_input(), lambda path, out: called.append((path, out.clone())))
    paths = [path for path, _ in called]
    for path, output in reversed(called):
        if output.ndim == 2 and paths.count(path) == 1:
            found = as_logits(output.float()).log_softmax(1)
            # A closing softmax keeps too few digits of the smallest probabilities.
            if found.shape == expected.shape and found.exp().allclose(expected.exp(), atol=1e-3):
                return path if _can_be_replaced(model, path) else None
    return None


def _can_be_replaced(model: Classifier, path: str) -> bool:
    try:
        with torch.no_grad():
            body_of(model, path)(model.fixed_input())
    except InputError:  # the module reads more of its head than its outputs
        return False
    return True


def separable_head(model: Classifier, images: Tensor) -> str | None:
    """The path of the head, if the logits are its outputs whatever those are, and nothing else.

    Such a head can be run on cached features. The test gives it outputs from tiny to huge, so a
    closing softmax, clamp or temperature fails. `images` are four that the model takes.
    """
    if isinstance(model.module, Body | InferenceOnly) or model.squashing:
        return None
    called: list[tuple[str, Tensor]] = []

    def replaced(path: str, output: Tensor) -> Tensor | None:
        if output.ndim != 2 or len(output) != len(images):
            return None
        made_up = torch.arange(output.numel()).add(len(called)).sin().view(output.shape)
        made_up = (made_up * torch.logspace(-3, 3, len(images))[:, None]).to(output)
        called.append((path, made_up.clone()))
        return made_up

    try:
        logits = _hooked_logits(model, images, replaced)
        path, output = called[-1]
        once = [name for name, _ in called].count(path) == 1
        return path if once and logits.equal(model.logits_from(output.float())) else None
    except Exception:  # it has no linear layer, or refuses such outputs
        return None


@contextmanager
def recording(head: nn.Module | None) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Collect a copy of the input and the output of each call of `head`, in single precision."""
    calls: list[tuple[Tensor, Tensor]] = []

    def record(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs:  # not if it is called by keyword
            calls.append((inputs[0].float().clone(), output.float().clone()))

    with nullcontext() if head is None else head.register_forward_hook(record):
        yield calls


def body_of(model: Classifier, path: str) -> Classifier:
    """A classifier whose outputs are the features that the head at `path` would be given."""
    body = model.variant(module=Body(model.module, path), spec=model.spec)
    body.vocabulary = None
    return body


def with_head(
    model: Classifier, path: str, head: nn.Module, names: Sequence[str] | None = None
) -> Classifier:
    alike = model.module.get_submodule(path).out_features == head.out_features
    module = replace_layer(model.module, path, head)
    other = model.variant(module=module, spec=None if alike else model.spec)  # which inspects anew
    if names is not None:
        other.vocabulary = Vocabulary(tuple(names))
    return other


class Ensemble(nn.Module):
    """Averages its members' logits, with one linear head over all their features."""

    def __init__(self, bodies: Sequence[nn.Module], layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.members = nn.ModuleList(bodies)
        self.head = averaged(layers)
        weight = torch.cat([layer.weight.detach() for layer in layers], 1) / len(layers)
        self.head.weight, self.head.in_features = nn.Parameter(weight), weight.shape[1]

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(torch.cat([member(images) for member in self.members], 1))
        return logits


def ensemble_of(members: Sequence[Classifier], *, same_features: bool) -> Classifier:
    """Average classifiers of one architecture. With `same_features`, only their heads differ."""
    first, path = members[0], find_head(members[0])
    assert path, "a head is checked for before training"
    layers = [linear_form(member.module.get_submodule(path)) for member in members]
    if same_features:
        return with_head(first, path, averaged(layers))
    module = Ensemble([Body(member.module, path) for member in members], layers)
    whole = first.variant(module=module.eval(), spec=first.spec)
    whole.recipe = None
    return whole

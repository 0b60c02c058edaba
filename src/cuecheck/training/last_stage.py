"""The last stage of any network, for when refitting its head is not enough."""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from cuecheck.models.classifier import Classifier

_SHARE = 0.25  # of the weight layers: a ResNet-18's layer4, or the last three blocks of a ViT


def last_stage(model: Classifier) -> list[nn.Parameter]:
    """The parameters from the last quarter of the weight layers on, in the order that they run."""
    modules = model.module.modules()
    leaves = [m for m in modules if not any(m.children()) or isinstance(m, nn.MultiheadAttention)]
    with torch.no_grad(), ExitStack() as hooks, _LayersInUse(leaves) as used:
        for layer in leaves:
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: used.layers.append(m)))
        model(model.fixed_input())
    layers = list(dict.fromkeys(used.layers))
    weighted = [n for n, one in enumerate(layers) if any(p.ndim > 1 for p in one.parameters())]
    first = weighted[-max(round(_SHARE * len(weighted)), 1)] if weighted else len(layers)
    return [weight for layer in layers[first:] for weight in layer.parameters()]


class _LayersInUse(TorchFunctionMode):
    """Lists layers as their weights are used. A saved graph uses them without calling the layer."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers: list[nn.Module] = []
        self._owners = {id(weight): layer for layer in layers for weight in layer.parameters()}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):  # not a look at a weight's type or shape
            given = map(id, (*args, *(kwargs or {}).values()))
            self.layers += [self._owners[one] for one in given if one in self._owners]
        return result


class SplitBody(nn.Module):
    """A body in two parts that share its weights, so that the frozen one need run only once."""

    def __init__(
        self,
        prepare: Callable[[Tensor], Tensor],
        frozen: nn.Module,
        learning: nn.Module,
        shape: torch.Size,
    ) -> None:
        super().__init__()
        self.prepare, self.frozen, self.learning, self.shape = prepare, frozen, learning, shape

    def activations(self, images: Tensor) -> Tensor:
        """What the frozen part gives the other, as a row for each image."""
        found: Tensor = self.frozen(self.prepare(images))
        return found.flatten(1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Takes pixels, or their `activations`."""
        rows = inputs if inputs.ndim == 2 else self.activations(inputs)
        features: Tensor = self.learning(rows.reshape(-1, *self.shape))
        return features.float()


def split(body: Classifier) -> SplitBody | None:
    """Cuts a `body_of` at the last place before its learning layers that one tensor crosses.

    It returns None if the body cannot be traced or cut, or if the parts give other features.
    """
    module, images = body.module.eval(), body.fixed_input()
    try:
        nodes = list(_Tracer(module.get_submodule(f"module.{module.path}")).trace(module).nodes)
        end = next(n for n, node in enumerate(nodes) if _learns(module, node))
        while len(crossing := _read_after(nodes, end)) > 1:
            end -= 1
        frozen = _part(module, nodes[0], nodes[1:end], *crossing)
        if not list(frozen.parameters()):  # as in a saved graph: only pixels would be held
            return None
        learning = _part(module, crossing[0], nodes[end:-1], *nodes[-1].all_input_nodes)
        with torch.no_grad():
            shape = frozen(body.network_input(images)).shape[1:]
            parts = SplitBody(body.network_input, frozen, learning, shape)
            return parts if parts(images).allclose(body(images), 1e-3, 1e-4) else None
    except Exception:  # control flow that depends on the input, mostly
        return None


class _Tracer(fx.Tracer):
    """Opens only the modules that hold the cut or the head, so the others need not be traceable."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        partly_frozen = len({weight.requires_grad for weight in m.parameters()}) > 1
        return not partly_frozen and all(part is not self.head for part in m.modules())


def _learns(module: nn.Module, node: fx.Node) -> bool:
    if node.op not in ("call_module", "get_attr"):
        return False
    part = operator.attrgetter(str(node.target))(module)
    weights = part.parameters() if isinstance(part, nn.Module) else [part]
    return any(weight.requires_grad for weight in weights)


def _read_after(nodes: Sequence[fx.Node], end: int) -> list[fx.Node]:
    read = {source for node in nodes[end:] for source in node.all_input_nodes}
    return [node for node in nodes[:end] if node in read]


def _part(
    module: nn.Module, given: fx.Node, nodes: Sequence[fx.Node], result: fx.Node
) -> nn.Module:
    graph = fx.Graph()
    copies = {given: graph.placeholder("inputs")}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result])
    return fx.GraphModule(module, graph)

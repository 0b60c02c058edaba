"""Let ReLUs and residual sums overwrite their input, so that less memory passes through a CPU."""

import operator

import torch
from torch import fx, nn
from torch.nn import functional

_RELUS = (torch.relu, functional.relu, "relu")


def with_in_place_operations(module: nn.Module) -> nn.Module | None:
    """A traced form of `module`, or None if it cannot be traced or has nothing to gain."""
    try:
        traced = fx.symbolic_trace(module)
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

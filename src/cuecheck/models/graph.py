"""Any network as a list of ATen operations, so that it can be saved without its code.

Loading runs nothing but those operations, where a pickle could run anything.
"""

import functools
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Graph = dict[str, Any]

_ARITHMETIC = {
    name: getattr(operator, name)
    for name in "getitem add sub mul floordiv truediv mod neg eq ne lt le gt ge".split()  # noqa: SIM905
}
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)


def trace(module: nn.Module, images: Tensor) -> tuple[Graph, dict[str, Tensor]]:
    """The operations of `module`, and the tensors that they read besides its state."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        batch = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(module, (images,), dynamic_shapes=batch, strict=False)
    state, constants, tensors = module.state_dict(), {}, {}
    for spec in program.graph_signature.input_specs:
        if spec.target is not None and spec.target not in state:
            constants[spec.arg.name] = program.constants[spec.target].detach()
        elif spec.target is not None:
            tensors[spec.arg.name] = spec.target.removeprefix("module.")
    steps = [
        {
            "name": node.name,
            "operation": _name_of(node.target),
            "arguments": _encoded(node.args),
            "options": {key: _encoded(value) for key, value in node.kwargs.items()},
        }
        for node in program.graph.nodes
        if node.op not in ("placeholder", "output") and "assert" not in str(node.target)
    ]
    (given,), (result,) = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    parameters = [name.removeprefix("module.") for name, _ in module.named_parameters()]
    graph = {"input": given, "tensors": tensors, "parameters": parameters, "steps": steps}
    return {**graph, "output": result}, constants


def _name_of(target: Any) -> str:
    name = str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__
    _operation(name)
    return str(name)


@functools.cache
def _operation(name: str) -> Callable[..., Any]:
    if name in _ARITHMETIC:
        plain: Callable[..., Any] = _ARITHMETIC[name]
        return plain
    if (parts := re.fullmatch(r"aten\.(\w+)\.(\w+)", name)) and "file" not in name:
        found: Any = getattr(getattr(torch.ops.aten, parts[1]), parts[2])
        # One that returns nothing acts on the world, as saving and printing do.
        if isinstance(found, torch._ops.OpOverload) and found._schema.returns:
            return found
    raise ValueError(f"the operation {name} is not allowed")


def _encoded(value: Any) -> Any:
    if isinstance(value, torch.fx.Node):
        return {"value": value.name}
    if isinstance(value, list | tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, _ENUMERATIONS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity
    if value is None or isinstance(value, bool | int | str):
        return value
    raise ValueError(f"a {type(value).__name__} cannot be saved")


class SavedNetwork(nn.Module):
    """Runs a graph, then `head` if there is one. Its state has the original module's keys."""

    def __init__(
        self,
        graph: Graph,
        state: Mapping[str, Tensor],
        constants: Mapping[str, Tensor],
        head: tuple[str, nn.Module] | None,
    ) -> None:
        super().__init__()
        self._graph, self._constants, self._head = graph, dict(constants), head and head[0]
        for step in graph["steps"]:
            _operation(step["operation"])
        learned = set(graph["parameters"])
        for key, tensor in state.items():
            if not (head and key.startswith(f"{head[0]}.")):
                owner, name = self._owner(key)
                if key in learned:
                    owner.register_parameter(name, nn.Parameter(tensor, tensor.is_floating_point()))
                else:
                    owner.register_buffer(name, tensor)
        if head:
            owner, name = self._owner(head[0])
            owner.add_module(name, head[1])
        self._last_use = {
            name: place
            for place, step in enumerate(graph["steps"])
            for name in _reads([step["arguments"], *step["options"].values()])
            if name != graph["output"]
        }

    def _owner(self, key: str) -> tuple[nn.Module, str]:
        *parents, name = key.split(".")
        owner: nn.Module = self
        for parent in parents:
            if parent not in owner._modules:
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        return owner, name

    def forward(self, images: Tensor) -> Tensor:
        graph, device = self._graph, images.device
        values: dict[str, Any] = {name: t.to(device) for name, t in self._constants.items()}
        for name, key in graph["tensors"].items():
            values[name] = functools.reduce(getattr, key.split("."), self)
        values[graph["input"]] = images
        for place, step in enumerate(graph["steps"]):
            arguments = _decoded(step["arguments"], values, device)
            options = {key: _decoded(v, values, device) for key, v in step["options"].items()}
            values[step["name"]] = _operation(step["operation"])(*arguments, **options)
            for name in _reads(step["arguments"]):
                if self._last_use.get(name) == place:
                    values.pop(name, None)
        output: Tensor = values[graph["output"]]
        return self.get_submodule(self._head)(output) if self._head else output


def _reads(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for item in value for name in _reads(item)]
    return [value["value"]] if isinstance(value, dict) and "value" in value else []


def _decoded(value: Any, values: Mapping[str, Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decoded(item, values, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "value":
        return values[content]
    if kind == "torch" and isinstance(found := getattr(torch, content), _ENUMERATIONS):
        return found
    return device if kind == "device" else float(content)

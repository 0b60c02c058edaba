"""A saved model's folder: `model.safetensors`, and `model.json`, which describes the network.

A network that no library names is saved as a list of ATen operations. Loading runs only those,
where a pickle could run anything.
"""

import copy
import functools
import json
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import atomic, printable, read_text, write_text
from cuecheck.core.spec import InputSpec
from cuecheck.models import heads, sources
from cuecheck.models.checkpoints import Checkpoint, read_checkpoint
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Vocabulary
from cuecheck.models.outputs import ScoresOnly
from cuecheck.results.record import TrainingRecord

SCHEMA_VERSION = 2
DESCRIPTION, WEIGHTS, CONSTANTS = "model.json", "model.safetensors", "constants.safetensors"

_RESTORE = "Restore it, or repeat the command that wrote it."
BY_NAME = {
    "timm": sources.from_timm,
    "torchvision": sources.from_torchvision,
    "builtin": sources.from_builtin,
}
Graph = dict[str, Any]

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in "getitem add sub mul floordiv truediv mod neg eq ne lt le gt ge".split()  # noqa: SIM905
}
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)


class Head(BaseModel):
    path: str
    inputs: int
    outputs: int
    bias: bool
    routed: int = 0  # how many heads a router mixes; 0 for one plain layer

    def built(self) -> nn.Module:
        layer = nn.Linear(self.inputs, self.outputs, self.bias)
        return heads.RoutedHeads(layer, self.routed) if self.routed else layer


class Description(BaseModel):
    schema_version: int
    # By a library's name; from `graph`; or only by running the user's code.
    built_from: Literal["name", "graph", "code"]
    model: str | None  # the MODEL that it started from; None for a module given in Python
    arguments: dict[str, Any] = Field(default_factory=dict)
    preprocessing: InputSpec
    classes: Vocabulary | None
    head: Head | None
    training: TrainingRecord | None
    graph: Graph | None = None


def save_model(model: Classifier, folder: Path) -> str | None:
    """Write the model's folder. Returns a warning if it cannot be loaded without its code."""
    model = model.variant(module=copy.deepcopy(model.module).cpu().eval())
    state = _cpu_copies(model.module.state_dict())
    checkpoint = Checkpoint(folder / WEIGHTS, state, "")
    reason = ""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        plain = _describe(model)
        named = (plain.model or "").partition(":")[0] in BY_NAME
        for describe in (_by_name, _by_graph) if named else (_by_graph,):
            try:
                description, constants = describe(plain, model)
                _require_alike(_assembled(description, checkpoint, constants, folder), model)
                break
            except Exception as error:  # the next way may still work, and its own code always does
                reason = brief(error)
        else:
            description, constants = plain, {}
    (folder / DESCRIPTION).unlink(missing_ok=True)  # never beside weights that it does not describe
    for name, tensors in ((WEIGHTS, state), (CONSTANTS, _cpu_copies(constants))):
        (folder / name).unlink(missing_ok=True)
        if tensors:
            with atomic(folder / name) as file:
                file.write(safetensors.torch.save(tensors))
    content = description.model_dump(mode="json", fallback=repr)
    write_text(folder / DESCRIPTION, json.dumps(content, indent=1) + "\n")
    if description.built_from != "code":
        return None
    return f"The network cannot be traced ({reason}), so {folder} loads only with its code."


def why_untraceable(model: Classifier) -> str | None:
    """Why the model cannot be saved as a list of operations, or None if it can."""
    model = model.variant(module=copy.deepcopy(model.module).cpu().eval())
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            _by_graph(_describe(model), model)
    except Exception as error:  # the tracer raises many kinds
        return brief(error)
    return None


def _require_alike(again: Classifier, model: Classifier) -> None:
    for count in (1, 4):
        found, expected = (one(model.fixed_input()[:count]).softmax(1) for one in (again, model))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def _cpu_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}


def _describe(model: Classifier) -> Description:
    """Describe the model as one that only its own code can build."""
    name, arguments = model.recipe or (None, {})
    path, head = heads.find_head(model), None
    if path:
        layer: Any = model.module.get_submodule(path)
        routed = len(layer.heads) if isinstance(layer, heads.RoutedHeads) else 0
        bias = heads.linear_form(layer).bias is not None
        head = Head(
            path=path,
            inputs=layer.in_features,
            outputs=layer.out_features,
            bias=bias,
            routed=routed,
        )
    return Description(
        schema_version=SCHEMA_VERSION if model.spec.needs_version_2 else 1,
        built_from="code",
        model=name and printable(name),
        arguments=dict(arguments),
        preprocessing=model.spec,
        classes=model.vocabulary,
        head=head,
        training=model.remedied,
    )


def _by_name(plain: Description, model: Classifier) -> tuple[Description, dict[str, Tensor]]:
    json.dumps(plain.arguments)  # raises if they cannot be saved
    return plain.model_copy(update={"built_from": "name"}), {}


def _by_graph(plain: Description, model: Classifier) -> tuple[Description, dict[str, Tensor]]:
    module, head = model.module, plain.head
    part = heads.Body(module, head.path) if head else ScoresOnly(module, model.logits_index)
    graph, constants = _trace(part, model.network_input(model.fixed_input()))
    return plain.model_copy(update={"built_from": "graph", "graph": graph}), constants


def load_saved(
    folder: Path, trust: bool, build: Callable[..., sources.LoadedNetwork]
) -> Classifier:
    """Open a saved model. `build(model, checkpoint, arguments)` runs the user's code if needed."""
    description = _read_description(folder / DESCRIPTION)
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}. {_RESTORE}")
    checkpoint = read_checkpoint(folder / WEIGHTS, ema=False, trust=False)
    constants, module = {}, None
    if (folder / CONSTANTS).exists():
        constants = read_checkpoint(folder / CONSTANTS, ema=False, trust=False).tensors
    if description.built_from == "code":
        if not (description.model and trust):
            mend = (
                f"Add --trust to build it with {description.model}, or load"
                if description.model
                else "Load"
            )
            raise InputError(
                f"{folder} holds a network that only its own code can build. "
                f"{mend} {WEIGHTS} into your module."
            )
        module = build(description.model, None, description.arguments).module
    return _assembled(description, checkpoint, constants, folder, module)


def _assembled(
    description: Description,
    checkpoint: Checkpoint,
    constants: dict[str, Tensor],
    folder: Path,
    module: nn.Module | None = None,
) -> Classifier:
    head = (description.head.path, description.head.built()) if description.head else None
    if description.graph is not None:
        module = SavedNetwork(description.graph, _cpu_copies(checkpoint.tensors), constants, head)
    else:
        if module is None:
            library, _, name = (description.model or "").partition(":")
            if library not in BY_NAME:
                raise InputError(f"{folder / DESCRIPTION} is damaged at 'model'. {_RESTORE}")
            with sources.weights_only():
                module = BY_NAME[library](name, checkpoint, description.arguments).module
        if head:
            module = heads.replace_layer(module, *head)
    checkpoint.load_into(module, printable(folder))
    model = Classifier(module).variant(spec=description.preprocessing).eval()
    model.vocabulary, model.remedied = description.classes, description.training
    if description.built_from != "graph" and description.model:
        model.recipe = description.model, description.arguments
    return model


def _read_description(path: Path) -> Description:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {DESCRIPTION}. Name a folder under mitigate's models/, or for "
            f"a transformers folder write hf:{path.parent}."
        )
    text = read_text(path)
    try:
        content = json.loads(text)
        if (version := int(content["schema_version"])) <= SCHEMA_VERSION:
            return Description.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at '{where}'. {_RESTORE}") from error
    except (ValueError, KeyError, TypeError) as error:
        cause = brief(error)
        raise InputError(f"{path} does not describe a model ({cause}). {_RESTORE}") from error
    raise InputError(
        f"{path} has format version {version}, and this Cuecheck reads up to {SCHEMA_VERSION}. "
        "Upgrade Cuecheck."
    )


def _trace(module: nn.Module, images: Tensor) -> tuple[Graph, dict[str, Tensor]]:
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
    name: str = str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__
    _operation(name)  # raises if it could not be loaded again
    return name


@functools.cache
def _operation(name: str) -> Callable[..., Any]:
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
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
            for name in _input_names([step["arguments"], *step["options"].values()])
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
            for name in _input_names(step["arguments"]):
                if self._last_use.get(name) == place:
                    values.pop(name, None)
        output: Tensor = values[graph["output"]]
        return self.get_submodule(self._head)(output) if self._head else output


def _input_names(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for item in value for name in _input_names(item)]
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

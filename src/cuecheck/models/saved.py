"""A model's folder: `model.safetensors`, and `model.json`, which says how to build the network."""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import atomic, printable, read_text, write_text
from cuecheck.core.spec import InputSpec
from cuecheck.models import graph, heads, sources
from cuecheck.models.calling import Scores
from cuecheck.models.checkpoints import Checkpoint, read_checkpoint
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Vocabulary
from cuecheck.results.record import TrainingRecord

SCHEMA_VERSION = 2
DESCRIPTION, WEIGHTS, CONSTANTS = "model.json", "model.safetensors", "constants.safetensors"

_RESTORE = "Restore it, or repeat the command that wrote it."
_BY_NAME = {
    "timm": sources.from_timm,
    "torchvision": sources.from_torchvision,
    "builtin": sources.from_builtin,
}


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
    graph: dict[str, Any] | None = None


def save_model(model: Classifier, folder: Path) -> str | None:
    """Returns a warning if the folder cannot be loaded by itself."""
    model = model.variant(module=copy.deepcopy(model.module).cpu().eval())
    state = _packed(model.module.state_dict())
    checkpoint = Checkpoint(folder / WEIGHTS, state, "")
    reason = ""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for describe in list(_descriptions(model)):
            try:
                description, constants = describe()
                if description.built_from != "code":
                    _require_alike(_assembled(description, checkpoint, constants, folder), model)
                break
            except Exception as error:  # the next way may still work, and the last always does
                reason = brief(error)
    (folder / DESCRIPTION).unlink(missing_ok=True)  # never beside weights that it does not describe
    for name, tensors in ((WEIGHTS, state), (CONSTANTS, _packed(constants))):
        (folder / name).unlink(missing_ok=True)
        if tensors:
            with atomic(folder / name) as file:
                file.write(safetensors.torch.save(tensors))
    content = description.model_dump(mode="json", fallback=repr)
    write_text(folder / DESCRIPTION, json.dumps(content, indent=1) + "\n")
    if description.built_from != "code":
        return None
    return f"The network cannot be traced ({reason}), so {folder} loads only with its code."


def _require_alike(again: Classifier, model: Classifier) -> None:
    for count in (1, 4):
        found, expected = (one(model.fixed_input()[:count]).softmax(1) for one in (again, model))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def _packed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}


def _descriptions(
    model: Classifier,
) -> Iterator[Callable[[], tuple[Description, dict[str, Tensor]]]]:
    """Ways to describe the model, best first, each as a function that may fail."""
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
    plain = Description(
        schema_version=SCHEMA_VERSION if model.spec.needs_version_2 else 1,
        built_from="code",
        model=name and printable(name),
        arguments=dict(arguments),
        preprocessing=model.spec,
        classes=model.vocabulary,
        head=head,
        training=model.remedied,
    )

    def traced() -> tuple[Description, dict[str, Tensor]]:
        part = heads.Body(model.module, path) if path else Scores(model.module, model.scores_place)
        steps, constants = graph.trace(part, model.network_input(model.fixed_input()))
        return plain.model_copy(update={"built_from": "graph", "graph": steps}), constants

    def named() -> tuple[Description, dict[str, Tensor]]:
        json.dumps(plain.arguments)
        return plain.model_copy(update={"built_from": "name"}), {}

    if name and name.partition(":")[0] in _BY_NAME:
        yield named
    yield traced
    yield lambda: (plain, {})


def load_saved(folder: Path, trust: bool, build: Callable[..., sources.Built]) -> Classifier:
    """`build(model, checkpoint, arguments)` makes a network from the user's own code."""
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
        module = graph.SavedNetwork(description.graph, _packed(checkpoint.tensors), constants, head)
    else:
        if module is None:
            library, _, name = (description.model or "").partition(":")
            if library not in _BY_NAME:
                raise InputError(f"{folder / DESCRIPTION} is damaged at 'model'. {_RESTORE}")
            with sources.weights_only():
                module = _BY_NAME[library](name, checkpoint, description.arguments).module
        if head:
            module = heads.replaced(module, *head)
    checkpoint.load_into(module, printable(folder))
    model = Classifier(module).variant(spec=dataclasses.replace(description.preprocessing)).eval()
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
    text, mend = read_text(path), _RESTORE
    try:
        content = json.loads(text)
        if (version := int(content["schema_version"])) <= SCHEMA_VERSION:
            return Description.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at '{where}'. {mend}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not describe a model ({brief(error)}). {mend}") from error
    raise InputError(
        f"{path} has format version {version}, and this Cuecheck reads up to {SCHEMA_VERSION}. "
        "Upgrade Cuecheck."
    )

"""Calling a user's module or plain function, and finding the classes' scores in what it returns."""

import functools
import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from cuecheck.core.errors import InputError, listing

LINEAR = frozenset({"Addmm", "Mm", "Linear", "Convolution"})
_CLOSING = LINEAR | {"Softmax", "LogSoftmax", "Sigmoid", "LogSigmoid"}
_RESHAPING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias"}
    | {"Select", "Slice", "Index"}
)


@contextmanager
def evaluating(module: nn.Module, unless: bool = False) -> Iterator[None]:
    """Put `module` in eval mode, and give each submodule its own mode back afterwards."""
    parts = () if unless else module.modules()
    training = [part for part in parts if getattr(part, "training", False)]  # frozen: no mode
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def class_scores(output: object, count: int, source: str, place: int | None = None) -> Tensor:
    """The [N, classes] tensor in whatever the module returned; of several, the one at `place`."""
    found = score_candidates(output, count)
    if len(found) == 1:
        return found[0]
    if not found or (place is None and (place := index_of_logits(found)) is None):
        parts = parts_of(output)
        shapes = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        what, mend = (
            listing(shapes),
            "Wrap it in a module that returns one [images, classes] tensor.",
        )
        if source.lower().endswith(".onnx") and isinstance(output, Mapping):
            what, mend = listing(output), "Name the right output with --model-arg output=NAME."
        elif len({part.shape for part in found}) > 1:
            mend += " Or list its classes with --classes, so that their number tells."
        raise InputError(
            f"{source} returns {what} for {count} images, so its logits cannot be told. {mend}"
        )
    return found[place]


class ScoresOnly(nn.Module):
    """Wraps `module` so that it returns only its [N, outputs] scores."""

    def __init__(self, module: nn.Module, place: int | None = None) -> None:
        super().__init__()
        self.module, self.place = module, place

    def forward(self, images: Tensor) -> Tensor:
        return class_scores(self.module(images), images.shape[0], "the model", self.place)


def parts_of(output: object) -> list[object]:
    """The items in what a module returned, without those of an auxiliary head."""
    if is_dataclass(output) or isinstance(output, SimpleNamespace):
        output = output if isinstance(output, Mapping) else vars(output)
    if isinstance(output, Mapping):
        main = [part for name, part in output.items() if "aux" not in str(name).lower()]
        return main or list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def _named_logits(output: object) -> object:
    """The entry or attribute called `logits`, at any depth, or None."""
    own = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    inner = (_named_logits(part) for part in parts_of(output) if part is not output)
    return own if own is not None else next((one for one in inner if one is not None), None)


def score_candidates(output: object, count: int) -> list[Tensor]:
    """The least deeply nested tensors that have a row of numbers for each of `count` images."""
    named = _named_logits(output)
    parts = parts_of(output if named is None else named)
    nested = [inner for part in parts for inner in parts_of(part) if inner is not part]
    if count == 1:  # a closing squeeze() drops the batch axis too
        parts = [p.reshape(1, -1) if isinstance(p, Tensor) and p.ndim < 2 else p for p in parts]
    found = [
        part.reshape(count, -1)
        for part in parts
        if isinstance(part, Tensor)
        and part.is_floating_point()
        and part.shape[:1] == (count,)
        and all(side == 1 for side in part.shape[2:])
    ]
    return found or (score_candidates(nested, count) if nested else [])


def index_of_logits(found: Sequence[Tensor], classes: int = 0) -> int | None:
    """The index of the logits in `found`, or None. Autograd's graph tells them from features."""
    places = [
        n
        for n, part in enumerate(found)
        if not any(torch.equal(part, z) for z in found[:n])
        and not any(_is_derived_from(part, z) for z in found)
    ]
    if fitting := [n for n in places if found[n].shape[1] == classes]:
        places = fitting
    if len(places) > 1:
        before = {n: ancestors(found[n].grad_fn) for n in places}
        closing = [n for n in places if last_step(found[n]) in _CLOSING]
        wide = [n for n in places if found[n].shape[1] > 1 or n in closing]
        places = [
            n
            for n in closing
            if not any(_origin(found[n]) in before[m] for m in wide if m != n)
            and all(_origin(found[m]) in before[n] for m in closing)
        ]
    return places[0] if len(places) == 1 else None


def last_step(scores: Tensor) -> str:
    """The operation that made `scores`, such as `Sigmoid`. It is empty if there is no graph."""
    return _step_name(_origin(scores))


def _is_derived_from(part: Tensor, logits: Tensor) -> bool:
    """Whether `part` is the probabilities, the top score or the top class of `logits`."""
    if torch.equal(part, logits):
        return False
    part, logits = part.detach().float(), logits.detach().float()
    forms = [logits.sigmoid()]
    if logits.shape[1] > 1:
        forms += [logits.softmax(1), logits.log_softmax(1)]
        forms += [form.amax(1, keepdim=True) for form in (logits, *forms)]
        forms.append(logits.argmax(1, keepdim=True).float())
    return any(
        form.shape == part.shape and (part / whole).allclose(form, atol=2e-3)
        for form in forms
        for whole in ((1, 100) if part.min() >= 0 and part.max() > 1 else (1,))  # or percentages
    )


def _step_name(node: Node | None) -> str:
    return node.name().partition("Backward")[0] if node else ""


def _origin(scores: Tensor) -> Node | None:
    node = scores.grad_fn
    while node and _step_name(node) in _RESHAPING:
        node = node.next_functions[0][0]
    return node


def ancestors(node: Node | None, stop: Node | None = None) -> set[Node]:
    """The node, and all that it was computed from by paths that avoid `stop`."""
    seen, waiting = set(), [node]
    while waiting:
        if (here := waiting.pop()) is not None and here is not stop and here not in seen:
            seen.add(here)
            waiting += [earlier for earlier, _ in here.next_functions]
    return seen


class InferenceOnly(nn.Module):
    """A model that hides its weights, so that nothing tunes, trains or moves it."""

    runner = ""  # what runs it, for the record

    def __init__(self) -> None:
        super().__init__()
        self.input_device = torch.device("cpu")  # where its images are sent
        self.inner: tuple[nn.Module, ...] = ()  # a tuple hides them from `eval` and `to`
        self.digest = ""  # the hash of the file that it came from
        self.nonce = ""  # keeps a model that cannot be fingerprinted from old cache entries

    def __deepcopy__(self, memo: object) -> Self:
        return self


class WrappedFunction(InferenceOnly):
    """A callable from a [N, 3, H, W] tensor to scores, as a tensor, an array or lists."""

    runner = "your function"

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.inner = function, _modules_named_by(function)
        self.nonce = uuid.uuid4().hex
        if weights := [weight for module in self.inner for weight in module.parameters()]:
            self.input_device = weights[0].device

    def forward(self, images: Tensor) -> object:
        with ExitStack() as stack:
            for module in self.inner:
                stack.enter_context(evaluating(module))
            output = self.function(images.to(self.input_device))
        return _as_tensors(getattr(output, "logits", output), images.device)


def _modules_named_by(function: Any) -> tuple[nn.Module, ...]:
    """The modules that a function names directly, as in `lambda images: net(images)`."""
    if isinstance(function, nn.Module):
        return (function,)
    if isinstance(function, functools.partial):
        near = [*_modules_named_by(function.func), *function.args, *function.keywords.values()]
    else:
        owner = getattr(function, "__self__", function)
        near = (
            [owner] if isinstance(owner, nn.Module) else [*getattr(owner, "__dict__", {}).values()]
        )
        with suppress(TypeError, ValueError):  # not written in Python
            named = inspect.getclosurevars(function)
            near += [*named.nonlocals.values(), *named.globals.values()]
    return tuple({id(part): part for part in near if isinstance(part, nn.Module)}.values())


def _as_tensors(output: Any, device: torch.device) -> object:
    if isinstance(output, Tensor):
        return output.to(device)
    if isinstance(output, Mapping):
        return {name: _as_tensors(part, device) for name, part in output.items()}
    # A list of matrices holds several outputs, as ONNX Runtime's does. Other lists hold rows.
    if isinstance(output, tuple) or (
        isinstance(output, list) and any(getattr(part, "ndim", 0) > 1 for part in output)
    ):
        return tuple(_as_tensors(part, device) for part in output)
    if isinstance(output, list) or hasattr(output, "__array__"):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(output)).to(device)
    return output

"""Models that can be called but not trained: plain functions, and the base of exported models."""

import functools
import inspect
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cuecheck.models.outputs import evaluating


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

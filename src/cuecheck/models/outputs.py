"""Which of a module's outputs holds the classes' scores, and which step made it."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.autograd.graph import Node

LINEAR = frozenset({"Addmm", "Mm", "Linear", "Convolution"})
_CLOSING = LINEAR | {"Softmax", "LogSoftmax", "Sigmoid", "LogSigmoid"}
_RESHAPING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias"}
    | {"Select", "Slice", "Index"}
)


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


def candidates(output: object, count: int) -> list[Tensor]:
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
    return found or (candidates(nested, count) if nested else [])


def place_of_scores(found: Sequence[Tensor], classes: int = 0) -> int | None:
    """None if it cannot be told. Outputs that carry their graph can be told from features."""
    places = [
        n
        for n, part in enumerate(found)
        if not any(torch.equal(part, z) for z in found[:n])
        and not any(_restates(part, z) for z in found)
    ]
    if fitting := [n for n in places if found[n].shape[1] == classes]:
        places = fitting
    if len(places) > 1:
        before = {n: _ancestors(found[n].grad_fn) for n in places}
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
    """As autograd names it, less `Backward`; empty for a tensor with no graph."""
    return _name(_origin(scores))


def _restates(part: Tensor, logits: Tensor) -> bool:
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


def _name(node: Node | None) -> str:
    return node.name().partition("Backward")[0] if node else ""


def _origin(scores: Tensor) -> Node | None:
    node = scores.grad_fn
    while node and _name(node) in _RESHAPING:
        node = node.next_functions[0][0]
    return node


def _ancestors(node: Node | None) -> set[Node]:
    """With the node itself."""
    seen, waiting = set(), [node]
    while waiting:
        if (here := waiting.pop()) is not None and here not in seen:
            seen.add(here)
            waiting += [earlier for earlier, _ in here.next_functions]
    return seen

"""Which of a module's outputs holds the classes' scores, and which step made it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

LINEAR = frozenset({"Addmm", "Mm", "Linear", "Convolution"})
_CLOSING = LINEAR | {"Softmax", "LogSoftmax", "Sigmoid"}
_RESHAPING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias"}
    | {"Select", "Slice", "Index"}
)


def parts_of(output: object) -> Sequence[object]:
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    output = getattr(output, "logits", output)
    return output if isinstance(output, tuple | list) else [output]


def candidates(output: object, count: int) -> list[Tensor]:
    """The parts that have a row of numbers for each of `count` images."""
    parts = parts_of(output)
    if count == 1:  # a closing squeeze() drops the batch axis too
        parts = [p.reshape(1, -1) if isinstance(p, Tensor) and p.ndim < 2 else p for p in parts]
    return [
        part.reshape(count, -1)
        for part in parts
        if isinstance(part, Tensor)
        and part.is_floating_point()
        and part.shape[:1] == (count,)
        and all(side == 1 for side in part.shape[2:])
    ]


def place_of_scores(found: Sequence[Tensor], classes: int = 0) -> int | None:
    """None if it cannot be told. Outputs that carry their graph can be told from features."""
    places = [n for n, part in enumerate(found) if not any(_restates(part, z) for z in found)]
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
    if part is logits or part.shape != logits.shape or torch.equal(part, logits):
        return False
    part, logits = part.detach().float(), logits.detach().float()
    forms = [logits.sigmoid(), logits.softmax(1), logits.log_softmax(1)]
    return any(part.allclose(form, atol=2e-3) for form in forms[: 3 if part.shape[1] > 1 else 1])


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

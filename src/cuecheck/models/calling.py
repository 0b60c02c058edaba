"""Calling a user's module: in eval mode, and for its scores alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from cuecheck.core.errors import InputError, listing


@contextmanager
def evaluating(module: nn.Module, unless: bool = False) -> Iterator[None]:
    """Eval mode for a while, after which each part has its own mode again."""
    training = [] if unless else [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def class_scores(output: object, count: int, source: str) -> Tensor:
    """The [N, classes] tensor in whatever the module returned."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    output = getattr(output, "logits", output)
    parts = output if isinstance(output, tuple | list) else [output]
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
    if len(found) != 1:
        shapes = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        raise InputError(
            f"{source} returns {listing(shapes)} for {count} images, so its logits cannot be "
            "told. Wrap it in a module that returns one [images, classes] tensor."
        )
    return found[0]


class Scores(nn.Module):
    """`module`, returning one [N, outputs] tensor."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return class_scores(self.module(images), images.shape[0], "the model")

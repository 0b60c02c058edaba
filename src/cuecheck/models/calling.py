"""Calling a user's module: in eval mode, and for its scores alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from cuecheck.core.errors import InputError, listing
from cuecheck.models.outputs import candidates, parts_of, place_of_scores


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


def class_scores(output: object, count: int, source: str, place: int | None = None) -> Tensor:
    """The [N, classes] tensor in whatever the module returned; of several, the one at `place`."""
    found = candidates(output, count)
    if len(found) == 1:
        return found[0]
    if not found or (place is None and (place := place_of_scores(found)) is None):
        parts = parts_of(output)
        shapes = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        raise InputError(
            f"{source} returns {listing(shapes)} for {count} images, so its logits cannot be "
            "told. Wrap it in a module that returns one [images, classes] tensor."
        )
    return found[place]


class Scores(nn.Module):
    """`module`, returning one [N, outputs] tensor."""

    def __init__(self, module: nn.Module, place: int | None = None) -> None:
        super().__init__()
        self.module, self.place = module, place

    def forward(self, images: Tensor) -> Tensor:
        return class_scores(self.module(images), images.shape[0], "the model", self.place)

"""Calling a user's module: in eval mode, and for its scores alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from cuecheck.core.errors import InputError, listing
from cuecheck.models.outputs import candidates, parts_of, place_of_scores


@contextmanager
def evaluating(module: nn.Module, unless: bool = False) -> Iterator[None]:
    """Eval mode for a while, after which each part has its own mode again."""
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
    found = candidates(output, count)
    if len(found) == 1:
        return found[0]
    if not found or (place is None and (place := place_of_scores(found)) is None):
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


class Scores(nn.Module):
    """`module`, returning one [N, outputs] tensor."""

    def __init__(self, module: nn.Module, place: int | None = None) -> None:
        super().__init__()
        self.module, self.place = module, place

    def forward(self, images: Tensor) -> Tensor:
        return class_scores(self.module(images), images.shape[0], "the model", self.place)

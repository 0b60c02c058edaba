"""What AugMix and its descendants share: simple augmentations, and a loss for agreeing on them."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as edits

Severity = Annotated[int, Field(ge=1, le=10, description="Of each augmentation.")]
Consistency = Annotated[
    float, Field(ge=0, description="The weight of the Jensen-Shannon divergence.")
]

_TOGETHER = 32  # images that share their operations, though not the weights that blend them


def jensen_shannon(logits: Tensor) -> Tensor:
    """Between the [views, N, classes] predictions, as a mean over images."""
    each = logits.log_softmax(2)
    mixture = each.exp().mean(0).clamp_min(1e-7).log()
    return (each.exp() * (each - mixture)).sum(2).mean()


def in_groups(edit: Callable[[Tensor], Tensor], images: Tensor, copies: int = 1) -> Tensor:
    """`edit` on `copies` of the images, as bytes. It is called anew for each group."""
    levels = (images * 255).round().byte().contiguous().repeat(copies, 1, 1, 1)
    groups = levels.split(min(_TOGETHER, len(images)))
    return torch.cat([edit(group) for group in groups]) / 255


def operation(levels: Tensor, severity: int) -> Tensor:
    """One of AugMix's nine operations, none of which resembles a corruption that is tested."""
    which, amount = int(torch.randint(9, ())), float(2 * torch.rand(()) - 1) * severity / 10
    height, width = levels.shape[2:]

    def moved(
        angle: float = 0, x: float = 0, y: float = 0, shear: tuple[float, float] = (0, 0)
    ) -> Tensor:
        found: Tensor = edits.affine(
            levels, angle, [x, y], 1.0, list(shear), InterpolationMode.BILINEAR
        )
        return found

    operations: tuple[Callable[[], Tensor], ...] = (
        lambda: moved(angle=30 * amount),
        lambda: moved(x=width / 3 * amount),
        lambda: moved(y=height / 3 * amount),
        lambda: moved(shear=(17 * amount, 0)),
        lambda: moved(shear=(0, 17 * amount)),
        lambda: edits.posterize(levels, 4 - int(3.99 * abs(amount))),
        lambda: edits.solarize(levels, 255 * (1 - abs(amount))),
        lambda: edits.autocontrast(levels),
        lambda: edits.equalize(levels),
    )
    return operations[which]()


def chain(levels: Tensor, severity: int) -> Tensor:
    """One to three operations in a row."""
    for _ in range(int(torch.randint(1, 4, ()))):
        levels = operation(levels, severity)
    return levels

"""Which small windows of an image carry its class."""

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.edits.matching import detail, peaks
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.attribution import IntegratedGradients, Occlusion, attribution_for
from cuecheck.results.record import Cost

_SIZES = (0.11, 0.2, 0.33)  # of the shorter side
_SMALLEST = 5  # pixels


def window_sides(shape: tuple[int, int]) -> list[int]:
    return sorted({max(round(share * min(shape)), _SMALLEST) for share in _SIZES})


def heat_of(
    model: Classifier, run: Run, images: Tensor, others: Tensor, label: int, by_gradient: bool
) -> Tensor:
    """[N, H, W]: how much each pixel speaks for `label`, beside the images of `others`."""
    targets = torch.full((len(images),), label)
    if by_gradient:
        return attribution_for(model, run, others)(model, images, targets)
    # Occlusion's cells are coarse, and within one a mark is where the edges are.
    return Occlusion(run, others)(model, images, targets) * detail(images).abs().mean(1)


def cost_of(run: Run, by_gradient: bool) -> Cost:
    """The passes that `heat_of` takes for one image."""
    return IntegratedGradients.cost if by_gradient else Occlusion(run).cost


def hottest(heat: Tensor, side: int, barred: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The heat and place of each image's hottest window; -inf if all touch `barred`."""
    means = _box_means(heat, side)
    if barred is not None:
        means = means.masked_fill(_box_means(barred.float(), side) > 0, -torch.inf)
    return peaks(means)


def _box_means(maps: Tensor, side: int) -> Tensor:
    """From running sums, whose cost does not grow with the side."""
    sums = functional.pad(maps.double().cumsum(1).cumsum(2), (1, 0, 1, 0))
    rows = sums[:, side:] - sums[:, :-side]
    return ((rows[:, :, side:] - rows[:, :, :-side]) / side**2).to(maps.dtype)

"""Which small windows of an image carry its class."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.edits.matching import detail, peaks
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier

BLENDS = (0.6, 0.9)  # how far from another class's image towards this one a gradient is taken
OCCLUSIONS = 5  # along each side

_SIZES = (0.11, 0.2, 0.33)  # of the shorter side
_SMALLEST = 5  # pixels


def window_sides(shape: tuple[int, int]) -> list[int]:
    return sorted({max(round(share * min(shape)), _SMALLEST) for share in _SIZES})


def margins(logits: Tensor, label: int) -> Tensor:
    """The class's log-odds, which unlike its probability never saturate."""
    rest = torch.cat([logits[:, :label], logits[:, label + 1 :]], 1).float()
    return logits[:, label] - rest.logsumexp(1)


def by_gradient(model: Classifier, run: Run, images: Tensor, others: Tensor, label: int) -> Tensor:
    """[N, H, W]: integrated gradients (Sundararajan et al., 2017) from other classes' images."""
    heat = torch.zeros_like(images[:, 0])
    for turn, blend in enumerate(BLENDS):
        start = others[(len(BLENDS) * torch.arange(len(images)) + turn) % len(others)]
        _, slopes = run.gradient(model, start.lerp(images, blend), lambda z, _: margins(z, label))
        heat += (slopes.cpu() * (images - start)).sum(1)
    return heat


def by_occlusion(model: Classifier, run: Run, images: Tensor, others: Tensor, label: int) -> Tensor:
    """What the class loses when a third of each side comes from another class's image."""
    spans = [
        [
            slice(i * n // (OCCLUSIONS + 1), (i + 2) * n // (OCCLUSIONS + 1))
            for i in range(OCCLUSIONS)
        ]
        for n in images.shape[2:]
    ]
    donors = others[torch.arange(len(images)) % len(others)]
    before = margins(run.logits(model, images), label).cpu()
    heat, visits = torch.zeros_like(images[:, 0]), torch.zeros(images.shape[2:])
    for rows, columns in itertools.product(*spans):
        hidden = images.clone()
        hidden[..., rows, columns] = donors[..., rows, columns]
        lost = before - margins(run.logits(model, hidden), label).cpu()
        heat[:, rows, columns] += lost[:, None, None]
        visits[rows, columns] += 1
    # The cells are coarse, and within one a mark is where the edges are.
    return heat / visits * detail(images).abs().mean(1)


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

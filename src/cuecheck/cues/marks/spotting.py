"""Where a class's images repeat one another and other classes' do not, found without the model.

Small patches of detail are compared: on a grid for a mark that stays in place, and at each image's
strongest points for one that moves.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.cues.marks.repeating import Window, fewest_alike
from cuecheck.edits.matching import Matcher, edge_width

_POINTS = 64  # of each image
_REACH = 4  # of a patch from its middle, in edge widths
_QUIET = 0.02  # detail below this is noise, which must match nothing well
_SPOTS = 3  # the most that are kept, both of fixed and of moving ones
_FIXED_LEAD, _MOVING_LEAD = 0.6, 0.35  # in correlation; ordinary classes seldom reach them


@dataclass(frozen=True)
class Spot:
    """A point in one of the class's images, around which others of them look the same."""

    row: int
    down: int
    across: int

    def window(self, side: int, shape: tuple[int, int]) -> Window:
        top, left = (
            min(max(middle - side // 2, 0), length - side)
            for middle, length in zip((self.down, self.across), shape, strict=True)
        )
        return Window(self.row, top, left, side)


def repeated_spots(own: Matcher, others: Matcher) -> list[Spot]:
    """The points of `own` that are most like its other images, and least like `others`."""
    detail, count = torch.cat([own.searched, others.searched]), len(own)
    reach = _REACH * edge_width(own.shape)
    points = _strongest_points(detail, reach)
    moving = _patches(detail, points, reach)
    whitening = _whitening(moving.flatten(0, 1))
    moving = _unit(moving @ whitening)
    every = moving.flatten(0, 1).T
    nearest = [(one @ every).unflatten(1, moving.shape[:2]).amax(2) for one in moving[:count]]

    lines = (torch.linspace(reach, n - 1 - reach, n // (2 * reach) + 1).long() for n in own.shape)
    grid = torch.cartesian_prod(*lines).to(detail.device).expand(len(detail), -1, -1)
    fixed = _unit(_patches(detail, grid, reach) @ whitening).transpose(0, 1)
    in_place = (fixed[:, :count] @ fixed.mT).transpose(0, 1)
    return [
        *_best(in_place, grid, _FIXED_LEAD),
        *_best(torch.stack(nearest), points, _MOVING_LEAD),
    ]


def _strongest_points(detail: Tensor, reach: int) -> Tensor:
    """[N, points, 2]: the peaks of detail, which fall on the same parts of a mark anywhere."""
    energy = detail.square().sum(1)[None].contiguous(memory_format=torch.channels_last)
    energy = functional.avg_pool2d(energy, 3, 1, 1)[..., reach:-reach, reach:-reach]
    most, near = energy, reach // 2
    for kernel, padding in (((2 * near + 1, 1), (near, 0)), ((1, 2 * near + 1), (0, near))):
        most = functional.max_pool2d(most, kernel, 1, padding)
    peaks = (energy * (energy == most))[0].flatten(1)
    at, width = peaks.topk(min(_POINTS, peaks.shape[1])).indices, energy.shape[3]
    return torch.stack([at // width, at % width], 2) + reach


def _patches(detail: Tensor, points: Tensor, reach: int) -> Tensor:
    """[N, points, values]: the detail around each point."""
    steps, strides = torch.arange(-reach, reach + 1, reach // _REACH), (detail.shape[3], 1)
    middles, offsets = (
        (x.to(detail.device) * points.new_tensor(strides)).sum(-1)
        for x in (points, torch.cartesian_prod(steps, steps))
    )
    places = (middles[..., None] + offsets).flatten(1)[:, None].expand(-1, 3, -1)
    found: Tensor = detail.flatten(2).gather(2, places).unflatten(2, (points.shape[1], -1))
    return found.transpose(1, 2).flatten(2)


def _whitening(patches: Tensor) -> Tensor:
    """A map that shrinks the commonest patterns, since plain edges match in any two images."""
    powers, axes = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu())
    usual = powers.mean() + 1e-9
    return torch.mul(axes, (usual / (powers.clamp_min(0) + usual)).sqrt()).to(patches.device)


def _unit(patches: Tensor) -> Tensor:
    floor = patches.shape[-1] * _QUIET**2 / 2
    return patches.mul((patches.square().sum(-1, keepdim=True) + floor).rsqrt())


def _best(likeness: Tensor, points: Tensor, least: float) -> list[Spot]:
    """Picks points of different images. `likeness` is [own images, points, all images]."""
    own, others = likeness.tensor_split([len(likeness)], 2)
    copies = own.topk(fewest_alike(len(own))).values[..., 1:].mean(2)  # the first is itself
    # Not the very best of the others, since a few of them may hold the mark too.
    chance = others.topk(others.shape[2] // 10 + 1).values[..., -1]
    leads, places = (copies - chance).cpu().max(1)
    rows = leads.argsort(descending=True, stable=True)[:_SPOTS].tolist()
    return [
        Spot(row, *points[row, int(places[row])].tolist()) for row in rows if leads[row] > least
    ]

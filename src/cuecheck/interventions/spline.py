"""Random thin-plate-spline deformations. Points are (x, y), from -1 to 1 across the pixels."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.base import quick_uniform

_TINY = 1e-30  # makes r² log r² vanish at 0
_LATTICE = 64
_CACHED_VALUES = 250_000


def corners(grid: int) -> Tensor:
    """Of `grid` × `grid` cells, as [(grid + 1)², 2]."""
    axis = torch.linspace(-1, 1, grid + 1, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis).flip(1)


def moved_corners(seeds: Tensor, grid: int, strength: float) -> Tensor:
    """For each seed, the corners plus Gaussian noise of deviation `strength`."""
    points = corners(grid)
    shares = quick_uniform(seeds, points.numel()).double() + 2**-25  # never 0
    noise: Tensor = torch.special.ndtri(shares).view(-1, *points.shape)
    return points + strength * noise


class Bend:
    """For each seed, the deformation that puts the grid's corners on `moved_corners`.

    It serves any images of the same count, size and device as `like`.
    """

    def __init__(self, like: Tensor, seeds: Tensor, strength: float, grid: int = 4) -> None:
        moved = moved_corners(seeds, grid, strength)
        self._places = sources(moved, corners(grid), like) if strength else None

    def __call__(self, images: Tensor, outside: Literal["zeros", "border"] = "zeros") -> Tensor:
        if self._places is None:  # sampling would round
            return images
        return functional.grid_sample(
            images, self._places, padding_mode=outside, align_corners=True
        )


def sources(moved: Tensor, original: Tensor, like: Tensor) -> Tensor:
    """At each pixel of `like`, the spline that takes `moved` to `original`, as [N, H, W, 2].

    Along a side of over 64 pixels it is interpolated, since a logarithm for every point and pixel
    would cost more than all the rest.
    """
    points = moved.shape[1]
    weights, affine = _solved(moved, original).mT.to(like).split([points, 3], 2)
    (y, to_rows), (x, to_columns) = (_lattice(side, like) for side in like.shape[2:])
    across = (x - moved[..., :1].to(like)).square_()[:, :, None]
    down = (y - moved[..., 1:].to(like)).square_().add_(_TINY)[..., None]
    constant, by_x, by_y = affine[..., None].split(1, 2)
    places: Tensor = (constant + by_x * x) + by_y * y[:, None]
    together = max(_CACHED_VALUES // (points * len(x) * len(y)), 1) if like.is_cpu else len(moved)
    for first in range(0, len(moved), together):
        some = slice(first, first + together)
        squares = (across[some] + down[some]).flatten(2)
        places[some].flatten(2).baddbmm_(weights[some], squares.log().mul_(squares))
    if to_rows is not None:
        places = to_rows @ places
    if to_columns is not None:
        places = places @ to_columns.T
    return places.movedim(1, -1)


def _lattice(side: int, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where to evaluate along one side, and the cubic interpolation from there to its pixels."""
    pixels = torch.linspace(-1, 1, side).to(like)
    if side <= _LATTICE:
        return pixels, None
    spacing = 2 / (_LATTICE - 3)
    nodes = torch.linspace(-1 - spacing, 1 + spacing, _LATTICE).to(like)
    t = (pixels[:, None] - nodes).abs() / spacing
    lagrange = (t - 1) * (t - 2) * torch.where(t < 1, (t + 1) / 2, (3 - t) / 6)
    return nodes, lagrange * (t < 2)


def _solved(moved: Tensor, original: Tensor) -> Tensor:
    """[N, points + 3, 2]: each point's weight, then the affine part. Small, so on the CPU."""
    x, y = moved.unbind(2)
    squares = (x[:, None] - x[..., None]).square() + (y[:, None] - y[..., None]).square() + _TINY
    plane = functional.pad(moved, (1, 0), value=1)
    upper = torch.cat([squares * squares.log(), plane], 2)
    system = torch.cat([upper, functional.pad(plane.mT, (0, 3))], 1)
    targets = functional.pad(original, (0, 0, 0, 3)).expand(len(moved), -1, -1)
    solution: Tensor = torch.linalg.solve(system, targets)
    return solution

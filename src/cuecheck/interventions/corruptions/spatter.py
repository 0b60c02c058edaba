"""Water and mud on the lens."""

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.interventions.corruptions.canvas import Canvas
from cuecheck.interventions.corruptions.filters import separable, smooth

WATER = (175 / 255, 238 / 255, 238 / 255)
MUD = (63 / 255, 42 / 255, 20 / 255)
FARTHEST = 20
STRONG_EDGE = 150
EMBOSS = {(-1, -1): -2, (-1, 0): -1, (0, -1): -1, (0, 1): 1, (1, 0): 1, (1, 1): 2}


def spatter(
    images: Tensor,
    canvas: Canvas,
    mean: float,
    spread: float,
    sigma: float,
    threshold: float,
    water: float,
    mud: float,
) -> Tensor:
    """Either `water` is the strength of clear drops, or `mud` is the blur of opaque ones."""
    liquid = smooth(canvas.normal(1, *canvas.native), sigma).mul_(spread).add_(mean)
    wet = liquid >= threshold
    if mud:
        cover = smooth(wet.float(), mud)
        cover = canvas.fit(cover.mul_(cover >= 0.8), images)
        return (images.new_tensor(MUD)[:, None, None] - images).mul_(cover).add_(images)
    depth = liquid.mul_(wet).mul_(255).floor_().clamp_(max=255)
    shine = depth * _relief(_distance(_outline(depth)))
    # A small image may have no drop at all.
    shine /= shine.amax((2, 3), keepdim=True).clamp_(min=1)
    return canvas.fit(shine, images) * (water * images.new_tensor(WATER)[:, None, None]) + images


def _near(padded: Tensor, down: int, across: int) -> Tensor:
    """Each pixel's neighbour, from a layer padded by one."""
    height, width = padded.shape[2:]
    return padded[..., 1 + down : height - 1 + down, 1 + across : width - 1 + across]


def _outline(depth: Tensor) -> Tensor:
    """Canny's edges. A drop's rim is always a strong edge, so weak ones are not traced."""
    padded = functional.pad(depth, [1] * 4, mode="replicate").short()
    rise, run = padded[..., 2:, :] - padded[..., :-2, :], padded[..., 2:] - padded[..., :-2]
    down = rise[..., :-2] + 2 * rise[..., 1:-1] + rise[..., 2:]
    across = run[..., :-2, :] + 2 * run[..., 1:-1, :] + run[..., 2:, :]
    steep, wide = down.abs(), across.abs()
    slope = steep + wide
    around = functional.pad(slope, [1] * 4)

    def crest(rows: int, columns: int) -> Tensor:
        return (slope > _near(around, -rows, -columns)) & (slope >= _near(around, rows, columns))

    # 12 / 29 is the tangent of 22.5 degrees.
    level, upright = 29 * steep < 12 * wide, 29 * wide < 12 * steep
    falling = (down ^ across) >= 0
    diagonal = ~(level | upright) & (falling & crest(1, 1) | ~falling & crest(1, -1))
    return (slope > STRONG_EDGE) & (level & crest(0, 1) | upright & crest(1, 0) | diagonal)


def _distance(edges: Tensor) -> Tensor:
    """To the nearest edge, up to FARTHEST."""
    squares = (~edges).short() * FARTHEST**2
    for dim in (2, 3):
        source, length = squares.clone(), squares.shape[dim]
        for step in range(1, min(FARTHEST, length)):
            moved = source + step**2
            for start, other in ((0, step), (step, 0)):
                part = squares.narrow(dim, start, length - step)
                torch.minimum(part, moved.narrow(dim, other, length - step), out=part)
    return squares.float().sqrt_()


def _relief(distance: Tensor) -> Tensor:
    """Distances with their histogram flattened, lit from one corner."""
    bins = _box(distance).div_(9).floor_().long().flatten(1)
    counts = torch.stack([row.bincount(minlength=FARTHEST + 1) for row in bins]).cumsum(1)
    above = counts - counts.gather(1, bins.amin(1, keepdim=True))
    tones = (255 * above / above[:, -1:].clamp(min=1)).round()
    heights = tones.gather(1, bins).view_as(distance)
    padded = functional.pad(heights, [1] * 4, mode="reflect")
    for place, weight in EMBOSS.items():
        heights.add_(_near(padded, *place), alpha=weight)
    return _box(heights.clamp_(0, 255))


def _box(layer: Tensor) -> Tensor:
    return separable(layer, (1, 1, 1), "reflect")

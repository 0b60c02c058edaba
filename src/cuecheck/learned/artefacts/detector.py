"""A detector of marks that differ in every image, learned from which images belong to a class.

An image is cut into cells, each described by its colours and strokes. A small network scores the
cells, and an image scores as its best few do (multiple-instance learning). It needs no model.
"""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.interventions.colour import grey

_SIDE = 128  # larger images are scaled down to this
_VISIBLE = 0.2  # the least range of colour in a cell that can hold a mark
_BARRED = -10.0  # added to the score of any other cell
_HIDDEN, _STEPS, _DECAY = 12, 60, 0.005
_SHORTLIST, _BEST = 24, 6  # cells of an image that train, and that make its score
_STEEPEST = -3  # the place among a cell's features of its largest step between two pixels
_LARGEST_HOLE = 0.08  # of the image; a disc is filled in, and the inside of a frame is not


@dataclass(frozen=True)
class Cells:
    features: Tensor  # [N, h, w, features]
    visible: Tensor  # [N, h, w]
    # [starts, N, h, w]: thin strokes, patches of colour, lettering at the edge, contrast there.
    # Each starts a search of its own, since one over all cells settles on broad differences.
    starts: Tensor


def cells_of(images: Tensor) -> Cells:
    parts = [_cells(part) for part in images.float().cpu().split(16)]
    features, visible, starts = zip(*parts, strict=True)
    return Cells(torch.cat(features), torch.cat(visible), torch.cat(starts, 1))


def _cells(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if (side := min(images.shape[2:])) > _SIDE:
        size = [round(n * _SIDE / side) for n in images.shape[2:]]
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
    cell, luma = 4 if side > 64 else 2, grey(images)
    colour = torch.cat([luma, images[:, 2:] - luma, images[:, :1] - luma], 1).contiguous()
    down, across = (colour.diff(dim=n, append=colour.narrow(n, -1, 1)) for n in (2, 3))
    products = [(a * b).sum(1, True) for a, b in ((down, down), (across, across), (down, across))]
    slope = (products[0] + products[1]).sqrt()
    summed = [luma, luma**2, slope, (slope < 0.02).float(), *products, *_ridges(luma)]
    sums = functional.avg_pool2d(torch.cat(summed, 1), cell)
    extremes = torch.cat([colour, -colour, slope], 1).contiguous(memory_format=torch.channels_last)
    peaks = functional.max_pool2d(extremes, cell)

    def around(maps: Tensor, cells: int) -> Tensor:
        return functional.pad(maps, ((cells - 1) // 2, cells // 2) * 2, mode="replicate")

    features = []
    for cells in (4, 2):  # the surroundings, and then the cell itself, whose maps are used below
        means = functional.avg_pool2d(around(sums, cells), cells, 1).unbind(1)
        mean, square, steep, flat, yy, xx, xy, light, dark = means
        most = functional.max_pool2d(around(peaks, cells), cells, 1)
        ranges, energy = most[:, :3] + most[:, 3:6], xx + yy + 1e-3
        straight = ((xx - yy) ** 2 + 4 * xy**2).sqrt() / energy
        two_toned = (square - mean**2).clamp_min(0).sqrt() / (ranges[:, 0] + 0.05)
        light, dark = light.sqrt(), dark.sqrt()
        features += [steep.sqrt(), flat, straight, (xx - yy).abs() / energy, two_toned, light, dark]
    rows, columns = (torch.arange(n).minimum(n - 2 - torch.arange(n)) for n in mean.shape[1:])
    depth = torch.minimum(rows[:, None], columns).clamp(0, 5).float().expand_as(mean)
    contrast, outer = ranges[:, 0], depth <= 3
    features += [mean, *most.unbind(1), contrast, depth]
    starts = [
        (light + dark) * contrast,
        ranges[:, 1] + ranges[:, 2],
        light * contrast * most[:, 0] * (1 - 0.7 * straight) * outer,
        contrast * outer,
    ]
    return torch.stack(features, -1), ranges.amax(1) > _VISIBLE, torch.stack(starts)


def _ridges(luma: Tensor) -> list[Tensor]:
    """How much lighter, and darker, a pixel is than its neighbours on two opposite sides."""
    wide = functional.pad(luma, (2, 2, 2, 2), mode="replicate")
    left, right = luma - wide[..., 2:-2, :-4], luma - wide[..., 2:-2, 4:]
    up, down = luma - wide[..., :-4, 2:-2], luma - wide[..., 4:, 2:-2]
    light = left.minimum(right).maximum(up.minimum(down))
    dark = -left.maximum(right).minimum(up.maximum(down))
    return [light.clamp_min(0), dark.clamp_min(0)]


@dataclass(frozen=True)
class Detector:
    """A network of one hidden layer. A cell that scores above zero looks like the mark."""

    cue: ClassVar[str] = "artefacts"
    first: NDArray[np.float32]
    first_bias: NDArray[np.float32]
    second: NDArray[np.float32]
    second_bias: NDArray[np.float32]

    def arrays(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _raw(self, cells: Cells) -> Tensor:
        layers = [torch.from_numpy(array) for array in self.arrays().values()]
        return _network(cells.features, layers)

    def scores(self, cells: Cells) -> NDArray[np.float32]:
        """For each image. Above zero, it seems to hold the mark."""
        maps = self._raw(cells) + _BARRED * ~cells.visible
        return maps.flatten(1).topk(_BEST).values.mean(1).numpy()

    def crispness(self, cells: Cells) -> NDArray[np.float32]:
        """For each image, the largest step between two pixels in its best cells."""
        best = (self._raw(cells) + _BARRED * ~cells.visible).flatten(1).topk(_BEST).indices
        return cells.features[..., _STEEPEST].flatten(1).gather(1, best).mean(1).numpy()

    def elsewhere(self, cells: Cells) -> NDArray[np.float32]:
        """Each image's score on its ordinary cells, which a small mark leaves alone."""
        ranked = self._raw(cells).flatten(1).sort(1).values
        return ranked[:, int(0.3 * ranked.shape[1]) : int(0.8 * ranked.shape[1])].mean(1).numpy()

    def masks(self, cells: Cells, shape: tuple[int, ...]) -> Tensor:
        """Boolean [N, 1, H, W]: the pieces that hold each image's best cells, a little widened."""
        masks = []
        for scores in (self._raw(cells) + _BARRED * ~cells.visible).numpy():
            # Each cell was described together with the next one down and across.
            near = np.pad(scores > min(0.25 * scores.max(), 0.5), ((1, 0), (1, 0)))
            near = near[1:, 1:] | near[:-1, 1:] | near[1:, :-1] | near[:-1, :-1]
            pieces, _ = ndimage.label(ndimage.maximum_filter(near, 3))
            kept = np.isin(pieces, pieces[scores > max(0.6 * scores.max(), 0)]) & (pieces > 0)
            kept = ndimage.minimum_filter(kept, 3) if kept.any() else kept
            whole = ndimage.binary_fill_holes(kept)
            masks.append(whole if (whole & ~kept).mean() < _LARGEST_HOLE else kept)
        found = torch.from_numpy(np.stack(masks))[:, None].float()
        return functional.interpolate(found, shape[-2:], mode="nearest-exact").bool()


def _network(features: Tensor, layers: list[Tensor]) -> Tensor:
    return ((features @ layers[0] + layers[1]).relu() @ layers[2] + layers[3])[..., 0]


@torch.enable_grad()
def fit_detector(cells: Cells, own: Tensor, seed: int) -> Detector:
    """`own` says which images are of the class. The starts train side by side; the best is kept."""
    raw, barred = cells.features.flatten(1, 2), _BARRED * ~cells.visible.flatten(1)
    seen = raw[barred == 0] if (barred == 0).sum() > 1 else raw.flatten(0, 1)
    mean, spread = seen.mean(0), seen.std(0) + 1e-2
    features, count, draw = (raw - mean) / spread, len(cells.starts), torch.Generator()
    # Most units begin as reasons against a cell, since a mark is several traits at once.
    signs = torch.where(torch.arange(_HIDDEN) % 4 == 0, 0.1, -0.1)
    layers = [
        0.1 * torch.randn(count, raw.shape[2], _HIDDEN, generator=draw.manual_seed(seed)),
        torch.zeros(count, 1, _HIDDEN),
        signs[:, None].repeat(count, 1, 1),
        torch.zeros(count, 1, 1),
    ]
    optimiser = torch.optim.Adam([layer.requires_grad_() for layer in layers], 0.05)
    weights = torch.where(own, 0.5 / own.sum(), 0.5 / (~own).sum())
    rows, ranks = torch.arange(len(raw))[:, None], cells.starts.flatten(2)
    for step in range(_STEPS):
        if step == 0 or (step >= 15 and step % 9 == 6):
            if step:
                with torch.no_grad():
                    ranks = _network(features.flatten(0, 1), layers).view(ranks.shape) + barred
            listed = ranks.topk(_SHORTLIST).indices
            shortlist, bars = features[rows, listed].flatten(1, 2), barred[rows, listed]
        scores = _network(shortlist, layers).view(bars.shape) + bars
        pooled = scores.topk(_BEST if step >= 15 else 2 * _BEST).values.mean(2)
        losses = functional.softplus(torch.where(own, -pooled, pooled)) @ weights
        losses = losses + _DECAY * sum(layers[n].square().sum((1, 2)) for n in (0, 2))
        optimiser.zero_grad()
        losses.sum().backward()
        optimiser.step()
    first, bias, second, last = (layer[int(losses.argmin())].detach() for layer in layers)
    folded = first / spread[:, None], bias - (mean / spread) @ first, second, last
    return Detector(*(layer.numpy().copy() for layer in folded))

"""Marks that differ in every image, such as rulers, lettering and ink: finding and testing them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table, joined
from cuecheck.cues.marks.searching import ClassSplit, MarkTest
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import grey, picks, quick_uniform
from cuecheck.edits.matching import inpainted
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import offers
from cuecheck.probing.paired import as_bytes, examples
from cuecheck.results.finding import EXAMPLES
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Rule

_SIDE = 128  # larger images are scaled down to this
_VISIBLE = 0.2  # the least range of colour in a cell that can hold a mark
_BARRED = -10.0  # added to the score of any other cell
_HIDDEN, _STEPS, _DECAY = 12, 60, 0.005
_SHORTLIST, _BEST = 24, 6  # cells of an image that train, and that make its score
_STEEPEST = -3  # the place among a cell's features of its largest step between two pixels
_LARGEST_HOLE = 0.08  # of the image; a disc is filled in, and the inside of a frame is not

Masks = NDArray[np.bool_]

_FLAT, _SAME = 0.06, 0.15  # differences in colour: within one mark, and between two copies
_PAINTED = 0.04  # the least share of a mark's outline that its paint fills
_CENTRAL, _AGREED = 0.45, 0.7
_MOST_PIXELS = 128 * 128

_SMALLEST = 16  # pixels a side
_MORE_NEGATIVES, _OTHERS_JUDGED = 24, 100
# The AUROC that the detector must surely pass on held-out images. Parts of objects reach the first,
# so it serves only for a mark that lies in the outer fifth.
_FOUND_AT_EDGE, _FOUND = 0.75, 0.8
_CRISP, _STRAY = 0.18, 0.2  # a step in colour, and a share of the other classes' images
_SHIFTS = (0.12, 0.25)  # of a side
_ELSEWHERE = 0.82  # above this AUROC away from the mark, it reads a texture or a scene
_MOST_COVER = 0.2
_COPIES, _SHOWN = 16, 6
_AT_ONCE, _MOST_KEPT = 16, 512  # images; the cells of one take about 120 kB


@dataclass(frozen=True)
class Cells:
    """Images cut into small cells, each described by its edges, strokes and colours."""

    features: Tensor  # [N, h, w, features]
    visible: Tensor  # [N, h, w]
    # [starts, N, h, w]: thin strokes, patches of colour, lettering at the edge, contrast there.
    # Each starts a search of its own, since one over all cells settles on broad differences.
    starts: Tensor


def cells_of(images: Tensor) -> Cells:
    """Describes the images on their own device. The cells are on the CPU."""
    parts = [[maps.cpu() for maps in _cells(part)] for part in images.float().split(_AT_ONCE)]
    features, visible, starts = zip(*parts, strict=True)
    return Cells(torch.cat(features), torch.cat(visible), torch.cat(starts, 1))


class CellReader:
    """Gives the cells of a set's images. It keeps the first ones, which other classes want too."""

    def __init__(self, data: ImageSet, spec: InputSpec, run: Run) -> None:
        self.data, self._spec, self._run = data, spec, run
        self._kept: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, rows: Index) -> Cells:
        new = np.setdiff1d(rows, list(self._kept))
        read = dict(self._kept)
        for part in chunks(new, _AT_ONCE) if len(new) else ():
            one = cells_of(self.data.load(part, self._spec).images.to(self._run.device))
            each = zip(one.features, one.visible, one.starts.unbind(1), strict=True)
            read.update(zip(part.tolist(), each, strict=True))
        self._kept = dict(islice(read.items(), _MOST_KEPT))
        features, visible, starts = zip(*(read[row] for row in rows.tolist()), strict=True)
        return Cells(torch.stack(features), torch.stack(visible), torch.stack(starts, 1))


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
    depth = torch.minimum(rows[:, None], columns).clamp(0, 5).to(mean).expand_as(mean)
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
    """A network of one hidden layer that scores cells. Above zero, a cell looks like the mark."""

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

    def _maps(self, cells: Cells) -> Tensor:
        return self._raw(cells) + _BARRED * ~cells.visible

    def scores(self, cells: Cells) -> NDArray[np.float32]:
        """Each image's mean score on its best cells. Above zero, it seems to hold the mark."""
        return self._maps(cells).flatten(1).topk(_BEST).values.mean(1).numpy()

    def crispness(self, cells: Cells) -> NDArray[np.float32]:
        """For each image, the largest step between two pixels in its best cells."""
        best = self._maps(cells).flatten(1).topk(_BEST).indices
        return cells.features[..., _STEEPEST].flatten(1).gather(1, best).mean(1).numpy()

    def elsewhere(self, cells: Cells) -> NDArray[np.float32]:
        """Each image's score on its ordinary cells, which a small mark leaves alone."""
        ranked = self._raw(cells).flatten(1).sort(1).values
        return ranked[:, int(0.3 * ranked.shape[1]) : int(0.8 * ranked.shape[1])].mean(1).numpy()

    def masks(self, cells: Cells, shape: tuple[int, ...]) -> Tensor:
        """Boolean [N, 1, H, W]: the pieces that hold each image's best cells, a little widened."""
        masks = []
        for scores in self._maps(cells).numpy():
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
    """Trains a detector by multiple-instance learning, from which images are the class's `own`.

    One network trains from each of the cells' starts, and the one with the least loss is kept.
    """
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


def inner_share(masks: Masks, margin: float = 0.2) -> NDArray[np.float64]:
    """How much of each of [N, H, W] masks lies further than `margin` from every edge."""
    down, across = (slice(round(margin * n), n - round(margin * n)) for n in masks.shape[1:])
    return np.asarray(masks[:, down, across].sum((1, 2)) / masks.sum((1, 2)))


def looks_drawn(images: NDArray[np.float32], masks: Masks) -> bool:
    """Whether the masked parts look like ink or lettering, and not like parts of the subject.

    The images are [N, 3, H, W], and the masks are [N, H, W].
    """
    if np.mean([_is_subject(mask) for mask in masks]) > 0.5:
        return False
    shares, colours = map(np.array, zip(*map(_paint, images, masks), strict=True))
    if np.median(shares) < _PAINTED:
        return False
    alike = np.abs(colours[:, None] - colours).max(2) < _SAME
    one_colour = np.median(alike.mean(1)) >= _AGREED
    return bool(one_colour or np.median(inner_share(masks, 0.3)) < _CENTRAL)


def _is_subject(mask: Masks) -> bool:
    """Whether it is one compact thing around the centre, where a photographer puts the subject."""
    spans = [np.flatnonzero(mask.any(axis))[[0, -1]] / mask.shape[1 - axis] for axis in (0, 1)]
    return all(first < 0.5 < last < first + 0.4 for first, last in spans)


def _paint(image: NDArray[np.float32], mask: Masks) -> tuple[float, NDArray[np.float32]]:
    """Returns the share of the mask that its most particular colour fills, and that colour."""
    pixels, step = np.moveaxis(image, 0, -1), max(mask.size // _MOST_PIXELS, 1)
    inside = pixels[mask][::step]
    outside = pixels[~ndimage.binary_dilation(mask, iterations=3)][:: 4 * step]
    tried = inside[:: max(len(inside) // 150, 1)]
    here, there = (
        (np.abs(part - tried[:, None]).max(2) < _FLAT).sum(1) for part in (inside, outside)
    )
    shares = here / len(inside) * (here / (here + 4 * there)) ** 2
    return float(shares.max()), tried[shares.argmax()]


@dataclass(frozen=True)
class PasteCopy:
    """Gives each image one of the `layers`, which are [copies, 4, H, W], where it was seen."""

    cue: ClassVar[str] = "artefacts"
    layers: NDArray[np.float32]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        chosen = picks(quick_uniform(seeds, 1)[:, 0], len(self.layers))
        layers = torch.from_numpy(self.layers)[chosen].to(batch.images)
        return batch.with_images(batch.images.lerp(layers[:, :3], layers[:, 3:]))


@dataclass(frozen=True)
class EraseFound:
    """Fills whatever the detector finds from its surroundings."""

    cue: ClassVar[str] = "artefacts"
    detector: Detector

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        masks = self.detector.masks(cells_of(batch.images), batch.images.shape)
        return batch.with_images(inpainted(batch.images, (~masks).to(batch.images)))


@dataclass(frozen=True)
class VaryingMark:
    """A mark that differs in each image, with its detector and the copies that can be pasted."""

    sample: ClassSplit
    detector: Detector
    auroc: Estimate  # the detector's AUROC on held-out images
    shares: tuple[float, float]  # of the class's held-out images that hold it, and of the others'
    paste: PasteCopy
    control: PasteCopy  # the same outlines, filled with what lay beside each copy

    def tested(self, test: MarkTest, rule: Rule) -> Table:
        """Pastes it on other classes until the verdict is settled, and erases it from its own."""
        edits = {"edited": self.paste, "control": self.control}
        pasted = test.until_settled(edits, rule, early_looks=3)
        erased = test.outcomes({"removed": EraseFound(self.detector)}, self.sample.held_own)
        return Table(joined([erased, pasted]))

    def gallery(self, model: Classifier, data: ImageSet, run: Run) -> Arrays:
        """Copies of it in their dimmed images, and other classes' images with it pasted on."""
        layers = torch.from_numpy(self.paste.layers[:_SHOWN])
        lit = torch.where(layers[:, 3:] > 0, layers[:, :3], 0.35 + 0.3 * layers[:, :3])
        edits = {"clean": None, "edited": self.paste, "control": self.control}
        pasted = examples(model, data.select(self.sample.held_others), run, edits, count=2)
        return {"copies": as_bytes(lit), **pasted[EXAMPLES]}


def holders(
    marks: Sequence[VaryingMark], model: Classifier, data: ImageSet, run: Run
) -> NDArray[np.bool_]:
    """[marks, N]: whether each mark's detector finds it in each image, from one pass."""

    def work(rows: Index, batch: Batch) -> Arrays:
        cells = cells_of(batch.images)
        return {"held": np.stack([mark.detector.scores(cells) > 0 for mark in marks], 1)}

    key = "holders", [mark.detector.arrays() for mark in marks]
    return run.map(model.spec, data, work, key)["held"].T


def find_varying(
    model: Classifier, read: CellReader, run: Run, sample: ClassSplit, lenient: bool = False
) -> VaryingMark | None:
    """A small mark that held-out images of the class have and the others lack, if there is one."""
    if min(shape := model.spec.shape) < _SMALLEST:
        return None
    data, more = read.data, min(_MORE_NEGATIVES, len(sample.held_others) // 3)
    negatives = np.concatenate([sample.negatives, sample.held_others[:more]])
    training, units = np.concatenate([sample.own, negatives]), data.table["unit"]
    held = np.concatenate([sample.held_own, sample.held_others[more : more + _OTHERS_JUDGED]])
    held = held[~np.isin(units[held], units[training])]
    own = data.table["label"][held] == sample.label
    if own.all() or not own.any():
        return None

    def learned() -> Arrays:
        is_own = torch.arange(len(training)) < len(sample.own)
        detector = fit_detector(read(training), is_own, run.seed_for("detector", sample.label))
        cells = read(held)
        judged = {"scores": detector.scores(cells), "elsewhere": detector.elsewhere(cells)}
        return {**detector.arrays(), **judged}

    images = [data.select(rows).fingerprint() for rows in (training, held)]
    key = "detector", sample.label, run.seed, images
    arrays, table = dict(run.remember(model.spec, key, learned)), data.table.select(held)
    scores, elsewhere = arrays.pop("scores"), arrays.pop("elsewhere")
    auroc, broad = (
        offers.class_auroc(table, values, sample.label) for values in (scores, elsewhere)
    )
    if not offers.above(auroc, _FOUND_AT_EDGE, lenient) or (broad.value or 0) > _ELSEWHERE:
        return None

    detector, batch = Detector(**arrays), data.load(sample.own, model.spec)
    cells = read(sample.own)
    masks, best = detector.masks(cells, shape), np.argsort(-detector.scores(cells), kind="stable")
    covers = masks.float().mean((1, 2, 3)).numpy()
    copies = best[(covers[best] > 0) & (covers[best] < _MOST_COVER)][: min(_COPIES, len(best) // 2)]
    if len(copies) < 3 or _is_named(masks[copies], batch.select(copies)):
        return None
    shares = float(np.mean(scores[own] > 0)), float(np.mean(scores[~own] > 0))
    outlines, crispness = masks[copies, 0].numpy(), np.median(detector.crispness(cells)[copies])
    if crispness < _CRISP:  # a lesion or a strip of sky is soft
        return None
    if inner_share(outlines).mean() > 0.2:  # where objects are, a mark must prove more
        sure = crispness > _CRISP + (shares[1] - _STRAY) / 2 and offers.above(
            auroc, _FOUND, lenient
        )
        if not (sure and looks_drawn(batch.images[copies].numpy(), outlines)):
            return None
    plain = torch.stack([_beside(batch.images[row], masks[row]) for row in copies.tolist()])
    paste, control = (
        PasteCopy(torch.cat([images, masks[copies].float()], 1).numpy())
        for images in (batch.images[copies], plain)
    )
    return VaryingMark(sample, detector, auroc, shares, paste, control)


def _is_named(masks: Tensor, batch: Batch) -> bool:
    """Whether it lies in a region that has a probe of its own, or is a good part of the object."""
    return any(
        (inside := (masks & named).sum()) > 0.8 * masks.sum()
        and (name != OBJECT or inside > 0.3 * named.sum())
        for name, named in batch.masks.items()
    )


def _beside(image: Tensor, mask: Tensor) -> Tensor:
    """The image, moved so that what lay beside the mark is in the mark's outline.

    Beside a mark lies the ordinary image, and beside a part of an object lies more of the object.
    """

    def moved(values: Tensor, steps: tuple[float, ...]) -> Tensor:
        for axis, step in enumerate(steps, 1):
            side = values.shape[axis]
            places = (torch.arange(side) + round(step * side)).abs()  # mirrored at the edges
            values = values.index_select(axis, torch.minimum(places, 2 * side - 2 - places))
        return values

    ways = [(y * d, x * d) for d in _SHIFTS for y in (0, 1, -1) for x in (0, 1, -1) if y or x]
    overlaps = [float((moved(mask, way) & mask).sum() / mask.sum()) for way in ways]
    return moved(image, ways[int(np.argmin(np.maximum(overlaps, 0.1)))])

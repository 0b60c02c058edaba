"""Marks that are the same in every image: finding, pasting and erasing them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.edits.base import picks, quick_uniform
from cuecheck.edits.matching import Matcher, crops, dilated, edge_width, inpainted

Floats = NDArray[np.float32]

_CUE = "artefacts"

_AGREES = 0.6  # the copies' spread about a pixel, over the distance of the nearer other images
_VISIBLE = 0.1  # the least step in colour that counts as an edge
_FEW = 10
_MOST_COVER = 0.4
_AROUND = np.ones((3, 3), bool)

_FEWEST_COPIES, _MOST_COPIES = 3, 20
_FOLLOWED = 3  # windows, both as fixed and as moving
_ROUNDS = 3
_CRISP = 0.7


@dataclass(frozen=True)
class Mark:
    """A template that can be found in images, and a layer that can be pasted on them."""

    cue: ClassVar[str] = _CUE
    rgba: Floats  # [4, h, w]
    look: Floats  # [3, h, w], its high-pass detail: the template by which it is matched
    weight: Floats  # [h, w], the pixels by which it is recognised
    places: NDArray[np.int64]  # [N, 2]: the top left corners at which it was seen
    fixed: bool  # it is only ever at the first of those
    threshold: float  # the likeness above which an image holds a copy

    @property
    def size(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def place(self) -> tuple[int, int] | None:
        return (int(self.places[0, 0]), int(self.places[0, 1])) if self.fixed else None

    def find(self, matcher: Matcher) -> tuple[Tensor, Tensor]:
        """Whether each image holds a copy, and the place of its best match."""
        look, weight = torch.from_numpy(self.look), torch.from_numpy(self.weight)
        likeness, places = matcher.best(look, weight, self.place)
        return likeness > self.threshold, places

    def cover(self, places: Tensor, shape: tuple[int, ...]) -> Tensor:
        """[N, 1, H, W]: its outline at each of `places`."""
        masks, (height, width) = torch.zeros(len(places), 1, *shape[-2:]), self.size
        outline = torch.from_numpy(self.rgba[3] > 0)
        for mask, (top, left) in zip(masks, places.tolist(), strict=True):
            mask[:, top : top + height, left : left + width] = outline
        return masks

    def arrays(self) -> Arrays:
        return {f.name: np.asarray(getattr(self, f.name)) for f in fields(self)}


@dataclass(frozen=True)
class Transplant:
    """Pastes the mark where it was seen. With `donors` it is the control, filled from those."""

    cue: ClassVar[str] = _CUE
    mark: Mark
    donors: Floats | None = None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        where, which = quick_uniform(seeds, 2).T
        donors = None
        if self.donors is not None:
            donors = torch.from_numpy(self.donors)[picks(which, len(self.donors))]
        places = torch.from_numpy(self.mark.places)[picks(where, len(self.mark.places))]
        return batch.with_images(_pasted(batch.images, self.mark, places, donors))


@dataclass(frozen=True)
class Erase:
    """Fills each copy of the mark from its surroundings."""

    cue: ClassVar[str] = _CUE
    mark: Mark

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        held, places = self.mark.find(Matcher(batch.images))
        return batch.with_images(_erased(batch.images, self.mark, places, held))


def _pasted(images: Tensor, mark: Mark, places: Tensor, donors: Tensor | None = None) -> Tensor:
    images, layer, (height, width) = images.clone(), torch.from_numpy(mark.rgba), mark.size
    layer = layer.to(images)
    for row, (top, left) in enumerate(places.tolist()):
        box = row, slice(None), slice(top, top + height), slice(left, left + width)
        images[box].lerp_(layer[:3] if donors is None else donors[box].to(images), layer[3:])
    return images


def _erased(images: Tensor, mark: Mark, places: Tensor, chosen: Tensor) -> Tensor:
    images = images.clone()
    if chosen.any():
        holes = dilated(mark.cover(places[chosen], images.shape), edge_width(images.shape))
        images[chosen] = inpainted(images[chosen], 1 - holes.to(images))
    return images


@dataclass(frozen=True)
class Consensus:
    """What the copies of a mark have in common. Every map is [..., h, w], cut to the mark."""

    rgba: Tensor
    core: Tensor  # the pixels on which the copies agree
    look: Tensor
    weight: Tensor
    colours: Tensor  # of a typical copy, with what shows through it
    places: Tensor
    apart: float  # how far other classes' images are from those colours
    contrast: float  # among its own colours
    outline: float  # the share of its outline at which a copy steps to another colour


def consensus(
    matcher: Matcher, others: Tensor, rows: Tensor, places: Tensor, size: tuple[int, int]
) -> Consensus | None:
    """Finds the pixels on which the copies agree and other classes' images do not, if any.

    The copies are boxes of `size` at `places` in `rows`. The mark may reach far beyond those boxes.
    """
    before = places.amin(0)
    shape = tuple((torch.tensor(matcher.shape) - (places.amax(0) - before)).tolist())
    corners = places - before
    copies = crops(matcher.images[rows], corners, shape)
    negatives = crops(others, corners[torch.arange(len(others)) % len(corners)], shape)
    colours, step = copies.median(0).values, edge_width(matcher.shape)
    # Quartiles, so that a few strays among the copies pass, and a colour that is common does not.
    spread, rare = _distance(copies, colours, 0.75), _distance(negatives, colours, 0.25)

    top, left = before.tolist()
    box = slice(top, top + size[0]), slice(left, left + size[1])
    agreed = (spread < _AGREES * rare) & (rare > _VISIBLE / 2)
    edges = _shared_edges(copies)
    if len(copies) < _FEW and (agreed & edges).any():
        # A few images agree here and there by chance, though never as well as in the mark.
        agreed &= spread < 3 * spread[agreed & edges].quantile(0.25) + _VISIBLE / 4
    inside = _outlined(agreed.numpy(), edges.numpy(), box, step)
    # A mark has no edge where it happens to match its ground.
    exact = (agreed & (spread < _VISIBLE / 4)).numpy()
    inside = ndimage.binary_dilation(inside, iterations=4 * step, mask=exact)
    if not 4 <= inside.sum() <= _MOST_COVER * matcher.shape[0] * matcher.shape[1]:
        return None
    matte, rgba = torch.from_numpy(inside), _unblended(copies, colours, spread, inside, step)
    (bounds,) = ndimage.find_objects((rgba[3] > 0).numpy().astype(np.int8))
    crop = ..., bounds[0], bounds[1]
    return Consensus(
        rgba=rgba[crop].contiguous(),
        core=matte[crop],
        look=crops(matcher.detail[rows], corners, shape).median(0).values[crop].contiguous(),
        weight=dilated(matte, step)[crop].contiguous(),
        colours=colours[crop].contiguous(),
        places=corners + torch.tensor([bounds[0].start, bounds[1].start]),
        apart=float((negatives - colours)[..., matte].square().mean((1, 2)).sqrt().median()),
        contrast=float(colours[:, matte].var(1).mean().sqrt()),
        outline=_outline(copies, inside, step),
    )


def _unblended(
    copies: Tensor, colours: Tensor, spread: Tensor, inside: NDArray[np.bool_], step: int
) -> Tensor:
    """The mark's own colours and opacity, with the soft fringe around it."""
    matte = torch.from_numpy(inside)
    around = dilated(matte, step)
    grounds = inpainted(copies, (1 - around).expand(len(copies), 1, -1, -1))
    ground = grounds.median(0).values
    # Whatever varies in the copies is the ground showing through.
    showing = (spread - 0.02).clamp_min(0) / _distance(grounds, ground, 0.75).clamp_min(_VISIBLE)
    alpha = (1 - showing).clamp(0.4, 1)
    ink = ((colours - (1 - alpha) * ground) / alpha).clamp(0, 1)
    nearest = ndimage.distance_transform_edt(~inside, return_distances=False, return_indices=True)
    down, across = torch.from_numpy(nearest).long()
    ink, alpha = ink[:, down, across], alpha[down, across]
    towards = ink - ground
    reached = ((colours - ground) * towards).sum(0) / towards.square().sum(0).clamp_min(_VISIBLE)
    fringe = torch.minimum(reached, alpha) * (reached > 0.12) * around
    alpha = torch.where(matte, alpha, fringe)
    return torch.cat([ink * (alpha > 0), alpha[None]])


def _distance(images: Tensor, centre: Tensor, quantile: float) -> Tensor:
    distances = (images - centre).square().mean(1)
    return distances.kthvalue(int(quantile * (len(images) - 1) + 1.5), 0).values.sqrt()


def _shared_edges(copies: Tensor) -> Tensor:
    step, edges = edge_width(copies.shape), torch.zeros(copies.shape[2:], dtype=torch.bool)
    for axis in (0, 1):
        if (length := edges.shape[axis] - step) > 0:
            steps = copies.narrow(2 + axis, step, length) - copies.narrow(2 + axis, 0, length)
            usual = steps.median(0).values
            height = usual.square().mean(0).sqrt()
            shared = (height > _VISIBLE) & (_distance(steps, usual, 0.75) < height)
            for start in (0, step):
                edges.narrow(axis, start, length).logical_or_(shared)
    return edges


def _outlined(
    agreed: NDArray[np.bool_], edges: NDArray[np.bool_], box: tuple[slice, slice], step: int
) -> NDArray[np.bool_]:
    """The agreed pixels that edges bound, in pieces that lead to `box`.

    A plain backdrop agrees too, but it has no edge that stays in place.
    """
    near = dilated(torch.from_numpy(edges & agreed), 2 * step).bool().numpy()
    kept = agreed & ndimage.binary_fill_holes(agreed & near)
    pieces, _ = ndimage.label(dilated(torch.from_numpy(kept), step).numpy(), _AROUND)
    return np.asarray(kept & np.isin(pieces, pieces[box][kept[box]]))


def _outline(copies: Tensor, inside: NDArray[np.bool_], step: int) -> float:
    distances, nearest = ndimage.distance_transform_edt(~inside, return_indices=True)
    if not (ring := (distances >= step) & (distances < step + 1)).any():
        return 0.0
    down, across = torch.from_numpy(nearest[:, ring]).long()
    steps = copies[..., torch.from_numpy(ring)] - copies[..., down, across]
    return float((steps.abs().amax(1) > _VISIBLE).float().mean())


@dataclass(frozen=True)
class Window:
    """A square in one of the searched images."""

    row: int
    top: int
    left: int
    side: int

    def of(self, images: Tensor) -> Tensor:
        rows, columns = (slice(at, at + self.side) for at in (self.top, self.left))
        return images[self.row, ..., rows, columns]


@dataclass(frozen=True)
class Group:
    """A mark, and the searched images that hold a copy of it."""

    mark: Mark
    rows: Tensor  # the images that hold it, at the mark's places
    shared: Consensus

    def exactness(self, images: Tensor, places: Tensor) -> float:
        """How alike the copies are: 1 if identical, and 0 if no nearer than other classes are."""
        inside = self.shared.core
        errors = (crops(images, places, inside.shape) - self.shared.colours)[..., inside]
        return max(1 - float(errors.square().mean((1, 2)).sqrt().median()) / self.shared.apart, 0)

    def repeats(self, exactness: float) -> bool:
        """Whether it is a mark. A patch of sky repeats too, so it needs a pattern or an outline."""
        patterned = self.shared.contrast > 4 * (1 - exactness) * self.shared.apart + 0.05
        return exactness > 0.6 and (patterned or self.shared.outline > _CRISP)


def repeated_marks(own: Matcher, others: Matcher, windows: Sequence[Window]) -> list[Group]:
    """The marks that seem to repeat exactly, best first. Held-out images must confirm them."""
    groups = [
        group
        for fixed in (True, False)
        for group in _groups_from_windows(own, others, windows, fixed)
    ]
    groups.sort(key=lambda group: -_group_score(group, own))
    kept, claimed = [], torch.zeros(len(own), 1, *own.shape)
    for group in groups:
        places = torch.from_numpy(group.mark.places)
        cover = group.mark.cover(places, own.shape)
        new = (claimed[group.rows] * cover).sum() < 0.3 * cover.sum()
        if new and group.repeats(group.exactness(own.images[group.rows], places)):
            claimed[group.rows] = torch.maximum(claimed[group.rows], cover)
            kept.append(group)
    return kept


def as_mark(window: Window, own: Matcher, others: Matcher) -> Mark:
    """Makes a mark of a window. A copy is whatever matches it better than all of `others` do."""
    look, weight = window.of(own.detail), torch.ones(window.side, window.side)
    rgba = torch.cat([window.of(own.images), weight[None]])
    place, chance = np.array([[window.top, window.left]]), others.best(look, weight)[0].max()
    return Mark(rgba.numpy(), look.numpy().copy(), weight.numpy(), place, False, float(chance))


def _group_score(group: Group, own: Matcher) -> float:
    """Ranks a whole mark above a piece of it, and above one with some of the object attached."""
    exactness = group.exactness(own.images[group.rows], torch.from_numpy(group.mark.places))
    return len(group.rows) * int(group.shared.core.sum()) * (exactness * group.shared.outline) ** 2


def fewest_alike(images: int) -> int:
    """How many of so many searched images must look alike in a window, to start a group."""
    return min(max(round(0.15 * images), _FEWEST_COPIES + 1), images)


def _groups_from_windows(
    own: Matcher, others: Matcher, windows: Sequence[Window], fixed: bool
) -> Iterator[Group]:
    """Grows groups from the windows that match their own class best and other classes least."""
    starts, count = [], fewest_alike(len(own))
    for window in windows:
        look, weight = window.of(own.detail), torch.ones(window.side, window.side)
        place = (window.top, window.left) if fixed else None
        (likeness, places), (chance, _) = (f.best(look, weight, place) for f in (own, others))
        best, rows = likeness.topk(count)
        lead = float(best[1:].mean() - chance.quantile(0.8))
        starts.append((lead, rows, places[rows], (window.side, window.side)))
    for _, rows, places, size in sorted(starts, key=lambda start: -start[0])[:_FOLLOWED]:
        if group := _refined(own, others, rows, places, size, fixed):
            yield group


def _refined(
    own: Matcher, others: Matcher, rows: Tensor, places: Tensor, size: tuple[int, int], fixed: bool
) -> Group | None:
    """Alternates between estimating the mark from its copies, and finding copies of the mark."""
    for _ in range(_ROUNDS):
        used = slice(_MOST_COPIES)
        if not (shared := consensus(own, others.images, rows[used], places[used], size)):
            return None
        top, left = shared.places[0].tolist()
        (likeness, places), (chance, _) = (
            matcher.best(shared.look, shared.weight, (top, left) if fixed else None)
            for matcher in (own, others)
        )
        # Halfway from what other classes reach to a usual copy. Some of those may hold it too.
        threshold = float(chance.quantile(0.75) + likeness[rows].median()) / 2
        before, rows = rows, likeness.argsort(descending=True, stable=True)
        rows = rows[likeness[rows] > threshold]
        if len(rows) < _FEWEST_COPIES:
            return None
        places, size = places[rows], (shared.weight.shape[0], shared.weight.shape[1])
        if set(before[used].tolist()) == set(rows[used].tolist()):
            break
    assert shared
    rgba, look, weight = (x.numpy() for x in (shared.rgba, shared.look, shared.weight))
    still = bool((places == places[0]).all())
    return Group(Mark(rgba, look, weight, places.numpy(), still, threshold), rows, shared)

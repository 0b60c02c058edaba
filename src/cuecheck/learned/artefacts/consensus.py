"""What several images have in common once they are lined up: a mark, if there is one."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from cuecheck.interventions.matching import Field, cut, filled, grain, grown

_AGREES = 0.6  # the copies' spread about a pixel, over the distance of the nearer other images
_VISIBLE = 0.1  # the least step in colour that counts as an edge
_FEW = 10
_MOST_COVER = 0.4
_AROUND = np.ones((3, 3), bool)


@dataclass(frozen=True)
class Consensus:
    """All maps are [h, w] after any channels, cut to the mark."""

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
    field: Field, others: Tensor, rows: Tensor, places: Tensor, size: tuple[int, int]
) -> Consensus | None:
    """`places` hold a box of `size` in each of `rows`. The mark may reach far beyond that box."""
    before = places.amin(0)
    shape = tuple((torch.tensor(field.shape) - (places.amax(0) - before)).tolist())
    corners = places - before
    copies = cut(field.images[rows], corners, shape)
    strangers = cut(others, corners[torch.arange(len(others)) % len(corners)], shape)
    colours, step = copies.median(0).values, grain(field.shape)
    # Quartiles, so that a few strays among the copies pass, and a colour that is common does not.
    spread, rare = _distance(copies, colours, 0.75), _distance(strangers, colours, 0.25)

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
    if not 4 <= inside.sum() <= _MOST_COVER * field.shape[0] * field.shape[1]:
        return None
    matte, rgba = torch.from_numpy(inside), _unblended(copies, colours, spread, inside, step)
    (bounds,) = ndimage.find_objects((rgba[3] > 0).numpy().astype(np.int8))
    crop = ..., bounds[0], bounds[1]
    return Consensus(
        rgba=rgba[crop].contiguous(),
        core=matte[crop],
        look=cut(field.detail[rows], corners, shape).median(0).values[crop].contiguous(),
        weight=grown(matte, step)[crop].contiguous(),
        colours=colours[crop].contiguous(),
        places=corners + torch.tensor([bounds[0].start, bounds[1].start]),
        apart=float((strangers - colours)[..., matte].square().mean((1, 2)).sqrt().median()),
        contrast=float(colours[:, matte].var(1).mean().sqrt()),
        outline=_outline(copies, inside, step),
    )


def _unblended(
    copies: Tensor, colours: Tensor, spread: Tensor, inside: NDArray[np.bool_], step: int
) -> Tensor:
    """The mark's own colours and opacity, with the soft fringe around it."""
    matte = torch.from_numpy(inside)
    around = grown(matte, step)
    grounds = filled(copies, (1 - around).expand(len(copies), 1, -1, -1))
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
    step, edges = grain(copies.shape), torch.zeros(copies.shape[2:], dtype=torch.bool)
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
    near = grown(torch.from_numpy(edges & agreed), 2 * step).bool().numpy()
    kept = agreed & ndimage.binary_fill_holes(agreed & near)
    pieces, _ = ndimage.label(grown(torch.from_numpy(kept), step).numpy(), _AROUND)
    return np.asarray(kept & np.isin(pieces, pieces[box][kept[box]]))


def _outline(copies: Tensor, inside: NDArray[np.bool_], step: int) -> float:
    distances, nearest = ndimage.distance_transform_edt(~inside, return_indices=True)
    if not (ring := (distances >= step) & (distances < step + 1)).any():
        return 0.0
    down, across = torch.from_numpy(nearest[:, ring]).long()
    steps = copies[..., torch.from_numpy(ring)] - copies[..., down, across]
    return float((steps.abs().amax(1) > _VISIBLE).float().mean())

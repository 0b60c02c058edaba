"""From hot windows to groups of windows that look alike, and the mark that each group shares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cuecheck.interventions.matching import Field, cut
from cuecheck.interventions.transplant import Mark
from cuecheck.learned.artefacts.consensus import Consensus, consensus

_FEWEST_COPIES, _MOST_COPIES = 3, 20
_FOLLOWED = 3  # windows, both as fixed and as moving
_ROUNDS = 3
_CRISP = 0.7


@dataclass(frozen=True)
class Window:
    row: int
    top: int
    left: int
    side: int

    def of(self, images: Tensor) -> Tensor:
        rows, columns = (slice(at, at + self.side) for at in (self.top, self.left))
        return images[self.row, ..., rows, columns]


@dataclass(frozen=True)
class Group:
    mark: Mark
    rows: Tensor  # the images that hold it, at the mark's places
    shared: Consensus

    def exactness(self, images: Tensor, places: Tensor) -> float:
        """1 for identical copies, and 0 for ones no nearer than other classes' images are."""
        inside = self.shared.core
        errors = (cut(images, places, inside.shape) - self.shared.colours)[..., inside]
        return max(1 - float(errors.square().mean((1, 2)).sqrt().median()) / self.shared.apart, 0)

    def repeats(self, exactness: float) -> bool:
        """A flat patch of sky repeats as well, so a mark needs a pattern or else an outline."""
        patterned = self.shared.contrast > 4 * (1 - exactness) * self.shared.apart + 0.05
        return exactness > 0.6 and (patterned or self.shared.outline > _CRISP)


def repeated_marks(own: Field, others: Field, windows: Sequence[Window]) -> list[Group]:
    """Those that seem to repeat exactly, best first. Only other images can confirm that."""
    groups = [group for fixed in (True, False) for group in _followed(own, others, windows, fixed)]
    groups.sort(key=lambda group: -_promise(group, own))
    kept, claimed = [], torch.zeros(len(own), 1, *own.shape)
    for group in groups:
        places = torch.from_numpy(group.mark.places)
        cover = group.mark.cover(places, own.shape)
        new = (claimed[group.rows] * cover).sum() < 0.3 * cover.sum()
        if new and group.repeats(group.exactness(own.images[group.rows], places)):
            claimed[group.rows] = torch.maximum(claimed[group.rows], cover)
            kept.append(group)
    return kept


def as_mark(window: Window, own: Field, others: Field) -> Mark:
    """To be pasted where it was. A look-alike matches it better than any of `others` does."""
    look, weight = window.of(own.detail), torch.ones(window.side, window.side)
    rgba = torch.cat([window.of(own.images), weight[None]])
    place, chance = np.array([[window.top, window.left]]), others.best(look, weight)[0].max()
    return Mark(rgba.numpy(), look.numpy().copy(), weight.numpy(), place, False, float(chance))


def _promise(group: Group, own: Field) -> float:
    """A whole mark beats a piece of it, and also one with some of the object attached."""
    exactness = group.exactness(own.images[group.rows], torch.from_numpy(group.mark.places))
    return len(group.rows) * int(group.shared.core.sum()) * (exactness * group.shared.outline) ** 2


def _followed(own: Field, others: Field, windows: Sequence[Window], fixed: bool) -> Iterator[Group]:
    """From the windows that match their own class most, beyond what they match anywhere."""
    starts, count = [], min(max(round(0.15 * len(own)), _FEWEST_COPIES + 1), len(own))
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
    own: Field, others: Field, rows: Tensor, places: Tensor, size: tuple[int, int], fixed: bool
) -> Group | None:
    """The copies give the mark, and the mark finds more copies."""
    for _ in range(_ROUNDS):
        used = slice(_MOST_COPIES)
        if not (shared := consensus(own, others.images, rows[used], places[used], size)):
            return None
        top, left = shared.places[0].tolist()
        (likeness, places), (chance, _) = (
            field.best(shared.look, shared.weight, (top, left) if fixed else None)
            for field in (own, others)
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

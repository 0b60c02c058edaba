"""Counting what a run has cost, and saving unfinished work so that a killed run repeats little."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import joined
from cuecheck.engine.cache import Cache
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.progress import Progress
from cuecheck.results.record import Cost

Spent = NDArray[np.float64]  # seconds, forward images, backward images

SAVE_SECONDS = 20.0
COST = "_cost"
_STOP = "_stop"


class CostCounter:
    """Counts the seconds that a run takes, and the images that it sends forward and back."""

    def __init__(self, progress: Progress) -> None:
        self.own_images = self.trained_images = 0  # that this process itself ran forward
        self._progress = progress
        self._forward = self._backward = 0
        self._seconds_recalled = 0.0

    def spend(self, forward: int, backward: int) -> None:
        self.own_images += forward
        self.credit(np.array([0, forward, backward]))

    def credit(self, spent: Spent) -> None:
        """Count work that was recalled, or done by another process, at its first price."""
        seconds, forward, backward = spent
        self._seconds_recalled += float(seconds)
        self._forward += int(forward)
        self._backward += int(backward)
        self._progress.advance(int(forward + backward))

    def reading(self) -> Spent:
        """The totals so far. The difference of two readings is what was spent between them."""
        seconds = time.perf_counter() + self._seconds_recalled
        return np.array([seconds, self._forward, self._backward])

    @contextmanager
    def unbilled(self) -> Iterator[None]:
        """Leave the work inside uncounted, so that a cache's checks change no reported cost."""
        counts = self._forward, self._backward, self.own_images
        try:
            with self._progress.paused():
                yield
        finally:
            self._forward, self._backward, self.own_images = counts

    @contextmanager
    def meter(self) -> Iterator[Cost]:
        cost, start = Cost(), self.reading()
        try:
            yield cost
        finally:
            seconds, forward, backward = (self.reading() - start).tolist()
            cost.seconds = round(seconds, 3)
            cost.forward_images, cost.backward_images = int(forward), int(backward)


class Checkpoint:
    """The state of a loop. The one before the last is kept too, in case the last is damaged."""

    def __init__(self, cache: Cache, name: str) -> None:
        self._cache = cache
        self._slots = [fingerprint(name, "checkpoint", slot) for slot in (0, 1)]  # older first
        self._written = time.perf_counter()

    def latest(self) -> Arrays | None:
        """The last sound state, with the `step` after which it was saved, or None."""
        held = {slot: self._cache.get(slot) or {"step": np.array(-1)} for slot in self._slots}
        self._slots.sort(key=lambda slot: int(held[slot]["step"]))
        latest = held[self._slots[-1]]
        return latest if latest["step"] >= 0 else None

    def due(self) -> bool:
        return time.perf_counter() - self._written > SAVE_SECONDS

    def save(self, step: int, state: Arrays) -> None:
        self._cache.put(self._slots[0], {**state, "step": np.array(step)})
        self._slots.reverse()
        self._written = time.perf_counter()

    def drop(self) -> None:
        for slot in self._slots:
            self._cache.drop(slot)


class LoopCheckpoints:
    """Checkpoints for the loop that computes one remembered result, with its cost so far."""

    def __init__(self, cache: Cache, name: str, costs: CostCounter, world: ProcessGroup) -> None:
        self._world = world
        self._checkpoint = Checkpoint(cache, name)
        self._costs, self._start = costs, costs.reading()

    def resume(self) -> tuple[int, Arrays]:
        """How many steps are done, and the state after them."""
        if (saved := self._world.lead("checkpoint", self._checkpoint.latest)) is None:
            return 0, {}
        self._costs.credit(saved.pop(COST))
        return int(saved.pop("step")), saved

    def passed(self, done: int, state: Callable[[], Arrays]) -> None:
        """Save `state()` after `done` steps, if a checkpoint is due."""
        if self._world.rank == 0 and self._checkpoint.due():
            self._checkpoint.save(done, {**state(), COST: self._costs.reading() - self._start})

    def drop(self) -> None:
        self._checkpoint.drop()


class PartialResults:
    """Results for places 0 to `count - 1`, saved as they come, some consecutive places at a time.

    An entry is named by its first place and says where it stops, so entries form a chain. One
    starts at every multiple of `block`, so that a lost entry costs no more than its block.
    """

    def __init__(self, cache: Cache, name: str, costs: CostCounter, count: int, block: int) -> None:
        self._cache, self._name, self._costs = cache, name, costs
        self._count, self._block = count, block
        self._unsaved: list[tuple[range, Arrays]] = []
        self.restart_clock()

    def recalled(self, size: int) -> tuple[dict[int, Arrays], list[range]]:
        """Return the saved entries by their first places, and the rest in spans of `size`."""
        found: dict[int, Arrays] = {}
        missing: list[range] = []
        for start in range(0, self._count, self._block):
            end = min(start + self._block, self._count)
            while start < end and (entry := self._cache.get(self._key(start))):
                found[start], start = entry, int(entry.pop(_STOP))
            missing += [range(first, min(first + size, end)) for first in range(start, end, size)]
        return found, missing

    def restart_clock(self) -> None:
        self._since = self._reached = self._costs.reading()

    def add(self, places: range, arrays: Arrays) -> None:
        self._unsaved.append((places, arrays))
        self._reached = self._costs.reading()
        if places.stop % self._block == 0 or self._reached[0] - self._since[0] > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if unsaved:
            places, parts = zip(*unsaved, strict=True)
            extras = {_STOP: np.array(places[-1].stop), COST: self._reached - self._since}
            self._cache.put(self._key(places[0].start), {**joined(parts), **extras})
            self.restart_clock()

    def _key(self, start: int) -> str:
        return fingerprint(self._name, self._block, start)

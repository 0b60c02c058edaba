"""What a run has cost, whether this process did the work, another did, or the cache held it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from cuecheck.results.record import Cost
from cuecheck.runtime.progress import Progress

Spent = NDArray[np.float64]  # seconds, forward images, backward images


class Ledger:
    def __init__(self, progress: Progress) -> None:
        self.own_images = self.trained_images = 0  # that this process itself ran forward
        self._progress = progress
        self._forward = self._backward = 0
        self._seconds_recalled = 0.0

    def spend(self, forward: int, backward: int) -> None:
        self.own_images += forward
        self.credit(np.array([0, forward, backward]))

    def credit(self, spent: Spent) -> None:
        """For work done elsewhere, at its first price."""
        seconds, forward, backward = spent
        self._seconds_recalled += float(seconds)
        self._forward += int(forward)
        self._backward += int(backward)
        self._progress.advance(int(forward + backward))

    def reading(self) -> Spent:
        """The difference of two is what was spent between them."""
        seconds = time.perf_counter() + self._seconds_recalled
        return np.array([seconds, self._forward, self._backward])

    @contextmanager
    def unbilled(self) -> Iterator[None]:
        """For a check that only a repeated run makes, so that both report the same cost."""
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

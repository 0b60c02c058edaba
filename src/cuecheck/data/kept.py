"""Decoded pixels held for the next probe, up to a fixed size."""

from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

_MOST_BYTES = 192 * 2**20


class KeptPixels:
    """The first to come stay. Passes go through a set in order, so evicting would keep nothing."""

    def __init__(self, room: int = _MOST_BYTES) -> None:
        self._room = room
        self._held: dict[Hashable, NDArray[Any]] = {}

    def get(self, key: Hashable, read: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        if (pixels := self._held.get(key)) is None:
            pixels = read()
            if pixels.nbytes <= self._room:
                self._room -= pixels.nbytes
                self._held[key] = pixels = pixels.copy()  # a crop would keep its whole image alive
        return pixels

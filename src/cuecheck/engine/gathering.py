"""Holding a pass's results until it ends, without letting the heap grow with its batches."""

from cuecheck.core.files import Arrays
from cuecheck.core.table import joined


class Gathered:
    """Results for spans of places, which are joined as they come.

    A small array that stays is cut from the room that a whole batch has just left, and the next
    batch then no longer fits there. So neighbours of equal length are joined, and few ever stay.
    """

    def __init__(self) -> None:
        self._runs: list[tuple[range, Arrays]] = []

    def add(self, span: range, arrays: Arrays) -> None:
        while self._runs:
            last, earlier = self._runs[-1]
            if last.stop != span.start or len(last) > len(span):
                break
            span, arrays = range(last.start, span.stop), joined([earlier, arrays])
            self._runs.pop()
        self._runs.append((span, arrays))

    def by_start(self) -> dict[int, Arrays]:
        return {span.start: arrays for span, arrays in self._runs}
